"""What the ensembles over (context, action, reward) rows share, including batches from a plain DataLoader."""

from typing import Any, cast

import torch
from torch import Tensor, nn

from opecast.data.bandit.batches import LoggedRows, Queries, TrainingBatch
from opecast.data.bandit.encoding import BanditEncoding
from opecast.lightning_modules.early_stopped import EarlyStoppedEnsemble
from opecast.lightning_modules.term_initialization import TrainingData, initialize_terms
from opecast.nn.product_terms import MAX_TERM_COUNT
from opecast.nn.stacked import ALL
from opecast.nn.term_network import TermNetwork
from opecast.utilities.errors import InputError

MIN_SQUARED_ERROR = 1e-3
MAX_TERM_ROWS = 150_000


class BanditEnsemble(EarlyStoppedEnsemble):
    """Takes the batches of a `LoggedDataModule`, or `(contexts, actions, rewards)` tensors from any loader.

    Those contexts are encoded already, discrete actions are indices, and prediction needs no rewards.
    """

    encoding: BanditEncoding

    def build_networks(self, plain: bool) -> None:
        """Call `set_plain_network` or `set_term_network` with the sizes that the hyperparameters give."""
        raise NotImplementedError

    def get_training_data(self, rows: LoggedRows) -> TrainingData:
        raise NotImplementedError

    def compute_output_log_likelihood(self, outputs: Tensor, values: Tensor) -> Tensor:
        """(members, batch) log-likelihoods of `values`, from a network's (members, outputs, batch) outputs."""
        raise NotImplementedError

    def set_term_network(self, action_size: int, location_size: int, components: int) -> None:
        input_size, hidden = self.encoding.contexts.size + action_size, self.hparams["hidden"]
        net = TermNetwork(self.members, input_size, action_size, hidden, location_size, components)
        self.set_network(net, 2 * max(input_size, action_size, MAX_TERM_COUNT, *hidden))
        cast(TermNetwork, self.best).is_perturbed = True

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """A checkpoint of the first release has the plain architecture, and no argument that says so."""
        super().on_load_checkpoint(checkpoint)
        if isinstance(self.net, TermNetwork) and "net.gates" not in checkpoint["state_dict"]:
            self.hparams["plain"] = True
            self.build_networks(plain=True)
            self.to(self.device)

    def get_cross_fitted_data(self) -> Any:
        """The DataModule, if it has the folds that a `TermNetwork`'s terms and calibration need, or else None."""
        data = getattr(self.trainer, "datamodule", None)
        return data if isinstance(self.net, TermNetwork) and hasattr(data, "sample_rows") else None

    def on_train_start(self) -> None:
        super().on_train_start()
        if self.trainer.ckpt_path is None and (data := self.get_cross_fitted_data()):
            rows, fold_ids = data.sample_rows(MAX_TERM_ROWS)
            initialize_terms(cast(TermNetwork, self.net), self.get_training_data(rows), fold_ids, data.seed)
            for copy in (self.average, self.best):
                copy.load_state_dict(self.net.state_dict())

    def compute_log_likelihood(self, net: nn.Module, rows: LoggedRows, members: slice) -> Tensor:
        data = self.get_training_data(rows)
        return self.compute_output_log_likelihood(_run_network(net, data, members), data.values)

    def compute_losses(self, net: nn.Module, rows: LoggedRows, members: slice) -> Tensor:
        data = self.get_training_data(rows)
        outputs = _run_network(net, data, members)
        losses = -self.compute_output_log_likelihood(outputs, data.values)[:, None]
        if isinstance(net, TermNetwork) and len(net.parts) > 1:
            errors = (outputs[:, -1:] - data.values[:, None]) / net.residual_stds[members]
            losses = torch.cat([errors.square() / 2, losses], 1)
        return (losses if data.weights is None else losses * data.weights[:, None]).mean(2)

    def compute_held_out_losses(self, rows: LoggedRows, members: slice) -> Tensor:
        losses = super().compute_held_out_losses(rows, members)
        if losses.shape[1] > 1:
            # The log-likelihood of a Gaussian whose variance is the mean squared error.
            losses[:, 0] = (losses[:, 0] + MIN_SQUARED_ERROR).log() / 2
        return losses

    def setup(self, stage: str) -> None:
        if stage == "fit":
            # Predictions are cross-fitted only on the rows of the latest fit.
            spec = getattr(getattr(self.trainer, "datamodule", None), "spec", {})
            self.hparams["spec"] = {**self.hparams["spec"], "rows": spec.get("rows")}

    def get_outcomes(self, batch: Queries) -> LoggedRows | None:
        return batch.logged

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> TrainingBatch | Queries:
        if isinstance(batch, TrainingBatch | Queries):
            return batch
        training, context_size = self.trainer.training, self.encoding.contexts.size
        if not isinstance(batch, tuple | list) or not 2 + training <= len(batch) <= 3:
            raise InputError("A batch must be the tensors (contexts, actions, rewards).")
        if batch[0].shape[1:] != (context_size,):
            raise InputError(
                f"contexts has shape {tuple(batch[0].shape)}; the spec needs (batch, {context_size})."
            )
        if training and self.trainer.world_size > 1:
            # The sampler shards the rows, but each process trains its members on all of them.
            batch = [self.trainer.strategy.all_gather(tensor).flatten(0, 1) for tensor in batch]
        contexts, (actions, action_inputs) = batch[0].to(self.dtype), self._encode_actions(batch[1])
        logged = None
        if len(batch) == 3:
            centre, scale = self.encoding.reward_scaler
            rewards = (batch[2].reshape(len(contexts)).to(self.dtype) - centre) / scale
            fields = contexts, action_inputs, actions, rewards
            logged = LoggedRows(
                *(field.expand(self.members if training else 1, *field.shape) for field in fields)
            )
        if training and logged:
            return TrainingBatch(logged, None)
        return Queries(None, ALL, contexts, action_inputs[:, None], logged)

    def _encode_actions(self, actions: Tensor) -> tuple[Tensor, Tensor]:
        actions = actions.reshape(len(actions))
        if self.encoding.action_scaler is None:
            table = torch.from_numpy(self.encoding.build_action_table()).to(actions.device).to(self.dtype)
            return actions.long(), table.index_select(0, actions.long())
        (centre,), (scale,) = self.encoding.action_scaler
        standardised = (actions.to(self.dtype) - centre) / scale
        return standardised, standardised[:, None]


def _run_network(net: nn.Module, data: TrainingData, members: slice) -> Tensor:
    """Return (members, outputs, batch) outputs. Inputs with an axis of candidates give one output for each."""
    if data.inputs.ndim == 3:
        return net(data.inputs, members).mT.float()
    scores = net(data.inputs.flatten(1, 2), members)[..., 0]
    return scores.unflatten(1, data.inputs.shape[1:3]).mT.float()
