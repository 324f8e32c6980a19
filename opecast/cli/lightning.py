"""`fit`, `validate`, `test` and `predict`: LightningCLI on one module, inside a `Run`."""

import pkgutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import pandas as pd
import torch
import yaml
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import WandbLogger

from opecast.callbacks.run_checkpoint import STATE_KEY, ExitOnSigterm
from opecast.cli.config_guard import ConfigGuard
from opecast.cli.flags import RUN_FIELDS, add_option_flags, get_trial_directory
from opecast.datamodules.steps import StepDataModule
from opecast.lightning_modules.base import Module
from opecast.runs.checkpoints import find_latest_checkpoint, load_checkpoint, read_checkpoint, save_tensors
from opecast.runs.directory import IDENTITY_FILE
from opecast.runs.options import RunOptions
from opecast.runs.run import FIT_STAGE, Run
from opecast.runs.settings import list_model_differences
from opecast.runs.tracking import get_wandb_run_id
from opecast.runs.trainer import TRAINER_DEFAULTS, convert_to_list, quiet_lightning
from opecast.utilities.dtypes import use_default_float32
from opecast.utilities.errors import InputError
from opecast.utilities.terminal import format_number, print_text

WANDB_OPTIONS = [name for name in RUN_FIELDS if name.startswith("wandb")]
# Lightning's abbreviations, which run.json stores in full.
PRECISION_NAMES = {
    "None": "32-true",
    "32": "32-true",
    "16": "16-mixed",
    "bf16": "bf16-mixed",
    "64": "64-true",
}


def run_lightning(command: str, argv: Sequence[str]) -> None:
    with quiet_lightning(), use_default_float32():
        cli = TrainingCLI(command, list(ConfigGuard(argv).check()))
        {"fit": cli.fit, "predict": cli.predict}.get(command, cli.evaluate)()


