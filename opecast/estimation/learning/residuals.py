"""The R-learner's regression (Robinson 1988; Nie and Wager 2021), and its two Bayesian ridge fits.

With e the logger's probabilities and m(x) = Σ e_a(x)·q(x, a) the expected logged reward,

    reward - m(x) = Σ_a (1[action = a] - e_a(x))·q(x, a) + noise.

The equation involves only the differences between actions, and holds on average if either e or q is right.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from opecast.estimation.learning.terms import TermModel, build_terms, evaluate_terms

# The prior standard deviations of an effect that are averaged over, in units of the noise.
EFFECT_SCALES = 2.0 ** np.arange(-4, 3)


class Residuals(NamedTuple):
    """Both sides of the equation, divided by the noise's standard deviation.

    Attributes:
        rewards: (rows,) The left side.
        actions: (contrasts, rows) The centred indicators of the actions, in the basis `contrasts`.
        contrasts: (contrasts, actions) Orthogonal contrasts, which convert coefficients to the reward's unit.
    """

    rewards: np.ndarray
    actions: np.ndarray
    contrasts: np.ndarray

    def select_rows(self, rows: np.ndarray) -> "Residuals":
        return Residuals(self.rewards[rows], np.ascontiguousarray(self.actions[:, rows]), self.contrasts)

    def explain_rewards(self, scores: np.ndarray) -> np.ndarray:
        """Return the right side of the equation for the (rows, actions) `scores`."""
        return (self.actions.T * (scores @ np.linalg.pinv(self.contrasts))).sum(1)

    def subtract_scores(self, scores: np.ndarray) -> "Residuals":
        return self._replace(rewards=(self.rewards - self.explain_rewards(scores)).astype(np.float32))


def build_residuals(
    errors: np.ndarray, centred: np.ndarray, means: np.ndarray, weights: np.ndarray
) -> Residuals:
    """Build the regression from the reward model's (rows,) `errors` and its (rows, actions) `means`.

    `centred` holds the actions' indicators minus their probabilities, and `weights` each row's weight in the loss.
    """
    weights = weights * weights.sum() / np.square(weights).sum()
    noise, roots = float(np.sqrt(np.average(np.square(errors), weights=weights))) or 1.0, np.sqrt(weights)
    # The offset gives the direction that is common to all actions the smallest eigenvalue.
    axes = np.linalg.eigh(centred.T @ centred - 1)[1][:, 1:].T
    left = (errors + (centred * means).sum(1)) * roots / noise
    return Residuals(left.astype(np.float32), (axes @ centred.T * roots).astype(np.float32), axes * noise)


def compute_posterior(
    gradients: np.ndarray, precisions: np.ndarray, variances: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return a coefficient's posterior mean and log Bayes factor under the prior N(0, variance) (Wakefield 2009).

    The least-squares estimate is gradient / precision, and its variance is 1 / precision.

    >>> [float(each.round(3)) for each in compute_posterior(np.array(2.0), np.array(1.0), np.array(1.0))]
    [1.0, 0.653]
    """
    ratios = 1 + variances * precisions
    means = gradients * variances / ratios
    return means, (means * gradients - np.log(ratios)) / 2


def _average_ridge(gradients: np.ndarray, precisions: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Return the posterior mean of (terms, contrasts) coefficients whose shared prior variance is in `variances`."""
    means, log_factors = compute_posterior(gradients, precisions, variances[:, None, None])
    return np.tensordot(softmax(log_factors.sum((1, 2))), means, 1)


def fit_constant_effects(residuals: Residuals) -> TermModel:
    rewards, actions, contrasts = residuals
    precisions = np.square(actions).sum(1)[None]
    variances = np.append(EFFECT_SCALES[0] / 4, EFFECT_SCALES[0] / 2).tolist() + EFFECT_SCALES.tolist()
    coefficients = _average_ridge((actions @ rewards)[None], precisions, np.square(variances))
    return TermModel(build_terms([[]]), coefficients @ contrasts)


def centre_values(values: np.ndarray, residuals: Residuals) -> tuple[np.ndarray, np.ndarray]:
    """Centre the (terms, rows) `values` in place, so that they are orthogonal to a constant effect.

    Return their means and standard deviations, in which each row counts by its information about the effects.
    """
    weights = np.square(residuals.actions).sum(0) + np.float32(1e-9)
    weights /= weights.sum()
    means = values @ weights
    values -= means[:, None]
    return means, np.sqrt(np.square(values) @ weights)


def build_centred_model(terms: np.ndarray, means: np.ndarray, coefficients: np.ndarray) -> TermModel:
    return TermModel(
        np.concatenate([terms, build_terms([[]])]), np.vstack([coefficients, -means @ coefficients])
    )


def fit_linear_effects(residuals: Residuals, terms: np.ndarray, inputs: np.ndarray) -> TermModel:
    """Fit effects to which every one of `terms` contributes a little."""
    rewards, actions, contrasts = residuals
    values = evaluate_terms(terms, inputs)
    means, _ = centre_values(values, residuals)
    # The contrasts share one Gram matrix, which is exact for two actions and for a logger that ignores the context.
    information = np.square(actions)
    eigenvalues, axes = np.linalg.eigh(((values * information.sum(0)) @ values.T).astype(float))
    precisions = np.outer(eigenvalues.clip(0), information.sum(1) / (information.sum() or 1))
    gradients = axes.T @ (values @ (actions * rewards).T)
    variances = np.square(np.append(EFFECT_SCALES[0] / 2, np.outer(EFFECT_SCALES, [1, 2**0.5]))) / max(
        len(terms), 1
    )
    return build_centred_model(
        terms, means, axes @ _average_ridge(gradients, precisions, variances) @ contrasts
    )
