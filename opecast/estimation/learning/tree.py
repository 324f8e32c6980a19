"""A shallow decision tree on the user's own columns, with the highest total of each row's score for its action.

The search is exhaustive over two levels (Zhou, Athey and Wager 2023). A deeper tree looks two levels ahead.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from opecast.data.bandit.subgroup_rules import Condition
from opecast.data.tables.encoding import MAX_ONE_HOT_LEVELS, MIN_GROUP_ROWS
from opecast.data.tables.labels import match_labels

MAX_CONDITIONS, MAX_CUTS_PER_COLUMN = 400, 39
MAX_SEARCHED_ACTIONS = 8
# A split must add this share of what the best action for each row adds to the best single action.
MIN_GAIN_SHARE = 0.01


class Leaf(NamedTuple):
    """Each action's mean score in the rows where every condition has the stated truth value."""

    path: list[tuple[Condition, bool]]
    scores: np.ndarray

    def compute_mask(self, features: pd.DataFrame) -> np.ndarray:
        mask = np.ones(len(features), bool)
        for condition, is_met in self.path:
            cells = features[condition.column].values
            if isinstance(cells, pd.Categorical) and condition.operator == "=":
                code = match_labels(cells.categories, [condition.value])[0]
                mask &= ((cells.codes == code) & (code >= 0)) == is_met
            else:
                mask &= condition.match_values(cells) == is_met
        return mask


def predict_tree_scores(leaves: Sequence[Leaf], features: pd.DataFrame) -> np.ndarray:
    scores = np.empty((len(features), len(leaves[0].scores)))
    for leaf in leaves:
        scores[leaf.compute_mask(features)] = leaf.scores
    return scores


class TreeSearch:
    """Fits trees to scores on the rows of `features`, which have the sampling `weights`."""

    def __init__(self, features: pd.DataFrame, weights: np.ndarray) -> None:
        cut_count = int(np.clip(MAX_CONDITIONS // max(features.shape[1], 1), 9, MAX_CUTS_PER_COLUMN))
        self.weights, self.conditions, masks = weights, [], []
        for column, series in features.items():
            cells = series.values.copy()
            for condition in _list_conditions(str(column), cells, cut_count):
                mask = condition.match_values(cells)
                # A rarer level or range could single out a person.
                if MIN_GROUP_ROWS <= mask.sum() <= len(mask) - MIN_GROUP_ROWS:
                    self.conditions.append(condition)
                    masks.append(mask)
        self.masks = np.array(masks, bool).reshape(len(masks), len(features))

    def fit(self, scores: np.ndarray, depth: int, offsets: np.ndarray | float = 0.0) -> list[Leaf]:
        """Return the leaves for (rows, actions) `scores`. `offsets` are added to them while splits are chosen."""
        utilities = (scores + offsets) * self.weights[:, None]
        best_single = utilities.sum(0).argmax()
        utilities = utilities - utilities[:, best_single, None]
        gains = np.bincount(utilities.argmax(1), utilities.max(1), utilities.shape[1])
        actions = np.argsort(-gains)[: min(np.count_nonzero(gains), MAX_SEARCHED_ACTIONS - 1)]
        relative = (utilities[:, actions] / (gains.sum() or 1)).astype(np.float32)

        def grow_leaves(rows: np.ndarray, path: list, depth: int) -> Iterator[Leaf]:
            index = (
                _select_split(self.masks[:, rows], relative[rows], depth) if depth and actions.size else None
            )
            if index is None:
                yield Leaf(path, np.average(scores[rows], 0, self.weights[rows] + 1e-12))
                return
            for is_met in (True, False):
                branch = [*path, (self.conditions[index], is_met)]
                yield from grow_leaves(rows[self.masks[index, rows] == is_met], branch, depth - 1)

        return list(grow_leaves(np.arange(len(scores)), [], depth))


def _select_split(masks: np.ndarray, utilities: np.ndarray, depth: int) -> int | None:
    """Return the best mask's index, or None for a leaf. One more action, of utility 0, is implied."""

    def compute_best(sums: np.ndarray) -> np.ndarray:
        return sums.max(0).clip(0)

    counts = masks.sum(1)
    indices = np.flatnonzero((counts > 0) & (counts < masks.shape[1]))
    if not len(indices):
        return None
    matrix, total = masks[indices].astype(np.float32), utilities.sum(0)[:, None]
    if len(indices) > MAX_CONDITIONS:
        deviations = np.square(matrix @ (utilities - utilities.mean(0))).sum(1)
        kept = np.argsort(-deviations / (counts * (masks.shape[1] - counts))[indices])[:MAX_CONDITIONS]
        indices, matrix = indices[kept], matrix[kept]
    inside = (matrix @ utilities).T
    sides = [compute_best(inside), compute_best(total - inside)]
    if depth > 1:
        both = np.stack([(matrix * column) @ matrix.T for column in utilities.T])
        for index, (whole, part) in enumerate([(inside, both), (total - inside, inside[:, None] - both)]):
            split = (compute_best(part) + compute_best(whole[..., None] - part)).max(1)
            sides[index] = np.maximum(sides[index], split - MIN_GAIN_SHARE)
    values = sides[0] + sides[1] - MIN_GAIN_SHARE
    return int(indices[values.argmax()]) if values.max() > compute_best(total)[0] else None


def _list_conditions(column: str, cells: np.ndarray | pd.Categorical, cut_count: int) -> list[Condition]:
    is_missing = pd.isna(cells)
    conditions = [Condition(column, "is missing")] * bool(is_missing.any())
    if isinstance(cells, pd.Categorical):
        # The levels of a larger column may be identifiers, and a tree shows its labels.
        levels = cells.categories if len(cells.categories) <= MAX_ONE_HOT_LEVELS else []
        return [*conditions, *(Condition(column, "=", level) for level in levels)]
    ordered = np.sort(cells[~is_missing])
    ranks = (np.arange(1, cut_count + 1) / (cut_count + 1) * len(ordered)).astype(int)[: len(ordered)]
    levels = np.unique(ordered)
    if len(levels) < 2:
        return conditions
    lower = np.searchsorted(levels, ordered[ranks]).clip(max=len(levels) - 2)
    lower = np.arange(len(levels) - 1) if len(levels) <= cut_count else np.unique(lower)
    # A cut may move by a quarter of the distance between cuts to become a round number.
    slack = len(levels) // (4 * cut_count)
    bounds = levels[(lower - slack).clip(0)], levels[(lower + 1 + slack).clip(max=len(levels) - 1)]
    cuts = sorted(set(map(find_round_number, *bounds)))
    # A missing value fails either comparison, so the two differ in its branch.
    signs = (">", "<=") if is_missing.any() else (">",)
    return [*conditions, *(Condition(column, sign, cut) for cut in cuts for sign in signs)]


def find_round_number(low: float, high: float) -> float:
    """Return a number with the fewest digits in [low, high).

    >>> find_round_number(41.3, 47.9), find_round_number(0.0, 1.0), find_round_number(0.187, 0.23)
    (42.0, 0.0, 0.2)
    """
    digits = -int(np.ceil(np.log10(high - low)))
    while not low <= (cut := round(float(np.ceil(low * 10.0**digits)) / 10.0**digits, digits)) < high:
        if (digits := digits + 1) > 15 - np.log10(high - low):
            return float(low)
    return cut + 0.0
