import pytest
import torch
from sklearn.linear_model import LogisticRegression

from opecast.functional import bayesian_logistic
from opecast.functional.bayesian_logistic import PRIOR_STD, fit_logistic_posterior, sample_logistic_weights


def simulate_rows(weight_std, row_count=1000):
    generator = torch.Generator().manual_seed(0)
    features = torch.randn(row_count, 40, generator=generator, dtype=torch.float64)
    weights = weight_std * torch.randn(40, generator=generator, dtype=torch.float64)
    return features, torch.bernoulli((features @ weights).sigmoid(), generator=generator), weights


def test_mode_with_a_fixed_prior_matches_scikit_learn():
    features, labels, _ = simulate_rows(0.5)
    expected = (
        LogisticRegression(C=PRIOR_STD**2, fit_intercept=False, tol=1e-8).fit(features, labels).coef_[0]
    )
    assert fit_logistic_posterior(features, labels, 0)[0].numpy() == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("weight_std", [0.2, 1.0])
def test_prior_adapts_to_the_weights_and_the_posterior_is_calibrated(weight_std):
    features, labels, weights = simulate_rows(weight_std)
    mode, covariance, prior_std = fit_logistic_posterior(features, labels, 40)
    assert prior_std == pytest.approx(float(weights.std()), rel=0.25)
    assert 0.5 < (mode - weights) @ torch.linalg.solve(covariance, mode - weights) / 40 < 1.6


def test_separable_labels_give_finite_weights_that_fit_them():
    features, labels, _ = simulate_rows(1e6)
    mode = fit_logistic_posterior(features, labels, 40)[0]
    assert ((features @ mode > 0) == labels).double().mean() > 0.99


def test_directions_outside_the_principal_components_keep_the_prior_variance(monkeypatch):
    monkeypatch.setattr(bayesian_logistic, "MAX_RANK", 10)
    features, labels, _ = simulate_rows(0.5)
    features[:, 10:] = 0
    deviations = sample_logistic_weights(features, labels, 40, 200, torch.Generator().manual_seed(0))[1]
    assert deviations[:, 10:].std(0).min() > 2 * deviations[:, :10].std(0).max()
