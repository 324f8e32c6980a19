"""Importance weighting for slates. `weights` is (rows, slots): the target's probability of the logged action in each
slot over the logger's. Each estimate is the sum of the slots' rewards.

>>> import torch
>>> rewards, weights = torch.tensor([[[1.0, 2.0]], [[3.0, 0.5]]])
>>> [float(estimator(rewards, weights).value) for estimator in (pseudo_inverse, independent, cascade, slate_ipw)]
[7.5, 4.0, 6.0, 4.5]
"""

from torch import Tensor

from opecast.functional.estimators import Estimate, ipw


def pseudo_inverse(rewards: Tensor, weights: Tensor) -> Estimate:
    """mean((Σw - L + 1)·Σr) over L slots (Swaminathan et al. 2017). `rewards` may have one column for the slate.

    It is unbiased if the slots' effects add up and the logger fills the slots independently.
    """
    return ipw(rewards.sum(1), (weights - 1).sum(1) + 1)


def independent(rewards: Tensor, weights: Tensor) -> Estimate:
    """mean(Σ_l w_l·r_l), for rewards that depend on their own slot's action alone (Li et al. 2018)."""
    terms = (weights * rewards).sum(1)
    return Estimate(terms, terms)


def cascade(rewards: Tensor, weights: Tensor) -> Estimate:
    """mean(Σ_l w_1···w_l·r_l), for rewards that also depend on the earlier slots (McInerney et al. 2020)."""
    return independent(rewards, weights.cumprod(1))


def slate_ipw(rewards: Tensor, weights: Tensor) -> Estimate:
    """mean(w_1···w_L·Σr), which treats each slate as one action. `rewards` may have one column for the slate."""
    return ipw(rewards.sum(1), weights.prod(1))
