"""A categorical column with any number of levels, as a few means per level."""

from typing import NamedTuple

import numpy as np

# A column of means is kept if its between-level variance is this many standard errors above zero.
MIN_Z_SCORE = 3.0
# If actions vary less than this within levels, the levels were the units of assignment.
MAX_ACTION_CORRELATION = 0.95
MAX_REGRESSION_ROWS, MAX_REGRESSION_COLUMNS = 20_000, 400


class Responses(NamedTuple):
    """Centred per-row values whose means describe a level.

    Attributes:
        values: (rows, responses). The first `outcome_count` depend on the reward, and the others on the action.
        folds: Each row's fold. Only encoding the training rows needs it.
    """

    values: np.ndarray
    outcome_count: int
    folds: np.ndarray | None = None


class Statistic(NamedTuple):
    """A level's mean of one response, sum / (count + prior_count), divided by `scale`."""

    response: int
    prior_count: float
    scale: float


def estimate_variance_components(codes: np.ndarray, values: np.ndarray) -> tuple[float, float, float]:
    """One-way random-effects ANOVA: the between-level variance, the within-level variance, and the F test's z.

    >>> estimate_variance_components(np.array([0, 0, 1, 1]), np.array([0.0, 2, 4, 6]))[:2]
    (7.0, 2.0)
    """
    counts = np.bincount(codes)
    level_count, row_count = np.count_nonzero(counts), len(codes)
    if level_count < 2 or row_count - level_count < 2:
        return 0.0, 1.0, 0.0
    values = values - values.mean()
    explained = float((np.bincount(codes, values) ** 2 / counts.clip(1)).sum())
    within = max(float(values @ values) - explained, 1e-12) / (row_count - level_count)
    excess = explained / (level_count - 1) - within
    typical_count = (row_count - counts @ counts / row_count) / (level_count - 1)
    standard_error = within * (2 / (level_count - 1) + 2 / (row_count - level_count)) ** 0.5
    return float(max(excess, 0) / typical_count), float(within), float(excess / standard_error)


def compute_residuals(values: np.ndarray, covariates: np.ndarray) -> np.ndarray:
    """What a ridge regression on `covariates` leaves of `values`."""
    covariates, sample = (
        covariates[:, :MAX_REGRESSION_COLUMNS],
        slice(None, None, -(-len(values) // MAX_REGRESSION_ROWS)),
    )
    design = covariates[sample] - covariates[sample].mean(0, dtype=float)
    coefficients = np.linalg.solve(
        design.T @ design + 10 * np.eye(design.shape[1]), design.T @ values[sample]
    )
    return values - covariates @ coefficients.astype(np.float32)


def select_statistics(codes: np.ndarray, responses: Responses, residuals: np.ndarray) -> list[Statistic]:
    """The responses that differ between levels by more than the other columns and chance explain."""
    statistics: list[Statistic] = []
    for index, (values, residual) in enumerate(zip(responses.values.T, residuals.T, strict=True)):
        is_outcome = index < responses.outcome_count
        # A column that does not affect the reward is no confounder, so its action frequencies are not needed.
        if not (is_outcome or statistics) or estimate_variance_components(codes, residual)[2] < MIN_Z_SCORE:
            continue
        between, within, _ = estimate_variance_components(codes, values)
        if between > 0 and (is_outcome or between < MAX_ACTION_CORRELATION * (between + within)):
            statistics.append(Statistic(index, within / between if is_outcome else 0.0, between**0.5))
    return statistics


def compute_level_means(codes: np.ndarray, responses: Responses, statistics: list[Statistic]) -> np.ndarray:
    """(levels, folds, statistics) means, from the other folds where the response depends on the reward.

    An action frequency includes the row itself. Given it, the actions within a level are exchangeable, so it
    removes confounding by levels of even a few rows (the Mundlak estimator of Arkhangelsky and Imbens).
    """
    folds = np.zeros_like(codes) if responses.folds is None else responses.folds
    shape = codes.max() + 1, folds.max() + 1

    def sum_cells(values: np.ndarray | None, exclude_fold: bool) -> np.ndarray:
        sums = np.bincount(codes * shape[1] + folds, values, shape[0] * shape[1]).reshape(shape)
        return sums.sum(1, keepdims=True) - sums * (exclude_fold and responses.folds is not None)

    means = np.zeros((*shape, len(statistics)), np.float32)
    for index, (response, prior_count, scale) in enumerate(statistics):
        is_outcome = response < responses.outcome_count
        counts, sums = (sum_cells(values, is_outcome) for values in (None, responses.values[:, response]))
        # The action frequency of a single row would be its own action.
        means[..., index] = (counts > 1 - is_outcome) * sums / (counts + prior_count).clip(1) / scale
    return means
