"""Weighted doubly robust estimation (Thomas and Brunskill 2016)."""

from typing import Any

import torch
from torch import Tensor

from opecast.data.ranking.batches import Backups, Estimates, Evaluation
from opecast.functional.returns import compute_step_weights
from opecast.functional.stepwise_weights import compute_effective_episodes, sum_by_time
from opecast.lightning_modules.fqe import FittedQ
from opecast.lightning_modules.importance_sampling import CHUNK_ROW_COUNT, ImportanceSampling
from opecast.lightning_modules.worker import Worker

# Below this discounted weight, a correction is too small to be worth computing.
MIN_STEP_WEIGHT = 0.01


class DoublyRobust(Worker):
    """FQE's estimate, plus its importance-weighted backup errors along the logged episodes.

    It trains an FQE and an importance-sampling worker, and reports their estimates before its own.

    Args:
        spec: From the DataModule.
        seeds: Independent estimates.
        hidden: Widths of FQE's hidden layers.
        learning_rate: Adam's, at its peak.
    """

    kind = "dr"

    def __init__(
        self,
        spec: dict[str, Any],
        seeds: int = 3,
        hidden: tuple[int, ...] = (128, 64),
        learning_rate: float = 2e-3,
    ) -> None:
        super().__init__(spec, seeds, learning_rate)
        self.save_hyperparameters()
        self.critic = FittedQ(spec, seeds, hidden)
        self.sampler = ImportanceSampling(spec, seeds)

    def count_activations(self, batch: Backups) -> int:
        return self.critic.count_activations(batch)

    def member_losses(self, batch: Backups, members: slice) -> Tensor:
        return self.critic.member_losses(batch, members) + self.sampler.member_losses(batch, members)

    def estimate(self, batch: Evaluation) -> Estimates:
        direct = self.critic.estimate(batch)
        batch = self.sampler.truncate_episodes(batch)
        discount = self.critic.discount
        rows = (discount ** batch.times.double() >= MIN_STEP_WEIGHT).nonzero()[:, 0]
        steps, times = batch.episodes.take(rows), batch.times[rows]
        noise = torch.randn(
            len(rows),
            batch.pool.noise_size,
            generator=batch.create_generator("next actions"),
            device=self.device,
        )
        chunks = zip(
            steps.next_observations.split(CHUNK_ROW_COUNT), noise.split(CHUNK_ROW_COUNT), strict=True
        )
        next_actions = torch.cat(
            [batch.pool.act(states[None], chunk_noise) for states, chunk_noise in chunks], dim=1
        )
        td_errors = self.critic.compute_td_errors(steps, next_actions, times) * (
            steps.has_next | steps.terminals
        )
        sampled, corrections, errors = [], [], []
        for weights, td_error in zip(self.sampler.compute_weights(batch), td_errors, strict=True):
            sampled.append(self.sampler.compute_weighted_return(weights, batch))
            weights = weights[:, rows]
            step_weights = compute_step_weights(sum_by_time(weights * steps.terminals, times), discount)
            corrections.append((step_weights * sum_by_time(weights * td_error, times)).sum(-1))
            variance = (step_weights.square() / compute_effective_episodes(weights, times)).sum(
                -1
            ) * td_error.square().mean(-1)
            errors.append(variance.sqrt())
        weighted = self.sampler.report_seeds(sampled)
        corrected = self.report(
            direct.values + torch.stack(corrections),
            torch.stack(errors),
            direct.reach.maximum(weighted.reach),
            direct.converged,
            direct.diverged,
        )
        return Estimates.join(direct, weighted, corrected)
