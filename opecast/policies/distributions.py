"""Sampling and log-probabilities of the action distributions."""

import math

import torch
from torch import Tensor
from torch.nn.functional import one_hot, softplus
from torch.special import log_ndtr

from opecast.functional.noise import convert_to_gumbel

# Logged actions can be exactly ±1, where atanh is infinite.
_TANH_LIMIT = 1 - 1e-6


def select_argmax(scores: Tensor) -> Tensor:
    """Return the one-hot encoding of argmax(scores) along the last axis.

    >>> select_argmax(torch.tensor([0.2, 0.7, 0.1])).tolist()
    [0.0, 1.0, 0.0]
    """
    return one_hot(scores.argmax(-1), scores.shape[-1]).float()


def sample_categorical(logits: Tensor, noise: Tensor) -> Tensor:
    """Return one_hot(argmax(logits - log(-log Φ(noise)))) for standard normal `noise`.

    This is a sample of softmax(logits), by the Gumbel-max trick (Gumbel 1954).

    >>> sample_categorical(torch.tensor([1.0, 0.0]), torch.tensor([0.0, 2.0])).tolist()
    [0.0, 1.0]
    """
    return select_argmax(logits + convert_to_gumbel(noise))


def compute_categorical_log_prob(log_probs: Tensor, actions: Tensor) -> Tensor:
    """Return log_probs[a] for each one-hot action a.

    >>> compute_categorical_log_prob(torch.tensor([-torch.inf, 0.0]), torch.tensor([0.0, 1.0])).item()
    0.0
    """
    return torch.where(actions > 0.5, log_probs, 0.0).sum(-1)


def compute_gaussian_log_prob(mean: Tensor, log_std: Tensor, values: Tensor) -> Tensor:
    """Return log N(x) = -((x - mean) / std)² / 2 - log std - log(2π) / 2 for each coordinate x.

    >>> compute_gaussian_log_prob(*torch.zeros(3)).exp()
    tensor(0.3989)
    """
    return -0.5 * ((values - mean) / log_std.exp()).square() - log_std - 0.5 * math.log(2 * math.pi)


def compute_tanh_gaussian_log_prob(mean: Tensor, log_std: Tensor, values: Tensor) -> Tensor:
    """Return log N(atanh x) - log(1 - x²) for each coordinate x (Haarnoja et al. 2018, Eq. 21).

    >>> compute_tanh_gaussian_log_prob(*torch.tensor([0.0, 0.0, 0.5])).exp()
    tensor(0.4574)
    """
    unsquashed = values.clamp(-_TANH_LIMIT, _TANH_LIMIT).atanh()
    log_jacobian = 2 * (math.log(2) - unsquashed - softplus(-2 * unsquashed))
    return compute_gaussian_log_prob(mean, log_std, unsquashed) - log_jacobian


def compute_gaussian_log_tail(mean: Tensor, log_std: Tensor, values: Tensor, upper: Tensor) -> Tensor:
    """Return log Φ(-z) where `upper`, else log Φ(z), for z = (x - mean) / std.

    This is the probability of a bound x under a clipped Gaussian (Fujita and Maeda 2018).

    >>> compute_gaussian_log_tail(*torch.tensor([0.0, 0.0, 1.0]), torch.tensor(True)).exp()
    tensor(0.1587)
    """
    z_scores = (values - mean) / log_std.exp()
    return log_ndtr(torch.where(upper, -z_scores, z_scores))
