"""Intervals that hold jointly over many estimates, and the bias of selecting the largest."""

from collections.abc import Sequence

import torch
from torch import Tensor

from opecast.data.bandit.objective import Objective


def find_largest_errors(errors: Tensor, scale: float) -> Tensor:
    """Return each draw's largest standardised error. A row of `errors` far below `scale` is only rounding."""
    return (errors.abs() / errors.std(1, keepdim=True).clamp_min(1e-6 * scale + 1e-300)).amax(0)


def compute_joint_quantile(largest: Sequence[Tensor], objective: Objective) -> float:
    """Return the normal quantile at which the intervals behind all the `largest` errors hold together."""
    if not largest:
        return objective.z
    return max(float(torch.stack(list(largest)).amax(0).quantile(objective.level)), objective.z)


def estimate_selection_bias(values: Tensor, errors: Tensor) -> float:
    """Return the expected error of the largest estimate, by a parametric bootstrap with (targets, draws) `errors`.

    The `values` are first shrunk to their mean by the share of their variance that is noise (James and Stein 1961).
    Two tied targets with independent standard normal errors give 1 / √π:

    >>> errors = torch.randn(2, 100_000, generator=torch.Generator().manual_seed(0))
    >>> round(estimate_selection_bias(torch.zeros(2), errors), 1)
    0.6
    """
    shrinkage = (errors.var(0).mean() / values.var().clamp_min(1e-30)).clamp_max(1)
    winners = (values[:, None] * (1 - shrinkage).sqrt() + errors).argmax(0, keepdim=True)
    return max(float(errors.gather(0, winners).mean()), 0.0)
