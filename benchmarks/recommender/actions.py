"""Simulated logs with 1,000 or more actions that have features, and obp's MIPS on them."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit, softmax

from benchmarks.recommender.problem import Problem, sample_actions, sample_rewards


class World(NamedTuple):
    """`item_std` and `interaction_std` are effects of an action's identity, which break the assumption."""

    link: str
    is_categorical: bool
    is_binary: bool = False
    item_std: float = 0.0
    interaction_std: float = 0.0
    new_share: float = 0.0
    temperature: float = 1.0
    action_count: int = 1000
    row_count: int = 6000


WORLDS = {
    "tuning": {
        "bilinear": World("bilinear", True),
        "distance, clicks": World("distance", False, is_binary=True),
        "network, new items": World("network", False, new_share=0.2),
        "item effects": World("bilinear", True, is_binary=True, item_std=0.4),
        "item by context": World("bilinear", False, interaction_std=0.4),
        "avoided, clicks": World("bilinear", True, is_binary=True, temperature=-1.0),
        "avoided peak": World("distance", False, temperature=-1.0),
        "uniform, peak": World("distance", True, temperature=1e3),
        "obp": World("obp", True, action_count=400, row_count=4000),
    },
    "report": {
        "obp": World("obp", True),
        "segments, clicks": World("segments", True, is_binary=True, action_count=2000),
        "waves, new items": World("waves", False, new_share=0.3, temperature=0.7),
        "network, clicks": World("network", True, is_binary=True, temperature=-1.0),
        "waves, avoided": World("waves", True, is_binary=True, temperature=-2.0),
        "item effects": World("distance", False, item_std=0.25, row_count=3000),
        "item by context": World("segments", True, interaction_std=0.3),
    },
}


