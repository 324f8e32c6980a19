"""Fitted Q evaluation (Le et al. 2019), for all seeds and policies at once."""

from typing import Any

import torch
from torch import Tensor

from opecast.data.ranking.batches import Backups, Estimates, Evaluation, Transitions
from opecast.functional.returns import compute_steady_return, sum_discounts
from opecast.lightning_modules.worker import BIAS_TOLERANCE, Worker
from opecast.nn.policy_heads import PolicyHeads
from opecast.nn.stacked import ALL

CONVERGENCE_ROW_COUNT = 8192
CHUNK_ROW_COUNT = 256


class FittedQ(Worker):
    """Learns two values of a state and action: the standardised rewards to come, and the steps to come.

    Their weighted sum is Q, and keeping them apart lets a short lookahead be extended to a long horizon. Under a
    finite horizon they also depend on the remaining steps. A timeout never stops bootstrapping; a terminal does.

    Args:
        spec: From the DataModule.
        seeds: Independent estimates.
        hidden: Widths of the hidden layers.
        shared: One network per seed with a head for each policy, instead of a network for each policy.
        learning_rate: Adam's, at its peak.
    """

    kind = "fqe"

    def __init__(
        self,
        spec: dict[str, Any],
        seeds: int = 3,
        hidden: tuple[int, ...] = (128, 64),
        shared: bool = True,
        learning_rate: float = 2e-3,
    ) -> None:
        self.network_count = 1 if shared else spec["policies"]
        super().__init__(spec, seeds * self.network_count, learning_rate)
        self.save_hyperparameters()
        bootstrapped = self.objective.truncate_for_bootstrap()
        self.discount, self.horizon, self.mass = *bootstrapped, bootstrapped.mass
        self.width, has_horizon = max(hidden), self.horizon is not None
        heads = spec["policies"] // self.network_count
        self.net = PolicyHeads(self.members, self.input_size + has_horizon, list(hidden), heads, outputs=2)

    def count_activations(self, batch: Backups) -> int:
        return self.width * len(batch.phases) * self.spec["policies"] // self.network_count

    def member_losses(self, batch: Backups, members: slice) -> Tensor:
        remaining = None if self.horizon is None else (batch.phases * self.horizon).floor() + 1
        errors = self.compute_backup_errors(batch.steps, batch.next_actions, remaining, members)
        return errors.square().mean((1, 2, 3))

    def compute_values(
        self, observations: Tensor, actions: Tensor, remaining: Tensor | None, members: slice = ALL
    ) -> Tensor:
        """Rewards and steps to come: (members, heads, 2, batch), for actions (policies or 1, batch, action)."""
        inputs = self.inputs(observations, actions)
        mass: Any = self.mass
        if remaining is not None:
            mass = sum_discounts(self.discount, remaining).float()
            time_feature = (4 * mass / self.mass - 2)[:, None].expand(len(inputs), -1, -1)
            inputs = torch.cat([inputs, time_feature], dim=-1)
        if len(inputs) > 1 and self.network_count > 1:
            policies = torch.arange(self.members, device=self.device)[members] % self.network_count
            inputs = inputs[policies, None]
        else:
            inputs = inputs[None]
        rewards, steps = self.net(inputs, members).unbind(2)
        # Outputs are of unit size. Where no episode ends, the steps to come are known.
        stops = float(self.spec["stop_rate"] > 0)
        return torch.stack([rewards * mass**0.75, mass + stops * steps * mass**0.75], dim=2)

    def clip_values(self, values: Tensor) -> Tensor:
        """Clip `values` to what the logged rewards allow."""
        low, high = (self.rewards(edge) * self.mass for edge in (self.rewards.low, self.rewards.high))
        rewards, steps = values.unbind(2)
        return torch.stack([rewards.clamp(low, high), steps.clamp(0, self.mass)], dim=2)

    def compute_backup_errors(
        self, steps: Transitions, next_actions: Tensor, remaining: Tensor | None, members: slice = ALL
    ) -> Tensor:
        """The Bellman target minus the value, for each logged step."""
        with torch.no_grad():
            next_values = self.compute_values(
                steps.next_observations, next_actions, None if remaining is None else remaining - 1, members
            )
            immediate = torch.stack([self.rewards(steps.rewards), torch.ones_like(steps.rewards)])
            targets = immediate + self.discount * ~steps.terminals * self.clip_values(next_values)
        return targets - self.compute_values(steps.observations, steps.actions[None], remaining, members)

    def convert_to_returns(self, values: Tensor) -> Tensor:
        """(members, heads, 2, ...) as returns of shape (seeds, policies, ...)."""
        returns = self.rewards.scale * values[:, :, 0] + self.rewards.mean * values[:, :, 1]
        return returns.reshape(-1, self.spec["policies"], *returns.shape[2:])

    def compute_td_errors(self, steps: Transitions, next_actions: Tensor, times: Tensor) -> Tensor:
        """Backup errors in reward units, (seeds, policies, rows), for steps that lie `times` into an episode."""
        errors = []
        for rows in torch.arange(len(times), device=self.device).split(CHUNK_ROW_COUNT):
            remaining = None if self.horizon is None else self.horizon - times[rows]
            chunk_errors = self.compute_backup_errors(steps.take(rows), next_actions[:, rows], remaining)
            errors.append(self.convert_to_returns(chunk_errors))
        return torch.cat(errors, dim=-1)

    def estimate(self, batch: Evaluation) -> Estimates:
        assert batch.backups is not None, "FQE needs batches with the policies' actions"
        steps, next_actions, start_observations, start_actions, phases = batch.backups
        rows = torch.arange(min(CONVERGENCE_ROW_COUNT, len(phases)), device=self.device)
        unclipped = self._compute_mean_values(start_observations, start_actions)
        values = self.clip_values(unclipped)[..., 0]
        return_range = (self.rewards.high.clamp_min(0) - self.rewards.low.clamp_max(0)) * self.mass
        diverged = self.convert_to_returns(unclipped[..., 0] - values).abs().amax(-1) > return_range
        returns, reach = self.convert_to_returns(values), values.new_ones(())
        if self.mass < self.objective.mass * 0.99:
            if len(nonterminal := rows[~steps.terminals[rows]]):
                # The start states represent an episode's first steps, and the logged states the rest.
                logged = self._compute_mean_values(
                    steps.next_observations[nonterminal], next_actions[:, nonterminal]
                )
                start_weight = min(1.0, self.mass / self.spec["mean_episode_length"])
                values = self.clip_values(logged)[..., 0].lerp(values, start_weight)
            returns, reach = self._extrapolate_returns(values)
        times = (phases[rows] * (self.horizon or 1)).floor()
        errors = self.compute_td_errors(steps.take(rows), next_actions[:, rows], times)
        # A mean backup error that exceeds the noise is repeated at every step of the horizon.
        bias = errors.mean(-1).abs() - 3 * errors.std(-1) / len(rows) ** 0.5
        reward_magnitude = torch.hypot(self.rewards.mean, self.rewards.scale)
        converged = (bias <= BIAS_TOLERANCE * reward_magnitude).all(-1)
        return self.report(returns, reach=reach, converged=converged, diverged=diverged)

    def _compute_mean_values(self, observations: Tensor, actions: Tensor) -> Tensor:
        total = torch.zeros((), device=self.device)
        for states, chunk_actions in zip(
            observations.split(CHUNK_ROW_COUNT), actions.split(CHUNK_ROW_COUNT, 1), strict=True
        ):
            remaining = None if self.horizon is None else states.new_full((len(states),), self.horizon)
            total = total + self.compute_values(states, chunk_actions, remaining).sum(-1, keepdim=True)
        return total / len(observations)

    def _extrapolate_returns(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """The full return, if the reward per step and the probability of stopping stay constant."""
        observed_mass = values[:, :, 1].reshape(-1, self.spec["policies"]).double().clamp_min(1)
        hazards = 1 - (1 - 1 / observed_mass) / self.discount
        lifetime = compute_steady_return(torch.ones_like(observed_mass), hazards, self.objective)
        reach = observed_mass / lifetime
        return self.convert_to_returns(values) / reach, reach.clamp_max(1)
