"""What a worker hands to the aggregator."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from opecast.data.ranking.batches import Estimates


class WorkerResult(NamedTuple):
    """Estimates for a task's pool: its candidates, and then the clone of the logging policy."""

    values: Tensor  # (policies,)
    deviations: Tensor  # (draws, policies): deviationsᵀ deviations is the sampling covariance of `values`
    extrapolation: Tensor  # (policies,): from 0, where the log covers the policy, to 1
    step_error: float = math.nan  # a model's held-out absolute error on one step, in standard deviations
    multi_step_error: float = math.nan  # from `measure_multi_step_error`


def sum_by_group(scores: Tensor, groups: Tensor, group_count: int = 64) -> Tensor:
    """Sum (policies, rows) scores into (group_count, policies) deviations. Rows of different groups are independent.

    >>> sum_by_group(torch.tensor([[1.0, 2.0, 4.0]]), torch.tensor([0, 1, 2]), 2).tolist()
    [[5.0], [2.0]]
    """
    return scores.new_zeros(group_count, len(scores)).index_add_(0, groups % group_count, scores.T).double()


def convert_model_estimates(estimates: Estimates, multi_step_error: float) -> dict[str, WorkerResult]:
    """Return the neural model's rollouts as two workers: without its penalty, and with it."""
    diagnostics, usable = estimates.diagnostics, ~estimates.diverged
    if not usable.any():
        return {}
    values, errors = estimates.values[usable], estimates.errors[usable]
    deviations = torch.cat([values - values.mean(0), errors.mean(0).diag()]) / len(values) ** 0.5
    step_error = float(diagnostics["step_error"][0]) if "step_error" in diagnostics else math.nan
    return {
        kind: WorkerResult(
            diagnostics[key].double(),
            deviations,
            diagnostics["strayed"].double(),
            step_error,
            multi_step_error,
        )
        for kind, key in (("model", "trusting_return"), ("cautious_model", "return"))
    }
