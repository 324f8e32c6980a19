"""Contexts and actions as low-dimensional vectors, and the actions about which their features say nothing."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist
from sklearn.preprocessing import normalize

from opecast.data.bandit.log import BanditLog
from opecast.data.tables.encoding import FeatureEncoder
from opecast.estimation.bandit.checks.support import find_support_gaps, mark_unlogged_actions

MAX_COMPONENT_ROWS = 20_000
LANDMARK_COUNT = 128
# An action is outside the logged ones' features if its leverage is this many times their largest.
MAX_LEVERAGE_RATIO = 2.0
MAX_GROUPINGS, MAX_GROUPS = 4, 50


class Components(NamedTuple):
    """Principal components with unit variance, and the `shares` of a prior's variance that they get."""

    values: np.ndarray
    shares: np.ndarray


def encode_features(features: pd.DataFrame) -> np.ndarray:
    step = len(features) // MAX_COMPONENT_ROWS + 1
    return FeatureEncoder.fit([features.iloc[::step]]).transform(features)


def compute_components(values: np.ndarray, max_count: int) -> Components:
    """Return the leading principal components of (rows, columns) `values`."""
    sample = values[:: len(values) // MAX_COMPONENT_ROWS + 1].astype(float)
    centre = sample.mean(0)
    variances, axes = np.linalg.eigh((sample - centre).T @ (sample - centre) / len(sample))
    kept = np.flatnonzero(variances > 1e-4 * variances.max(initial=1e-8))[::-1][:max_count]
    scales = np.sqrt(variances[kept])
    projection = axes[:, kept] / scales
    return Components(values @ projection - centre @ projection, scales / scales.sum())


def compute_kernel_features(values: np.ndarray) -> np.ndarray:
    """Return rows whose inner products approximate a Gaussian kernel on `values` (Williams and Seeger 2001)."""
    landmarks = values[np.random.default_rng(0).permutation(len(values))[:LANDMARK_COUNT]]
    width = max(float(values.var(0).sum()), 1e-12)
    variances, axes = np.linalg.eigh(np.exp(-cdist(landmarks, landmarks, "sqeuclidean") / width))
    kept = variances > 1e-6 * variances.max()
    features = np.exp(-cdist(values, landmarks, "sqeuclidean") / width) @ (
        axes[:, kept] / np.sqrt(variances[kept])
    )
    return features - features.mean(0)


def compute_proximity(
    embedding: np.ndarray, centres: np.ndarray, logged: np.ndarray, actions: np.ndarray, mass: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the squared positive cosine with each row's centre, of the `logged` action and of the target's.

    Only the target's nearest actions have it, and a smooth model misses a peak of the reward there. The target's
    action is one draw from its (rows, slots) `actions` and `mass`, so that the cost does not grow with the slots.
    """
    directions, centres = normalize(embedding), normalize(centres)
    totals = mass.cumsum(1)
    slots = (totals < np.random.default_rng(0).random((len(mass), 1)) * totals[:, -1:]).sum(1)
    at_logged, at_target = (
        np.einsum("rd,rd->r", directions[codes], centres).clip(0) ** 2
        for codes in (logged, actions[np.arange(len(mass)), slots])
    )
    return at_logged, at_target * totals[:, -1]


def mark_novel_actions(values: np.ndarray, is_logged: np.ndarray) -> np.ndarray:
    """Return a mask of the actions whose features are unlike every logged action's, such as a new category.

    >>> values = np.array([[0.0, 0], [1, 0], [2, 0], [1.5, 0], [9, 0], [1, 1]])
    >>> mark_novel_actions(values, np.arange(6) < 3).tolist()
    [False, False, False, False, True, True]
    """
    centred = values.astype(float) - values[is_logged].mean(0, dtype=float)
    gram = centred[is_logged].T @ centred[is_logged]
    leverages = np.sum(centred @ np.linalg.inv(gram + 1e-3 * np.eye(len(gram))) * centred, 1)
    # A logged action's leverage is computed as if it were left out, like a new one's.
    largest = min(leverages[is_logged].max(), 0.9)
    return leverages > MAX_LEVERAGE_RATIO * largest / (1 - largest)


def mark_unlogged_groups(log: BanditLog) -> dict[str, np.ndarray]:
    """Return each target's (rows, slots) mask of actions whose kind the logger never took in such contexts."""
    masks = {name: np.zeros(target.actions.shape, bool) for name, target in log.targets.items()}
    for groups in _list_groupings(log):
        grouped = replace(
            log,
            actions=groups[log.actions],
            labels=tuple(map(str, range(groups.max() + 1))),
            targets={name: replace(each, actions=groups[each.actions]) for name, each in log.targets.items()},
            propensities=None,
        )
        gaps = find_support_gaps(grouped)
        for name, target in grouped.targets.items() if gaps else ():
            masks[name] |= mark_unlogged_actions(target.actions, grouped, gaps)
    return masks


def _list_groupings(log: BanditLog) -> Iterator[np.ndarray]:
    """Yield each action's level of a categorical feature, or its quartile of a numeric one."""
    assert log.action_features is not None
    columns = sorted((cells for _, cells in log.action_features.items()), key=lambda cells: cells.nunique())
    for cells in [cells for cells in columns if cells.nunique() > 1][:MAX_GROUPINGS]:
        if cells.nunique() <= MAX_GROUPS:
            yield pd.factorize(cells, use_na_sentinel=False)[0]
        elif cells.dtype == float:
            yield np.digitize(cells, cells.quantile([0.25, 0.5, 0.75]))
