"""Metric rows, periodic checkpoints, and a checkpoint on SIGTERM or Ctrl-C."""

import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping, Timer
from lightning.pytorch.callbacks.early_stopping import EarlyStoppingReason

from opecast.utilities.processes import exit_on_signal, set_signal_handler

# Several processes poll for a signal only this often, because the reduction synchronises the device.
STEPS_BETWEEN_POLLS = 25
SECONDS_BETWEEN_SAVES = 5.0
# The callback's key in checkpoints since format 1.
STATE_KEY = "Keeper"

MetricRows = list[dict[str, float]]


class RunCheckpoint(Checkpoint):
    """Stores one metric row per epoch in the checkpoint, so a resumed run neither loses nor repeats a row.

    As a `Checkpoint`, it runs after the module's epoch-end hook and after `EarlyStopping`.

    Args:
        path: The checkpoint to write, or None to write none.
        on_epoch_end: Called after each epoch with all rows so far.
        on_saved: Called with all rows after each save.
    """

    def __init__(
        self,
        path: Path | None,
        on_epoch_end: Callable[[MetricRows], None],
        on_saved: Callable[[MetricRows], None],
    ) -> None:
        self.path = path
        self.report_rows = on_epoch_end
        self.report_saved = on_saved
        self.rows: MetricRows = []
        self.finished = False
        self.signal_number: int | None = None
        self.last_save_time = -float("inf")
        self.earlier_metrics: dict[str, Any] = {}

    @property
    def state_key(self) -> str:
        return STATE_KEY

    def state_dict(self) -> dict[str, Any]:
        return {"rows": self.rows, "finished": self.finished}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.rows = state_dict["rows"]

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        loop = checkpoint.get("loops", {}).get("fit_loop")
        if not loop:
            return
        batches = loop["epoch_loop.batch_progress"]
        # Resumed from an epoch's end, Lightning takes one more step in that epoch, and it counts an epoch that
        # was cut short twice. So the stored progress is either between two epochs or within one.
        if batches["current"]["ready"]:
            for counts in loop["epoch_progress"].values():
                counts["processed"] = counts["completed"] = counts["started"] - (not batches["is_last_batch"])
        if batches["is_last_batch"]:
            batches.update(current=dict.fromkeys(batches["current"], 0), is_last_batch=False)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        # `max_time` applies to each invocation. With its elapsed time restored, a resumed run would stop at once.
        checkpoint.get("callbacks", {}).pop(Timer.__qualname__, None)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # EarlyStopping restores its decision, but would act on it only after another epoch.
        trainer.should_stop |= any(
            callback.stopping_reason != EarlyStoppingReason.NOT_STOPPED
            for callback in _find_callbacks(trainer, EarlyStopping)
        )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Lightning's handlers save nothing. It restores the caller's handlers at teardown.
        set_signal_handler(signal.SIGTERM, self._record_signal)
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            set_signal_handler(signal.SIGINT, self._record_signal)
        # Monitoring callbacks read the latest value of each metric, which may predate the checkpoint.
        latest = {name: value for row in self.rows for name, value in row.items() if name != "step"}
        self.earlier_metrics = {name: torch.tensor(value) for name, value in latest.items()}
        trainer.callback_metrics.update(self.earlier_metrics)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.earlier_metrics = dict(trainer.callback_metrics)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        ends_epoch = pl_module.is_epoch_end(trainer.global_step)
        is_accumulating = (batch_idx + 1) % trainer.accumulate_grad_batches
        is_poll_step = trainer.world_size == 1 or trainer.global_step % STEPS_BETWEEN_POLLS == 0
        if is_poll_step and not (ends_epoch or is_accumulating) and self._poll_signal(trainer):
            self._save(trainer)
            self._exit(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A metric that was not logged in this epoch is still the same object as at the epoch's start.
        metrics = {
            name: float(value)
            for name, value in sorted(trainer.callback_metrics.items())
            if value is not self.earlier_metrics.get(name)
        }
        self.rows.append({"step": trainer.global_step, **metrics})
        self.report_rows(self.rows)
        is_done = trainer.fit_loop.done
        self.finished = is_done and not _has_timed_out(trainer)
        is_signalled = self._poll_signal(trainer)
        is_due = time.monotonic() - self.last_save_time >= SECONDS_BETWEEN_SAVES
        if is_done or is_signalled or trainer.strategy.reduce_boolean_decision(is_due, all=False):
            self._save(trainer)
        if is_signalled:
            self._exit(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._poll_signal(trainer):
            self._exit(trainer)

    def _record_signal(self, signal_number: int, frame: object) -> None:
        self.signal_number = signal_number
        if signal_number == signal.SIGINT:
            # A second Ctrl-C does not wait for the checkpoint.
            set_signal_handler(signal.SIGINT, signal.default_int_handler)

    def _poll_signal(self, trainer: Trainer) -> bool:
        return trainer.strategy.reduce_boolean_decision(self.signal_number is not None, all=False)

    def _save(self, trainer: Trainer) -> None:
        if self.path is not None:
            trainer.save_checkpoint(self.path, weights_only=False)
        self.report_saved(self.rows)
        self.last_save_time = time.monotonic()

    def _exit(self, trainer: Trainer) -> None:
        # Launchers kill rank zero as soon as another rank fails, so only rank zero reports the signal.
        if not trainer.is_global_zero:
            raise SystemExit(0)
        if self.signal_number == signal.SIGINT:
            raise KeyboardInterrupt
        exit_on_signal(signal.SIGTERM)


class ExitOnSigterm(Callback):
    """Evaluation has nothing to save, so SIGTERM ends it at once."""

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        set_signal_handler(signal.SIGTERM, exit_on_signal)

    on_validation_start = on_test_start = on_predict_start


def _find_callbacks(trainer: Any, cls: type) -> list[Any]:
    return [callback for callback in trainer.callbacks if isinstance(callback, cls)]


def _has_timed_out(trainer: Trainer) -> bool:
    """Whether `max_time` has expired before the step or epoch limit."""
    ends_last_epoch = trainer.is_last_batch and trainer.current_epoch + 1 == trainer.max_epochs
    if ends_last_epoch or trainer.global_step == trainer.max_steps:
        return False
    remaining = [timer.time_remaining() for timer in _find_callbacks(trainer, Timer)]
    return any(seconds is not None and seconds <= 0 for seconds in remaining)
