"""A small model of the logger: which action it prefers in a context, and which actions it never takes there."""

import math
from typing import NamedTuple

import numpy as np
from sklearn.linear_model import Ridge
from sklearn.tree import DecisionTreeClassifier

from opecast.estimation.bandit.checks.support import MAX_CHANCE

MAX_LEAVES, MIN_LEAF_ROWS, MAX_PROJECTIONS = 32, 20, 10
MAX_CELLS = 2_000_000
# An action is unsupported in a leaf that has it in less than this share of the rows, and far too rarely for chance.
MIN_SHARE = 0.005


class LoggerModel(NamedTuple):
    """A classification tree on the context and on its (columns, projections) `projections`.

    Attributes:
        columns, thresholds: Each node's test, `input > threshold`.
        children: (nodes, 2) The next node if the test is false or true. A leaf is its own child.
        probabilities: (nodes, actions) The logger's probabilities.
        is_supported: (nodes, actions) Whether the log is evidence about the action.
    """

    projections: np.ndarray
    columns: np.ndarray
    thresholds: np.ndarray
    children: np.ndarray
    probabilities: np.ndarray
    is_supported: np.ndarray

    def find_leaves(self, contexts: np.ndarray) -> np.ndarray:
        inputs, nodes = np.hstack([contexts, contexts @ self.projections]), np.zeros(len(contexts), np.int64)
        for _ in range(len(self.children) // 2):
            is_above = inputs[np.arange(len(nodes)), self.columns[nodes]] > self.thresholds[nodes]
            nodes = self.children[nodes, is_above.astype(np.int64)]
        return nodes

    def adjust_scores(
        self, scores: np.ndarray, contexts: np.ndarray, margin: float, penalty: float
    ) -> np.ndarray:
        """Add `margin` times the logger's probabilities, and put unsupported actions `penalty` below the others."""
        leaves = self.find_leaves(contexts)
        scores, is_supported = scores + margin * self.probabilities[leaves], self.is_supported[leaves]
        return np.where(is_supported, scores, scores.min(1, keepdims=True) - penalty)


def _fit_projections(contexts: np.ndarray, indicators: np.ndarray) -> np.ndarray:
    """Return directions in which a few splits can follow a logger that weighs many columns, if it clearly does."""
    (row_count, column_count), action_count = contexts.shape, indicators.shape[1]
    if column_count and action_count <= MAX_PROJECTIONS:
        ridge = Ridge(10.0).fit(contexts, indicators)
        if ridge.score(contexts, indicators) * row_count > 2 * column_count + 10:
            return ridge.coef_.T.astype(np.float32)
    return np.zeros((column_count, 1), np.float32)


def fit_logger_model(
    contexts: np.ndarray, indicators: np.ndarray, weights: np.ndarray, seed: int
) -> LoggerModel:
    """Fit the (rows, actions) `indicators` of the logged actions, which are all False for an omitted action."""
    action_count = indicators.shape[1]
    rows = np.random.default_rng(seed).permutation(len(contexts))
    rows = rows[: max(MAX_CELLS // (contexts.shape[1] + 1), 2000)]
    sample = contexts[rows]
    labels = np.where(indicators[rows].any(1), indicators[rows].argmax(1), action_count)
    projections = _fit_projections(sample, indicators[rows].astype(np.float32))
    # A split's G statistic must exceed what the search gives by chance.
    min_statistic = 15 + 2 * action_count
    tree = DecisionTreeClassifier(
        criterion="entropy",
        max_leaf_nodes=MAX_LEAVES,
        min_samples_leaf=MIN_LEAF_ROWS,
        min_impurity_decrease=min_statistic / (2 * math.log(2) * len(rows)),
        random_state=0,
    )
    nodes = tree.fit(np.hstack([sample, sample @ projections]), labels).tree_
    children = np.column_stack([nodes.children_left, nodes.children_right])
    children = np.where(children < 0, np.arange(len(children))[:, None], children)
    empty = np.empty(0)
    model = LoggerModel(projections, nodes.feature.clip(0), nodes.threshold.round(4), children, empty, empty)

    leaves, rates = model.find_leaves(contexts), indicators.mean(0)
    sizes = np.bincount(leaves, minlength=len(children))[:, None]
    counts = np.column_stack([np.bincount(leaves, column, len(children)) for column in indicators.T])
    is_absent = counts < sizes * np.minimum(MIN_SHARE, rates / 20)
    is_unsupported = is_absent & (sizes * np.log1p(-rates.clip(max=0.9)) < math.log(MAX_CHANCE))
    totals = rates + np.column_stack(
        [np.bincount(leaves, weights * column, len(children)) for column in indicators.T]
    )
    return model._replace(probabilities=totals / totals.sum(1, keepdims=True), is_supported=~is_unsupported)