class Parser(LightningArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise InputError(message)


class TrainingCLI(LightningCLI):
    """Parses the arguments and instantiates the classes. `Run` builds the Trainer, as for every command."""

    def __init__(self, command: str, argv: list[str]) -> None:
        self.command = command
        super().__init__(
            Module,
            StepDataModule,
            subclass_mode_model=True,
            subclass_mode_data=True,
            trainer_defaults={
                **TRAINER_DEFAULTS,
                "accelerator": "gpu" if torch.cuda.is_available() else "cpu",
                "devices": 1,
                "default_root_dir": "runs/fit",
            },
            seed_everything_default=0,
            parser_class=Parser,
            parser_kwargs={"prog": f"opecast {command}"},
            args=argv,
            run=False,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--ckpt_path", help="a checkpoint file, or `last` or `best` in the run directory")
        parser.add_argument(
            "--allow-class", action="append", metavar="PATH", help="a class of yours that a config may name"
        )
        add_option_flags(parser, WANDB_OPTIONS)
        parser.link_arguments("data.spec", "model.init_args.spec", apply_on="instantiate")

    def before_instantiate_classes(self) -> None:
        config = self.config
        config.trainer.default_root_dir = get_trial_directory(config.trainer.default_root_dir)
        self.directory = Path(config.trainer.default_root_dir)
        self.saved_config = yaml.safe_load(self.parser.dump(config))
        # An argument that is null may have another default, so null is stored for the model and the data.
        with_nulls = yaml.safe_load(self.parser.dump(config, skip_unset=False))
        self.saved_config |= {
            name: with_nulls[name] for name in ("model", "data") if name in self.saved_config
        }
        for name in ("ckpt_path", "allow_class"):
            self.saved_config.pop(name, None)
        if "data" not in self.saved_config:
            raise InputError("Name the DataModule, with --data or in a config file.")
        if config.ckpt_path in ("last", "best") and not (self.directory / IDENTITY_FILE).exists():
            raise InputError(f"{self.directory} holds no run, so there is no {config.ckpt_path} checkpoint.")
        if self.command != "fit" and not config.ckpt_path:
            raise InputError(f"{self.command} needs a trained model: add --ckpt_path last, best or a file.")
        for logger in convert_to_list(config.trainer.logger):
            is_wandb = logger is not True and issubclass(pkgutil.resolve_name(logger.class_path), WandbLogger)
            if is_wandb and not (config.wandb or logger.init_args.id or logger.init_args.version):
                logger.init_args.id = get_wandb_run_id(self.directory)

    def instantiate_classes(self) -> None:
        try:
            self.config_init = self.parser.instantiate(self.config)
        except ValueError as error:
            # jsonargparse wraps a constructor's error in a long description of the whole section.
            cause: BaseException = error
            while cause.__cause__ and not isinstance(cause, InputError):
                cause = cause.__cause__
            raise InputError(str(cause)) from error
        self.model, self.datamodule = self.config_init.model, self.config_init.data
        self.trainer_arguments = dict(vars(self.config_init.trainer))
        self.table_callbacks = [
            callback
            for callback in convert_to_list(self.trainer_arguments["callbacks"])
            if hasattr(callback, "frame")
        ]

    def fit(self) -> None:
        path = None
        if self.config.ckpt_path not in (None, "last"):
            path = self._find_checkpoint(compare_spec=True)
        with self._create_run({"the data module": self.datamodule.digest()}) as run:
            run.fit(FIT_STAGE, lambda: self.model, self.datamodule, checkpoint_path=path)
            # Row ids and names are left out, since the histograms go to W&B.
            values = self._collect_table().drop(columns="row", errors="ignore").select_dtypes("float")
            run.publish(histograms={name: column.to_numpy() for name, column in values.items()})
        if not (found := run.is_writer and find_latest_checkpoint(self.directory / "checkpoints")):
            print_text("Nothing was trained: the Trainer's limits were already reached.")
            return
        state = found[1]["callbacks"][STATE_KEY]
        _print_metrics(state["rows"][-1] if state["rows"] else {})
        remark = "" if state["finished"] else ". Training is unfinished: repeat the command to resume."
        print_text(f"Saved in {self.directory}{remark}")

    def evaluate(self) -> None:
        model = self._load_model()
        with self._create_run() as run:
            trainer = run.create_trainer(self.command, [ExitOnSigterm()])
            for metrics in getattr(trainer, self.command)(model, datamodule=self.datamodule, verbose=False):
                _print_metrics(metrics)

    def predict(self) -> None:
        model = self._load_model()
        name = "predictions.parquet" if self.table_callbacks else "predictions.pt"
        with self._create_run(extra_outputs=[name]) as run:
            outputs = run.predict(model, self.datamodule, keep_outputs=not self.table_callbacks)
            if self.table_callbacks:
                run.publish(rows={"predictions": self._collect_table()})
            elif run.recorder:
                with run.recorder.directory.write(name) as path:
                    save_tensors(
                        [item._asdict() if hasattr(item, "_asdict") else item for item in outputs], path
                    )
        print_text(f"Saved {self.directory / name}")

    def _create_run(self, data: dict[str, str] | None = None, extra_outputs: Sequence[str] = ()) -> Run:
        config = self.saved_config
        options = RunOptions(
            out=self.directory,
            seed=int(config["seed_everything"]),
            flags=config,
            **{name: self.config[name] for name in WANDB_OPTIONS if self.command != "predict"},
        )
        precision = PRECISION_NAMES.get(str(self.config.trainer.precision), self.config.trainer.precision)
        settings = {"model": config["model"], "data": config["data"], "trainer.precision": precision}
        trainer_arguments = self.trainer_arguments | {"precision": precision}
        return Run(self.command, options, settings, data, extra_outputs, trainer_arguments)

    def _find_checkpoint(self, compare_spec: bool) -> Path:
        """Return the file that `--ckpt_path` selects, after checking it against the model's arguments."""
        path, directory = Path(self.config.ckpt_path), self.directory / "checkpoints"
        if self.config.ckpt_path in ("last", "best"):
            if not (found := find_latest_checkpoint(directory)):
                raise InputError(f"The run in {self.directory} has no checkpoint yet. Run `fit` again.")
            path = found[0] if self.config.ckpt_path == "last" else _find_best_checkpoint(found[1], directory)
        checkpoint = read_checkpoint(path)
        # A spec gains keys and changes its encoders between releases. Its other keys identify the data.
        spec_keys = (
            checkpoint["hyper_parameters"].get("spec", {}).keys() - {"encoding"} if compare_spec else ()
        )
        if differences := list_model_differences(self.model, checkpoint, sorted(spec_keys)):
            raise InputError(f"The settings contradict {path}: {'; '.join(differences[:6])}.")
        return path

    def _load_model(self) -> Module:
        # New rows are encoded as the training rows were, so the checkpoint's spec replaces the data's.
        path = self._find_checkpoint(compare_spec=False)
        backbone = self.model.hparams.get("backbone")
        return load_checkpoint(path, [type(self.model), *convert_to_list(backbone)])

    def _collect_table(self) -> pd.DataFrame:
        """Join the tables of the callbacks that gather per-row results."""
        return pd.DataFrame(
            dict(item for callback in self.table_callbacks for item in callback.frame().items())
        )


def _find_best_checkpoint(last_checkpoint: dict[str, Any], directory: Path) -> Path:
    for state in last_checkpoint["callbacks"].values():
        if state.get("monitor") and state.get("best_model_path"):
            path = Path(state["best_model_path"])
            # The stored path is absolute, and the run directory may have moved.
            return directory / path.name if (directory / path.name).exists() else path
    raise InputError(
        "--ckpt_path best needs a run that was trained with a ModelCheckpoint that has a monitor."
    )


def _print_metrics(metrics: dict[str, float]) -> None:
    for name, value in metrics.items():
        print_text(f"{name}: {format_number(value)}")
