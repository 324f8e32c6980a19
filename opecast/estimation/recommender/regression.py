"""A least-squares correction of the reward model, and the importance weights that it implies."""

from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit

MIN_PROBABILITY, NEWTON_STEP_COUNT = 1e-4, 4


class Link(NamedTuple):
    """The scale on which a correction is linear: the logit, or the reward itself."""

    is_logit: bool

    def apply(self, means: np.ndarray) -> np.ndarray:
        return logit(means.clip(MIN_PROBABILITY, 1 - MIN_PROBABILITY)) if self.is_logit else means

    def invert(self, predictor: np.ndarray) -> np.ndarray:
        return expit(predictor) if self.is_logit else predictor

    def compute_slopes(self, predictor: np.ndarray) -> np.ndarray:
        """Return the derivative of `invert`."""
        return expit(predictor) * expit(-predictor) if self.is_logit else np.ones_like(predictor)


class ResidualRegression:
    """A ridge regression of the reward model's `residuals` on a (rows, columns) `design`.

    Let G = XᵀX / n + diag(penalties), and g the target's mean of the columns minus their weighted mean in the log.
    Adding the fit to the reward model changes the doubly robust estimate by gᵀβ. That equals adding X·G⁻¹·g to the
    weights, which is the smallest change that balances the columns (Bruns-Smith et al. 2023).

    >>> design = np.array([[1.0, 0.0], [1.0, 0.0], [1.0, 0.0], [1.0, 1.0]])
    >>> regression = ResidualRegression(design, np.array([0.0, 1.0, 2.0, 5.0]))
    >>> regression.coefficients.round(6).tolist()
    [1.0, 4.0]
    >>> (regression.compute_weights(np.array([1.0, 1.0])).round(6) + 0).tolist()
    [0.0, 0.0, 0.0, 4.0]
    """

    def __init__(
        self,
        design: np.ndarray,
        residuals: np.ndarray,
        row_weights: np.ndarray | None = None,
        penalties: np.ndarray | float = 0.0,
    ) -> None:
        self.design = design
        weighted = design if row_weights is None else design * row_weights[:, None]
        self.gram = weighted.T @ design / len(design)
        penalised = self.gram + np.diag(np.broadcast_to(penalties, len(self.gram)))
        scales = np.sqrt(np.diag(penalised)) + 1e-150
        scales = np.outer(scales, scales)
        self.inverse = np.linalg.pinv(penalised / scales, 1e-9, hermitian=True) / scales
        self.coefficients = self.inverse @ (residuals @ weighted) / len(design)
        self.fitted = design @ self.coefficients
        # In-sample residuals are too small by the degrees of freedom that the fit uses.
        freedom = float(np.sum(self.inverse * self.gram))
        self.residuals = residuals - self.fitted
        self.inflation = (len(design) / max(len(design) - freedom, 1)) ** 0.5

    def compute_weights(self, imbalance: np.ndarray) -> np.ndarray:
        """Return X·G⁻¹·g for g = `imbalance`."""
        return self.design @ (self.inverse @ imbalance)


def fit_correction(
    design: np.ndarray,
    rewards: np.ndarray,
    predictor: np.ndarray,
    link: Link,
    row_weights: np.ndarray,
    penalties: np.ndarray | float,
) -> ResidualRegression:
    """Fit what to add to `predictor`, by iteratively reweighted least squares. Return the last regression.

    A model that predicts 0.5 where a quarter of the rewards are 1 is off by log(1 / 3):

    >>> ones, rewards = np.ones(4), np.array([0.0, 0, 0, 1])
    >>> fit_correction(ones[:, None], rewards, 0 * ones, Link(True), ones, 0.0).coefficients.round(4).tolist()
    [-1.0986]
    """
    fitted = np.zeros_like(predictor)
    for _ in range(NEWTON_STEP_COUNT if link.is_logit else 1):
        slopes = link.compute_slopes(predictor + fitted).clip(MIN_PROBABILITY)
        responses = fitted + (rewards - link.invert(predictor + fitted)) / slopes
        regression = ResidualRegression(design, responses, row_weights * slopes, penalties)
        fitted = regression.fitted
    return regression
