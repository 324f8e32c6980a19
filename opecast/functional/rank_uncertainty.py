"""The uncertainty of a ranking, from Monte Carlo draws of every policy's return."""

import torch
from torch import Tensor

from opecast.functional.ranking import compute_average_ranks, compute_regrets, compute_spearman


def draw_returns(
    values: Tensor, errors: Tensor, weights: Tensor, draw_count: int, generator: torch.Generator
) -> Tensor:
    """Draw (draws, policies) returns from the mixture Σ_m weights_m N(values_m, errors_m²) over workers m.

    >>> values, weights = torch.tensor([[1.0, 2.0], [5.0, 3.0]]), torch.tensor([0.0, 1.0])
    >>> draw_returns(values, torch.zeros(2, 2), weights, 1, torch.Generator()).tolist()
    [[5.0, 3.0]]
    """
    workers = weights.multinomial(draw_count, replacement=True, generator=generator)
    return values[workers] + errors[workers] * torch.randn(draw_count, values.shape[1], generator=generator)


def draw_win_counts(wins: Tensor, draw_count: int, generator: torch.Generator) -> Tensor:
    """Draw (draws, policies) win counts of round-robin tournaments in which i beats j with probability wins_ij.

    >>> draw_win_counts(torch.tensor([[0.5, 0.0], [1.0, 0.5]]), 1, torch.Generator()).tolist()
    [[0.0, 1.0]]
    """
    outcomes = (torch.bernoulli(wins, generator=generator) for _ in range(draw_count))
    return torch.stack([won.triu(1).sum(1) + (1 - won).triu(1).sum(0) for won in outcomes])


def compute_rank_intervals(returns: Tensor, order: Tensor, coverage: float) -> Tensor:
    """Return the (1 ± coverage) / 2 quantiles of each policy's rank, widened to include its rank in `order`.

    The result is (policies, 2), and rank 1 is the best.

    >>> compute_rank_intervals(torch.tensor([[3.0, 2, 1], [2, 3, 1]]), torch.arange(3), 0.9).tolist()
    [[1, 2], [1, 2], [3, 3]]
    """
    ranks = len(order) + 1 - compute_average_ranks(returns)
    reported = order.argsort() + 1
    best = ranks.quantile((1 - coverage) / 2, dim=0, interpolation="nearest").floor().long()
    worst = ranks.quantile((1 + coverage) / 2, dim=0, interpolation="nearest").ceil().long()
    return torch.stack([best.minimum(reported), worst.maximum(reported)], dim=1)


def compute_best_probabilities(returns: Tensor) -> Tensor:
    """Return the share of the draws in which each policy has the highest return. Tied policies split a draw.

    >>> compute_best_probabilities(torch.tensor([[3.0, 2, 1], [2, 2, 1]])).tolist()
    [0.75, 0.25, 0.0]
    """
    is_best = (returns == returns.amax(1, keepdim=True)).double()
    return (is_best / is_best.sum(1, keepdim=True)).mean(0)


def select_credible_set(probabilities: Tensor, coverage: float) -> Tensor:
    """Return the fewest indices whose `probabilities` sum to at least `coverage`, the most probable first.

    >>> select_credible_set(torch.tensor([0.25, 0.03, 0.72]), 0.95).tolist()
    [2, 0]
    """
    ordered, indices = probabilities.sort(descending=True, stable=True)
    return indices[ordered.cumsum(0) - ordered < coverage]


def compute_order_probability(
    returns: Tensor, scores: Tensor, min_spearman: float, max_regret: float
) -> float:
    """Return the share of the draws in which `scores` has Spearman ≥ `min_spearman` and regret@1 ≤ `max_regret`.

    >>> compute_order_probability(torch.tensor([[3.0, 2, 1], [2, 3, 1]]), torch.tensor([9.0, 5, 1]), 0.7, 0.1)
    0.5
    """
    is_close = compute_regrets(returns)[:, scores.argmax()] <= max_regret
    return float((is_close & (compute_spearman(scores, returns) >= min_spearman)).double().mean())


def compute_expected_spearman(returns: Tensor, scores: Tensor) -> float:
    """Return the mean over the draws of Spearman(scores, returns). A draw in which all policies tie counts as 0.

    >>> compute_expected_spearman(torch.tensor([[1.0, 2.0], [4.0, 4.0]]), torch.tensor([0.0, 1.0]))
    0.5
    """
    return float(compute_spearman(scores, returns).nan_to_num().mean())
