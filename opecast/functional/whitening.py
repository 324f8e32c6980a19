"""Mahalanobis distances, as lengths after a linear map."""

import torch
from torch import Tensor

# Keeps a direction in which the sample never varies from having infinite weight.
RIDGE = 0.01


def compute_whitening_matrix(sample: Tensor) -> Tensor:
    """The float64 W with |x @ W|² = xᵀ (S + RIDGE·I)⁻¹ x, where S is the covariance of the centred `sample`.

    >>> round(compute_whitening_matrix(torch.tensor([[2.0], [-2.0]])).abs().item(), 2)
    0.5
    """
    sample = sample.double()
    variances, axes = torch.linalg.eigh(sample.T @ sample / len(sample))
    return axes * (variances + RIDGE).rsqrt()
