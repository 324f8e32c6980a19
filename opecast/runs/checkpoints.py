"""Checkpoint files: written atomically, verified on reading, and never executed."""

import io
import pkgutil
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO

from opecast.lightning_modules.base import CHECKPOINT_FORMAT, Module
from opecast.runs.migrations import get_missing_settings
from opecast.utilities.dtypes import use_default_float32
from opecast.utilities.errors import InputError
from opecast.utilities.files import write_atomically
from opecast.utilities.terminal import print_status

LAST_CHECKPOINT, PREVIOUS_CHECKPOINT = "last.ckpt", "previous.ckpt"


class CorruptFileError(InputError):
    """A saved file that cannot be read back."""


def save_tensors(content: Any, path: Path, backup_path: Path | None = None) -> None:
    """Write `content` to `path`. An existing file moves to `backup_path` once the new one is complete."""
    # torch.save reports a full disk as an obscure RuntimeError; a plain write raises OSError.
    buffer = io.BytesIO()
    torch.save(content, buffer)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(buffer.getbuffer())
        if backup_path and path.exists():
            path.replace(backup_path)


def load_tensors(path: Path) -> Any:
    if not path.is_file():
        raise InputError(f"{path}: there is no such file.")
    try:
        # torch.load ignores the archive's checksums, so a flipped bit would load as a wrong weight.
        with zipfile.ZipFile(path) as archive:
            if any(entry.compress_type != zipfile.ZIP_STORED for entry in archive.infolist()):
                raise ValueError("compressed entries")
            if archive.testzip():
                raise ValueError("a wrong checksum")
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        raise CorruptFileError(f"{path} is damaged, or holds more than tensors and plain values.") from error


def read_checkpoint(path: Path) -> dict[str, Any]:
    checkpoint = load_tensors(path)
    header = checkpoint.get("opecast") if isinstance(checkpoint, dict) else None
    if not isinstance(header, dict) or not isinstance(checkpoint.get("hyper_parameters"), dict):
        raise InputError(f"{path} is not an opecast checkpoint.")
    if header.get("format") not in range(1, CHECKPOINT_FORMAT + 1):
        raise InputError(
            f"{path} has format {header.get('format')}, from a newer opecast. Upgrade to open it."
        )
    checkpoint["hyper_parameters"] |= get_missing_settings(
        header.get("module"), checkpoint["hyper_parameters"]
    )
    return checkpoint


def find_latest_checkpoint(
    directory: Path, rename_corrupt: bool = False
) -> tuple[Path, dict[str, Any]] | None:
    """Return the path and contents of the newest readable checkpoint in `directory`.

    With `rename_corrupt`, a corrupt one is renamed, so that the next save does not rotate it over a valid one.
    """
    for path in (directory / LAST_CHECKPOINT, directory / PREVIOUS_CHECKPOINT):
        try:
            if path.exists():
                return path, read_checkpoint(path)
        except CorruptFileError as error:
            print_status(f"{error} Falling back to the previous checkpoint, if there is one.")
            if rename_corrupt:
                path.replace(path.with_suffix(".damaged"))
    return None


@use_default_float32()
def load_checkpoint(path: str | Path, classes: Sequence[type] = ()) -> Module:
    """Rebuild the trained model in a checkpoint, with its encoders and scalers, ready to predict.

    Args:
        path: The checkpoint file.
        classes: Your own model class or backbone class, if the checkpoint uses one. Each is matched by its
            name: a class that only the file names is never imported.
    """
    checkpoint = read_checkpoint(Path(path))
    arguments = dict(checkpoint["hyper_parameters"])
    try:
        cls = _find_class(str(checkpoint["opecast"].get("module")), classes, "opecast.lightning_modules.")
        if not issubclass(cls, Module):
            raise TypeError(f"{cls.__name__} is not one of opecast's models")
        if arguments.get("backbone") is not None:
            arguments["backbone"] = _find_class(str(arguments["backbone"]), classes, "opecast.nn.")
        elif cls.__module__.startswith("opecast."):
            _check_shapes(cls, arguments, checkpoint["state_dict"])
        with torch.random.fork_rng(devices=[]):
            module = cls(**arguments)
        restore_weights(module, checkpoint)
    except (ImportError, AttributeError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{path} cannot be loaded: {error}") from error
    return module.eval()


def restore_weights(module: Any, checkpoint: dict[str, Any]) -> None:
    module.on_load_checkpoint(checkpoint)
    module.load_state_dict(checkpoint["state_dict"])


def _find_class(class_path: str, classes: Sequence[type], trusted_prefix: str) -> type:
    module_name, _, name = class_path.rpartition(".")
    for cls in classes:
        if cls.__name__ == name:
            return cls
    if not module_name.startswith(trusted_prefix):
        raise TypeError(
            f"{class_path} is not one of opecast's classes. Import it yourself, and pass classes=[{name}]."
        )
    return pkgutil.resolve_name(f"{module_name}:{name}")


def _check_shapes(cls: type, arguments: dict[str, Any], state_dict: dict[str, Any]) -> None:
    """Build the model on the meta device, so that a file cannot allocate more memory than its weights take."""
    with torch.device("meta"):
        parameters = cls(**arguments).named_parameters()
    if any(state_dict[key].shape != parameter.shape for key, parameter in parameters):
        raise ValueError("its weights do not have the sizes that it declares")


class SafeCheckpointIO(TorchCheckpointIO):
    """Makes Lightning save and load through the functions above."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        path = Path(path)
        save_tensors(
            checkpoint, path, path.with_name(PREVIOUS_CHECKPOINT) if path.name == LAST_CHECKPOINT else None
        )

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return read_checkpoint(Path(path))
