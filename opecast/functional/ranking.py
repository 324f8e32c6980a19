"""Scoring a ranking, and turning pairwise comparisons into one. Policies are the last axis."""

import torch
from torch import Tensor


def compute_average_ranks(values: Tensor) -> Tensor:
    """Return rank_i = #{v < v_i} + (#{v = v_i} + 1) / 2 in float64, as SciPy's `rankdata` does. NaN ranks lowest.

    >>> compute_average_ranks(torch.tensor([5.0, 1.0, 5.0])).tolist()
    [2.5, 1.0, 2.5]
    """
    values = torch.where(values.isnan(), -torch.inf, values.double()).contiguous()
    ordered = values.sort(-1).values
    below, up_to = torch.searchsorted(ordered, values), torch.searchsorted(ordered, values, right=True)
    return (below + up_to + 1).double() / 2


def compute_spearman(scores: Tensor, truth: Tensor) -> Tensor:
    """Return Pearson's correlation of the average ranks (Spearman 1904), or NaN where either side is constant.

    >>> compute_spearman(torch.tensor([1.0, 2.0, 3.0]), torch.tensor([1.0, 3.0, 2.0])).item()
    0.5
    """
    first, second = (compute_average_ranks(values) - (values.shape[-1] + 1) / 2 for values in (scores, truth))
    return (first * second).sum(-1) / (first.square().sum(-1) * second.square().sum(-1)).sqrt()


def compute_regrets(truth: Tensor) -> Tensor:
    """Return (max(truth) - truth) / (max(truth) - min(truth)), or 0 where all policies tie.

    >>> compute_regrets(torch.tensor([10.0, 8.0, 2.0])).tolist()
    [0.0, 0.25, 1.0]
    """
    best, worst = truth.amax(-1, keepdim=True), truth.amin(-1, keepdim=True)
    return torch.where(best > worst, (best - truth) / (best - worst), 0.0)


def compute_regret_at_k(scores: Tensor, truth: Tensor, k: int) -> Tensor:
    """Return the smallest regret among the `k` highest scores (PoRank, IJCAI 2024). Ties go to the worse policy.

    >>> compute_regret_at_k(torch.tensor([0.0, 2.0, 1.0]), torch.tensor([10.0, 8.0, 2.0]), k=2).item()
    0.25
    """
    worst_first = truth.argsort(dim=-1, stable=True)
    order = compute_average_ranks(scores)[..., worst_first].argsort(dim=-1, descending=True, stable=True)
    return compute_regrets(truth.double())[worst_first][order[..., :k]].amin(-1)


def compute_win_matrix(values: Tensor) -> Tensor:
    """Return wins_ij = (1 + sign(values_i - values_j)) / 2.

    >>> compute_win_matrix(torch.tensor([3.0, 1.0])).tolist()
    [[0.5, 1.0], [0.0, 0.5]]
    """
    return (1 + (values[..., :, None] - values[..., None, :]).sign()) / 2


def compute_mean_win_probability(wins: Tensor) -> Tensor:
    """Return PoRank's score, Σ_{j≠i} wins_ij / (n - 1).

    >>> compute_mean_win_probability(torch.tensor([[0.5, 0.75], [0.25, 0.5]])).tolist()
    [0.75, 0.25]
    """
    others = wins.shape[-1] - 1
    total = wins.sum(-1) - wins.diagonal(dim1=-2, dim2=-1)
    return total / others if others else torch.full_like(total, 0.5)


def compute_luce_scores(wins: Tensor) -> Tensor:
    """Return s with wins_ij ≈ sigmoid(s_i - s_j), by Luce spectral ranking (Maystre and Grossglauser 2015).

    >>> round(compute_luce_scores(torch.tensor([[0.5, 0.75], [0.25, 0.5]])).diff().item(), 1)  # -log 3
    -1.1
    """
    import choix

    if len(wins) < 2:
        return wins.new_zeros(len(wins))
    counts = wins.double().cpu().clone().fill_diagonal_(0).numpy()
    # Smoothing keeps the strength of a policy that never loses finite.
    return torch.as_tensor(choix.lsr_pairwise_dense(counts, alpha=1e-3), dtype=wins.dtype, device=wins.device)


def compute_majority_vote(estimates: Tensor) -> Tensor:
    """Return the share of the other policies that most workers (the first axis) put below each one (Copeland's rule).

    >>> compute_majority_vote(torch.tensor([[1.0, 2, 3], [1, 2, 3], [900, 2, 1]])).tolist()
    [0.0, 0.5, 1.0]
    """
    return compute_mean_win_probability((1 + (compute_win_matrix(estimates).mean(0) - 0.5).sign()) / 2)


def compute_quantile_positions(values: Tensor, reference: Tensor) -> Tensor:
    """Return the interpolated empirical quantile of `values` in the sorted `reference`, from 0 to 1.

    A value that is d beyond an end adds ±log(1 + d / range), so that the order is always kept.

    >>> compute_quantile_positions(torch.tensor([0.0, 5.5, 10.0]), torch.tensor([0.0, 1.0, 10.0])).tolist()
    [0.0, 0.75, 1.0]
    """
    inside = values.clamp(reference[0], reference[-1]).contiguous()
    below, up_to = torch.searchsorted(reference, inside), torch.searchsorted(reference, inside, right=True)
    low, high = reference[up_to - 1], reference[below]
    positions = torch.where(high > low, up_to - 1 + (inside - low) / (high - low), (below + up_to - 1) / 2)
    span = reference[-1] - reference[0]
    beyond = (values - inside) / torch.where(span > 0, span, 1.0)
    return positions / max(len(reference) - 1, 1) + beyond.sign() * beyond.abs().log1p()
