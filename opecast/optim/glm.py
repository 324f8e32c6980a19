"""Least squares and logistic regression on a few features, by iteratively reweighted least squares."""

from typing import NamedTuple

import numpy as np
from scipy.special import expit, softmax

# Features lie in [0, 1], so this only keeps collinear features and separable classes finite.
RIDGE = 0.02
RELATIVE_RIDGE = 1e-4
MAX_LOGIT_RESIDUAL = 4.0


class Outcomes(NamedTuple):
    """(outputs, rows) `values`. If `is_categorical`, they are indicators, and one output means two classes."""

    values: np.ndarray
    weights: np.ndarray
    is_categorical: bool

    def select_rows(self, rows: np.ndarray) -> "Outcomes":
        return Outcomes(self.values[:, rows], self.weights[rows], self.is_categorical)

    def predict_constant(self) -> np.ndarray:
        """Return the (outputs, rows) linear predictor of the model that has only an intercept."""
        means = (self.values @ self.weights + 0.5 * self.is_categorical) / (self.weights.sum() + 1)
        if self.is_categorical:
            means = np.log(means / (1 - means) if len(means) == 1 else means)
        return np.broadcast_to(means[:, None], self.values.shape)

    def linearize(self, predictor: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the residuals on the scale of the linear `predictor`, and each row's weight."""
        if not self.is_categorical:
            return self.values - predictor, self.weights
        means = expit(predictor) if len(predictor) == 1 else softmax(predictor, 0)
        # 2·max p(1 - p) bounds the softmax's Hessian, so all the classes share one weight.
        errors, curvature = self.values - means, min(len(means), 2) * (means * (1 - means)).max(0)
        # Raising the weight of a surprising row shortens Newton's step and leaves its fixed point unchanged.
        curvature = np.maximum(curvature, np.abs(errors).max(0) / MAX_LOGIT_RESIDUAL).clip(1e-6)
        return errors / curvature, self.weights * curvature


class WeightedDesign:
    """(features, rows) `features`, of which the first is constant, prepared for weighted least squares."""

    def __init__(self, features: np.ndarray, weights: np.ndarray) -> None:
        self.roots, self.shares = np.sqrt(weights), weights / weights.sum()
        # Centring keeps the float32 products accurate.
        self.means = features @ self.shares
        self.means[0] = 0
        self.scaled = features - self.means[:, None]
        self.scaled *= self.roots
        self.gram = (self.scaled @ self.scaled.T).astype(float)
        self.gram[np.diag_indices_from(self.gram)] += np.append(
            0, RELATIVE_RIDGE * self.gram.diagonal()[1:] + RIDGE
        )

    def append_responses(self, responses: np.ndarray) -> np.ndarray:
        """Return the Gram matrix of the features followed by the centred (outputs, rows) `responses`."""
        scaled = (responses - (responses @ self.shares)[:, None]) * self.roots
        cross = self.scaled @ scaled.T
        return np.block([[self.gram, cross], [cross.T, scaled @ scaled.T]])

    def solve(self, responses: np.ndarray, mask: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Return the (outputs, features) coefficients of the features in `mask`."""
        cross = (self.scaled @ (responses * self.roots).T)[mask]
        coefficients = np.linalg.solve(self.gram[mask][:, mask], cross).T
        coefficients[:, 0] -= coefficients @ self.means[mask]
        return coefficients.astype(np.float32)
