"""Expanding paths, globs, directories, streams and archives into uncompressed files."""

import bz2
import glob
import gzip
import itertools
import lzma
import os
import re
import sys
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import IO, Any

import pyarrow as pa

from opecast.data.tables.labels import clean_text
from opecast.data.tables.limits import MAX_FILES, MAX_UNPACKED_BYTES, check_limit, check_unpacked
from opecast.utilities.errors import InputError

_COMPRESSION_SUFFIX = r"\.(gz|bz2|xz|zstd?|zip)"
_TABLE_NAME = re.compile(
    rf"(.*\.(csv|tsv|tab|txt|dat|(nd)?jsonl?|parquet|pq|feather|arrow|ipc|xls[xm]?|dta|z?sav|sas7bdat|xpt)|[^.]*\d)"
    rf"({_COMPRESSION_SUFFIX})?|.*{_COMPRESSION_SUFFIX}",
    re.IGNORECASE,
)
# Hidden, marker and lock files, documentation, and the Open Bandit Dataset's table of action features.
_IGNORED_NAME = re.compile(r"[._]|~\$|(readme|license)\b|item_context\.csv", re.IGNORECASE)
_DECOMPRESSORS: dict[bytes, Callable[[Path], Any]] = {
    b"\x1f\x8b": gzip.open,
    **{b"BZh%d1AY" % level: bz2.open for level in range(1, 10)},
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": lambda path: pa.input_stream(path, compression="zstd"),
}
MAX_ARCHIVE_DEPTH = 3


@contextmanager
def convert_errors(name: str) -> Iterator[None]:
    """Raise any failure to read the file `name` as an InputError. Each library has its own error types."""
    try:
        yield
    except InputError:
        raise
    except MemoryError as error:
        raise InputError(f"{name} needs more memory than is available, or is damaged.") from error
    except UnicodeError as error:
        raise InputError(f"{name} is damaged or has an unknown text encoding. Save it as UTF-8.") from error
    except Exception as error:
        raise InputError(f"{name} cannot be read, and may be damaged: {clean_text(error)[:200]}") from error


def list_input_files(source: Any) -> list[Path]:
    """Return the files of a path, glob or directory, or of a list of them. Other sources have none."""
    if isinstance(source, list | tuple):
        return [path for item in source for path in list_input_files(item)]
    if not isinstance(source, str | os.PathLike) or source == "-":
        return []
    root = Path(source).expanduser()
    if root.exists() and not root.is_dir():
        return [root]
    matches = [root] if root.is_dir() else map(Path, glob.iglob(str(root), recursive=True))
    found = (
        path
        for match in matches
        for path in (_walk_directory(match) if match.is_dir() else [match])
        if not path.name.startswith(("_", "~$"))
    )
    paths = sorted(set(itertools.islice(found, MAX_FILES + 1)), key=lambda path: _get_sort_key(str(path)))
    check_limit(str(source), len(paths), MAX_FILES, "files")
    if not paths:
        raise InputError(f"{source} has no table files." if root.is_dir() else f"{source} does not exist.")
    return paths


def _walk_directory(directory: Path) -> Iterator[Path]:
    for path in directory.iterdir():
        if path.is_file() and _is_table(PurePath(path.name)) and path.stat().st_size:
            yield path
        elif path.is_dir() and not _IGNORED_NAME.match(path.name) and not (path / "run.json").exists():
            yield from () if directory.resolve().is_relative_to(path.resolve()) else _walk_directory(path)


def _is_table(path: PurePath) -> bool:
    return bool(_TABLE_NAME.fullmatch(path.name)) and not any(map(_IGNORED_NAME.match, path.parts))


def _get_sort_key(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)


@dataclass(frozen=True)
class InputFile:
    """An uncompressed file. `name` is what messages call it, and `origin` is its path or archive member."""

    path: Path
    name: str
    origin: PurePath


@dataclass
class Unpacker:
    """Writes streams and archive members into `directory`, within the limits for one table."""

    directory: Path
    packed_size: int = 0
    unpacked_size: int = 0
    file_count: int = 0

    def iterate_files(self, source: Any) -> Iterator[InputFile]:
        if isinstance(source, list | tuple):
            yield from itertools.chain.from_iterable(map(self.iterate_files, source))
        elif hasattr(source, "read") or source == "-":
            name = "standard input" if source == "-" else str(getattr(source, "name", "the stream"))
            with convert_errors(name):
                path = self._copy(sys.stdin.buffer if source == "-" else source, name, is_packed=False)
            yield from self._unpack(InputFile(path, name, PurePath(name)))
        for path in () if isinstance(source, list | tuple) else list_input_files(source):
            if path.is_file():
                self.packed_size += path.stat().st_size
                yield from self._unpack(InputFile(path, str(path), path))
            else:
                with convert_errors(str(path)), path.open("rb") as pipe:
                    yield from self.iterate_files(pipe)

    def _unpack(self, file: InputFile, depth: int = 0) -> Iterator[InputFile]:
        check_limit(file.name, depth, MAX_ARCHIVE_DEPTH, "nested archives")
        with convert_errors(file.name):
            with file.path.open("rb") as stream:
                magic = stream.read(8)
            if opener := next(
                (opener for key, opener in _DECOMPRESSORS.items() if magic.startswith(key)), None
            ):
                with opener(file.path) as stream:
                    origin = PurePath(re.sub(f"(?i){_COMPRESSION_SUFFIX}$", "", str(file.origin)))
                    inner = [InputFile(self._copy(stream, file.name), file.name, origin)]
            else:
                inner = self._extract(file) if magic.startswith(b"PK\x03\x04") else []
        yield from (
            (unpacked for member in inner for unpacked in self._unpack(member, depth + 1))
            if inner
            else [file]
        )

    def _extract(self, file: InputFile) -> list[InputFile]:
        """Extract the tables in a zip archive. A workbook is a zip archive too, and is left as it is."""
        with zipfile.ZipFile(file.path) as archive:
            if any(name.startswith("xl/") for name in archive.namelist()):
                return []
            names = sorted(
                filter(lambda name: _is_table(PurePath(name)), archive.namelist()), key=_get_sort_key
            )
            if not names:
                raise InputError(f"{file.name} is a zip archive with no table file in it.")
            members = []
            for name in filter(lambda name: not name.endswith("/"), names):
                with archive.open(name) as stream:
                    label = f"{file.name}/{name}" if len(names) > 1 else file.name
                    members.append(InputFile(self._copy(stream, file.name), label, file.origin / name))
            return members

    def _copy(self, stream: IO, name: str, is_packed: bool = True) -> Path:
        self.file_count += 1
        check_limit(name, self.file_count, 2 * MAX_FILES, "files")
        with (self.directory / str(self.file_count)).open("wb") as output:
            while block := stream.read(2**16):
                size = output.write(block.encode() if isinstance(block, str) else block)
                self.unpacked_size += size * is_packed
                self.packed_size += size * (not is_packed)
                check_unpacked(name, self.unpacked_size, self.packed_size)
                check_limit(name, output.tell(), MAX_UNPACKED_BYTES, "bytes")
        return Path(output.name)
