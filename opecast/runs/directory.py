"""A run directory belongs to one command, data set and set of settings, and to one process at a time."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from opecast.runs.migrations import is_format_1_output
from opecast.runs.settings import convert_to_json, list_differences
from opecast.utilities.errors import InputError
from opecast.utilities.files import check_output_file, write_atomically, write_text

DIRECTORY_FORMAT = 2
IDENTITY_FILE = "run.json"


class RunDirectory:
    """Writes a run's files, and records their checksums so that it replaces only what it wrote."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @contextmanager
    def lock(self) -> Iterator[None]:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except (NotADirectoryError, PermissionError) as error:
            raise InputError(f"{self.path} cannot be created: {error.strerror}.") from error
        try:
            lock = FileLock(self.path / ".lock").acquire(timeout=0)
        except Timeout:
            raise InputError(
                f"{self.path} is in use by another run. Wait for it, or choose another directory."
            ) from None
        with lock:
            yield

    def read_identity(self) -> dict[str, Any] | None:
        """Return the contents of run.json, or None if the directory holds no run."""
        path = self.path / IDENTITY_FILE
        if not path.exists():
            return None
        try:
            content = json.loads(path.read_bytes())
            identity = {key: content[key] for key in ("format", "command", "settings", "data")}
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path} is damaged, so the run in {self.path} cannot be identified.") from error
        if identity["format"] not in range(1, DIRECTORY_FORMAT + 1):
            raise InputError(
                f"{path} has format {identity['format']}, from a newer opecast. Upgrade to open it."
            )
        return identity

    def check_identity(self, command: str, settings: Mapping[str, Any], data: Mapping[str, str]) -> bool:
        """Return whether the directory holds this run. Raise `InputError` if it holds a different one."""
        stored = self.read_identity()
        if stored is None:
            return False
        changed_data = [
            name for name in {**stored["data"], **data} if stored["data"].get(name) != data.get(name)
        ]
        differences = list_differences(stored["command"], command, "the command") or [
            *list_differences(stored["settings"], convert_to_json(settings)),
            *(f"the data in {name} has changed" for name in changed_data),
        ]
        if differences:
            raise InputError(
                f"{self.path} holds a different run: {'; '.join(differences[:6])}. Choose another directory."
            )
        return True

    def write_identity(self, command: str, settings: Mapping[str, Any], data: Mapping[str, str]) -> None:
        if (self.path / "checkpoints").exists():
            raise InputError(
                f"{self.path} holds checkpoints but no {IDENTITY_FILE}, so this run would overwrite files that it "
                "did not write. Choose another directory."
            )
        identity = {"format": DIRECTORY_FORMAT, "command": command, "settings": settings, "data": data}
        write_text(self.path / IDENTITY_FILE, json.dumps(convert_to_json(identity), indent=1))

    def is_own_output(self, path: Path) -> bool:
        """Whether the existing file `path` is as opecast wrote it."""
        checksum_path = self._get_checksum_path(path)
        if checksum_path.exists():
            return _compute_checksum(path) in checksum_path.read_text().split()
        identity = self.read_identity()
        return identity is not None and identity["format"] == 1 and is_format_1_output(path)

    def check_outputs(self, names: Iterable[str]) -> None:
        for name in names:
            check_output_file(self.path / name, self.is_own_output)

    @contextmanager
    def write(self, name: str) -> Iterator[Path]:
        """Yield a temporary path to write to, which then replaces the output `name`."""
        path = self.path / name
        self.check_outputs([name])
        with write_atomically(path) as temporary_path:
            yield temporary_path
            # The process may be killed before the rename, so the old file's checksum is kept too.
            checksums = [_compute_checksum(file) for file in (temporary_path, path) if file.exists()]
            write_text(self._get_checksum_path(path), " ".join(checksums))

    def write_text(self, name: str, text: str) -> None:
        with self.write(name) as temporary_path:
            temporary_path.write_text(text, encoding="utf-8")

    def _get_checksum_path(self, path: Path) -> Path:
        return self.path / ".checksums" / f"{path.name}.sha256"


def _compute_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
