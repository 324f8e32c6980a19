"""The learned features of a state, on which values and occupancy ratios are regressed."""

from typing import Any

import torch
from torch import Tensor, nn

from opecast.data.episodes.batches import TransitionQueries, Transitions
from opecast.lightning_modules.early_stopped import EarlyStoppedEnsemble
from opecast.nn.stacked import StackedMLP


class TransitionEnsemble(EarlyStoppedEnsemble):
    """Predicts what follows each action in a state. No target's value is a response, so one training serves all.

    A member maps the state to a (code, response) matrix, and multiplies it by the action's code. Whatever predicts
    rewards and transitions is therefore linear in the last hidden layer.

    Args:
        spec: `EpisodeDataModule.spec`.
        members: A multiple of the 5 folds.
        patience: Epochs without a gain on held-out episodes before training stops.
    """

    def __init__(
        self,
        spec: dict[str, Any],
        members: int = 5,
        hidden: tuple[int, ...] = (64, 64),
        learning_rate: float = 1e-2,
        weight_decay: float = 0.1,
        patience: int = 2,
    ) -> None:
        sizes = [spec["state_size"], *hidden, spec["code_size"] * spec["response_size"]]
        super().__init__(members, learning_rate, weight_decay, patience)
        self.save_hyperparameters(logger=False)
        self.set_network(StackedMLP(members, sizes, "silu"), max(sizes))

    def _predict_responses(self, net: nn.Module, rows: Transitions, members: slice) -> Tensor:
        """Return (members, responses, batch) means."""
        matrices = net(rows.states, members).mT.float().unflatten(1, (rows.codes.shape[2], -1))
        return (matrices * rows.codes.mT[:, :, None]).sum(1)

    def compute_log_likelihood(self, net: nn.Module, rows: Transitions, members: slice) -> Tensor:
        """That of a unit-variance Gaussian for each response, averaged, without the constant."""
        return -0.5 * (self._predict_responses(net, rows, members) - rows.responses.mT).square().mean(1)

    def get_outcomes(self, batch: TransitionQueries) -> Transitions:
        return batch.rows

    def predict_step(self, batch: TransitionQueries) -> Tensor:
        return self._predict_responses(self.best, *batch).mT

    @torch.no_grad()
    def compute_features(self, states: Tensor, member: int) -> Tensor:
        """Return one member's last hidden layer for (rows, inputs) `states`."""
        assert isinstance(self.best, StackedMLP)
        for weight, bias in zip(list(self.best.weights)[:-1], self.best.biases, strict=False):
            states = nn.functional.silu(torch.addmm(bias[member].T, states, weight[member].T), inplace=True)
        return states
