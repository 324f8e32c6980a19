"""Simulated slate logs, and the estimators of obp and vw-estimators on them."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit, softmax

from benchmarks.recommender.problem import Problem, sample_actions, sample_rewards


class World(NamedTuple):
    """`logger` fills the slots independently, as a ranking without repeats, or explores all slots jointly."""

    structure: str
    has_slot_rewards: bool
    is_binary: bool = True
    logger: str = "independent"
    slot_count: int = 3
    action_count: int = 8
    row_count: int = 4000


WORLDS = {
    "tuning": {
        "additive": World("additive", False, is_binary=False),
        "independent clicks": World("additive", True),
        "cascade": World("cascade", True),
        "any click": World("any", False),
        "ranking": World("additive", True, logger="ranking"),
        "pairs": World("pairs", False, is_binary=False, action_count=5),
        "joint exploration": World("additive", False, is_binary=False, logger="joint"),
    },
    "report": {
        "additive, 5 slots": World("additive", False, is_binary=False, slot_count=5, action_count=10),
        "independent clicks": World("additive", True, slot_count=4, action_count=20),
        "cascade ranking": World("cascade", True, logger="ranking", action_count=10),
        "additive ranking": World("additive", False, is_binary=False, logger="ranking", action_count=6),
        "competition": World("competition", True, action_count=6),
        "best slot": World("maximum", False, is_binary=False, slot_count=2, action_count=12),
    },
}


def compute_means(world: World, scores: np.ndarray, slates: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Return the (rows, slots) mean rewards of `slates`, or the (rows, 1) mean reward of each."""
    chosen = np.take_along_axis(scores, slates, 1)
    means = (expit(chosen - 1) if world.is_binary else chosen / 2 + 1) * 0.85 ** np.arange(world.slot_count)
    if world.structure in ("cascade", "any"):
        means[:, 1:] *= np.cumprod(1 - means, 1)[:, :-1]
    elif world.structure == "competition":
        means = np.exp(chosen) / (2 + np.exp(chosen).sum(1, keepdims=True))
    elif world.structure == "maximum":
        means = chosen.max(1, keepdims=True)
    elif world.structure == "pairs":
        means[:, 0] += pairs[slates[:, 0], slates[:, 1]]
    return means if world.has_slot_rewards else means.sum(1, keepdims=True)


def sample_slates(
    policy: np.ndarray, world: World, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return slates and their propensities: conditional for a ranking, and else marginal."""
    rows, remaining, slates, propensities = np.arange(len(policy)), policy.copy(), [], []
    is_greedy = rng.random(len(policy)) < 0.5
    for slot in range(world.slot_count):
        actions = sample_actions(remaining, rng)
        if world.logger == "joint":
            favourite = np.argsort(-policy, 1)[:, slot]
            actions = np.where(is_greedy, favourite, actions)
            propensities.append((policy[rows, actions] + (actions == favourite)) / 2)
        else:
            propensities.append(remaining[rows, actions])
        if world.logger == "ranking":
            remaining[rows, actions] = 0
            remaining /= remaining.sum(1, keepdims=True)
        slates.append(actions)
    return np.column_stack(slates), np.column_stack(propensities)


def build_problem(world: World, seed: int) -> Problem:
    rng, (slot_count, count, rows) = np.random.default_rng(seed), world[-3:]
    contexts = rng.normal(size=(rows, 5))
    scores = (
        np.tanh(contexts @ rng.normal(size=(5, count)) / 2)
        + 0.5 * rng.normal(size=count)
        + 0.3 * contexts[:, :1]
    )
    pairs = 0.4 * rng.normal(size=(count, count))
    slates, propensities = sample_slates(softmax(0.6 * scores, axis=1), world, rng)
    rewards = sample_rewards(compute_means(world, scores, slates, pairs), world.is_binary, rng)
    modelled = scores + contexts @ rng.normal(size=(5, count)) / 5
    best, fixed = np.argsort(-modelled, 1)[:, :slot_count], np.tile(np.arange(slot_count), (rows, 1))
    truths = {
        name: float(compute_means(world, scores, each, pairs).sum(1).mean())
        for name, each in (("top", best), ("fixed", fixed))
    }
    targets = {"top": best, "fixed": fixed}
    matches = {name: 1.0 * (each == slates) for name, each in targets.items()}
    if world.logger != "ranking":
        policy = softmax(1.5 * modelled, axis=1)
        draws = (sample_slates(policy, world._replace(logger="independent"), rng)[0] for _ in range(30))
        truths["softmax"] = float(
            np.mean([compute_means(world, scores, each, pairs).sum(1).mean() for each in draws])
        )
        targets["softmax"], matches["softmax"] = (
            [pd.DataFrame(policy)] * slot_count,
            np.take_along_axis(policy, slates, 1),
        )

    frames = [
        pd.DataFrame(values).add_prefix(prefix)
        for prefix, values in zip("xspr", (contexts, slates, propensities, rewards), strict=True)
    ]
    roles = dict(zip(("context", "action", "propensity", "reward"), map(list, frames), strict=True))
    return Problem(
        pd.concat(frames, axis=1),
        {**roles, "targets": targets},
        truths,
        lambda: {name: estimate_with_peers(rewards, propensities, each) for name, each in matches.items()},
    )


def estimate_with_peers(
    rewards: np.ndarray, propensities: np.ndarray, matches: np.ndarray
) -> dict[str, float]:
    from estimators.slates.pseudo_inverse import Estimator
    from obp import ope

    pseudo_inverse = Estimator()
    for reward, logged, target in zip(rewards.sum(1), propensities.tolist(), matches.tolist(), strict=True):
        pseudo_inverse.add_example(logged, reward, target)
    estimates, (rows, slot_count) = {"pseudo-inverse": pseudo_inverse.get()}, propensities.shape
    if rewards.shape[1] == 1:
        return estimates
    slots = np.arange(rows).repeat(slot_count), rewards.ravel(), np.tile(np.arange(slot_count), rows)
    for name, method, reduce in (
        ("independent", ope.SelfNormalizedSlateIndependentIPS, np.asarray),
        ("cascade", ope.SelfNormalizedSlateRewardInteractionIPS, lambda values: values.cumprod(1)),
    ):
        estimates[name] = method(slot_count).estimate_policy_value(
            *slots, reduce(propensities).ravel(), reduce(matches).ravel()
        )
    return estimates
