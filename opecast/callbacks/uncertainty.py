"""DataCOPE as a callback: per-row uncertainty, gathered on the module's device."""

from typing import Any

import pandas as pd
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from opecast.functional.uncertainty import Decomposition, decompose_variance, fit_hardness, predict_hardness

MAX_CALIBRATION_ROWS = 50_000


class UncertaintyDecomposition(Callback):
    """Splits each row's predictive variance into epistemic and aleatoric parts (Eq. 8).

    It reads the `Moments` that validation, test and predict steps return. Where outcomes are known, it also
    calibrates the hardness predictor (Eq. 9) on them: those predictions are of rows that the members never saw.

    Attributes:
        rows: The ascending indices of the rows that the last loop saw.
        result: (rows, slots) tensors in that order, on every process.
        hardness: The coefficients of Eq. 9, or None without outcomes.
    """

    rows: Tensor
    result: Decomposition

    def __init__(self) -> None:
        self.hardness: Tensor | None = None
        self._batches: list[tuple[Tensor, Tensor, Tensor | None]] = []

    def _reset(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._batches, self._row_count = [], 0
        self._describe = getattr(getattr(trainer, "datamodule", None), "describe_queries", None)

    def _collect(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any, **__: Any
    ) -> None:
        rows, means, variances, observed = outputs
        if rows is None:
            # An unshuffled DistributedSampler assigns rows to processes in turn.
            local = self._row_count + torch.arange(means.shape[1], device=means.device)
            rows = local * trainer.world_size + trainer.global_rank
        self._row_count += len(rows)
        moments = torch.stack(decompose_variance(means, variances))
        self._batches.append(
            (rows, moments, None if observed is None else (observed - moments[0, :, 0]).square())
        )

    def _gather(self, trainer: Trainer, pl_module: LightningModule) -> None:
        reduce, (_, first, first_errors) = trainer.strategy.reduce, self._batches[0]
        local_rows = torch.cat([rows for rows, _, _ in self._batches])
        local_bound = torch.cat([local_rows + 1, local_rows.new_zeros(1)]).max()
        seen = local_rows.new_zeros(int(reduce(local_bound, reduce_op="max"))).index_fill_(0, local_rows, 1)
        self.rows = reduce(seen, reduce_op="sum").nonzero()[:, 0]
        table, errors = first.new_zeros(3, len(self.rows), first.shape[2]), first.new_zeros(len(self.rows))
        while self._batches:
            rows, moments, batch_errors = self._batches.pop()
            indices = torch.searchsorted(self.rows, rows)
            table[:, indices] = moments
            if batch_errors is not None:
                errors[indices] = batch_errors
        # Each row was filled by exactly one process, so the sum is the whole table.
        table, self._errors = reduce(table, reduce_op="sum"), reduce(errors, reduce_op="sum")
        self.result, self.hardness = Decomposition(*table), None
        if first_errors is not None and len(known := (~self._errors.isnan()).nonzero()[:, 0]):
            sample = known[:: -(-len(known) // MAX_CALIBRATION_ROWS)]
            self.hardness = fit_hardness(table[1, sample, 0], table[2, sample, 0], self._errors[sample])

    def _gather_and_log(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._gather(trainer, pl_module)
        _, epistemic, aleatoric = self.result
        metrics = {"epistemic": epistemic[:, 0].mean(), "aleatoric": aleatoric[:, 0].mean()}
        if epistemic.shape[1] > 1:
            metrics |= {
                "target_epistemic": epistemic[:, 1:].mean(),
                "target_aleatoric": aleatoric[:, 1:].mean(),
            }
        if self.hardness is not None:
            metrics["squared_error"] = self._errors.nanmean()
        pl_module.log_dict(metrics, batch_size=1)

    on_validation_epoch_start = on_test_epoch_start = on_predict_epoch_start = _reset
    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _collect
    on_validation_epoch_end = on_test_epoch_end = _gather_and_log
    on_predict_epoch_end = _gather

    def frame(self) -> pd.DataFrame:
        """The last result, with each row's id. The columns of a target's expectations end in its name."""
        if not hasattr(self, "result"):
            return pd.DataFrame()
        rows, quantities = self.rows.cpu().numpy(), self.result._asdict()
        if self.hardness is not None:
            quantities["hardness"] = predict_hardness(self.hardness, *self.result[1:])
        arrays = {name: values.cpu().numpy() for name, values in quantities.items()}
        row_ids, targets, start = self._describe() if self._describe else (None, {}, 1)
        columns = {"row": rows if row_ids is None else row_ids.to_flat_index()[rows]}
        if start:
            columns |= {name: values[:, 0] for name, values in arrays.items()}
        # A behaviour model predicts no target's slots.
        for target_name, target in targets.items() if self.result.mean.shape[1] > start else ():
            slots = slice(start, start := start + target.mass.shape[1])
            for name, values in arrays.items():
                columns[f"{name}_{target_name}"] = (values[:, slots] * target.mass[rows]).sum(1)
        return pd.DataFrame(columns)