def compute_scores(
    link: str, contexts: np.ndarray, features: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return standardised (rows, actions) scores."""
    users = contexts @ rng.normal(size=(contexts.shape[1], 4)) / contexts.shape[1] ** 0.5
    items = features @ rng.normal(size=(features.shape[1], 5))
    items = (items - items.mean(0)) / items.std(0)
    quality, items = items[:, 0], items[:, 1:]
    if link == "distance":
        scores = np.exp(-((users**2).sum(1)[:, None] - 2 * users @ items.T + (items**2).sum(1)) / 6)
    elif link == "network":
        scores = sum(
            sign * np.maximum(users[:, [index]] + items[:, index], 0)
            for index, sign in enumerate((1, -1, 1, 1))
        )
    elif link == "segments":
        scores = np.sign(users) @ np.tanh(2 * items).T
    elif link == "waves":
        scores = np.sin(users[:, :2]) @ items[:, :2].T + np.cos(users[:, [2]] - items[:, 2])
    else:
        scores = users @ items.T
    scores = (scores - scores.mean()) / scores.std() + 0.5 * quality + 0.5 * users[:, [0]]
    return scores / scores.std()


def build_problem(world: World, seed: int) -> Problem:
    if world.link == "obp":
        return _build_obp_problem(world, seed)
    rng, (count, rows) = np.random.default_rng(seed), world[-2:]
    contexts = rng.normal(size=(rows, 8))
    if world.is_categorical:
        codes = rng.integers(8, size=(count, 3))
        features, table = np.eye(8)[codes].reshape(count, -1), pd.DataFrame(codes).map("level {}".format)
    else:
        features = rng.normal(size=(count, 4))
        codes, table = np.digitize(features, [-0.67, 0, 0.67]), pd.DataFrame(features)
    scores = 0.7 * compute_scores(world.link, contexts, features, rng) + world.item_std * rng.normal(
        size=count
    )
    scores += world.interaction_std * contexts @ rng.normal(size=(8, count)) / 8**0.5
    means = expit(scores - 1.5) if world.is_binary else scores + 2
    is_new = np.arange(count) < world.new_share * count
    logging = softmax((scores + 0.5 * rng.normal(size=count)) / world.temperature - 1e3 * is_new, axis=1)
    actions = sample_actions(logging, rng)
    rewards = sample_rewards(means[np.arange(rows), actions], world.is_binary, rng)
    # The targets' model of the scores has errors of its own.
    modelled = scores + 0.4 * compute_scores("bilinear", contexts, features, rng)
    policies = {
        "greedy": np.eye(count, dtype=np.float32)[modelled.argmax(1)],
        "softmax": softmax(5 * modelled, axis=1),
        "one item": np.eye(count)[[np.argsort(modelled.mean(0) + 100 * is_new)[-10]]].repeat(rows, 0),
    }
    log = {"context": contexts, "action": actions, "reward": rewards, "action_embed": codes[actions]}
    return _assemble_problem(
        log, table, logging, policies, means, np.eye(codes.max() + 1)[codes].transpose(0, 2, 1)
    )


def _build_obp_problem(world: World, seed: int) -> Problem:
    """The simulation of Saito and Joachims (2022). An action's embedding is random, and its features are the mean."""
    from obp.dataset import SyntheticBanditDatasetWithActionEmbeds, linear_reward_function

    log = SyntheticBanditDatasetWithActionEmbeds(
        n_actions=world.action_count,
        dim_context=10,
        beta=-1.0,
        reward_type="continuous",
        reward_std=2.5,
        n_cat_per_dim=10,
        n_cat_dim=3,
        latent_param_mat_dim=5,
        reward_function=linear_reward_function,
        random_state=seed,
    ).obtain_batch_bandit_feedback(world.row_count)
    means, embeddings = log["expected_reward"], log["p_e_a"]
    policies = {
        "greedy": 0.95 * np.eye(world.action_count)[means.argmax(1)] + 0.05 / world.action_count,
        "softmax": softmax(5 * means / means.std(), axis=1),
    }
    table = pd.DataFrame(embeddings.reshape(world.action_count, -1))
    return _assemble_problem(log, table, log["pi_b"][..., 0], policies, means, embeddings)


def _assemble_problem(
    log: dict,
    table: pd.DataFrame,
    logging: np.ndarray,
    policies: dict,
    means: np.ndarray,
    embeddings: np.ndarray,
) -> Problem:
    def estimate_with_obp() -> dict[str, dict[str, float]]:
        """MIPS is given the logger's probability of every action, which opecast is not."""
        from obp.ope import (
            MarginalizedInverseProbabilityWeighting,
            SelfNormalizedMarginalizedInverseProbabilityWeighting,
        )

        methods = {
            "MIPS": MarginalizedInverseProbabilityWeighting(len(table)),
            "MIPS with SLOPE": MarginalizedInverseProbabilityWeighting(
                len(table), embedding_selection_method="greedy"
            ),
            "self-normalised MIPS": SelfNormalizedMarginalizedInverseProbabilityWeighting(len(table)),
        }
        arguments = {key: log[key] for key in ("context", "reward", "action", "action_embed")}
        arguments |= {"pi_b": logging[..., None], "p_e_a": embeddings}
        return {
            name: {
                key: method.estimate_policy_value(action_dist=policy[..., None].astype(float), **arguments)
                for key, method in methods.items()
            }
            for name, policy in policies.items()
        }

    actions, rng = log["action"], np.random.default_rng(0)
    frame = pd.DataFrame(log["context"]).add_prefix("x")
    frame = frame.assign(
        item=actions, reward=log["reward"], propensity=logging[np.arange(len(actions)), actions]
    )
    arguments = {
        "context": ["x*"],
        "action": "item",
        "reward": "reward",
        "propensity": "propensity",
        "action_features": table.add_prefix("feature").assign(item=np.arange(len(table))),
        # opecast gets one draw from the target in each row, which keeps the benchmark fast.
        "targets": {name: sample_actions(policy, rng) for name, policy in policies.items()},
    }
    truths = {
        name: float(np.einsum("ra,ra->", policy, means) / len(means)) for name, policy in policies.items()
    }
    return Problem(frame, arguments, truths, estimate_with_obp)
