"""A progress bar for one stage, shown only on a terminal or in a notebook."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from rich.console import Console
from rich.markup import escape
from rich.progress import Progress


class StageProgress(Callback):
    def __init__(self, label: str) -> None:
        self.label = escape(label)
        self.bar: Progress | None = None

    def _start_bar(self, trainer: Trainer, total: float, completed: int) -> None:
        console = Console(stderr=True)
        if trainer.is_global_zero and (console.is_terminal or console.is_jupyter):
            self.bar = Progress(console=console, transient=True, refresh_per_second=4)
            self.bar.add_task(
                self.label, total=total if 0 < total < float("inf") else None, completed=completed
            )
            self.bar.start()

    def _advance_bar(self, *args: Any, **kwargs: Any) -> None:
        if self.bar:
            self.bar.advance(self.bar.task_ids[0])

    def _stop_bar(self, *args: Any, **kwargs: Any) -> None:
        if self.bar:
            self.bar.stop()
            self.bar = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start_bar(trainer, trainer.max_steps, trainer.global_step)

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start_bar(trainer, sum(trainer.num_predict_batches), 0)

    on_train_batch_end = on_predict_batch_end = _advance_bar
    on_train_end = on_predict_end = on_exception = _stop_bar
