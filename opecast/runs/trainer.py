"""The Trainer that commands and `train.py` share, and the translation of its messages and failures."""

import logging
import re
import signal
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint, ModelCheckpoint
from lightning.pytorch.plugins.environments import ClusterEnvironment
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from opecast.runs.checkpoints import SafeCheckpointIO
from opecast.runs.devices import select_cluster_environment
from opecast.utilities.errors import InputError
from opecast.utilities.processes import get_launcher_layout, set_signal_handler

TRAINER_DEFAULTS: dict[str, Any] = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_model_summary": False,
    "enable_progress_bar": False,
    "inference_mode": False,
    "num_sanity_val_steps": 0,
    "use_distributed_sampler": False,
}
LOG_LEVELS = {
    **dict.fromkeys(["lightning", "lightning.pytorch", "lightning.fabric"], logging.ERROR),
    # Its only message names a rank that has died, just before it kills the others.
    "lightning.fabric.strategies.launchers.subprocess_script": logging.INFO,
}
# Gloo raises a plain RuntimeError when a peer exits.
PEER_FAILURE = re.compile(r"gloo.*(Connection (closed|reset)|Read error|Broken pipe)", re.DOTALL)


def create_trainer(directory: Path, **arguments: Any) -> Trainer:
    """Return a Trainer with safe checkpoint IO and the launcher's layout, for a run in `directory`."""
    arguments = TRAINER_DEFAULTS | arguments | get_launcher_layout()
    plugins = [SafeCheckpointIO(), *convert_to_list(arguments.get("plugins"))]
    if not any(isinstance(plugin, ClusterEnvironment) for plugin in plugins):
        plugins += convert_to_list(select_cluster_environment())
    for callback in arguments["callbacks"]:
        if isinstance(callback, ModelCheckpoint) and callback.dirpath is None:
            # In this directory, last.ckpt is `RunCheckpoint`'s.
            callback.dirpath, callback.save_last = str((directory / "checkpoints").resolve()), False
    overrides: dict[str, Any] = {
        "plugins": plugins,
        "enable_checkpointing": any(isinstance(callback, Checkpoint) for callback in arguments["callbacks"]),
        # A module's hyperparameters include its encoders. `Run` logs the settings instead.
        "enable_autolog_hparams": False,
        # Under SLURM, Lightning resumes from any hpc_ckpt file in this directory. opecast writes none.
        "default_root_dir": directory / "checkpoints" if any(directory.glob("hpc_ckpt_*")) else directory,
    }
    try:
        return Trainer(**arguments | overrides)
    except ValueError as error:
        raise InputError(str(error)) from error


def convert_to_list(value: Any) -> list[Any]:
    """Normalise a Trainer argument that may be None, False, one object or a list."""
    return list(value) if isinstance(value, list | tuple) else [value] if value else []


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Suppress Lightning's tips and warnings, which concern opecast's use of it."""
    with ExitStack() as stack:
        for name, level in LOG_LEVELS.items():
            logger = logging.getLogger(name)
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(level)
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", module=r"lightning(\..*)?$")
        yield


@contextmanager
def translate_trainer_errors() -> Iterator[None]:
    """Raise Ctrl-C, a misconfiguration and the loss of another rank as exceptions that name them."""
    interrupt_handler: Any = signal.getsignal(signal.SIGINT)
    try:
        yield
    except SystemExit as error:
        # On Ctrl-C, Lightning disables SIGINT and calls sys.exit(1).
        if not isinstance(error.__context__, KeyboardInterrupt):
            raise
        set_signal_handler(signal.SIGINT, interrupt_handler)
        raise KeyboardInterrupt from None
    except MisconfigurationException as error:
        raise InputError(str(error)) from error
    except RuntimeError as error:
        if isinstance(error, torch.distributed.DistError) or PEER_FAILURE.search(str(error)):
            cause = str(error).partition("\n")[0].rpartition("] ")[2].partition(". ")[0]
            raise ConnectionError(
                f"another process of this run has exited or is unreachable ({cause})"
            ) from error
        raise
