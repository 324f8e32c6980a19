"""Tests of dependence between columns that need no fitted model."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import fdtrc, ndtr

from opecast.data.bandit.log import BanditLog

MAX_LEVELS = 8
QUANTILE_COUNT = 32
MAX_QUANTILE_ROWS = 10_000


def encode_column(cells: pd.Series | np.ndarray) -> np.ndarray:
    """Return centred (contrasts, rows) scores: a category's commonest levels, or a number's rank and missing flag."""
    if isinstance(cells.dtype, pd.CategoricalDtype):
        codes = pd.Categorical(cells).codes.astype(np.int64) + 1
        counts = np.bincount(codes)
        level_count = min(np.count_nonzero(counts) - (np.count_nonzero(counts) == 2), MAX_LEVELS)
        scores = (codes == np.argsort(-counts, kind="stable")[:level_count, None]).astype(float)
    else:
        values = np.asarray(cells, float)
        missing = np.isnan(values)
        known = values[~missing]
        sample = np.sort(known[:: len(known) // MAX_QUANTILE_ROWS + 1])
        edges = sample[:: len(sample) // QUANTILE_COUNT + 1]
        # Counting the edges below a value and those up to it gives a repeated value its middle rank.
        ranks = (
            np.searchsorted(np.sort([*edges, *np.nextafter(edges, np.inf)]), values, "right") / QUANTILE_COUNT
        )
        scores = np.stack([np.where(missing, ranks[~missing].sum() / max(len(known), 1), ranks), missing])
    scores = scores[np.ptp(scores, axis=1) > 1e-9]
    return scores - scores.mean(1, keepdims=True)


def encode_actions(log: BanditLog) -> np.ndarray:
    return encode_column(log.actions if log.labels is None else pd.Series(log.actions, dtype="category"))


def encode_rewards(log: BanditLog) -> np.ndarray:
    """Return the rewards' ranks without the actions' main effects."""
    return remove_projection(encode_column(log.rewards), encode_actions(log))


def remove_projection(values: np.ndarray, regressors: np.ndarray) -> np.ndarray:
    """Return the least-squares residuals of (..., rows) `values` on (columns, rows) `regressors`."""
    return (
        values
        - values
        @ regressors.T
        @ np.linalg.pinv(regressors @ regressors.T, 1e-10, hermitian=True)
        @ regressors
    )


def compute_sum_variance(scores: np.ndarray, cluster_ids: np.ndarray | None) -> float:
    """Estimate the variance of the sum of `scores` under the null hypothesis that their mean is 0."""
    return float(np.square(scores if cluster_ids is None else np.bincount(cluster_ids, scores)).sum())


def compute_dependence_p_value(left: np.ndarray, right: np.ndarray, cluster_ids: np.ndarray | None) -> float:
    """Test whether any row of `left` is correlated with any row of `right`, with Bonferroni's correction.

    Both are centred (contrasts, rows) scores. The variance is the larger of the permutation variance, which holds
    for rare values, and the cluster-robust one.
    """
    if not len(left) or not len(right):
        return 1.0
    sums = np.abs(left @ right.T)
    variances = np.outer(np.square(left).sum(1), np.square(right).sum(1)) / left.shape[1] + 1e-300
    first, second = np.unravel_index(np.argmax(sums / np.sqrt(variances)), sums.shape)
    variance = max(variances[first, second], compute_sum_variance(left[first] * right[second], cluster_ids))
    return min(1.0, 2 * sums.size * float(ndtr(-sums[first, second] / np.sqrt(variance))))


class GroupEffect(NamedTuple):
    """A test of equal group means. `correlation` is the intraclass correlation."""

    p_value: float
    correlation: float


def estimate_group_effect(scores: np.ndarray, groups: np.ndarray, adjacent: bool = False) -> GroupEffect:
    """One-way analysis of variance that allows unequal variances (Brown and Forsythe 1974). Singletons are omitted.

    With `adjacent`, each group is compared with the next one and not with the grand mean (von Neumann 1941), so that
    a smooth trend in the groups' order has no effect.

    >>> scores, groups = np.array([0.0, 1, 10, 11, 20, 21]), np.array([0, 0, 1, 1, 2, 2])
    >>> round(estimate_group_effect(scores, groups).correlation, 3)
    0.995
    """
    sizes, sums, squares = (np.bincount(groups, values) for values in (None, scores, scores**2))
    sizes, sums, squares = (values[sizes > 1] for values in (sizes, sums, squares))
    if len(sizes) < 3 or not squares.any():
        return GroupEffect(1.0, 0.0)
    means = sums / sizes
    variances = np.maximum(squares - sums * means, 1e-12 * squares.mean()) / (sizes - 1)
    if adjacent:
        weights = sizes[1:] * sizes[:-1] / (sizes[1:] + sizes[:-1])
        between = weights @ np.diff(means) ** 2
        loadings = (np.append(weights, 0) + np.append(0, weights)) / sizes
    else:
        between = sizes @ (means - sums.sum() / sizes.sum()) ** 2
        loadings = 1 - sizes / sizes.sum()
    terms = loadings * variances
    within = terms.sum()
    # Satterthwaite's degrees of freedom. Overlapping differences are correlated, which removes a third of them.
    numerator_freedom = max(within**2 / np.square(terms).sum() - 1, 1) * (2 / 3 if adjacent else 1)
    p_value = fdtrc(numerator_freedom, within**2 / (terms**2 / (sizes - 1)).sum(), between / within)
    group_variance = max(between - within, 0.0) / (loadings @ sizes)
    return GroupEffect(float(p_value), float(group_variance / (group_variance + within / loadings.sum())))
