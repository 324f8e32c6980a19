"""Ridge regressions for each step of an episode that borrow strength from one regression over all steps.

At step t the model is y = m_t + a_t·xᵀθ + xᵀδ_t. The pooled θ serves long episodes and sparse steps, and δ_t lets a
step with enough rows differ. Each penalty maximises the marginal likelihood (MacKay 1992), separately for each
column of y, so one factorisation serves all the targets.
"""

from typing import NamedTuple

import numpy as np

MAX_TERMS, MIN_ROWS_PER_TERM = 192, 6
# Candidates for the prior variance of the leading term over the noise variance of its estimate.
SIGNAL_TO_NOISE = np.append(0, np.geomspace(0.1, 1e7, 17))
# The prior variance of a_t around 1.
SCALE_VARIANCE = 0.25


class Ridge:
    """Solves ridge regressions from the Gram matrix XᵀX of `row_count` centred rows."""

    def __init__(self, gram: np.ndarray, row_count: float) -> None:
        eigenvalues, axes = np.linalg.eigh(gram.astype(float))
        is_kept = eigenvalues > 1e-6 * eigenvalues.max(initial=0) + 1e-9
        self.row_count, self.whitener = row_count, axes[:, is_kept] / np.sqrt(eigenvalues[is_kept])
        signals = np.outer(SIGNAL_TO_NOISE, eigenvalues[is_kept] / eigenvalues.max(initial=1e-9))
        self.shrinkage, self.complexity = signals / (1 + signals), np.log1p(signals).sum(1, keepdims=True)

    def solve(self, moments: np.ndarray, squares: np.ndarray) -> np.ndarray:
        """Return (terms, columns) coefficients from Xᵀy and each column's yᵀy.

        >>> x = np.linspace(-1, 1, 50)[:, None]
        >>> Ridge(x.T @ x, 50).solve(x.T @ (3 * x), 9 * (x**2).sum(0)).round(3).tolist()
        [[3.0]]
        """
        projections = self.whitener.T @ moments
        residual = np.maximum(squares - self.shrinkage @ projections**2, 1e-7 * squares + 1e-30)
        selected = (self.complexity + self.row_count * np.log(residual)).argmin(0)
        return self.whitener @ (self.shrinkage[selected].T * projections)


class Fit(NamedTuple):
    """One step's (terms, columns) coefficients, intercepts, and predictions at all of that step's rows."""

    coefficients: np.ndarray
    intercepts: np.ndarray
    predictions: np.ndarray


class StepRegression:
    """Regresses on products of `features` and action `codes`. Rows are sorted by step, and `steps` slices them.

    The first column of `features` and of `codes` is 1. Rows with a weight of 0 are predicted but not fitted.
    """

    def __init__(
        self, features: np.ndarray, codes: np.ndarray, steps: list[slice], weights: np.ndarray
    ) -> None:
        self.features, self.steps, self.weights = features, steps, weights.astype(np.float32)[:, None]
        variances = np.outer(np.einsum("ij,ij->j", features, features), np.square(codes).mean(0))
        terms = np.argsort(-variances.ravel()[1:], kind="stable")[:MAX_TERMS] + 1
        self.feature_indices, self.code_indices = np.divmod(terms, codes.shape[1])
        self.designs, self.means, self.ridges = [], [], []
        pooled_gram = np.zeros((len(terms), len(terms)))
        for rows in steps:
            # Whole rows are copied much faster than columns, so the terms are built transposed.
            design, row_weights = features[rows].T.copy()[self.feature_indices], self.weights[rows, 0]
            design *= codes[rows].T.copy()[self.code_indices]
            mean = design @ row_weights / max(row_weights.sum(), 1e-9)
            design -= mean[:, None]
            weighted, row_count = design * np.sqrt(row_weights), int(np.count_nonzero(row_weights))
            pooled_gram += (gram := weighted @ weighted.T)
            size = row_count // MIN_ROWS_PER_TERM
            self.designs.append(design.T)
            self.means.append(mean)
            self.ridges.append(Ridge(gram[:size, :size], row_count - 1))
        self.pooled_ridge = Ridge(pooled_gram, int(np.count_nonzero(weights)))

    def _center(self, step: int, responses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        weights = self.weights[self.steps[step]]
        # A step without fitted rows has the prior's prediction alone.
        mean = (weights.T @ responses)[0] / max(weights.sum(), 1e-9)
        return (responses - mean).astype(np.float32), mean

    def fit_pooled(self, responses: np.ndarray) -> np.ndarray:
        """Return θ for the (rows, columns) `responses` of all steps."""
        moments, squares = 0.0, 0.0
        for step, rows in enumerate(self.steps):
            centred = self._center(step, responses[rows])[0]
            weighted = centred * self.weights[rows]
            moments, squares = (
                moments + self.designs[step].T @ weighted,
                squares + self.weights[rows, 0] @ np.square(centred, dtype=float),
            )
        return self.pooled_ridge.solve(np.asarray(moments), np.asarray(squares))

    def fit_step(self, step: int, responses: np.ndarray, pooled: np.ndarray | None) -> Fit:
        """Fit the `responses` of one step, with `pooled` as θ."""
        design, ridge, weights = self.designs[step], self.ridges[step], self.weights[self.steps[step]]
        residuals, mean = self._center(step, responses)
        coefficients, predictions = np.zeros((design.shape[1], responses.shape[1])), mean
        if pooled is not None:
            prior = design @ pooled.astype(np.float32)
            errors = residuals - prior
            noise = weights[:, 0] @ errors**2 / max(ridge.row_count, 1)
            precision = weights[:, 0] @ prior**2 + noise / SCALE_VARIANCE + 1e-30
            scales = (
                1 + (ridge.row_count >= MIN_ROWS_PER_TERM) * (weights[:, 0] @ (prior * errors)) / precision
            )
            coefficients, prior = pooled * scales, prior * scales
            predictions, residuals = mean + prior, residuals - prior
        size, weighted = len(ridge.whitener), residuals * weights
        deviations = ridge.solve(
            design[:, :size].T @ weighted, weights[:, 0] @ np.square(residuals, dtype=float)
        )
        coefficients[:size] += deviations
        predictions = predictions + design[:, :size] @ deviations.astype(np.float32)
        return Fit(coefficients, mean - self.means[step] @ coefficients, predictions)

    def predict(self, step: int, fit: Fit, codes: np.ndarray) -> np.ndarray:
        """Return each column's prediction at its own (rows, code, columns) `codes`."""
        matrix = np.zeros((self.features.shape[1], *codes.shape[1:]), np.float32)
        matrix[self.feature_indices, self.code_indices] = fit.coefficients
        by_code = self.features[self.steps[step]] @ matrix.reshape(len(matrix), -1)
        return np.einsum("rck,rck->rk", by_code.reshape(codes.shape), codes) + fit.intercepts
