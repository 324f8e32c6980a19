"""Bayesian logistic regression by Laplace's approximation, with an empirical Bayes prior for its embedding weights."""

import torch
from torch import Tensor

PRIOR_STD, MAX_PRIOR_STD = 0.5, 20.0
MAX_RANK, MAX_ITERATIONS, POWER_ITERATIONS = 128, 20, 3
# The iteration stops when no weight changes by more than this many posterior standard deviations.
TOLERANCE = 0.03


def fit_logistic_posterior(
    features: Tensor, labels: Tensor, adaptive_count: int
) -> tuple[Tensor, Tensor, float]:
    """Return the weights' posterior mode and covariance, and the prior standard deviation τ of the first ones.

    The first `adaptive_count` weights w have the prior N(0, τ²), and the others N(0, PRIOR_STD²). Newton steps
    alternate with the update τ² = (|w|² + PRIOR_STD²) / (k + 1), where k is the effective number of those weights
    (MacKay 1992, with one prior observation). With many rows, the mode is the log-odds:

    >>> labels = torch.tensor([1.0, 1.0, 1.0, 0.0]).repeat(1000)
    >>> round(float(fit_logistic_posterior(torch.ones(4000, 1), labels, 1)[0].exp()), 1)
    3.0
    """
    weights, variance = features.new_zeros(features.shape[1]), PRIOR_STD**2
    precisions = torch.full_like(weights, 1 / variance)
    for _ in range(MAX_ITERATIONS):
        precisions[:adaptive_count] = 1 / variance
        probabilities = (features @ weights).sigmoid()
        hessian = (features.T * probabilities * (1 - probabilities)) @ features + precisions.diag()
        covariance = torch.cholesky_inverse(torch.linalg.cholesky(hessian))
        step = covariance @ ((labels - probabilities) @ features - precisions * weights)
        weights = weights + step
        effective_count = adaptive_count - float(covariance.diagonal()[:adaptive_count].sum()) / variance
        square_norm = float(weights[:adaptive_count].square().sum())
        variance = min((square_norm + PRIOR_STD**2) / (effective_count + 1), MAX_PRIOR_STD**2)
        if (step.abs() < TOLERANCE * covariance.diagonal().sqrt()).all():
            break
    return weights, covariance, variance**0.5


def sample_logistic_weights(
    features: Tensor, labels: Tensor, embedding_size: int, count: int, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Return the posterior mode, and (`count`, features) posterior deviations from it, centred on 0.

    The first `embedding_size` features are reduced to MAX_RANK principal components by subspace iteration (Halko
    et al. 2011). Along the other directions the deviations are samples of the prior.

    >>> features, labels = torch.tensor([[1.0, 0.0]]).repeat(400, 1), torch.tensor([0.0, 1.0]).repeat(200)
    >>> deviations = sample_logistic_weights(features, labels, 1, 9999, torch.Generator().manual_seed(0))[1]
    >>> [round(std, 1) for std in deviations.std(0).tolist()]
    [0.1, 0.5]
    """

    def sample_normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    embeddings, others = features.tensor_split([embedding_size], 1)
    rank = min(embedding_size, MAX_RANK)
    basis = sample_normal(embedding_size, rank).to(features.dtype)
    for _ in range(POWER_ITERATIONS):
        basis = torch.linalg.qr(embeddings.T @ (embeddings @ basis)).Q
    reduced = torch.cat([embeddings @ basis, others], 1).double()
    mode, covariance, prior_std = fit_logistic_posterior(reduced, labels.double(), rank)
    projection = torch.block_diag(basis.double(), torch.eye(others.shape[1], dtype=torch.float64))
    prior = prior_std * sample_normal(count, len(projection))
    posterior = sample_normal(count, len(mode)) @ torch.linalg.cholesky(covariance).T
    deviations = prior + (posterior - prior @ projection) @ projection.T
    return projection @ mode, deviations - deviations.mean(0)
