"""Fixed feature maps and projections of (rows, columns) NumPy arrays, for closed-form regressions."""

import numpy as np

MAX_COVARIANCE_ROWS = 20_000
MAX_QUADRATIC_INPUTS = 12


def standardize(values: np.ndarray) -> np.ndarray:
    """Return float32 columns with mean 0 and variance 1. A constant column becomes 0.

    >>> standardize(np.array([[1.0, 5.0], [3.0, 5.0]])).tolist()
    [[-1.0, 0.0], [1.0, 0.0]]
    """
    scales = np.where(np.ptp(values, axis=0) > 0, values.std(0, dtype=float), np.inf)
    return ((values - values.mean(0, dtype=float)) / scales).astype(np.float32)


def _sample_rows(row_count: int) -> np.ndarray:
    # A fixed stride could coincide with the episodes' length, and select a single step.
    return np.sort(np.random.default_rng(0).permutation(row_count)[:MAX_COVARIANCE_ROWS])


def compute_principal_components(values: np.ndarray, max_count: int) -> np.ndarray:
    """Return the leading centred components that have any variance, not rescaled (Pearson 1901).

    >>> np.abs(compute_principal_components(np.array([[3.0, 4.0], [-3.0, -4.0]]), 2)).round(3).tolist()
    [[5.0], [5.0]]
    """
    sample = values[_sample_rows(len(values))].astype(float)
    mean = sample.mean(0)
    sample -= mean
    variances, axes = np.linalg.eigh(sample.T @ sample / len(sample))
    axes = axes[:, variances > 1e-7 * variances.max(initial=0) + 1e-10][:, ::-1][:, :max_count]
    components = values.astype(np.float32, copy=False) @ axes.astype(np.float32)
    components -= (mean @ axes).astype(np.float32)
    return components


def remove_linear_fit(values: np.ndarray, regressors: np.ndarray) -> np.ndarray:
    """Return the least-squares residuals of `values` on `regressors` and a constant.

    >>> np.abs(remove_linear_fit(np.array([[1.0], [3.0], [5.0]]), np.array([[0.0], [1.0], [2.0]]))).round(3).tolist()
    [[0.0], [0.0], [0.0]]
    """
    design = np.column_stack([np.ones(len(values), np.float32), regressors])
    sample = design[rows := _sample_rows(len(values))].astype(float)
    gram = sample.T @ sample + 1e-4 * np.eye(design.shape[1])
    return values - design @ np.linalg.solve(gram, sample.T @ values[rows]).astype(design.dtype)


def expand_features(inputs: np.ndarray, count: int, seed: int = 0) -> np.ndarray:
    """Return `count` nonlinear features of standardised `inputs`: products, then random ReLUs (Rahimi and Recht 2008).

    >>> expand_features(np.ones((10, 3), np.float32), 16).shape
    (10, 16)
    """
    size, rng = inputs.shape[1], np.random.default_rng(seed)
    first, second = np.triu_indices(size) if size <= MAX_QUADRATIC_INPUTS else (np.arange(size),) * 2
    products = inputs[:, first[: count // 2]] * inputs[:, second[: count // 2]] / 2
    # Sparse directions suit tables, whose effects mostly involve a few columns each.
    shape = (size, count - products.shape[1])
    weights = rng.normal(size=shape) * (rng.random(shape) < 2 / max(size, 1))
    weights /= np.linalg.norm(weights, axis=0) + 1e-9
    hidden = inputs @ weights.astype(np.float32) + rng.uniform(-1.5, 1.5, shape[1]).astype(np.float32)
    return np.hstack([products, hidden.clip(0)])
