"""Per-step importance weights over episodes of any length, concatenated with no padding."""

import torch
from torch import Tensor

# Replaces log 0, so that weights stay defined when a policy would leave every logged episode.
MIN_LOG_RATIO = -1e3


def compute_episode_times(episode_starts: Tensor) -> Tensor:
    """Return each row's step index within its episode.

    >>> compute_episode_times(torch.tensor([True, False, False, True])).tolist()
    [0, 1, 2, 0]
    """
    rows = torch.arange(len(episode_starts), device=episode_starts.device)
    return rows - torch.where(episode_starts, rows, 0).cummax(0).values


def sum_by_time(values: Tensor, times: Tensor) -> Tensor:
    """Sum the last axis, which runs over rows, into one entry for each step index.

    >>> sum_by_time(torch.tensor([1.0, 2.0, 4.0]), torch.tensor([0, 1, 0])).tolist()
    [5.0, 2.0]
    """
    return values.new_zeros(*values.shape[:-1], int(times.max()) + 1).index_add_(-1, times, values)


def compute_normalised_weights(log_ratios: Tensor, times: Tensor) -> Tensor:
    """Return w_et = r_et / Σ_e r_et, where r_et is the product of episode e's ratios up to step t.

    This is per-decision weighted importance sampling (Precup, Sutton and Singh 2000), in log space and float64.

    >>> compute_normalised_weights(torch.tensor([3.0, 5, 1]).log(), torch.tensor([0, 1, 0])).round(decimals=2).tolist()
    [0.75, 1.0, 0.25]
    """
    log_ratios = log_ratios.double().clamp(MIN_LOG_RATIO, -MIN_LOG_RATIO)
    totals = log_ratios.cumsum(-1)
    first_rows = torch.arange(len(times), device=times.device) - times
    log_weights = totals - (totals - log_ratios)[..., first_rows]
    largest = torch.full_like(sum_by_time(log_weights, times), -torch.inf)
    largest.scatter_reduce_(-1, times.expand_as(log_weights), log_weights, "amax")
    weights = (log_weights - largest[..., times]).exp()
    return weights / sum_by_time(weights, times)[..., times]


def compute_effective_episodes(weights: Tensor, times: Tensor) -> Tensor:
    """Return the effective sample size 1 / Σ_e w_et² of normalised weights at each step (Kish 1965).

    >>> compute_effective_episodes(torch.tensor([0.5, 1.0, 0.5]), torch.tensor([0, 1, 0])).tolist()
    [2.0, 1.0]
    """
    return 1 / sum_by_time(weights.square(), times)
