"""An ensemble of likelihood models that keeps each member's best weights on held-out rows."""

import copy
import math
from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from opecast.lightning_modules.ensemble import EnsembleModule
from opecast.nn.stacked import StackedMLP
from opecast.nn.stacked_module import StackedModule
from opecast.nn.term_network import TermNetwork
from opecast.utilities.errors import InputError

# In nats per row and epoch. A smaller gain in held-out log-likelihood does not count as progress.
MIN_GAIN = 2e-4
# Nor does a gain of less than this many nats over all the held-out rows of a member.
MIN_TOTAL_GAIN = 0.5
AVERAGING_INTERVAL = 5


class EarlyStoppedEnsemble(EnsembleModule):
    """`net` is trained, `average` is its moving average, and `best` holds the averages that predict.

    A batch has `train` and `held_out` rows, each with `select(members)` and a first tensor of shape
    (members, batch, ...). Where `held_out` is None, `best` is the latest average.
    """

    net: nn.Module
    best_losses: Tensor
    record: Tensor

    def __init__(self, members: int, learning_rate: float, weight_decay: float, patience: int) -> None:
        super().__init__(members, learning_rate, weight_decay)
        self.patience = patience
        self._held_out: Any = None

    def set_network(self, net: nn.Module, width: int) -> None:
        """`width` is the size of the widest layer."""
        self.net, self.width = net, width
        self.average = copy.deepcopy(net).requires_grad_(False)
        self.best = copy.deepcopy(self.average)
        self.register_buffer(
            "best_losses", torch.full((self.members, len(_list_parts(net))), torch.inf).squeeze(1)
        )
        # The held-out loss at the last gain, and the number of epochs since.
        self.register_buffer("record", torch.tensor([[torch.inf, 0.0]]))

    def set_plain_network(self, sizes: Sequence[int], backbone: type[nn.Module] | None) -> None:
        if isinstance(backbone, str):
            raise InputError(
                f"The backbone {backbone!r} is never imported by name. Pass the class as `backbone`."
            )
        if backbone is None:
            self.set_network(StackedMLP(self.members, sizes), max(sizes))
        else:
            copies = [backbone(sizes[0], sizes[-1]) for _ in range(self.members)]
            self.set_network(StackedModule(copies), max(sizes))

    def compute_log_likelihood(self, net: nn.Module, rows: Any, members: slice) -> Tensor:
        """(members, batch) log-likelihoods of `rows`, which hold only these members' rows."""
        raise NotImplementedError

    def compute_losses(self, net: nn.Module, rows: Any, members: slice) -> Tensor:
        """(members, parts) mean losses, one for each part of `net` that is stopped separately."""
        return -self.compute_log_likelihood(net, rows, members).mean(1, keepdim=True)

    def compute_held_out_losses(self, rows: Any, members: slice) -> Tensor:
        """The losses of `average`, in nats per row."""
        return self.compute_losses(self.average, rows, members)

    def get_outcomes(self, batch: Any) -> Any:
        """The rows of an evaluation batch, as `compute_log_likelihood` takes them."""
        raise NotImplementedError

    @property
    def log_outcome_scale(self) -> float:
        """Subtracting it converts a log-density from the standardised unit to the user's."""
        return 0.0

    @property
    def replayable(self) -> bool:
        return super().replayable and not isinstance(self.net, StackedModule)

    def configure_callbacks(self) -> Callback:
        return StopOnPlateau()

    def has_plateaued(self) -> bool:
        return bool(self.record[0, 1] >= self.patience)

    def count_activations(self, batch: Any) -> int:
        return self.width * batch.train[0].shape[1]

    def member_losses(self, batch: Any, members: slice) -> Tensor:
        return self.compute_losses(self.net, batch.train.select(members), members).sum(1)

    def on_train_start(self) -> None:
        super().on_train_start()
        if self.trainer.ckpt_path is None:
            # The losses of an earlier fit are of other rows.
            self.best_losses.fill_(torch.inf)
            self.record.copy_(torch.tensor([[torch.inf, 0.0]]))

    def on_train_end(self) -> None:
        super().on_train_end()
        self._held_out = None

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        # A checkpoint holds only plain values, so that loading it imports nothing.
        if backbone := self.hparams.get("backbone"):
            cls = getattr(backbone, "func", backbone)
            checkpoint["hyper_parameters"]["backbone"] = f"{cls.__module__}.{cls.__qualname__}"

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        if batch.held_out is not self._held_out:
            self._held_out = batch.held_out
        return super().training_step(batch, batch_idx)

    def update_members(self, step: int, is_epoch_end: bool) -> None:
        if step % AVERAGING_INTERVAL == 0 or is_epoch_end:
            # The average spans about the last eighth of training: it lags little early and smooths much late.
            decay = min(1 - 8 / (7 + max(step, 1)), 0.995) ** AVERAGING_INTERVAL
            get_ema_multi_avg_fn(decay)(list(self.average.parameters()), list(self.net.parameters()), step)
        if is_epoch_end:
            self._update_best()

    def _update_best(self) -> None:
        for average, latest in zip(self.average.buffers(), self.net.buffers(), strict=True):
            average.copy_(latest)
        if self._held_out is None:
            self.best.load_state_dict(self.average.state_dict())
            return
        best_losses = self.best_losses.view(self.members, -1)
        losses = torch.full_like(best_losses, torch.inf)
        activation_count = self.width * self._held_out[0].shape[1]
        with self.trainer.precision_plugin.forward_context():
            for chunk in chain(
                *(self.split_members(members, activation_count) for members in self.local_chunks)
            ):
                losses[chunk] = self.compute_held_out_losses(self._held_out.select(chunk), chunk)
        improved = losses < best_losses
        best_losses.copy_(losses.where(improved, best_losses))
        for mask, *parts in zip(improved.T, _list_parts(self.best), _list_parts(self.average), strict=True):
            for best, average in zip(*(part.state_dict().values() for part in parts), strict=True):
                best.copy_(average.where(mask.view(-1, *[1] * (best.ndim - 1)), best))

    def get_held_out_loss(self) -> Tensor:
        """The loss whose plateau ends training."""
        return self.best_losses.sum() / self.members

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        super().optimizer_step(*args, **kwargs)
        if self.trainer.is_last_batch and self._held_out is not None:
            loss, (reference, stale_epochs) = float(self.get_held_out_loss()), self.record[0].tolist()
            min_gain = max(MIN_GAIN * self.patience, MIN_TOTAL_GAIN / self._held_out[0].shape[1])
            improved = loss < reference - min_gain
            self.record.copy_(torch.tensor([[loss, 0.0] if improved else [reference, stale_epochs + 1]]))

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_end(outputs, batch, batch_idx)
        if self._held_out is not None and self.is_epoch_end(self.global_step):
            self.log("held_out_loss", self.get_held_out_loss(), on_step=False, on_epoch=True, batch_size=1)

    def validation_step(self, batch: Any) -> Any:
        """Log the log-likelihood of the members' equal mixture, and return their predictions."""
        if (rows := self.get_outcomes(batch)) is not None:
            by_member = self.compute_log_likelihood(self.best, rows, batch.members)
            mixture = by_member.logsumexp(0) - math.log(len(by_member)) - self.log_outcome_scale
            self.log(
                "log_likelihood",
                mixture.sum() / max(len(mixture), 1),
                batch_size=len(mixture),
                sync_dist=True,
            )
        return self.predict_step(batch)

    def test_step(self, batch: Any) -> Any:
        return self.validation_step(batch)


def _list_parts(net: nn.Module) -> list[nn.Module]:
    return list(net.parts) if isinstance(net, TermNetwork) else [net]


class StopOnPlateau(Callback):
    """Stops after `patience` epochs without a gain. As a callback, it is absent from `Tuner.lr_find`'s sweep."""

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.ckpt_path is not None:
            trainer.should_stop |= pl_module.has_plateaued()

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any) -> None:
        if trainer.is_last_batch:
            trainer.should_stop |= pl_module.has_plateaued()
