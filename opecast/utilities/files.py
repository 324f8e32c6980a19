"""Atomic writes, and checks that an output does not replace a user's file."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from opecast.utilities.errors import InputError


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, which replaces `path` only once it is complete."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.partial")
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def format_summary(summary: Mapping[str, Any]) -> str:
    """Return the text of summary.json: strict JSON, with no NaN."""
    return json.dumps(summary, indent=1, allow_nan=False) + "\n"


def write_summary(directory: Path, summary: Mapping[str, Any]) -> None:
    write_text(directory / "summary.json", format_summary(summary))


def check_output_file(path: Path, is_own_output: Callable[[Path], bool]) -> None:
    """Refuse `path` if it cannot be written, or if it holds data that `is_own_output` does not recognise."""
    if path.is_dir():
        raise InputError(f"{path} is a directory; name the file to write.")
    if path.exists() and path.stat().st_size and not is_own_output(path):
        raise InputError(
            f"{path} exists and is not an output of this command, which will not overwrite it. "
            "Move it, or choose another output path."
        )
    directory = next(parent for parent in path.absolute().parents if parent.exists())
    if not directory.is_dir() or not os.access(directory, os.W_OK):
        raise InputError(f"{path} cannot be written: {directory} is not a writable directory.")
