"""The two models of double reinforcement learning (Kallus and Uehara 2020), fitted in closed form and cross-fitted.

With discount g, q_t(s, a) is the regression of r + g·v_{t+1}(s'), where v is the mean of q under the target. The
ratio d_{t+1}(s') of the target's state distribution to the logger's is the regression of w_t = d_t·π/b. Both need
the target only at logged steps. An episode's score is

    v_0(s_0) + Σ g^t · w_t · (r_t + g·v_{t+1}(s_{t+1}) - q_t(s_t, a_t)),

and the bias of its mean is a sum of products of the two models' errors.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from opecast.data.bandit.folds import FOLD_COUNT
from opecast.data.episodes.inputs import EpisodeInputs
from opecast.estimation.sequential.step_regression import MAX_TERMS, MIN_ROWS_PER_TERM, StepRegression
from opecast.functional.feature_maps import compute_principal_components

MAX_FEATURES = 96
MAX_CUT_OFF_PROBABILITY = 0.9
# The standard deviation of the states among the features, relative to that of the nonlinear features.
LINEAR_SCALE = 0.5
# A weight is at most this times the square root of its step's row count (Ionides 2008).
MAX_WEIGHT_FACTOR = 1.5

# Returns (rows, features) nonlinear features of the given states, from a model that has not seen the given fold.
FeatureMap = Callable[[np.ndarray, int], np.ndarray]


class Nuisances(NamedTuple):
    """Cross-fitted (rows, targets) arrays.

    Attributes:
        values: v, the target's expected return from the row's state on.
        action_values: q at the logged action.
        residuals: The temporal-difference errors.
        state_ratios: d. A linear projection is negative where it extrapolates.
        weights: w, divided by the probability of not being cut off.
        value_variances: The jackknife variance of v over the folds.
    """

    values: np.ndarray
    action_values: np.ndarray
    residuals: np.ndarray
    state_ratios: np.ndarray
    weights: np.ndarray
    value_variances: np.ndarray


def fit_nuisances(
    inputs: EpisodeInputs, feature_map: FeatureMap, codes: np.ndarray, ratios: np.ndarray
) -> Nuisances:
    """`codes` are the targets' (rows, code, targets) mean action codes, and `ratios` their (rows, targets) π/b."""
    recursions = _Recursions(inputs, ratios)
    codes = codes[recursions.order]
    results, (sums, squares) = np.empty((5, *ratios.shape)), np.zeros((2, *ratios.shape))
    for fold in range(FOLD_COUNT):
        is_held_out = inputs.fold_ids[recursions.order] == fold
        fitted = recursions.fit_fold(feature_map(recursions.states, fold), codes, ~is_held_out)
        for result, values in zip(results, fitted, strict=True):
            result[recursions.order[is_held_out]] = values[is_held_out]
        sums[recursions.order] += fitted[0]
        squares[recursions.order] += fitted[0] ** 2
    variances = (squares / FOLD_COUNT - (sums / FOLD_COUNT) ** 2).clip(0) * (FOLD_COUNT - 1)
    return Nuisances._make([*results, variances])


def fit_linear_ratios(inputs: EpisodeInputs, ratios: np.ndarray) -> np.ndarray:
    """Return the state ratios as linear functions of the context, which follow its mean even beyond the log."""
    recursions = _Recursions(inputs, ratios)
    contexts = compute_principal_components(inputs.contexts[recursions.order], MAX_FEATURES)
    features, is_training = np.hstack([recursions.constant, contexts]), np.ones(len(contexts))
    observed = recursions.fit_observation_weights(features, is_training > 0)
    regression, results = (
        StepRegression(features, recursions.constant, recursions.steps, is_training),
        np.empty_like(ratios),
    )
    results[recursions.order] = recursions.fit_ratios(regression, observed)[0]
    return results


