import numpy as np
import pytest
import torch
from scipy import stats

from opecast.functional import likelihoods
from opecast.functional.uncertainty import decompose_variance, fit_hardness


def test_mixture_matches_scipy():
    outputs = torch.randn(2, 9, 5, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    values = torch.linspace(-2, 2, 5, dtype=torch.float64)[None]
    log_weights, means, sigmas = (
        part[1, :, 3].tolist() for part in likelihoods.split_mixture_parameters(outputs)
    )
    parts = [stats.Normal(mu=mean, sigma=sigma) for mean, sigma in zip(means, sigmas, strict=True)]
    oracle = stats.Mixture(parts, weights=np.exp(log_weights))
    mean, variance = likelihoods.compute_mixture_moments(outputs)
    assert float(likelihoods.compute_mixture_log_density(outputs, values)[1, 3]) == pytest.approx(
        oracle.logpdf(1.0)
    )
    assert [float(mean[1, 3]), float(variance[1, 3])] == pytest.approx([oracle.mean(), oracle.variance()])
    assert torch.autograd.gradcheck(
        likelihoods.compute_mixture_log_density, (outputs.requires_grad_(), values)
    )


def test_decomposition_on_hand_worked_numbers():
    parts = decompose_variance(torch.tensor([[1.0], [3.0]]), torch.tensor([[0.5], [1.5]]))
    assert [float(part) for part in parts] == [2.0, 2.0, 1.0]


def test_hardness_predictor_recovers_a_linear_rule():
    epistemic, aleatoric = torch.rand(2, 500, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    coefficients = fit_hardness(1e-4 * epistemic, aleatoric, 0.1 + 2 * epistemic + 3 * aleatoric)
    assert coefficients.tolist() == pytest.approx([0.1, 2e4, 3])
