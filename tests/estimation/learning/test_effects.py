import numpy as np
import pytest

from opecast.estimation.learning.effects import fit_effects
from opecast.estimation.learning.logger_model import fit_logger_model
from opecast.estimation.learning.residuals import build_residuals, fit_constant_effects, fit_linear_effects
from opecast.estimation.learning.sparse_effects import fit_sparse_effects
from opecast.estimation.learning.stacking import fit_stack_weights
from opecast.estimation.learning.terms import build_dictionary

ROW_COUNT = 2000
CONTEXTS = np.random.default_rng(0).normal(size=(ROW_COUNT, 6)).astype(np.float32)
FOLD_IDS = np.arange(ROW_COUNT) % 5


def simulate_residuals(effects, noise=1.0, seed=1):
    """A confounded logger with known propensities, and a reward model that predicts 0."""
    rng, action_count = np.random.default_rng(seed), effects.shape[1]
    probabilities = np.exp(0.4 * CONTEXTS[:, :action_count])
    probabilities /= probabilities.sum(1, keepdims=True)
    actions = (rng.random((ROW_COUNT, 1)) > probabilities.cumsum(1)[:, :-1]).sum(1)
    centred = np.eye(action_count)[actions] - probabilities
    errors = (centred * effects).sum(1) + noise * rng.normal(size=ROW_COUNT)
    return build_residuals(errors, centred, np.zeros_like(effects), np.ones(ROW_COUNT))


def compute_error(scores, effects):
    difference = scores - effects
    return np.sqrt(np.square(difference[:, 1:] - difference[:, :1]).mean())


def test_constant_effects_are_recovered_for_three_actions():
    effects = np.tile([0.0, 1.0, -2.0], (ROW_COUNT, 1))
    model = fit_constant_effects(simulate_residuals(effects, noise=0.2))
    assert compute_error(model.predict_scores(CONTEXTS), effects) < 0.05


def test_linear_effects_are_recovered():
    effects, dictionary = np.outer(CONTEXTS.sum(1), [0, 0.5]), build_dictionary(CONTEXTS.T)
    model = fit_linear_effects(
        simulate_residuals(effects, 0.3), dictionary.terms[dictionary.is_main], CONTEXTS.T
    )
    assert compute_error(model.predict_scores(CONTEXTS), effects) < 0.12


@pytest.mark.parametrize(
    "effect",
    [CONTEXTS[:, 3] * CONTEXTS[:, 4], 3.0 * (CONTEXTS[:, 2] > 0.23) * (CONTEXTS[:, 5] < 0.4) - 0.8],
    ids=["product without main effects", "steps between the quantiles"],
)
def test_sparse_effects_find_interactions(effect):
    effects = np.outer(effect, [0, 1])
    model = fit_sparse_effects(simulate_residuals(effects, 0.5), build_dictionary(CONTEXTS.T), CONTEXTS.T)
    assert compute_error(model.predict_scores(CONTEXTS), effects) < 0.2


def test_noise_is_shrunk_even_if_the_ensemble_follows_it():
    effects, spurious = np.zeros((ROW_COUNT, 2)), np.outer(np.sin(9 * CONTEXTS[:, 0]), [0, 1])
    model, _ = fit_effects(simulate_residuals(effects), CONTEXTS, spurious, FOLD_IDS, 0)
    assert model.weights[0] < 0.15
    assert compute_error(model.predict_scores(CONTEXTS, spurious), effects) < 0.12


def test_stack_weights_of_a_fold_ignore_its_rewards():
    """The candidate predicts the other folds' mean, through which fold 0 reaches their rows."""

    def fit_weights(rewards):
        predictions = np.array([rewards[fold != FOLD_IDS].mean() for fold in range(5)])[FOLD_IDS]
        return fit_stack_weights(rewards, predictions[:, None], FOLD_IDS)

    rewards = np.random.default_rng(0).normal(0.05, 1, ROW_COUNT)
    (low, low_by_fold), (high, high_by_fold) = (
        fit_weights(rewards + shift * (FOLD_IDS == 0)) for shift in (-0.1, 0.1)
    )
    assert high > low
    assert abs(high_by_fold[0] - low_by_fold[0]) < abs(high - low)


def test_logger_model_marks_only_a_structural_absence():
    rng = np.random.default_rng(0)
    rates = np.select([CONTEXTS[:, 0] > 1, CONTEXTS[:, 0] < -1], [0.0, 0.9], 0.3)
    indicators = np.eye(2, dtype=bool)[(rng.random(ROW_COUNT) < rates).astype(int)]
    model = fit_logger_model(CONTEXTS, indicators, np.ones(ROW_COUNT), 0)
    prefer_second = np.tile([0.0, 1.0], (ROW_COUNT, 1))
    assert np.mean(model.adjust_scores(prefer_second, CONTEXTS, 0, 1).argmax(1) == (rates > 0)) > 0.98
    assert np.mean(model.adjust_scores(0 * prefer_second, CONTEXTS, 1, 1).argmax(1) == (rates > 0.5)) > 0.97
