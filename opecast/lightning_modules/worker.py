"""What the five off-policy workers share."""

from typing import Any

import torch
from torch import Tensor

from opecast.data.ranking.batches import Backups, Estimates, Evaluation, Transitions, WorkerId
from opecast.functional.returns import Objective
from opecast.lightning_modules.ensemble import EnsembleModule
from opecast.nn.scaling import Scaler
from opecast.utilities.hardware import use_fast_matmul

# An estimate has converged when the remaining bias of training is under this fraction of it.
BIAS_TOLERANCE = 0.02


class Worker(EnsembleModule):
    """Estimates every policy's return, once for each seed. Subclasses give `member_losses` and `estimate`."""

    kind: str

    def __init__(
        self, spec: dict[str, Any], members: int, learning_rate: float, weight_decay: float = 0.0
    ) -> None:
        super().__init__(members, learning_rate, weight_decay)
        self.spec = spec
        self.objective = Objective(spec["discount"], spec["horizon"])
        self.observations, self.actions, self.rewards = (
            Scaler(spec[name]) for name in ("observations", "actions", "rewards")
        )
        self.input_size = len(spec["observations"]["mean"]) + spec["action_size"]

    def estimate(self, batch: Evaluation) -> Estimates:
        raise NotImplementedError

    def inputs(self, observations: Tensor, actions: Tensor) -> Tensor:
        """Standardised states beside standardised actions, which may have more leading axes."""
        states = self.observations(observations).expand(*actions.shape[:-1], -1)
        return torch.cat([states, self.actions(actions)], dim=-1)

    def configure_optimizers(self) -> Any:
        return self.add_schedule(super().configure_optimizers())

    def predict_step(self, batch: Evaluation, *_: Any) -> Estimates:
        with use_fast_matmul(self.device):
            return self.estimate(batch)

    def validation_step(self, batch: Evaluation, *_: Any) -> Any:
        return self.predict_step(batch)

    def test_step(self, batch: Evaluation, *_: Any) -> Any:
        return self.predict_step(batch)

    def report(
        self,
        values: Tensor,
        errors: Tensor | float = 0.0,
        reach: Tensor | float = 1.0,
        converged: Tensor | bool = True,
        diverged: Tensor | bool = False,
        **diagnostics: Tensor,
    ) -> Estimates:
        """Name the seeds, the rows of `values`. A seed with a value that is not finite has diverged."""
        values = values.double()
        zeros, ones = torch.zeros_like(values), values.new_ones(len(values), dtype=torch.bool)
        names = [str(WorkerId(self.kind, seed)) for seed in range(len(values))]
        diverged = ~values.isfinite().all(-1) | diverged
        return Estimates(
            names, values, zeros + errors, zeros + reach, ones & converged, diverged, diagnostics
        )


def get_transitions(batch: Transitions | Backups) -> Transitions:
    return batch.steps if isinstance(batch, Backups) else batch
