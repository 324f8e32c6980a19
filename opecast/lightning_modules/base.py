"""The base class of every opecast model."""

from typing import Any

from lightning.pytorch import LightningModule
from torch.optim import Optimizer

from opecast.optim.schedule import WarmupDecayLR

CHECKPOINT_FORMAT = 2


class Module(LightningModule):
    """A model whose checkpoint rebuilds it: subclasses call `save_hyperparameters()` on plain values."""

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        cls = type(self)
        checkpoint["opecast"] = {"format": CHECKPOINT_FORMAT, "module": f"{cls.__module__}.{cls.__name__}"}

    def add_schedule(self, optimizer: Optimizer) -> Any:
        """The result of `configure_optimizers` for `optimizer` under `WarmupDecayLR`."""
        scheduler = WarmupDecayLR(optimizer, self.trainer.estimated_stepping_batches)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def on_train_start(self) -> None:
        for config in self.trainer.lr_scheduler_configs:
            if isinstance(config.scheduler, WarmupDecayLR):
                config.scheduler.seek(self.global_step)

    def is_epoch_end(self, completed_steps: int) -> bool:
        """Whether the current batch is the last before validation and a checkpoint."""
        trainer = self.trainer
        return trainer.is_last_batch or trainer.should_stop or completed_steps == trainer.max_steps
