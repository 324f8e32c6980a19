"""The logging policy, learned from a log that has no propensities."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from opecast.data.bandit.batches import LoggedRows, Moments, Queries
from opecast.data.bandit.encoding import BanditEncoding
from opecast.functional.likelihoods import compute_bernoulli_log_mass, compute_mixture_log_density
from opecast.lightning_modules.bandit_ensemble import BanditEnsemble
from opecast.lightning_modules.term_initialization import TrainingData
from opecast.utilities.errors import InputError

# The search for terms takes time in proportion to the number of classes.
MAX_TERM_CLASSES = 16


class BehaviourEnsemble(BanditEnsemble):
    """A softmax over discrete actions or over a row's own candidates, or a mixture density over continuous ones.

    The arguments are those of `RewardEnsemble`.
    """

    def __init__(
        self,
        spec: dict[str, Any],
        members: int = 10,
        hidden: tuple[int, ...] = (48, 24),
        components: int = 3,
        learning_rate: float = 1.2e-2,
        weight_decay: float = 0.03,
        patience: int = 3,
        backbone: type[nn.Module] | None = None,
        plain: bool = False,
    ) -> None:
        super().__init__(members, learning_rate, weight_decay, patience)
        self.save_hyperparameters(logger=False)
        self.encoding = BanditEncoding.from_spec(spec["encoding"])
        self.build_networks(plain or backbone is not None)

    def build_networks(self, plain: bool) -> None:
        encoding, class_count = self.encoding, len(self.encoding.labels or ())
        self.components = 0 if class_count else self.hparams["components"]
        input_size, output_size = encoding.contexts.size, class_count or 3 * self.components
        if encoding.has_candidates:
            input_size, output_size = input_size + encoding.action_size, 1
        if plain or encoding.has_candidates or class_count > MAX_TERM_CLASSES or not input_size:
            self.set_plain_network(
                [input_size, *self.hparams["hidden"], output_size], self.hparams["backbone"]
            )
        else:
            self.set_term_network(0, class_count if class_count > 2 else 1, self.components)

    @property
    def log_outcome_scale(self) -> float:
        scaler = self.encoding.action_scaler
        return math.log(scaler[1][0]) if scaler and self.encoding.labels is None else 0.0

    def get_training_data(self, rows: LoggedRows) -> TrainingData:
        inputs = rows.contexts
        if rows.candidates is not None:
            inputs = inputs[:, :, None].expand(-1, -1, rows.candidates.shape[2], -1)
            inputs = torch.cat([inputs, rows.candidates], -1)
        return TrainingData(inputs, rows.actions, rows.action_weights)

    def compute_output_log_likelihood(self, outputs: Tensor, values: Tensor) -> Tensor:
        if self.components:
            return compute_mixture_log_density(outputs[:, : 3 * self.components], values)
        if outputs.shape[1] < len(self.encoding.labels or ()):
            return compute_bernoulli_log_mass(outputs[:, 0], values.to(outputs.dtype))
        return outputs.log_softmax(1).gather(1, values.expand(len(outputs), -1)[:, None])[:, 0]

    def predict_step(self, batch: Queries) -> Moments:
        """Each member's probability of the logged action, or its density in the action's own unit."""
        if batch.logged is None:
            raise InputError(
                "BehaviourEnsemble predicts the probability of logged actions, and these rows have none."
            )
        log_likelihood = self.compute_log_likelihood(self.best, batch.logged, batch.members).double()
        propensities = (log_likelihood - self.log_outcome_scale).exp()[..., None]
        return Moments(batch.rows, propensities, torch.zeros_like(propensities))
