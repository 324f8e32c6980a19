"""The fitted probabilities that a reward is observed, and that a patient is still followed."""

import numpy as np
import pytest
from scipy import stats

from opecast.data.bandit.folds import split_rows
from opecast.estimation.observation import fit_follow_up_probabilities, fit_observation_probabilities


def test_probabilities_follow_interaction_of_input_and_group():
    rng = np.random.default_rng(0)
    inputs, groups = rng.normal(size=(3000, 2)), rng.integers(2, size=3000)
    expected = np.where((inputs[:, 0] > 0) == groups, 0.9, 0.4)
    fitted = fit_observation_probabilities(inputs, groups, rng.random(3000) < expected, split_rows(3000, 0))
    assert np.abs(fitted - expected).mean() < 0.06


def test_weighting_removes_bias_of_censoring_that_depends_on_health():
    rng = np.random.default_rng(0)
    is_frail = rng.random(3000) < 0.5
    lifetimes = np.minimum(rng.exponential(np.where(is_frail, 3, 30)), 5)
    follow_up = rng.exponential(np.where(is_frail, 2.5, 50))
    years, censored = np.minimum(lifetimes, follow_up), follow_up < lifetimes
    weights = ~censored / fit_follow_up_probabilities(2.0 * is_frail[:, None] - 1, years, censored)
    curve = stats.ecdf(stats.CensoredData.right_censored(years, censored)).sf
    assert 5 * curve.evaluate(np.arange(0, 5, 0.01)).mean() > lifetimes.mean() + 0.2
    assert np.average(years, weights=weights) == pytest.approx(lifetimes.mean(), abs=0.08)
