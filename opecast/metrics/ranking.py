"""Spearman's correlation and regret@k, as torchmetrics classes."""

from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from opecast.functional.ranking import compute_regret_at_k, compute_spearman


class RankingMetric(Metric):
    """Keeps one score and one true return for each of `policies` ids.

    A policy that is seen twice, as when DDP pads a batch, counts once, with its maximum.
    One with a NaN truth does not count.
    """

    full_state_update = False
    scores: Tensor
    truth: Tensor

    def __init__(self, policies: int, **settings: Any) -> None:
        super().__init__(**settings)
        for name in ("scores", "truth"):
            self.add_state(
                name, torch.full((policies,), -torch.inf, dtype=torch.float64), dist_reduce_fx="max"
            )

    def update(self, ids: Tensor, scores: Tensor, truth: Tensor) -> None:
        for state, values in ((self.scores, scores), (self.truth, truth)):
            state.scatter_reduce_(
                0, ids.long(), values.double().nan_to_num(-torch.inf, torch.inf, -torch.inf), "amax"
            )

    def compute(self) -> Tensor:
        known = self.truth.isfinite()
        if known.sum() < 2:
            return self.truth.new_tensor(torch.nan)
        return self.compute_metric(self.scores[known], self.truth[known])

    def compute_metric(self, scores: Tensor, truth: Tensor) -> Tensor:
        raise NotImplementedError


class Spearman(RankingMetric):
    """Unlike torchmetrics' own, it ranks NaN last, and is exact with large groups of ties."""

    higher_is_better = True

    def compute_metric(self, scores: Tensor, truth: Tensor) -> Tensor:
        return compute_spearman(scores, truth)


class RegretAtK(RankingMetric):
    """(best true return - best true return among the top `k`) / (best - worst)."""

    higher_is_better = False

    def __init__(self, policies: int, k: int = 1, **settings: Any) -> None:
        super().__init__(policies, **settings)
        self.k = k

    def compute_metric(self, scores: Tensor, truth: Tensor) -> Tensor:
        return compute_regret_at_k(scores, truth, self.k)


def compute_ranking_quality(scores: Tensor, truth: Tensor, ks: tuple[int, ...] = (1, 3)) -> dict[str, Tensor]:
    """Spearman and each regret@k of a whole set of policies, on their device."""
    policy_count = len(scores)
    metrics = {"spearman": Spearman(policy_count)} | {f"regret@{k}": RegretAtK(policy_count, k) for k in ks}
    ids = torch.arange(policy_count, device=scores.device)
    return {name: metric.to(scores.device)(ids, scores, truth) for name, metric in metrics.items()}
