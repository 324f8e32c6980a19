"""A run's outputs: config.yaml, metrics.csv and the results, in its directory and in W&B."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd
import yaml
from lightning.pytorch.loggers import Logger, WandbLogger

from opecast.callbacks.run_checkpoint import MetricRows
from opecast.data.tables.writing import write_csv
from opecast.runs.checkpoints import LAST_CHECKPOINT
from opecast.runs.directory import RunDirectory
from opecast.runs.settings import convert_to_json
from opecast.runs.tracking import RUN_ID_FILE, RunLogger
from opecast.utilities.files import format_summary, write_text


class Recorder:
    """Writes the outputs. Only rank zero of a run with an output directory has one."""

    def __init__(self, directory: RunDirectory, logger: RunLogger | None) -> None:
        self.directory = directory
        self.logger = logger
        self.rows_by_stage: dict[str, MetricRows] = {}

    @contextmanager
    def track(self, loggers: list[Any], config: dict[str, Any]) -> Iterator[None]:
        """Log `config` to the user's loggers, and finish each W&B run on exit."""
        for logger in loggers:
            if isinstance(logger, Logger) and logger is not self.logger and config:
                logger.log_hyperparams(config)
        wandb_runs = [logger.experiment for logger in loggers if isinstance(logger, WandbLogger)]
        if wandb_runs:
            write_text(self.directory.path / RUN_ID_FILE, wandb_runs[-1].id)
        exit_code = 1
        try:
            yield
            exit_code = 0
        finally:
            for wandb_run in wandb_runs:
                wandb_run.finish(exit_code=exit_code)

    def write_config(self, config: Mapping[str, Any]) -> None:
        """Write config.yaml, unless the user has edited it."""
        path = self.directory.path / "config.yaml"
        if not path.exists() or self.directory.is_own_output(path):
            text = yaml.safe_dump(convert_to_json(config), sort_keys=False, allow_unicode=True)
            self.directory.write_text(path.name, text)

    def log_rows(self, stage: str, rows: MetricRows) -> None:
        if self.logger:
            self.logger.log_rows(stage, rows)

    def write_rows(self, stage: str, rows: MetricRows) -> None:
        self.rows_by_stage[stage] = list(rows)
        table = [{"stage": name, **row} for name, saved in self.rows_by_stage.items() for row in saved]
        frame = pd.DataFrame(table, columns=None if table else ["stage", "step"])
        self.directory.write_text("metrics.csv", frame.to_csv(index=False))

    def publish(
        self,
        summary: Mapping[str, Any] | None = None,
        report: Callable[[], str] | None = None,
        rows: Mapping[str, pd.DataFrame] | None = None,
        tables: Mapping[str, pd.DataFrame] | None = None,
        histograms: Mapping[str, np.ndarray] | None = None,
        csv_files: Mapping[str, pd.DataFrame] | None = None,
        uploaded_summary: Mapping[str, Any] | None = None,
    ) -> None:
        """Write the results. summary.json comes last, so a directory that has it is complete.

        Args:
            summary: Saved as summary.json. W&B gets its headline numbers.
            report: Renders report.html. It is called only in the process that writes the file.
            rows: Per-row results, each saved as NAME.parquet. They never go to W&B.
            tables: Summary tables, for W&B.
            histograms: Values of which W&B gets a histogram.
            csv_files: Tables, each saved as NAME.csv.
            uploaded_summary: Replaces `summary` for W&B.
        """
        for name, frame in (rows or {}).items():
            with self.directory.write(f"{name}.parquet") as temporary_path:
                frame.to_parquet(temporary_path, index=False)
        for name, frame in (csv_files or {}).items():
            with self.directory.write(f"{name}.csv") as temporary_path:
                write_csv(frame, temporary_path)
        if report:
            self.directory.write_text("report.html", report())
        if summary:
            self.directory.write_text("summary.json", format_summary(summary))
        if self.logger:
            self.logger.log_results(uploaded_summary or summary or {}, tables or {}, histograms or {})
            if report:
                self.logger.log_files("report", {"report.html": self.directory.path / "report.html"})
            root = self.directory.path / "checkpoints"
            if self.rows_by_stage:
                paths = root.rglob(LAST_CHECKPOINT)
                self.logger.log_files("model", {str(path.relative_to(root)): path for path in paths})
