"""Scores a worker or a ranker against true returns."""

from typing import Any

import pandas as pd
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from opecast.metrics.ranking import compute_ranking_quality


class RankingQuality(Callback):
    """Logs Spearman and regret@k, on the device, wherever a batch carries the truth.

    It reads `scores` from the step's output. The module itself never sees a true return.

    Args:
        ks: The k of each regret@k.
    """

    def __init__(self, ks: tuple[int, ...] = (1, 3)) -> None:
        self.ks = ks
        self.results: dict[str, Tensor] = {}
        self.predictions: dict[str, Any] = {}

    def _update_results(self, outputs: Any, batch: Any) -> dict[str, Tensor]:
        self.results = (
            {} if batch.truth is None else compute_ranking_quality(outputs.scores, batch.truth, self.ks)
        )
        return self.results

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, *_: Any, **__: Any
    ) -> None:
        # Every process scores all policies, so there is nothing to reduce.
        pl_module.log_dict(self._update_results(outputs, batch), batch_size=1)

    on_test_batch_end = on_validation_batch_end

    def on_predict_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, *_: Any, **__: Any
    ) -> None:
        self._update_results(outputs, batch)
        names = trainer.datamodule.task.names  # type: ignore[attr-defined]
        self.predictions = {"policy": names, "score": outputs.scores[: len(names)].cpu().numpy()}

    def frame(self) -> pd.DataFrame:
        """Each policy's score from the last prediction."""
        return pd.DataFrame(self.predictions)