class _Recursions:
    """Holds the rows sorted by step, so that each regression reads contiguous memory."""

    def __init__(self, inputs: EpisodeInputs, ratios: np.ndarray) -> None:
        log = inputs.log
        self.order = order = np.concatenate(log.rows_by_step)
        self.steps = [slice(*edges) for edges in pairwise(np.append(0, np.bincount(log.steps).cumsum()))]
        self.states, self.logged_codes, self.ratios = inputs.states[order], inputs.codes[order], ratios[order]
        self.constant, self.rewards = self.logged_codes[:, :1], log.decisions.rewards[order, None]
        self.has_next, self.is_cut_off = ~log.is_last[order], log.is_cut_off[order]
        self.discount = log.discount
        # Each refit takes its pooled coefficients from the previous sweep. Steps with many rows barely use them.
        self.refit_count = 1 if len(order) > MAX_TERMS * MIN_ROWS_PER_TERM * log.horizon else 2

    def fit_fold(self, hidden: np.ndarray, codes: np.ndarray, is_training: np.ndarray) -> list[np.ndarray]:
        sample = slice(None, None, len(hidden) // 5000 + 1)
        variance_ratio = hidden[sample].var(0).sum() / max(self.states[sample].var(0).sum(), 1e-9)
        features = np.hstack([hidden, self.states * np.float32(LINEAR_SCALE * variance_ratio**0.5)])
        features = compute_principal_components(features, MAX_FEATURES)
        features = np.hstack([self.constant, features / features[sample, :1].std().clip(1e-9)])
        observed = self.fit_observation_weights(features, is_training)
        regression = StepRegression(features, self.logged_codes, self.steps, is_training * observed)
        values, action_values, responses = self._sweep_backward(regression, codes, None)
        for _ in range(self.refit_count):
            prior = regression.fit_pooled(responses)
            values, action_values, responses = self._sweep_backward(regression, codes, prior)
        regression = StepRegression(features, self.constant, self.steps, is_training)
        residuals = (responses - action_values) * ~self.is_cut_off[:, None]
        return [values, action_values, residuals, *self.fit_ratios(regression, observed)]

    def fit_ratios(self, regression: StepRegression, observed: np.ndarray) -> np.ndarray:
        """Return the state ratios and the weights."""
        results = self._sweep_forward(regression, observed, None)
        for _ in range(self.refit_count):
            results = self._sweep_forward(regression, observed, regression.fit_pooled(results[2]))
        return results[:2]

    def fit_observation_weights(self, features: np.ndarray, is_training: np.ndarray) -> np.ndarray:
        """Return 0 for a cut-off row, 1 for a terminal one, and else 1 / P(the next row is logged)."""
        weights = 1.0 - self.is_cut_off
        if self.is_cut_off.any():
            is_continued, responses = self.has_next | self.is_cut_off, self.is_cut_off[:, None] * 1.0
            regression = StepRegression(features, self.logged_codes, self.steps, is_training & is_continued)
            prior = regression.fit_pooled(responses)
            for step, rows in enumerate(self.steps):
                probabilities = regression.fit_step(step, responses[rows], prior).predictions[:, 0]
                weights[rows] /= 1 - probabilities.clip(0, MAX_CUT_OFF_PROBABILITY) * self.has_next[rows]
        return weights

    def _sweep_backward(
        self, regression: StepRegression, codes: np.ndarray, prior: np.ndarray | None
    ) -> np.ndarray:
        values, action_values, responses = results = np.empty((3, *self.ratios.shape))
        for step, rows in reversed(list(enumerate(self.steps))):
            responses[rows] = self.rewards[rows]
            if step + 1 < len(self.steps):
                responses[rows][self.has_next[rows]] += self.discount * values[self.steps[step + 1]]
            fit = regression.fit_step(step, responses[rows], prior)
            action_values[rows], values[rows] = fit.predictions, regression.predict(step, fit, codes[rows])
        return results

    def _sweep_forward(
        self, regression: StepRegression, observed: np.ndarray, prior: np.ndarray | None
    ) -> np.ndarray:
        state_ratios, weights, incoming = results = np.ones((3, *self.ratios.shape))
        for step, rows in enumerate(self.steps):
            if step:
                previous = self.steps[step - 1]
                incoming[rows] = weights[previous][self.has_next[previous]]
                state_ratios[rows] = regression.fit_step(step, incoming[rows], prior).predictions
            weighted = state_ratios[rows] * self.ratios[rows]
            # The mass that clipping or chance leaves without rows passes on as if it took the logger's actions.
            fitted = regression.weights[rows]
            gaps = state_ratios[rows] - weighted * observed[rows, None]
            shortfall = fitted[:, 0] @ gaps / max(fitted.sum(), 1e-9)
            limit = MAX_WEIGHT_FACTOR * max(len(weighted), 10) ** 0.5
            weights[rows] = (weighted + shortfall).clip(-limit, limit) * observed[rows, None]
        return results
