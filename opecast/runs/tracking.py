"""The Weights & Biases logger. It uploads settings, curves, histograms, summary tables and artifacts, never rows."""

import json
import os
import secrets
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.utilities import rank_zero_only

from opecast.runs.options import RunOptions
from opecast.utilities.errors import InputError
from opecast.utilities.files import write_text
from opecast.utilities.processes import is_rank_zero

RUN_ID_FILE, POSITION_FILE = "wandb-run-id", "wandb/position.json"
# The summary's headline numbers, and the sections that hold them. Other sections may quote the data.
HEADLINE_KEYS = {
    "value", "expected_error", "target_error", "score", "probability_of_best", "agreement", "spearman", "regret@1",
    "regret@3",
}  # fmt: skip
HEADLINE_SECTIONS = {
    "best",
    "logging_policy",
    "versus_logging",
    "pooled",
    "test",
    "targets",
    "ranking",
    "snapshots",
}


def get_wandb_run_id(directory: Path) -> str:
    """Return the id stored in `directory`, or else the one that a sweep agent has set, or else a new one."""
    path = directory / RUN_ID_FILE
    return path.read_text() if path.exists() else os.environ.get("WANDB_RUN_ID") or secrets.token_hex(6)


def extract_headlines(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    """Yield the name and value of each headline number in a summary.

    >>> dict(extract_headlines({"rows": 9, "targets": {"new": {"value": 0.5, "interval": [0.4, 0.6]}}}))
    {'targets/new/value': 0.5, 'targets/new/interval_low': 0.4, 'targets/new/interval_high': 0.6}
    >>> dict(extract_headlines({"ranking": [{"policy": "a", "score": 0.9}], "spearman": None}))
    {'ranking/a/score': 0.9}
    """
    for key, value in section.items():
        if key in HEADLINE_KEYS and isinstance(value, int | float):
            yield f"{prefix}{key}", value
        elif key == "interval" and value:
            yield from zip((f"{prefix}interval_low", f"{prefix}interval_high"), value, strict=True)
        elif key in HEADLINE_SECTIONS and isinstance(value, list):
            # The first field of a row is its policy, log, set or date.
            for row in value:
                yield from extract_headlines(row, f"{prefix}{key}/{next(iter(row.values()))}/")
        elif isinstance(value, Mapping) and (key in HEADLINE_SECTIONS or prefix == "targets/"):
            yield from extract_headlines(value, f"{prefix}{key}/")


def remove_directories(settings: Any) -> Any:
    """Replace each absolute path in `settings`, which may contain a user name, with its file name."""
    if isinstance(settings, dict):
        return {name: remove_directories(value) for name, value in settings.items()}
    if isinstance(settings, list):
        return [remove_directories(value) for value in settings]
    return Path(settings).name if isinstance(settings, str) and os.path.isabs(settings) else settings


class RunLogger(WandbLogger):
    """One W&B run for all the stages of a command, and for every invocation that resumes it.

    A stage's metrics are logged as STAGE/NAME against STAGE/step. Each point is logged once: the directory
    stores the last step of every curve, and W&B's own step, which an offline run would restart at 0.
    """

    def __init__(self, options: RunOptions, command: str, directory: Path, config: dict[str, Any]) -> None:
        experiment = _start_wandb_run(options, command, directory, config) if is_rank_zero() else None
        super().__init__(project=options.wandb, save_dir=directory, experiment=experiment)
        self.position_path = directory / POSITION_FILE
        position = json.loads(self.position_path.read_text()) if self.position_path.exists() else {}
        self.wandb_step: int = position.get("wandb_step", -1)
        self.last_steps: dict[str, int] = position.get("last_steps", {})
        self.open_record: tuple[str, int] | None = None
        self.stage = command
        self.trainer: Trainer | None = None

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        metrics = {name: value for name, value in metrics.items() if name != "epoch"}
        if self.trainer and self.trainer.state.fn == "fit":
            # Lightning's `step` lags `global_step`, by an amount that changes on a resume.
            self._log_curves(self.stage, self.trainer.global_step, metrics)
        else:
            self._log_record({f"{self.stage}/{name}": value for name, value in metrics.items()})

    def log_rows(self, stage: str, rows: Sequence[Mapping[str, Any]]) -> None:
        """Log the metric rows of `stage` that W&B does not have yet."""
        self.experiment.define_metric(f"{stage}/*", step_metric=f"{stage}/step")
        for row in rows:
            metrics = {name: value for name, value in row.items() if name != "step"}
            self._log_curves(stage, row["step"], metrics, commit=True)

    def log_results(
        self,
        summary: Mapping[str, Any],
        tables: Mapping[str, pd.DataFrame],
        histograms: Mapping[str, np.ndarray],
    ) -> None:
        import wandb

        record: dict[str, Any] = dict(extract_headlines(summary))
        record |= {name: wandb.Table(dataframe=table) for name, table in tables.items()}
        for name, values in histograms.items():
            record[name] = wandb.Histogram(np_histogram=np.histogram(values[np.isfinite(values)], bins=64))
        self._log_record(record)

    def log_files(self, artifact_type: str, files: Mapping[str, Path]) -> None:
        import wandb

        artifact = wandb.Artifact(f"{artifact_type}-{self.version}", type=artifact_type)
        for name, path in files.items():
            artifact.add_file(str(path), name=name)
        self.experiment.log_artifact(artifact)

    def _log_curves(self, stage: str, step: int, metrics: Mapping[str, Any], commit: bool = False) -> None:
        record = {f"{stage}/{name}": value for name, value in metrics.items()}
        if record := {name: value for name, value in record.items() if step > self.last_steps.get(name, -1)}:
            self.last_steps |= dict.fromkeys(record, step)
            self._log_record(record | {f"{stage}/step": step}, (stage, step), commit)

    def _log_record(
        self, record: dict[str, Any], key: tuple[str, int] | None = None, commit: bool = True
    ) -> None:
        """Add `record` to the uncommitted history row that has the same `key`, or start the next row."""
        if not record:
            return
        is_new_row = key is None or key != self.open_record
        self.wandb_step = max(self.wandb_step + is_new_row, self.experiment.step)
        self.open_record = None if commit else key
        self.experiment.log(record, step=self.wandb_step, commit=commit)
        write_text(
            self.position_path, json.dumps({"wandb_step": self.wandb_step, "last_steps": self.last_steps})
        )


def _start_wandb_run(options: RunOptions, command: str, directory: Path, config: dict[str, Any]) -> Any:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    tags = options.wandb_tags
    try:
        return wandb.init(
            project=options.wandb,
            name=options.wandb_name,
            group=options.wandb_group,
            tags=[tag.strip() for tag in tags.split(",")] if isinstance(tags, str) else tags,
            id=get_wandb_run_id(directory),
            resume="allow",
            job_type=command,
            config=config,
            dir=directory,
            reinit="create_new",
            # W&B would upload the console, the command line, paths, the host name and the git author.
            settings=wandb.Settings(
                console="off",
                quiet=True,
                save_code=False,
                disable_git=True,
                host="unknown",
                x_disable_meta=True,
                x_save_requirements=False,
            ),
        )
    except (wandb.errors.Error, ValueError) as error:
        raise InputError(
            f"W&B did not start: {str(error).rstrip('.')}. Run `wandb login` or set WANDB_API_KEY; "
            "or set WANDB_MODE=offline to record locally."
        ) from error
