"""Reading one table from any supported source."""

import itertools
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path, PurePath
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import unquote

import pandas as pd

from opecast.data.tables import typed
from opecast.data.tables.conventions import Conventions, ReadOptions
from opecast.data.tables.delimited import open_delimited
from opecast.data.tables.files import InputFile, Unpacker, convert_errors
from opecast.data.tables.header import UNNAMED, Header, count_matches, normalize_name
from opecast.data.tables.limits import check_shape
from opecast.data.tables.parts import Part, concatenate_parts, open_frame
from opecast.data.tables.table import SAMPLE_ROW_COUNT, Table
from opecast.data.tables.workbooks import open_workbook
from opecast.utilities.errors import InputError

MAX_AUXILIARY_COLUMNS, MAX_AUXILIARY_CELLS = 64, 10_000_000
AUXILIARY_NAME = re.compile(r"id$|user|customer|patient|session|account|date|time|day|week")
_STATISTICS_FORMATS = {".dta": "dta", ".sav": "sav", ".zsav": "sav", ".sas7bdat": "sas7bdat", ".xpt": "xport"}


def read_table(
    source: Any,
    wanted: Sequence[str] = (),
    name: str | None = None,
    required_only: bool = False,
    optional: Sequence[str] = (),
    minimum_rows: int = 1,
    options: ReadOptions | None = None,
    with_auxiliary: bool = False,
) -> Table:
    """Read a table. Several files or sheets are concatenated.

    Args:
        source: A path, glob, directory, "-" or file object, or a list of these; or a table in memory.
        wanted: Names and globs of the required columns. They locate the header row, and are checked first.
        name: What messages call the table.
        required_only: Read no other columns, except those of `optional` that exist.
        with_auxiliary: With `required_only`, also read a bounded number of columns that may hold ids or dates.
    """
    items = source if isinstance(source, list | tuple) else [source]
    headers: list[Header] = []
    frames: list[pd.DataFrame] = []
    row_count = 0
    with TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        if items and all(map(_is_file_source, items)):
            opened = _open_files(list(Unpacker(Path(directory)).iterate_files(items)), wanted, name, options)
        else:
            opened = iter([_open_object(source, name or "the DataFrame", with_index=required_only)])
        first = next(opened)
        for part in itertools.chain([first], opened):
            required = part.header.match(wanted)
            selected = [*required, *(column for key in optional for column in part.header.find_columns(key))]
            if with_auxiliary:
                selected += select_auxiliary(part, selected, first.row_count)
            check_shape(part.header.name, row_count := row_count + part.row_count, len(selected))
            with convert_errors(part.header.name):
                frames.append(part.read_columns(selected, required) if required_only else part.read_columns())
            headers.append(part.header)
    if len(headers) > 1:
        name = name or str(items[0]) + (f" and {len(items) - 1:,} more" if len(items) > 1 else "")
    name, frame = name or first.header.name, concatenate_parts(headers, frames, wanted)
    if len(frame) < minimum_rows:
        needed = f" At least {minimum_rows} are needed." * (minimum_rows > 1)
        raise InputError(f"{name} has {len(frame) or 'no'} rows of data.{needed}")
    for column in [column for column in frame if UNNAMED.fullmatch(column) and frame[column].isna().all()]:
        del frame[column]
    sample = frame.iloc[:: max(1, len(frame) // SAMPLE_ROW_COUNT)]
    samples = [cells for _, cells in sample.items() if cells.dtype.kind == "O"]
    samples += [
        cells for column, cells in first.head.items() if column not in frame or frame[column].dtype == float
    ]
    conventions = Conventions(samples, first.delimiter, options)
    header = first.header.select(name, list(frame))
    return Table(frame, header, conventions, first.is_typed, first.user_labels, first.value_codes)


def _is_file_source(source: Any) -> bool:
    return isinstance(source, str | os.PathLike) or (hasattr(source, "read") and hasattr(source, "readline"))


def _open_object(source: Any, name: str, with_index: bool) -> Part:
    """With `with_index`, index levels that have a name or hold dates are columns too, but globs skip them."""
    with convert_errors(name):
        frame = typed.convert_to_frame(source, name)
    part = open_frame(frame, name)
    part.user_labels = dict(zip(part.header.columns, frame.columns, strict=True))
    levels = map(frame.index.get_level_values, range(frame.index.nlevels if with_index else 0))
    columns = {
        str(level.name or "index"): level.array for level in levels if level.name or level.dtype.kind == "M"
    }
    return part.add_columns(columns, is_hidden=True)


def _open_files(
    files: list[InputFile], patterns: Sequence[str], name: str | None, options: ReadOptions | None
) -> Iterator[Part]:
    count = 0
    for file in [replace(files[0], name=name)] if name and len(files) == 1 else files:
        with convert_errors(file.name):
            parts = _open_file(file, patterns, options or ReadOptions())
        is_side_file = (
            file.origin.suffix in (".json", ".txt") and patterns and (count or file is not files[-1])
        )
        if is_side_file and len(files) > 1 and not count_matches(parts[0].header.columns, patterns):
            continue
        partition = parse_partition(file.origin)
        count += 1
        yield from (part.add_columns(partition, is_hidden=len(files) == 1) for part in parts)


def parse_partition(path: PurePath) -> dict[str, str]:
    """Return the values of a partitioned table's columns, which directories such as day=2024-01-31 hold."""
    pairs = (segment.split("=", 1) for segment in path.parts[:-1] if "=" in segment)
    return {key: unquote(value).replace("__HIVE_DEFAULT_PARTITION__", "") for key, value in pairs}


def _open_file(file: InputFile, patterns: Sequence[str], options: ReadOptions) -> list[Part]:
    """Streams have no suffix, so the formats that have a signature are recognized by it."""
    with file.path.open("rb") as stream:
        start = stream.read(4096)
    if not start:
        raise InputError(f"{file.name} is empty.")
    suffix = file.origin.suffix.lower()
    if start.startswith(b"PAR1") or suffix in (".parquet", ".pq"):
        return [typed.open_parquet(file)]
    if start.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
        return [typed.open_feather(file, is_stream=not start.startswith(b"ARROW1"))]
    if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        return open_workbook(file, patterns, options.sheet)
    if suffix in _STATISTICS_FORMATS:
        return [typed.open_statistics_file(file, _STATISTICS_FORMATS[suffix])]
    if suffix in (".json", ".jsonl", ".ndjson") or re.match(rb'\s*(\[\s*)?\{\s*"', start):
        return [typed.open_json(file)]
    return [open_delimited(file, patterns, options)]


def select_auxiliary(part: Part, selected: Sequence[str], row_count: int) -> list[str]:
    """Select columns whose first rows are neither fractional numbers nor long text, likely names first."""

    def is_candidate(column: str) -> bool:
        cells = part.head.get(column, ())
        return not any(len(cell) > 200 or re.fullmatch(r"-?\d{1,4}[.,]\d*[1-9]\d*", cell) for cell in cells)

    count = min(MAX_AUXILIARY_COLUMNS, max(8, MAX_AUXILIARY_CELLS // max(1, row_count)))
    others = sorted(
        set(part.header.columns) - {*selected, *filter(UNNAMED.fullmatch, part.header.columns)},
        key=lambda column: (
            not AUXILIARY_NAME.search(normalize_name(column)),
            part.header.columns.index(column),
        ),
    )
    return list(itertools.islice(filter(is_candidate, others), count))
