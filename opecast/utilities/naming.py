"""Names for several inputs of one kind, such as logs or policies."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

from opecast.utilities.errors import InputError

T = TypeVar("T")


def name_by_stem(sources: Sequence[T], kind: str, default_names: Sequence[str]) -> dict[str, T]:
    """Name each path by its stem, or in full if two stems are equal. Other sources get their default name.

    >>> list(name_by_stem(["a/log.csv", "b/log.csv", "new.csv.gz", None], "log", ["1", "2", "3", "4"]))
    ['a/log.csv', 'b/log.csv', 'new', '4']
    """
    paths = [Path(source) if isinstance(source, str | os.PathLike) else None for source in sources]
    stems = [
        default
        if path is None
        else Path(re.sub(r"(\.[a-zA-Z]+)\.(gz|bz2|xz|zst|zip)$", r"\1", path.name)).stem
        for path, default in zip(paths, default_names, strict=True)
    ]
    counts = Counter(stems)
    names = [
        path.as_posix() if path and counts[stem] > 1 else stem
        for path, stem in zip(paths, stems, strict=True)
    ]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"The {kind} {repeated[0]} is given twice.")
    return dict(zip(names, sources, strict=True))
