"""The headline value and the interval, on evidence with known closed forms."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from opecast.estimation.bandit.evidence import Evidence
from opecast.estimation.bandit.intervals import compute_clipped_dr, compute_interval
from opecast.estimation.bandit.point_estimate import compute_point_estimate


def simulate_evidence(seed=0, row_count=2000, propensity=0.5, prediction=1.0, model_std=0.1):
    """The target's true value is 1, the noise is standard normal, and the reward model predicts a constant."""
    rng = np.random.default_rng(seed)
    weights = torch.tensor((rng.random(row_count) < propensity) / propensity)
    ones = torch.ones_like(weights)
    rewards = torch.tensor(rng.normal(1, 1, row_count))
    return Evidence(
        rewards, weights, prediction * ones, ones, prediction * ones, 0 * ones, 0 * ones, model_std
    )


def clip_weights(evidence, low, high):
    return compute_clipped_dr(evidence, low, high, compute_point_estimate(evidence).model_error)


def estimate_interval(evidence, low=-5.0, high=7.0):
    return compute_interval(clip_weights(evidence, low, high), evidence.noise)


def test_point_estimate_matches_scalar_posterior_with_one_band():
    evidence = simulate_evidence(propensity=1.0, prediction=0.95)
    observation, variance = float(evidence.residuals.mean()), 1 / 2000
    log_scales = np.linspace(-3, 8, 45)
    prior = (0.1 * np.exp(log_scales)) ** 2
    posterior = stats.norm.pdf(log_scales) * stats.norm.pdf(observation, scale=np.sqrt(prior + variance))
    expected = 0.95 + observation * np.average(prior / (prior + variance), weights=posterior)
    assert compute_point_estimate(evidence).value == pytest.approx(expected, abs=1e-7)


@pytest.mark.parametrize(("noise", "correction_share"), [(1e-8, 1), (1e12, 0)])
def test_point_estimate_tends_to_doubly_robust_and_to_direct_method(noise, correction_share):
    evidence = simulate_evidence(prediction=0.0)
    correction = float(evidence.weights @ evidence.residuals / evidence.weights.sum())
    value = compute_point_estimate(evidence._replace(noise=noise * evidence.noise)).value
    assert value == pytest.approx(correction_share * correction, abs=0.01)


def test_on_policy_interval_matches_student_interval():
    evidence = simulate_evidence(propensity=1.0)
    expected = stats.ttest_1samp(evidence.rewards.numpy(), 0).confidence_interval()
    assert estimate_interval(evidence) == pytest.approx(expected, abs=5e-4)


@pytest.mark.parametrize("propensity", [0.5, 0.05])
def test_interval_covers_with_biased_reward_model(propensity):
    intervals = np.array(
        [estimate_interval(simulate_evidence(seed, 1000, propensity, 0.7)) for seed in range(200)]
    )
    assert np.mean((intervals[:, 0] < 1) & (intervals[:, 1] > 1)) >= 0.92
    assert np.diff(intervals).mean() < 1.3 * 2 * 1.96 / np.sqrt(1000 * propensity)


def test_clipping_allowance_follows_the_calibrated_error_unless_the_residuals_refute_it():
    weights = torch.tensor([100.0] * 10 + [0.5] * 1990, dtype=torch.float64)
    evidence = simulate_evidence(propensity=1.0, model_std=0.01)._replace(weights=weights)
    accurate = clip_weights(evidence._replace(rewards=evidence.rewards.where(weights < 1, 1.0)), -5, 7)
    assert accurate.weights.max() < 1.01
    assert 0.01 < accurate.bias / (1.96 * accurate.uncorrected) < 0.03
    low, high = estimate_interval(evidence._replace(rewards=evidence.rewards + 3 * (weights > 1)))
    assert low < 1 + 3 * 0.5 < high


def test_unlogged_mass_adds_worst_case_bounds():
    evidence = simulate_evidence(propensity=1.0)
    half = 0.5 * evidence.weights
    low, high = estimate_interval(evidence._replace(weights=half, unlogged=half, direct_unlogged=half))
    assert (low, high) == pytest.approx((np.array(estimate_interval(evidence)) + np.array([-5, 7])) / 2)


@given(st.floats(0.01, 100), st.floats(-100, 100))
def test_value_and_interval_are_equivariant_to_reward_unit(scale, shift):
    evidence = simulate_evidence(row_count=200, propensity=0.2, prediction=0.8)
    moved = {name: scale * getattr(evidence, name) + shift for name in ("rewards", "predicted", "direct")}
    rescaled = evidence._replace(**moved, noise=scale**2 * evidence.noise, reward_model_std=scale * 0.1)
    expected = (
        scale * np.array([compute_point_estimate(evidence).value, *estimate_interval(evidence)]) + shift
    )
    interval = estimate_interval(rescaled, shift - 5 * scale, shift + 7 * scale)
    assert [compute_point_estimate(rescaled).value, *interval] == pytest.approx(expected, abs=1e-6)
