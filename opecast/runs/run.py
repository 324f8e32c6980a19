"""A run: stages of training that are recorded, skipped when finished, and resumed when not."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, TypeVar, cast

import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer

from opecast.callbacks.progress import StageProgress
from opecast.callbacks.run_checkpoint import STATE_KEY, ExitOnSigterm, MetricRows, RunCheckpoint
from opecast.runs.checkpoints import (
    LAST_CHECKPOINT,
    CorruptFileError,
    find_latest_checkpoint,
    load_checkpoint,
    load_tensors,
    read_checkpoint,
    restore_weights,
    save_tensors,
)
from opecast.runs.devices import check_devices, select_device
from opecast.runs.directory import RunDirectory
from opecast.runs.options import RunOptions
from opecast.runs.recorder import Recorder
from opecast.runs.settings import convert_to_json, list_model_differences
from opecast.runs.tracking import RunLogger, remove_directories
from opecast.runs.trainer import (
    TRAINER_DEFAULTS,
    convert_to_list,
    create_trainer,
    quiet_lightning,
    translate_trainer_errors,
)
from opecast.utilities.dtypes import use_default_float32
from opecast.utilities.fingerprint import derive_seed
from opecast.utilities.processes import is_rank_zero
from opecast.utilities.terminal import print_status

Model = TypeVar("Model", bound=LightningModule)
Value = TypeVar("Value")
# The only stage of `train.py fit`. Its checkpoints are directly in checkpoints/.
FIT_STAGE = "fit"


class Run(ExitStack):
    """The context in which a command trains. Every process runs the whole command; only rank zero writes.

    Args:
        command: The command's name.
        options: The output directory, seed, devices and W&B run.
        settings: Everything else that determines the result. A directory with other settings is refused.
        data: A fingerprint of each input, by a name that the user will recognise. None marks the evaluation of
            a trained model, which neither locks the directory nor has to match the run in it.
        extra_outputs: The files that the command writes besides the usual ones, checked before training.
        trainer_arguments: Trainer arguments that replace those derived from `options`.
    """

    def __init__(
        self,
        command: str,
        options: RunOptions,
        settings: Mapping[str, Any],
        data: Mapping[str, str] | None,
        extra_outputs: Sequence[str] = (),
        trainer_arguments: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.command = command
        self.options = options = replace(options, precision=options.precision or "32-true")
        self.settings = {**settings, "seed": options.seed, "precision": options.precision}
        self.data = data
        self.extra_outputs = extra_outputs
        self.device = select_device(options)
        self.trainer_arguments = {
            **TRAINER_DEFAULTS,
            "accelerator": self.device.type,
            "devices": options.devices,
            "precision": options.precision,
            **(trainer_arguments or {}),
        }
        self.output_directory = None if options.out is None else Path(options.out)
        self.is_resuming = False
        self.logger: RunLogger | None = None
        self.recorder: Recorder | None = None

    def __enter__(self) -> Self:
        check_devices(self.options)
        with ExitStack() as stack:
            for context in (use_default_float32, quiet_lightning, translate_trainer_errors):
                stack.enter_context(context())
            if self.output_directory is None and self.options.wandb:
                self.output_directory = Path(tempfile.mkdtemp(prefix="opecast-"))
            if self.output_directory:
                self._open_directory(RunDirectory(self.output_directory), stack)
            self.push(stack.pop_all())
        return self

    def _open_directory(self, directory: RunDirectory, stack: ExitStack) -> None:
        if self.data is not None:
            if self.is_writer:
                stack.enter_context(directory.lock())
            self.is_resuming = directory.check_identity(self.command, self.settings, self.data)
        if self.is_writer:
            directory.check_outputs(self.extra_outputs)
        if self.is_writer and self.data is not None:
            results = () if self.command == FIT_STAGE else ("report.html", "rows.parquet", "summary.json")
            directory.check_outputs(["metrics.csv", *results, *(() if self.is_resuming else ["config.yaml"])])
            if not self.is_resuming:
                directory.write_identity(self.command, self.settings, self.data)
        config = {} if self.data is None else remove_directories(convert_to_json(self.settings))
        if self.options.wandb:
            self.logger = RunLogger(self.options, self.command, directory.path, config)
        if self.is_writer:
            self.recorder = Recorder(directory, self.logger)
            stack.enter_context(self.recorder.track(self.loggers, config))
            if self.data is not None:
                self.recorder.write_config(self.options.flags or self.settings)

    @property
    def is_writer(self) -> bool:
        return self.output_directory is not None and is_rank_zero()

    @property
    def loggers(self) -> list[Any]:
        return [*convert_to_list(self.trainer_arguments["logger"]), *convert_to_list(self.logger)]

    def get_checkpoint_directory(self, stage: str) -> Path | None:
        subdirectory = "" if stage == FIT_STAGE else stage
        return self.output_directory and self.output_directory / "checkpoints" / subdirectory

    def create_trainer(self, stage: str, callbacks: Sequence[Callback], **arguments: Any) -> Trainer:
        arguments = self.trainer_arguments | arguments
        arguments["callbacks"] = [
            *convert_to_list(arguments.get("callbacks")),
            StageProgress(stage),
            *callbacks,
        ]
        if self.logger:
            # `logger=True` selects Lightning's default logger, which W&B then replaces.
            arguments["logger"] = [logger for logger in self.loggers if logger is not True]
        trainer = create_trainer(self.output_directory or Path(), **arguments)
        if self.logger:
            self.logger.stage, self.logger.trainer = stage, trainer
        return trainer

    def fit(
        self,
        stage: str,
        build_module: Callable[[], Model],
        datamodule: LightningDataModule,
        steps: int | None = None,
        callbacks: Sequence[Callback] = (),
        validate: bool = True,
        checkpoint_path: Path | None = None,
    ) -> Model:
        """Train the module of `stage`, from its latest checkpoint or from `checkpoint_path`.

        With `steps`, that is the step limit, and a finished stage is only loaded. Without it, the limits are
        those of `trainer_arguments`, and a finished stage continues if they have been raised.
        """
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(derive_seed(self.options.seed, stage))
            module = build_module()
        found = (
            (checkpoint_path, read_checkpoint(checkpoint_path))
            if checkpoint_path
            else self._find_checkpoint(stage)
        )
        if found:
            checkpoint_path, checkpoint = found
            if list_model_differences(module, checkpoint, spec_keys=["encoding"]):
                # An earlier release chose other hyperparameters or encoders, and its run keeps them.
                classes = filter(None, [type(module), module.hparams.get("backbone")])
                module = cast(Model, load_checkpoint(checkpoint_path, list(classes)).train())
            if steps is not None and checkpoint["callbacks"][STATE_KEY]["finished"]:
                restore_weights(module, checkpoint)
                return module.eval()
        directory = self.get_checkpoint_directory(stage)
        run_checkpoint = RunCheckpoint(
            directory and directory / LAST_CHECKPOINT,
            on_epoch_end=lambda rows: self._record_rows(stage, rows[-1:], is_saved=False),
            on_saved=lambda rows: self._record_rows(stage, rows, is_saved=True),
        )
        limits = ({} if steps is None else {"max_steps": steps}) | (
            {} if validate else {"limit_val_batches": 0}
        )
        trainer = self.create_trainer(stage, [*callbacks, run_checkpoint], **limits)
        trainer.fit(module, datamodule=datamodule, ckpt_path=checkpoint_path)
        return module.eval()

    def predict(
        self,
        module: LightningModule,
        datamodule: LightningDataModule,
        callbacks: Sequence[Callback] = (),
        keep_outputs: bool = True,
    ) -> list[Any]:
        """Run `predict_step` over this process's batches, and return the outputs on the CPU."""
        trainer = self.create_trainer("predict", [*callbacks, ExitOnSigterm()])
        return trainer.predict(module, datamodule=datamodule, return_predictions=keep_outputs) or []

    def load_or_compute(self, stage: str, compute: Callable[[], Value]) -> Value:
        """Compute tensors and plain values once, and read them back when the run is resumed."""
        path = self.output_directory and self.output_directory / "checkpoints" / f"{stage}.pt"
        if path and path.exists():
            try:
                return load_tensors(path)
            except CorruptFileError as error:
                print_status(f"{error} Computing it again.")
        value = compute()
        if path and self.is_writer:
            save_tensors(value, path)
        return value

    def publish(self, *args: Any, **kwargs: Any) -> None:
        """Write the results. The arguments are those of `Recorder.publish`."""
        if self.recorder:
            self.recorder.publish(*args, **kwargs)

    def _find_checkpoint(self, stage: str) -> tuple[Path, dict[str, Any]] | None:
        """Return the checkpoint that `stage` resumes from, if any, and restore its metric rows."""
        directory = self.get_checkpoint_directory(stage)
        found = find_latest_checkpoint(directory, rename_corrupt=self.is_writer) if directory else None
        if found:
            state, step = found[1]["callbacks"][STATE_KEY], found[1]["global_step"]
            print_status(
                f"{stage}: {'already finished' if state['finished'] else 'resuming'} at step {step}."
            )
            self.is_resuming = self.is_resuming and state["finished"]
            self._record_rows(stage, state["rows"], is_saved=True)
        elif self.is_resuming:
            print_status(f"{stage}: no checkpoint was saved, so it starts from the beginning.")
            self.is_resuming = False
        return found

    def _record_rows(self, stage: str, rows: MetricRows, is_saved: bool) -> None:
        if self.recorder:
            self.recorder.log_rows(stage, rows)
            if is_saved:
                self.recorder.write_rows(stage, rows)
