"""Choosing the observations that most reduce the variance of a weighted sum of a Gaussian process."""

import torch
from torch import Tensor

JITTER = 1e-4


def compute_kernel(first: Tensor, second: Tensor) -> Tensor:
    """Return the rational quadratic kernel 1 / (1 + |x - y|² / 2), a mixture over all length scales.

    See Rasmussen and Williams (2006), equation 4.19.

    >>> compute_kernel(torch.tensor([[0.0, 0.0]]), torch.tensor([[0.0, 0.0], [1.0, 1.0]])).round(decimals=4).tolist()
    [[1.0, 0.5]]
    """
    return torch.cdist(first, second).square_().div_(2).add_(1).reciprocal_()


def compute_posterior_factors(
    queries: Tensor, inducing: Tensor, observed: Tensor, noise: float, multiplicities: Tensor
) -> tuple[Tensor, Tensor]:
    """Return Z and d such that Z·Zᵀ + diag(d) is the covariance at `queries`, given rewards at `observed`.

    This is the FITC approximation (Snelson and Ghahramani 2006), which is exact if `inducing` holds every input.
    Each observed input counts `multiplicities` times. One observation with noise 1 halves the prior variance:

    >>> point = torch.zeros(1, 1)
    >>> factors, remainders = compute_posterior_factors(point, point, point, 1.0, torch.ones(1))
    >>> round(float(factors.square().sum() + remainders), 3)
    0.5
    """
    identity = torch.eye(len(inducing), dtype=inducing.dtype)
    root = torch.linalg.cholesky(compute_kernel(inducing, inducing) + JITTER * identity)

    def project(inputs: Tensor) -> tuple[Tensor, Tensor]:
        features = torch.linalg.solve_triangular(root, compute_kernel(inducing, inputs), upper=False)
        return features, (1 - features.square().sum(0)).clamp_min(0)

    features, remainders = project(observed)
    precision = identity + (features * (multiplicities / (remainders + noise))) @ features.T
    features, remainders = project(queries)
    return torch.linalg.solve_triangular(
        torch.linalg.cholesky(precision), features, upper=False
    ).T, remainders


def select_observations(
    factors: Tensor, remainders: Tensor, weights: Tensor, noise: float, group_ids: Tensor, count: int
) -> tuple[Tensor, Tensor]:
    """Greedily select `count` indices, at most one of each group. Return them and their variance reductions.

    Let f have the covariance `factors`·`factors`ᵀ + diag(`remainders`), and let V = Σ weights·f. Observing
    y = f + noise at one index reduces the variance of V by Cov(V, y)² / Var(y) (Cohn et al. 1996). The covariance
    is conditioned on each selection, so a duplicate of a selected input loses its rank:

    >>> factors = torch.tensor([[1.0, 0.0], [1.0, 0.0], [0.0, 1.0]])
    >>> indices, gains = select_observations(factors, torch.zeros(3), torch.ones(3), 0.25, torch.arange(3), 2)
    >>> indices.tolist(), [round(gain, 3) for gain in gains.tolist()]
    ([0, 2], [3.2, 0.8])
    """
    covariances = factors @ (weights @ factors) + weights * remainders
    variances = factors.square().sum(1) + remainders + noise
    posterior = torch.eye(factors.shape[1], dtype=factors.dtype)
    is_excluded = torch.zeros(len(factors), dtype=torch.bool)
    indices, gains = torch.empty(count, dtype=torch.long), factors.new_empty(count)
    for step in range(count):
        gains[step], index = (covariances.square() / variances).masked_fill_(is_excluded, -1).max(0)
        indices[step] = index
        is_excluded |= group_ids == group_ids[index]
        direction, std = posterior @ factors[index], variances[index].sqrt()
        cross = factors @ direction / std
        covariances -= cross * (covariances[index] / std)
        variances = (variances - cross.square()).clamp_min(noise)
        posterior.addr_(direction, direction, alpha=-1 / float(std) ** 2)
    return indices, gains
