"""The cross-fitting split: the rows in each fold, and the ensemble members that never train on it."""

from typing import NamedTuple

import numpy as np

from opecast.utilities.errors import InputError
from opecast.utilities.fingerprint import derive_seed

FOLD_COUNT = 5


class FoldSplit(NamedTuple):
    """Fold k holds the row indices `order[edges[k] : edges[k + 1]]`."""

    order: np.ndarray
    edges: list[int]

    def get_rows(self, fold: int) -> np.ndarray:
        return self.order[self.edges[fold] : self.edges[fold + 1]]


def split_rows(row_count: int, seed: int) -> FoldSplit:
    order = np.random.default_rng(derive_seed(seed, "folds")).permutation(row_count)
    return FoldSplit(order, [row_count * fold // FOLD_COUNT for fold in range(FOLD_COUNT + 1)])


def split_members(member_count: int) -> list[slice]:
    """For each fold, the members that predict its rows."""
    size, remainder = divmod(member_count, FOLD_COUNT)
    if remainder or size < 1:
        raise InputError(f"members must be a multiple of the {FOLD_COUNT} folds; got members={member_count}.")
    return [slice(fold * size, (fold + 1) * size) for fold in range(FOLD_COUNT)]


def split_clusters(cluster_ids: np.ndarray, seed: int) -> FoldSplit:
    """Assign whole clusters to folds. A cluster is split only if it would otherwise nearly empty a fold."""
    ranks = np.random.default_rng(derive_seed(seed, "folds")).permutation(cluster_ids.max() + 1)[cluster_ids]
    boundaries = np.append(0, np.bincount(ranks).cumsum())
    equal = np.arange(FOLD_COUNT + 1) * len(ranks) // FOLD_COUNT
    nearest = boundaries[np.abs(boundaries - equal[:, None]).argmin(1)]
    edges = np.where(np.abs(nearest - equal) < 0.45 * len(ranks) / FOLD_COUNT, nearest, equal)
    return FoldSplit(np.argsort(ranks, kind="stable"), edges.tolist())
