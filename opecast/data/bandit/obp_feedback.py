"""obp's `bandit_feedback` dict and `action_dist` arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from opecast.data.bandit.log import (
    MAX_ACTIONS,
    BanditLog,
    Target,
    build_array_error,
    check_propensities,
    check_rewards,
    require_rows,
)
from opecast.data.bandit.targets import ActionSet, TargetReader, build_stochastic_target
from opecast.data.tables import Table, read_table
from opecast.utilities.errors import InputError

NAME = "bandit_feedback"
build_error = build_array_error(NAME)


def read_bandit_feedback(
    feedback: Mapping[str, Any],
    targets: Mapping[str, Any],
    reward_range: tuple[float, float] | None = None,
    continuous: bool = False,
) -> BanditLog:
    """Each target is an `action_dist` of shape (rows, actions, positions), or any other kind of target.

    The position becomes a context feature, and each row is evaluated at its own position, as in obp.
    """
    if missing := [key for key in ("action", "reward") if feedback.get(key) is None]:
        raise InputError(
            f"{NAME} has no {missing[0]!r}. For a dict of columns, name them with action= and reward=."
        )
    row_count = len(feedback["reward"])
    require_rows(NAME, row_count)
    for key in ("context", "action", "pscore", "position"):
        if feedback.get(key) is not None and len(feedback[key]) != row_count:
            raise InputError(f"{NAME}: {key!r} has {len(feedback[key]):,} rows, and 'reward' {row_count:,}.")
    rewards = np.asarray(feedback["reward"], float).ravel()
    check_rewards(rewards, reward_range, "reward", build_error)
    if continuous:
        actions, action_set, count = (
            read_table({"action": np.ravel(feedback["action"])}, name=NAME).numbers("action"),
            None,
            0,
        )
    else:
        count = int(feedback.get("n_actions") or np.nanmax(feedback["action"]) + 1)
        if count > MAX_ACTIONS:
            raise InputError(f"{NAME} has {count:,} actions; the limit is {MAX_ACTIONS:,}.")
        actions, action_set = (
            _read_indices(feedback["action"], count, "action"),
            ActionSet(map(str, range(count))),
        )
    propensities = None if feedback.get("pscore") is None else np.asarray(feedback["pscore"], float).ravel()
    if propensities is not None:
        check_propensities(propensities, continuous, "pscore", build_error)

    table = _read_array(
        np.empty((row_count, 0)) if feedback.get("context") is None else feedback["context"], "x", NAME
    )
    features = table.features(table.columns)
    positions = np.zeros(row_count, np.int64)
    if feedback.get("position") is not None:
        positions = _read_indices(feedback["position"], row_count, "position")
        features = features.assign(position=pd.Categorical(positions.astype(str)))
    reader = TargetReader(table, table.frame, action_set, None if continuous else actions)
    read = {
        str(name): _read_action_dist(name, np.asarray(spec), actions, positions, count)
        if np.ndim(spec) == 3
        else reader.read(name, spec)
        for name, spec in targets.items()
    }
    return BanditLog(
        name=NAME,
        features=features,
        actions=actions,
        rewards=rewards,
        labels=tuple(action_set.labels) if action_set else None,
        targets=read,
        propensities=propensities,
        declared_range=reward_range,
        action_features=_read_action_context(feedback.get("action_context"), action_set)
        if action_set
        else None,
        target_specs={str(name): spec for name, spec in targets.items()},
        model_context=table.frame,
    )


def _read_array(values: Any, prefix: str, name: str) -> Table:
    frame = pd.DataFrame(np.asarray(values).reshape(len(values), np.size(values) // len(values)), copy=False)
    return read_table(frame.add_prefix(prefix), name=name)


def _read_indices(values: Any, count: int, key: str) -> np.ndarray:
    array = np.asarray(values).ravel()
    if (is_invalid := ~np.isin(array, np.arange(count))).any():
        hint = ". For quantities, give continuous=True" * (key == "action")
        raise build_error(
            key, is_invalid, f"{array[is_invalid][0]} is not a whole number from 0 to {count - 1}{hint}"
        )
    return array.astype(np.int64)


def _read_action_dist(
    name: str, dist: np.ndarray, actions: np.ndarray, positions: np.ndarray, count: int
) -> Target:
    expected = len(actions), count, int(positions.max()) + 1
    if dist.shape[:2] != expected[:2] or dist.shape[2] < expected[2]:
        raise InputError(
            f"Target {name!r} has shape {dist.shape}; the log needs (rows, actions, positions) = {expected}."
        )

    def get_block(rows: slice) -> np.ndarray:
        return (
            dist[rows, :, 0]
            if dist.shape[2] == 1
            else dist[rows][np.arange(len(dist[rows])), :, positions[rows]]
        )

    return build_stochastic_target(
        get_block, len(actions), np.arange(count), actions, name, build_array_error("action_dist")
    )


def _read_action_context(values: Any, actions: ActionSet) -> pd.DataFrame | None:
    # obp's synthetic data has the identity matrix, which adds nothing to the labels.
    if values is None or np.array_equal(values, np.eye(len(values), dtype=bool)):
        return None
    if len(values) != actions.logged_count:
        raise InputError(
            f"{NAME}: 'action_context' has {len(values)} rows for {actions.logged_count} actions."
        )
    table = _read_array(values, "a", "action_context")
    return table.features(table.columns).reindex(range(len(actions.labels)))
