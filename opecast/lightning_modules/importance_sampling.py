"""Per-decision weighted importance sampling (Precup et al. 2000)."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from opecast.data.ranking.batches import Backups, Estimates, Evaluation, Transitions
from opecast.functional.returns import compute_expected_return, compute_step_weights
from opecast.functional.stepwise_weights import (
    compute_effective_episodes,
    compute_normalised_weights,
    sum_by_time,
)
from opecast.lightning_modules.worker import Worker, get_transitions
from opecast.nn.stacked import ALL, StackedMLP
from opecast.policies import distributions

CHUNK_ROW_COUNT = 2048
# A policy with no density is smoothed by a Gaussian this wide, in units of the logged actions' standard deviation.
BANDWIDTH = 0.3
# A step counts as observed while this many episodes still carry weight.
MIN_EFFECTIVE_EPISODES = 10


class ImportanceSampling(Worker):
    """Reweights logged episodes. It clones the behaviour policy, for logs that hold no action probabilities.

    Each step's reward and probability of stopping are weighted means over the episodes that reach it, so
    episodes of any length need no padding, and a timeout is not mistaken for a terminal.

    Args:
        spec: From the DataModule.
        seeds: Independent clones.
        hidden: Widths of the hidden layers.
        learning_rate: Adam's, at its peak.
    """

    kind = "iw"

    def __init__(
        self,
        spec: dict[str, Any],
        seeds: int = 3,
        hidden: tuple[int, ...] = (64, 64),
        learning_rate: float = 2e-3,
    ) -> None:
        super().__init__(spec, seeds, learning_rate)
        self.save_hyperparameters()
        outputs = spec["action_size"] * (1 if spec["discrete"] else 2)
        self.net = StackedMLP(seeds, [spec["observation_size"], *hidden, outputs], "relu")
        largest = max(map(abs, spec["actions"]["low"] + spec["actions"]["high"]))
        self.squashed = 0.9 < largest <= 1

    def compute_behaviour_log_probs(
        self, observations: Tensor, actions: Tensor, members: slice = ALL
    ) -> Tensor:
        outputs = self.net(self.observations(observations)[None], members).float()
        if self.spec["discrete"]:
            return distributions.compute_categorical_log_prob(outputs.log_softmax(-1), actions)
        mean, log_std = outputs.chunk(2, dim=-1)
        log_std = log_std.clamp(-5, 3)
        if self.squashed:
            return distributions.compute_tanh_gaussian_log_prob(mean, log_std, actions).sum(-1)
        # Standardising changes every density by one factor, which normalising the weights removes.
        return distributions.compute_gaussian_log_prob(mean, log_std, self.actions(actions)).sum(-1)

    def member_losses(self, batch: Backups | Transitions, members: slice) -> Tensor:
        steps = get_transitions(batch)
        return -self.compute_behaviour_log_probs(steps.observations, steps.actions, members).mean(-1)

    def truncate_episodes(self, batch: Evaluation) -> Evaluation:
        rows = (batch.times < self.objective.effective_horizon).nonzero()[:, 0]
        log_probs = None if batch.action_log_probs is None else batch.action_log_probs[rows]
        return batch._replace(
            episodes=batch.episodes.take(rows), times=batch.times[rows], action_log_probs=log_probs
        )

    def compute_weights(self, batch: Evaluation) -> Iterator[Tensor]:
        """Each seed's weights, (policies, rows). They are computed in full precision."""
        generator, targets, behaviours = batch.create_generator("smoothing"), [], []
        steps = batch.episodes
        with torch.autocast(self.device.type, enabled=False):
            for states, actions in zip(
                steps.observations.split(CHUNK_ROW_COUNT), steps.actions.split(CHUNK_ROW_COUNT), strict=True
            ):
                targets.append(self._compute_target_log_probs(batch, states, actions, generator))
                if batch.action_log_probs is None:
                    behaviours.append(self.compute_behaviour_log_probs(states, actions))
        target = torch.cat(targets, dim=-1)
        if batch.action_log_probs is not None:
            yield from [
                compute_normalised_weights(target - batch.action_log_probs, batch.times)
            ] * self.members
        else:
            yield from (
                compute_normalised_weights(target - seed, batch.times)
                for seed in torch.cat(behaviours, dim=-1)
            )

    def _compute_target_log_probs(
        self, batch: Evaluation, states: Tensor, actions: Tensor, generator: torch.Generator
    ) -> Tensor:
        exact = batch.pool.log_prob(states, actions)
        noise = torch.randn(len(states), batch.pool.noise_size, generator=generator, device=self.device)
        if not exact.isnan().any():
            return exact
        sampled = batch.pool.act(states[None], noise)
        if self.spec["discrete"]:
            smoothed = (sampled * actions).sum(-1).log()
        else:
            smoothed = -0.5 * ((sampled - actions) * self.actions.inverse / BANDWIDTH).square().sum(-1)
        return torch.where(exact.isnan(), smoothed, exact)

    def compute_weighted_return(self, weights: Tensor, batch: Evaluation) -> tuple[Tensor, Tensor, Tensor]:
        """One seed's returns, a bound on their standard errors, and their reach."""
        steps, times, objective = batch.episodes, batch.times, self.objective
        rewards, hazards = (
            sum_by_time(weights * column, times) for column in (steps.rewards, steps.terminals)
        )
        step_weights = compute_step_weights(hazards, objective.discount)
        episodes = compute_effective_episodes(weights, times)
        lifetime = compute_expected_return(torch.ones_like(rewards), hazards, objective)
        errors = (
            self.rewards.scale * lifetime * (step_weights / episodes.sqrt()).sum(-1) / step_weights.sum(-1)
        )
        reach = (step_weights * (episodes / MIN_EFFECTIVE_EPISODES).clamp_max(1).square()).sum(-1) / lifetime
        return compute_expected_return(rewards, hazards, objective), errors, reach

    def report_seeds(self, by_seed: list[tuple[Tensor, Tensor, Tensor]]) -> Estimates:
        values, errors, reach = (torch.stack(column) for column in zip(*by_seed, strict=True))
        return self.report(values, errors, reach)

    def estimate(self, batch: Evaluation) -> Estimates:
        batch = self.truncate_episodes(batch)
        return self.report_seeds(
            [self.compute_weighted_return(weights, batch) for weights in self.compute_weights(batch)]
        )
