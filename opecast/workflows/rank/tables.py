"""Reading a table of episodes, and its policies, for `rank`."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from opecast.data.bandit.columns import Columns
from opecast.data.bandit.log import BanditLog, Target, build_array_error
from opecast.data.bandit.targets import build_deterministic_target, build_stochastic_target
from opecast.data.episodes import EpisodeLog, read_episode_log
from opecast.data.ranking.task import compute_action_probabilities
from opecast.data.sequential.trajectories import Trajectories
from opecast.policies.protocol import Policy
from opecast.policies.sources import READERS, find_policies
from opecast.utilities.errors import InputError

# Integer action ids below this multiple of their count are a policy's output indices, logged or not.
MAX_ID_RATIO = 4


class EpisodeTable(NamedTuple):
    episodes: EpisodeLog  # every policy is one of its targets
    trajectories: Trajectories | None  # None unless every policy can act on any state
    policies: dict[str, Policy]

    @property
    def names(self) -> list[str]:
        return list(self.episodes.decisions.targets)


def read_episode_table(source: Any, columns: Columns, policies: Any) -> EpisodeTable:
    """A policy file or a function of a tensor reads the context's columns in order. Any other is a target."""
    named = (
        dict(policies)
        if isinstance(policies, Mapping)
        else {}
        if policies is None
        else find_policies(policies)
    )
    if repeated := named.keys() & columns.targets.keys():
        raise InputError(f"{min(repeated)!r} names both a policy and a target.")
    if not named and not columns.targets:
        raise InputError(
            "No policies were given. Name policy files, or use --target, --target-probs or --always."
        )
    targets = dict(columns.targets) | {
        name: each for name, each in named.items() if not _may_take_vectors(each)
    }
    episodes = read_episode_log(source, replace(columns, targets=targets))
    loaded: dict[str, Policy] = {}
    labels: tuple[str, ...] = ()
    log, target_count = None, len(targets)
    for name in (name for name in named if name not in targets):
        try:
            log, labels = (log, labels) if log else _convert_to_trajectories(episodes)
            loaded |= log.load_policies({name: named[name]})
        except InputError:
            if not callable(named[name]) or isinstance(named[name], torch.nn.Module):
                raise
            targets[name] = named[name]
    if len(targets) > target_count:
        episodes = read_episode_log(source, replace(columns, targets=targets))
    decisions = episodes.decisions
    if decisions.labels:
        decisions = replace(decisions, labels=tuple(dict.fromkeys([*decisions.labels, *labels])))
    own = {
        name: _evaluate_policy(name, policy, log, labels, decisions) for name, policy in loaded.items() if log
    }
    episodes = replace(episodes, decisions=replace(decisions, targets={**own, **decisions.targets}))
    return EpisodeTable(episodes, None if targets else log, loaded)


def _may_take_vectors(policy: Any) -> bool:
    if isinstance(policy, str):
        return policy.lower().endswith(tuple(READERS))
    is_live_agent = hasattr(policy, "observation_space")
    return isinstance(policy, os.PathLike | Policy) or callable(policy) or is_live_agent


def _convert_to_trajectories(episodes: EpisodeLog) -> tuple[Trajectories, tuple[str, ...]]:
    """Return the log as arrays, and the action label of each one-hot column."""
    decisions, ids = episodes.decisions, None
    for name, cells in decisions.features.items():
        if cells.dtype == "category" or cells.isna().any():
            raise InputError(
                f"{decisions.name}, column {name!r}: it holds categories or missing values, and a policy file reads "
                "numbers. Encode it as the policy expects, or give the policy's actions with --target."
            )
    if decisions.features.columns.empty:
        raise InputError("Name the columns that the policies read, in their order, with --context.")
    labels = tuple(decisions.class_order or decisions.labels or ())
    if labels and all(re.fullmatch(r"-?\d+", label) and str(int(label)) == label for label in labels):
        numbers = sorted(map(int, labels))
        is_index = numbers[0] == 0 and numbers[-1] < MAX_ID_RATIO * len(numbers)
        ids = None if is_index else np.array(numbers)[:, None]
        labels = tuple(map(str, range(numbers[-1] + 1) if is_index else numbers))
    if decisions.labels:
        actions = (np.array(decisions.labels)[:, None] == np.array(labels))[decisions.actions]
    else:
        actions = decisions.actions[:, None]
    observations, has_next = decisions.features.to_numpy(np.float32, copy=True), ~episodes.is_last
    log = Trajectories(
        np.ascontiguousarray(observations),
        actions.astype(np.float32),
        decisions.rewards.astype(np.float32),
        np.ascontiguousarray(observations[np.arange(len(observations)) + has_next]),
        has_next,
        episodes.is_terminal.copy(),
        episodes.steps == 0,
        None if decisions.propensities is None else np.log(decisions.propensities).astype(np.float32),
        discrete=bool(labels),
        name=decisions.name,
        notes=episodes.notes,
        action_labels=ids,
    )
    return log, labels


@torch.no_grad()
def _evaluate_policy(
    name: str, policy: Policy, log: Trajectories, labels: tuple[str, ...], decisions: BanditLog
) -> Target:
    observations, generator = torch.from_numpy(log.observations), torch.Generator().manual_seed(0)
    if not decisions.labels:
        actions = (
            policy.act(observations, torch.randn(len(log), 1, generator=generator))[:, 0].double().numpy()
        )
        if not np.isfinite(actions).all():
            raise InputError(f"Policy {name!r}: it returns NaN or infinity on logged states.")
        return build_deterministic_target(actions, None)
    probabilities = compute_action_probabilities(policy, observations, generator).numpy()
    codes = np.array([decisions.labels.index(label) for label in labels])
    return build_stochastic_target(
        probabilities.__getitem__, len(log), codes, decisions.actions, name, build_array_error("policy")
    )
