"""Finding and naming policy sources. This module does not import torch."""

import os
import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from opecast.utilities.errors import InputError
from opecast.utilities.naming import name_by_stem

MAX_POLICIES = 1000
MAX_POLICY_BYTES = 2**30
# Maps a suffix to a module in `opecast.policies.formats` and its function from a path to a policy.
READERS = {
    ".pkl": ("dope", "read_dope"),
    ".hdf5": ("dope", "read_d4rl_policy"),
    ".h5": ("dope", "read_d4rl_policy"),
    ".zip": ("stable_baselines", "read_stable_baselines"),
    ".d3": ("d3rlpy", "read_d3rlpy"),
    ".onnx": ("onnx", "read_onnx"),
    ".safetensors": ("native", "read_native"),
}
# In a directory, these are logs and Stable-Baselines3's auxiliary files, not candidates.
_IGNORED_FILE_PATTERN = re.compile(r"^\.|\.(hdf5|h5)$|(vec_?normalize|replay_buffer).*\.pkl$", re.IGNORECASE)


def find_policies(sources: Any) -> dict[str, Any]:
    """Name each policy: a mapping keeps its names, a file takes its stem, and a directory gives its files."""
    if isinstance(sources, Mapping):
        found = {str(name): _check_source(source) for name, source in sources.items()}
    else:
        items = (
            sources
            if isinstance(sources, Sequence | Iterator) and not isinstance(sources, str)
            else [sources]
        )
        expanded = [item for source in items for item in _expand_directory(source)]
        found = name_by_stem(expanded, "policy", [f"policy_{index}" for index in range(len(expanded))])
    if not found:
        raise InputError("No policies were given.")
    if len(found) > MAX_POLICIES:
        raise InputError(f"{len(found):,} policies were given; the limit is {MAX_POLICIES:,}.")
    return found


@contextmanager
def wrap_read_errors(location: object, kind: str) -> Iterator[None]:
    """Name `location` in any failure to read it. Parsers raise nearly every type of error on a damaged file."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{location}: {error}") from error
    except KeyError as error:
        raise InputError(f"{location}: it is damaged, or is not {kind}: {error} is missing") from error
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:200] or type(error).__name__
        raise InputError(f"{location}: it is damaged, or is not {kind} ({cause})") from error


def check_unpacked_size(size: int, limit: int = MAX_POLICY_BYTES) -> None:
    if size > limit:
        raise InputError(f"it unpacks to {size:,} bytes; the limit is {limit:,}")


def check_archive(file: Path | IO[bytes], limit: int = MAX_POLICY_BYTES) -> None:
    with zipfile.ZipFile(file) as archive:
        members = archive.infolist()
    check_unpacked_size(sum(member.file_size for member in members), limit)
    # With other methods, zipfile unpacks a whole member whatever size it claims.
    if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members):
        raise InputError("it is compressed with a method other than deflate")


def _expand_directory(source: Any) -> list[Any]:
    if not isinstance(source, str | os.PathLike) or not (directory := Path(source).expanduser()).is_dir():
        return [_check_source(source)]
    files = [
        path
        for path in directory.iterdir()
        if path.suffix.lower() in READERS and not _IGNORED_FILE_PATTERN.search(path.name) and path.is_file()
    ]
    if not files:
        raise InputError(f"{directory}: the directory holds no policy files ({', '.join(READERS)}).")
    return sorted(files, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.name))


def _check_source(source: Any) -> Any:
    if not isinstance(source, str | os.PathLike):
        return source
    path = Path(source).expanduser()
    if not path.is_file():
        raise InputError(f"{path}: there is no such policy file.")
    if path.suffix.lower() not in READERS:
        raise InputError(
            f"{path}: policy files end in {', '.join(READERS)}. For a torch model, load it yourself and "
            "pass the module in Python, or export it to ONNX."
        )
    return path
