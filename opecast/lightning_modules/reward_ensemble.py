"""DataCOPE's ensemble: each member predicts the distribution of the reward, given a context and an action."""

import math
from typing import Any, cast

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from opecast.data.bandit.batches import LoggedRows, Moments, Queries
from opecast.data.bandit.encoding import BanditEncoding
from opecast.data.bandit.folds import FOLD_COUNT
from opecast.data.tables import read_table
from opecast.functional import likelihoods
from opecast.functional.calibration import fit_variance_scales
from opecast.functional.uncertainty import Decomposition, decompose_variance
from opecast.lightning_modules.bandit_ensemble import BanditEnsemble
from opecast.lightning_modules.term_initialization import TrainingData
from opecast.nn.stacked import ALL
from opecast.nn.term_network import TermNetwork
from opecast.utilities.errors import InputError
from opecast.utilities.hardware import use_fast_matmul

CHUNK_ROW_COUNT = 4096
MAX_CALIBRATION_ROWS = 40_000


class RewardEnsemble(BanditEnsemble):
    """Bernoulli members for a reward with two values, mixture-density members otherwise.

    Args:
        spec: The DataModule's encoders and scalers.
        members: A multiple of the 5 folds.
        hidden: Widths of the hidden layers.
        components: Gaussians in each mixture.
        patience: Epochs without a gain on held-out rows before training stops.
        backbone: Builds one member as `backbone(input_size, output_size)`, in place of the perceptron.
        plain: Whether a member is the paper's single perceptron, instead of a `TermNetwork`. A backbone implies it.
    """

    _calibrated_step = -1

    def __init__(
        self,
        spec: dict[str, Any],
        members: int = 20,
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
        encoding, rate = self.encoding, self.encoding.base_rate
        self.components = self.hparams["components"] if rate is None else 0
        # Starting from the base rate saves rare rewards the many steps that it takes to learn it.
        self.base_logit = math.log(rate / (1 - rate)) if plain and rate else 0.0
        if plain:
            input_size = encoding.contexts.size + encoding.action_size
            sizes = [input_size, *self.hparams["hidden"], 3 * self.components or 1]
            self.set_plain_network(sizes, self.hparams["backbone"])
        else:
            self.set_term_network(encoding.action_size, 1, self.components)

    @property
    def log_outcome_scale(self) -> float:
        return math.log(self.encoding.reward_scaler[1]) if self.components else 0.0

    def get_held_out_loss(self) -> Tensor:
        """That of the mean alone: on a repeated reward, such as 0, the mixture gains for thousands of steps."""
        return self.best_losses.view(self.members, -1)[:, 0].mean()

    def get_outcomes(self, batch: Queries) -> LoggedRows | None:
        """Only the rows whose reward is known: the others hold a placeholder."""
        if (rows := batch.logged) is None or rows.reward_weights is None:
            return rows
        is_known = rows.reward_weights[0] > 0
        return LoggedRows._make(None if field is None else field[:, is_known] for field in rows)

    def get_training_data(self, rows: LoggedRows) -> TrainingData:
        return TrainingData(
            torch.cat([rows.contexts, rows.action_inputs], -1), rows.rewards, rows.reward_weights
        )

    def compute_output_log_likelihood(self, outputs: Tensor, values: Tensor) -> Tensor:
        if self.components:
            return likelihoods.compute_mixture_log_density(outputs[:, : 3 * self.components], values)
        return likelihoods.compute_bernoulli_log_mass(outputs[:, 0] + self.base_logit, values)

    def forward(self, contexts: Tensor, action_inputs: Tensor, members: slice = ALL) -> tuple[Tensor, Tensor]:
        """Means and variances (members, batch, slots) in the reward's unit, from encoded inputs."""
        row_count, slot_count = action_inputs.shape[:2]
        inputs = torch.cat([contexts[:, None].expand(-1, slot_count, -1), action_inputs], -1)
        with use_fast_matmul(self.device):
            outputs = self.best(inputs.flatten(0, 1)[None], members).mT.float()
        if self.components:
            means, variances = likelihoods.compute_mixture_moments(outputs[:, : 3 * self.components])
        else:
            means, variances = likelihoods.compute_bernoulli_moments(outputs[:, 0] + self.base_logit)
        centre, scale = self.encoding.reward_scaler
        shape = len(means), row_count, slot_count
        return (centre + scale * means.double()).view(shape), (scale**2 * variances.double()).view(shape)

    def predict_step(self, batch: Queries) -> Moments:
        centre, scale = self.encoding.reward_scaler
        observed = centre + scale * batch.logged.rewards[0].double() if batch.logged else None
        if observed is not None and batch.logged and batch.logged.reward_weights is not None:
            observed = observed.where(batch.logged.reward_weights[0] > 0, torch.nan)
        moments = self._calibrate(*self(batch.contexts, batch.action_inputs, batch.members))
        return Moments(batch.rows, *moments, observed)

    def _calibrate(self, means: Tensor, variances: Tensor) -> tuple[Tensor, Tensor]:
        """Scale the members' deviations from their mean, and their variances, by `fit_variance_scales`."""
        if not isinstance(self.best, TermNetwork):
            return means, variances
        within_fold, pooled, aleatoric = self.best.variance_scales[0]
        scale = pooled if len(means) == self.members else within_fold
        centre = means.mean(0)
        scaled_means = centre + scale.sqrt() * (means - centre)
        return scaled_means, aleatoric * variances if self.components else variances

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        trainer = self.trainer
        if trainer.state.fn == "fit" and (
            trainer.should_stop or 0 < trainer.estimated_stepping_batches <= self.global_step
        ):
            self._fit_variance_scales()

    def on_train_start(self) -> None:
        super().on_train_start()
        self._calibrated_step = -1

    def on_train_end(self) -> None:
        super().on_train_end()
        self._fit_variance_scales()

    @torch.no_grad()
    def _fit_variance_scales(self) -> None:
        data = self.get_cross_fitted_data()
        if data is None or self.members < 2 * FOLD_COUNT or self._calibrated_step == self.global_step:
            return
        self._calibrated_step = self.global_step
        rows, fold_ids = data.sample_rows(MAX_CALIBRATION_ROWS)

        def predict_by_fold(contexts: Tensor) -> Tensor:
            chunks = zip(*(part.split(CHUNK_ROW_COUNT // 4) for part in (contexts, rows[1])), strict=True)
            parts = [torch.stack(self(chunk, actions[:, None])) for chunk, actions in chunks]
            return torch.cat(parts, 2)[..., 0].unflatten(1, (FOLD_COUNT, -1))

        means, variances = predict_by_fold(rows.contexts)
        in_sample = means
        if self.encoding.has_level_means:
            in_sample = predict_by_fold(data.sample_in_sample_contexts(MAX_CALIBRATION_ROWS))[0]
        centre, scale = self.encoding.reward_scaler
        values = centre + scale * rows.rewards.double()
        weights = torch.ones_like(values) if rows.reward_weights is None else rows.reward_weights.double()
        scales = fit_variance_scales(
            means, in_sample, variances, values, torch.from_numpy(fold_ids).to(self.device), weights
        )
        cast(TermNetwork, self.best).variance_scales.copy_(scales)

    @torch.no_grad()
    def predict(self, contexts: pd.DataFrame, actions: Any) -> pd.DataFrame:
        """The mean reward and its epistemic and aleatoric variance on new rows, given in the log's own columns.

        `actions` is one action, or one per row. Where rows have their own candidates, it is each one's features.
        """
        table = read_table(contexts, name="the new rows")
        encoded = self.encoding.contexts.transform(table.features(self.encoding.contexts.columns))
        inputs = self._encode_raw_actions(actions, len(table))
        parts = [
            torch.stack(
                decompose_variance(
                    *self._calibrate(*self(rows.to(self.device), action.to(self.device)[:, None]))
                )
            ).cpu()
            for rows, action in zip(
                *(torch.from_numpy(array).split(CHUNK_ROW_COUNT) for array in (encoded, inputs)), strict=True
            )
        ]
        values = torch.cat(parts, 1)[..., 0].T.numpy()
        return pd.DataFrame(values, columns=Decomposition._fields, index=table.frame.index)

    def _encode_raw_actions(self, actions: Any, row_count: int) -> np.ndarray:
        if np.ndim(actions) and len(actions) != row_count:
            raise InputError(f"There are {len(actions):,} actions for {row_count:,} rows.")
        if self.encoding.has_candidates:
            return self.encoding.scale_actions(np.asarray(actions, float))
        table = read_table(pd.DataFrame({"action": np.broadcast_to(actions, row_count)}), name="the new rows")
        if self.encoding.labels is None:
            return self.encoding.scale_actions(table.numbers("action")[:, None])
        labels = table.labels("action")
        return self.encoding.build_action_table()[
            self.encoding.get_action_codes(labels.categories)[labels.codes]
        ]
