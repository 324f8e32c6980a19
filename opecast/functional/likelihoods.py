"""The members' output distributions. Outputs are (members, parameters, batch), so that the batch is contiguous."""

import math

import torch
from torch import Tensor
from torch.nn import functional

# In units of the outcome's standard deviation. Without it, a repeated value has infinite density.
MIN_SIGMA = 0.03


def split_mixture_parameters(outputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The log-weights, means and standard deviations of a mixture of Gaussians."""
    logits, means, raw_sigmas = outputs.chunk(3, dim=-2)
    return logits.log_softmax(-2), means, functional.softplus(raw_sigmas) + MIN_SIGMA


def compute_mixture_log_density(outputs: Tensor, values: Tensor) -> Tensor:
    """log Σ w·N(y; μ, σ²) for `values` y of shape (members, batch) (DataCOPE, Eq. 7).

    >>> unit_normal = torch.tensor([[[0.0], [0.0], [math.log(math.expm1(1 - MIN_SIGMA))]]])
    >>> round(compute_mixture_log_density(unit_normal, torch.zeros(1, 1)).item(), 3)
    -0.919
    """
    log_weights, means, sigmas = split_mixture_parameters(outputs)
    scores = (values.unsqueeze(-2) - means) / sigmas
    joint = torch.addcmul(log_weights - sigmas.log(), scores, scores, value=-0.5)
    return joint.logsumexp(-2) - 0.5 * math.log(math.tau)


def compute_mixture_moments(outputs: Tensor) -> tuple[Tensor, Tensor]:
    """The mean m = Σ w·μ and the variance Σ w·(σ² + (μ - m)²), by the law of total variance.

    >>> equal_mixture = torch.tensor([0.0, 0, 1, 3, -20, -20]).view(1, 6, 1)
    >>> [round(moment.item(), 2) for moment in compute_mixture_moments(equal_mixture)]
    [2.0, 1.0]
    """
    log_weights, means, sigmas = split_mixture_parameters(outputs)
    weights = log_weights.exp()
    mean = (weights * means).sum(-2)
    return mean, (weights * (sigmas.square() + (means - mean.unsqueeze(-2)).square())).sum(-2)


def compute_bernoulli_log_mass(logits: Tensor, values: Tensor) -> Tensor:
    """y·log p + (1 - y)·log(1 - p), with p = sigmoid(logits).

    >>> round(compute_bernoulli_log_mass(torch.zeros(1), torch.ones(1)).item(), 3)
    -0.693
    """
    return -functional.binary_cross_entropy_with_logits(logits, values.expand_as(logits), reduction="none")


def compute_bernoulli_moments(logits: Tensor) -> tuple[Tensor, Tensor]:
    """The mean p = sigmoid(logits) and the variance p·(1 - p).

    >>> [moment.item() for moment in compute_bernoulli_moments(torch.zeros(1))]
    [0.5, 0.25]
    """
    probability = logits.sigmoid()
    return probability, probability * (1 - probability)
