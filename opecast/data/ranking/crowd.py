"""The crowd: workers' estimates and votes as weighted labels for pairs of policies."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import pandas as pd
import torch
from torch import Tensor

from opecast.data.ranking.batches import Estimates
from opecast.data.ranking.policy_tables import UserWorkers
from opecast.data.ranking.task import RankingTask

DEPLOYED = "deployed"
# Lower bound on `reach`, so that every worker has a nonzero loss weight and its slope is learned.
MIN_REACH = 0.03
UNCONVERGED_WEIGHT = 0.25
BOOTSTRAPPING_KINDS = ("fqe", "dr", "dualdice")
# The number of Bellman backups over which a bootstrapping worker's reach is halved.
HALVING_BACKUP_COUNT = 30
# The weight of a pair's deployed returns, relative to all workers together.
DEPLOYED_WEIGHT = 30.0


class PairVotes(NamedTuple):
    """The labels and weights of the crowd's workers `rows`, each (voters, policies, policies)."""

    rows: slice
    labels: Tensor
    weights: Tensor  # 0 where the worker did not vote


@dataclass(frozen=True, eq=False)
class Crowd:
    """Tensors are (workers, policies). `weights` is 0 where a worker gives no value.

    For a worker that votes, `values` holds each policy's win rate and `weights` the share of its pairs with a vote.
    """

    workers: list[str]
    values: Tensor
    errors: Tensor
    weights: Tensor
    votes: PairVotes | None = None

    @staticmethod
    def from_estimates(estimates: Estimates, backup_count: float) -> "Crowd":
        """Drop the workers that diverged, and weight the others without using a true return.

        The weight is the square of `reach`, so that twelve workers that cover a twentieth of the horizon do not
        outvote three that cover all of it. A worker that bootstraps also loses reach over `backup_count` steps, as its
        errors compound, and where a policy is out of distribution, which it cannot detect. Errors include the
        spread between the seeds of a kind.
        """
        kinds = [worker.kind for worker in estimates.worker_ids]
        rows = [row for row, diverged in enumerate(estimates.diverged) if not diverged]
        errors = estimates.errors.clone()
        for kind in set(kinds):
            if len(seeds := [row for row in rows if kinds[row] == kind]) > 1:
                errors[seeds] = torch.hypot(errors[seeds], _compute_seed_spread(estimates.values[seeds]))
        bootstraps = torch.tensor([kind in BOOTSTRAPPING_KINDS for kind in kinds])[:, None]
        in_distribution = torch.ones(()) * (1 - estimates.diagnostics.get("strayed", 0))
        factors = torch.where(bootstraps, in_distribution / (1 + backup_count / HALVING_BACKUP_COUNT), 1.0)
        weights = (estimates.reach * factors).clamp(MIN_REACH, 1).square()
        weights = weights * torch.where(estimates.converged, 1.0, UNCONVERGED_WEIGHT)[:, None]
        return Crowd(
            [estimates.workers[row] for row in rows], estimates.values[rows], errors[rows], weights[rows]
        )

    @staticmethod
    def create_empty(policy_count: int) -> "Crowd":
        return Crowd([], *torch.zeros(3, 0, policy_count, dtype=torch.float64))

    @property
    def voters(self) -> list[str]:
        return self.workers[self.votes.rows] if self.votes else []

    def add_user_workers(self, user: UserWorkers, task: RankingTask) -> "Crowd":
        """Add `user`'s estimates, which have no error and a weight of 1, and then its votes."""
        crowd = self._add_values({name: task.align_to_pool(row) for name, row in user.estimates.items()})
        return crowd if user.votes is None else crowd._add_votes(user.votes, task.names)

    def _add_values(self, workers: Mapping[str, Tensor], weights: Tensor | None = None) -> "Crowd":
        if not workers:
            return self
        values = torch.stack(list(workers.values()))
        return Crowd(
            [*self.workers, *workers],
            torch.cat([self.values, values]),
            torch.cat([self.errors, torch.zeros_like(values)]),
            torch.cat([self.weights, values.isfinite().double() if weights is None else weights]),
            self.votes,
        )

    def _add_votes(self, votes: pd.DataFrame, policies: list[str]) -> "Crowd":
        """A worker's votes on one pair, in either order, are averaged into one label."""
        votes = votes[votes["policy_a"].isin(policies) & votes["policy_b"].isin(policies)]
        codes, workers = pd.factorize(votes["worker"])
        first, second = (pd.Index(policies).get_indexer(votes[name]) for name in ("policy_a", "policy_b"))
        voter, first, second = map(torch.tensor, (codes, first, second))
        outcomes = torch.tensor(votes["label"].to_numpy()).float()
        wins = torch.zeros(len(workers), *[self.values.shape[1]] * 2)
        wins.index_put_((voter, first, second), outcomes, accumulate=True)
        wins.index_put_((voter, second, first), 1 - outcomes, accumulate=True)
        labels = wins / (wins + wins.mT)
        voted = labels.isfinite().float()
        used_names = {*self.workers, DEPLOYED}
        names = [f"votes/{worker}" if worker in used_names else worker for worker in workers]
        win_rates = dict(zip(names, labels.nanmean(-1).double(), strict=True))
        crowd = self._add_values(win_rates, voted.sum(-1).double() / max(len(policies) - 1, 1))
        rows = slice(len(self.workers), len(crowd.workers))
        return replace(crowd, votes=PairVotes(rows, labels.nan_to_num(0.5), voted))

    def add_deployed_returns(self, returns: Tensor) -> "Crowd":
        """Add deployed policies' true returns, and reduce each worker's weight by its errors on their pairs."""
        gaps, true_gaps = (values[..., :, None] - values[..., None, :] for values in (self.values, returns))
        votes = self.votes
        if votes:
            gaps[votes.rows] = votes.labels - 0.5
        signs = (gaps * true_gaps).nan_to_num().sign()
        right, wrong = ((signs == sign).sum((1, 2)) / 2 for sign in (1, -1))
        factors = ((right + 1) / (right + wrong + 1))[:, None] ** 4
        if votes:
            votes = votes._replace(weights=votes.weights * factors[votes.rows, None])
        return replace(self, weights=self.weights * factors, votes=votes)._add_values({DEPLOYED: returns})

    def to(self, device: torch.device) -> "Crowd":
        values, errors, weights = (part.to(device) for part in (self.values, self.errors, self.weights))
        votes = self.votes and PairVotes(self.votes.rows, *(part.to(device) for part in self.votes[1:]))
        return Crowd(self.workers, values, errors, weights, votes)

    def compute_labels(self, policies: Tensor, soft: bool = True) -> tuple[Tensor, Tensor]:
        """Return each worker's probability that the row's policy beats the column's, and that label's weight.

        Both are (workers, policies, policies), and the workers' weights for a pair sum to 1. Without `soft`,
        labels are 0, 0.5 or 1 and all workers have the same weight, as in the paper.
        """
        values, errors, weights = (part[:, policies] for part in (self.values, self.errors, self.weights))
        gaps = values[:, :, None] - values[:, None, :]
        noise = torch.hypot(errors[:, :, None], errors[:, None, :]) * soft
        labels = torch.special.ndtr(gaps / noise).nan_to_num(0.5)
        weights = (weights[:, :, None] * weights[:, None, :]).sqrt() if soft else gaps.isfinite().double()
        if self.votes:
            votes, voted = (part[:, policies[:, None], policies] for part in self.votes[1:])
            labels[self.votes.rows] = votes if soft else (1 + (votes - 0.5).sign()) / 2
            weights[self.votes.rows] = voted if soft else voted.sign()
        weights = weights * (1 - torch.eye(len(policies), device=policies.device))
        worker_weights = weights
        if self.workers[-1] == DEPLOYED:
            worker_weights, weights[-1] = weights[:-1], DEPLOYED_WEIGHT * weights[-1]
        worker_weights /= worker_weights.sum(0).clamp_min(1e-30)
        return labels.float(), weights.float()


def _compute_seed_spread(values: Tensor) -> Tensor:
    """Return the residual standard deviation of the seeds about their mean, after each seed's shift and scale."""
    centred = values - values.mean(-1, keepdim=True)
    common = centred.mean(0)
    scales = (centred @ common / common.square().sum()).nan_to_num(0.0)
    residuals = centred - scales[:, None] * common
    return (residuals.square().sum() / ((len(values) - 1) * values.shape[1])).sqrt()
