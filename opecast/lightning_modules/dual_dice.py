"""DualDICE (Nachum et al. 2019): the ratio of a policy's discounted visits to the log's."""

from typing import Any

import torch
from torch import Tensor

from opecast.data.ranking.batches import Backups, Estimates, Evaluation
from opecast.functional.returns import compute_steady_return
from opecast.lightning_modules.worker import Worker
from opecast.nn.policy_heads import PolicyHeads

CHUNK_ROW_COUNT = 2048
MAX_FLOW_IMBALANCE = 0.1
# A geometric discount puts 1 - 1/e of its weight inside the finite horizon that it approximates.
FINITE_HORIZON_REACH = 0.63


class DualDice(Worker):
    """Solves the saddle point of the paper's Eq. 11 with f(x) = x²/2, by descent in nu and ascent in zeta.

    The ratios zeta weight the logged rewards and terminals, which gives a reward per step and a probability of
    stopping, and so a return. The method has no time input: a finite horizon becomes a discount of equal mass.

    Args:
        spec: From the DataModule.
        seeds: Independent estimates.
        hidden: Widths of the hidden layers.
        learning_rate: Adam's, at its peak.
    """

    kind = "dualdice"

    def __init__(
        self,
        spec: dict[str, Any],
        seeds: int = 3,
        hidden: tuple[int, ...] = (64, 64),
        learning_rate: float = 2e-3,
    ) -> None:
        super().__init__(spec, seeds, learning_rate)
        self.save_hyperparameters()
        bootstrapped = self.objective.truncate_for_bootstrap()
        self.mass, self.horizon, self.width = bootstrapped.mass, bootstrapped.horizon, max(hidden)
        self.discount = 1 - 1 / self.mass
        self.nu, self.zeta = (
            PolicyHeads(seeds, self.input_size, list(hidden), spec["policies"], outputs=1) for _ in range(2)
        )

    def count_activations(self, batch: Backups) -> int:
        return self.width * len(batch.phases) * self.spec["policies"]

    def member_losses(self, batch: Backups, members: slice) -> Tensor:
        steps, batch_size = batch.steps, len(batch.phases)
        logged = self.inputs(steps.observations, steps.actions)[None, None]
        policy_inputs = self.inputs(
            torch.cat([steps.next_observations, batch.start_observations]),
            torch.cat([batch.next_actions, batch.start_actions], dim=1),
        )
        next_nu, start_nu = self.nu(policy_inputs[None], members).tensor_split([batch_size], dim=-1)
        logged_nu, next_nu = self.nu(logged, members), self.discount * ~steps.terminals * next_nu
        ratios = 1 + self.zeta(logged, members)
        # Centring f on 1 leaves the ratios as they are, and removes from nu a constant of 1 / (1 - discount).
        targets = 1 + (logged_nu - next_nu).detach()
        # Zeta's optimum is the mean target at a state and action. Using the target itself where that is
        # unbiased, as TDC does (Sutton et al. 2009), stops nu and zeta from oscillating.
        start_term = (1 - self.discount) * start_nu.mean(-1)
        descent = (logged_nu * targets - next_nu * ratios.detach()).mean(-1) - start_term
        return (descent + (ratios - targets).square().mean(-1) / 2).mean((1, 2))

    def estimate(self, batch: Evaluation) -> Estimates:
        assert batch.backups is not None, "DualDICE needs batches with the policies' actions"
        steps = batch.backups.steps
        inputs = self.inputs(steps.observations, steps.actions)
        chunks = [self.zeta(chunk[None, None])[:, :, 0] for chunk in inputs.split(CHUNK_ROW_COUNT)]
        with torch.autocast(self.device.type, enabled=False):
            ratios = (1 + torch.cat(chunks, dim=-1)).clamp_min(0) / len(inputs)
            visits = ratios.sum(-1)
            rewards = self.rewards.restore(ratios @ self.rewards(steps.rewards) / visits)
            hazards = ratios @ steps.terminals.float() / visits
            imbalance = self._compute_flow_imbalance(ratios, batch.backups)
        lifetime = compute_steady_return(torch.ones_like(rewards), hazards, self.objective)
        observed_mass = 1 / (1 - self.discount * (1 - hazards))
        return self.report(
            rewards * lifetime,
            errors=self.rewards.scale * lifetime * ratios.norm(dim=-1) / visits,
            reach=(observed_mass / lifetime).clamp_max(1) * (FINITE_HORIZON_REACH if self.horizon else 1),
            converged=(imbalance <= MAX_FLOW_IMBALANCE).all(-1),
        )

    def _compute_flow_imbalance(self, ratios: Tensor, backups: Backups) -> Tensor:
        """At the saddle point, as much flows into each state and action as out. This checks it on average.

        An error in the total adds up over the whole horizon; one in a coordinate, over about its square root.
        """
        steps, starts = backups.steps, self.inputs(backups.start_observations, backups.start_actions).mean(1)
        continuation = self.discount * ~steps.terminals * ratios
        states, actions = self.observations(steps.next_observations), self.actions(backups.next_actions)
        inflow = torch.cat(
            [continuation @ states, torch.einsum("spr,pra->spa", continuation, actions)], dim=-1
        )
        residuals = ratios @ self.inputs(steps.observations, steps.actions) - inflow - starts / self.mass
        total = (ratios - continuation).sum(-1) * self.mass - 1
        return total.abs().maximum(residuals.abs().amax(-1) * self.mass**0.5)
