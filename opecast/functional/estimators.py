"""Off-policy estimators. Each sees actions only through importance weights, so it serves discrete and continuous ones.

All arguments have one entry for each row: the reward r, the importance weight w, the reward model's prediction q at
the logged action (`predicted`), and its expectation d under the target policy (`direct`). λ is `threshold`.

>>> r, w, q, d = torch.tensor([[1.0, 0.0], [3.0, 1.0], [0.5, 0.5], [0.25, 0.25]])
>>> [float(estimate.value) for estimate in (dm(d), ipw(r, w), clipped_ipw(r, w, 2), shrunk_ipw(r, w, 9), snipw(r, w))]
[0.25, 1.5, 1.0, 0.75, 0.75]
>>> [float(estimator(r, w, q, d).value) for estimator in (dr, sndr)]
[0.75, 0.5]
>>> [round(float(estimator(r, w, q, d, 2).value), 4) for estimator in (switch_dr, dros)]
[0.0, 0.2197]
>>> float(replay(r, w, uniforms=torch.tensor([0.5, 0.5])).value)
1.0
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from opecast.functional.unit_scores import UnitScores


class Estimate(NamedTuple):
    """The estimate is the mean of `terms`. `influence` is each row's first-order effect on it, up to a constant."""

    terms: Tensor
    influence: Tensor

    @property
    def value(self) -> Tensor:
        return self.terms.mean()

    @property
    def standard_error(self) -> Tensor:
        return self.influence.new_tensor(UnitScores(self.influence).standard_error)


def discrete_inputs(
    actions: Tensor, propensities: Tensor, probabilities: Tensor, predictions: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return `weights`, `predicted` and `direct` from (rows, actions) arrays such as those of your own model."""
    at_logged, predicted = (table.gather(1, actions[:, None])[:, 0] for table in (probabilities, predictions))
    return at_logged / propensities, predicted, torch.einsum("ra,ra->r", probabilities, predictions)


def kernel_mass(logged: Tensor, target: Tensor, bandwidth: float, low: float, high: float) -> Tensor:
    """Return φ((logged - target) / h) / h, normalised to integrate to 1 on [low, high] (Kallus and Zhou 2018).

    It replaces the target's probability of the logged action when actions are continuous. h is `bandwidth`.

    >>> kernel_mass(torch.zeros(2), torch.zeros(2), 1.0, low=0.0, high=100.0)
    tensor([0.7979, 0.7979])
    """
    inside = torch.special.ndtr((high - target) / bandwidth) - torch.special.ndtr((low - target) / bandwidth)
    density = torch.exp(-0.5 * ((logged - target) / bandwidth).square()) / (bandwidth * math.sqrt(math.tau))
    return density / inside.clamp_min(0.5)


def shrink(weights: Tensor, threshold: float) -> Tensor:
    """λw / (w² + λ) (Su et al. 2020)."""
    return weights if math.isinf(threshold) else threshold * weights / (weights.square() + threshold)


def dm(direct: Tensor) -> Estimate:
    """The direct method: mean(d)."""
    return Estimate(direct, direct)


def ipw(rewards: Tensor, weights: Tensor) -> Estimate:
    """Inverse probability weighting: mean(w·r) (Horvitz and Thompson 1952)."""
    terms = weights * rewards
    return Estimate(terms, terms)


def clipped_ipw(rewards: Tensor, weights: Tensor, threshold: float) -> Estimate:
    """mean(min(w, λ)·r) (Ionides 2008)."""
    return ipw(rewards, weights.clamp_max(threshold))


def shrunk_ipw(rewards: Tensor, weights: Tensor, threshold: float) -> Estimate:
    """mean(λw / (w² + λ)·r) (Su et al. 2020)."""
    return ipw(rewards, shrink(weights, threshold))


def snipw(rewards: Tensor, weights: Tensor) -> Estimate:
    """Self-normalised IPW: Σw·r / Σw (Swaminathan and Joachims 2015). It is NaN where every weight is 0."""
    normalised = weights / weights.mean()
    terms = normalised * rewards
    return Estimate(terms, normalised * (rewards - (weights * rewards).sum() / weights.sum()))


def dr(rewards: Tensor, weights: Tensor, predicted: Tensor, direct: Tensor) -> Estimate:
    """Doubly robust: mean(d + w·(r - q)) (Dudík et al. 2011)."""
    terms = direct + weights * (rewards - predicted)
    return Estimate(terms, terms)


def sndr(rewards: Tensor, weights: Tensor, predicted: Tensor, direct: Tensor) -> Estimate:
    """Self-normalised doubly robust: mean(d) + Σw·(r - q) / Σw (Robins et al. 2007)."""
    correction = snipw(rewards - predicted, weights)
    return Estimate(direct + correction.terms, direct + correction.influence)


def switch_dr(
    rewards: Tensor, weights: Tensor, predicted: Tensor, direct: Tensor, threshold: float
) -> Estimate:
    """Switch-DR: mean(d + 1[w ≤ λ]·w·(r - q)) (Wang et al. 2017)."""
    return dr(rewards, weights * (weights <= threshold), predicted, direct)


def dros(rewards: Tensor, weights: Tensor, predicted: Tensor, direct: Tensor, threshold: float) -> Estimate:
    """Doubly robust with optimistic shrinkage: mean(d + λw / (w² + λ)·(r - q)) (Su et al. 2020)."""
    return dr(rewards, shrink(weights, threshold), predicted, direct)


def replay(rewards: Tensor, weights: Tensor, uniforms: Tensor) -> Estimate:
    """The mean reward of the rows that rejection sampling accepts: uniform < w / max(w) (Li et al. 2011)."""
    return snipw(rewards, (uniforms * weights.max() < weights).to(rewards.dtype))
