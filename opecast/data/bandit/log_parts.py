"""Selecting rows of a bandit log, and giving several logs the same action codes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from opecast.data.bandit.log import BanditLog, Target
from opecast.data.bandit.tables import Pool
from opecast.data.tables.labels import match_labels, merge_labels

_ROW_FIELDS = (
    *("features", "actions", "rewards", "propensities", "candidates", "row_names"),
    *("auxiliary", "cluster_codes", "times", "model_context", "sample_weights", "observed", "segments"),
    *("observation_probabilities", "loggers", "logger_propensities", "available"),
)


def take_rows(log: BanditLog, rows: np.ndarray, name: str) -> BanditLog:
    """The log of some `rows`, given by position. It keeps every action's label, logged there or not."""

    def take(values: Any) -> Any:
        if isinstance(values, pd.DataFrame | pd.Series):
            return values.iloc[rows].reset_index(drop=True) if len(values) else values
        return None if values is None else values[rows]

    targets = {
        key: Target(take(target.actions), take(target.mass), take(target.at_logged))
        for key, target in log.targets.items()
    }
    values = {key: take(getattr(log, key)) for key in _ROW_FIELDS}
    if log.observed is not None and values["observed"].all() and log.observation_probabilities is None:
        values["observed"] = None
    return replace(log, name=name, targets=targets, **values)


def share_labels(logs: Sequence[BanditLog]) -> list[BanditLog]:
    """Return the logs with one list of actions, so that an action has the same code in all."""
    if logs[0].labels is None:
        return list(logs)
    labels = tuple(merge_labels(log.labels or () for log in logs))
    codes = [match_labels(labels, log.labels or ()) for log in logs]
    features = None
    if logs[0].action_features is not None:
        first_rows = np.unique(np.concatenate(codes), return_index=True)[1]
        features = pd.concat([log.action_features for log in logs]).iloc[first_rows]
    return [
        replace(
            log,
            labels=labels,
            actions=recode[log.actions],
            targets={
                name: replace(target, actions=recode[target.actions]) for name, target in log.targets.items()
            },
            action_features=features,
            objective=replace(
                log.objective,
                costs={
                    labels[recode[(log.labels or ()).index(name)]]: cost
                    for name, cost in log.objective.costs.items()
                },
            ),
        )
        for log, recode in zip(logs, codes, strict=True)
    ]


def sample_contexts(log: BanditLog, max_count: int, seed: int) -> Pool:
    """Sample at most `max_count` of the log's contexts, with what each target does in them."""
    rng, weights = np.random.default_rng(seed), log.sample_weights
    if weights is None:
        rows = rng.permutation(len(log))[:max_count]
    else:
        rows = rng.choice(len(log), min(max_count, len(log)), p=weights / weights.sum())
    part = take_rows(log, np.sort(rows), log.name)
    return Pool(part.features, part.targets, part.features.index)
