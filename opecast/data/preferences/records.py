"""The records of any source of pairs. JSON is parsed here, since its records may nest and differ in their types."""

import io
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeAlias

import pandas as pd

from opecast.data.tables import read_table
from opecast.data.tables.files import InputFile, Unpacker, convert_errors
from opecast.data.tables.limits import check_limit
from opecast.utilities.errors import InputError

MAX_JSON_BYTES = 4 * 2**30

PairSource: TypeAlias = str | os.PathLike | pd.DataFrame | Iterable[dict[str, Any]]
# The name of its file, its row or line number there, and the record.
Record: TypeAlias = tuple[str, Any, Any]


def read_records(source: Any, name: str) -> Iterator[Record]:
    """`source` is a list of dicts, or anything that `read_table` takes."""
    items = source if isinstance(source, list | tuple) and source else [source]
    if all(isinstance(item, str | os.PathLike) or hasattr(item, "readline") for item in items):
        with TemporaryDirectory(ignore_cleanup_errors=True) as directory:
            for file in list(Unpacker(Path(directory)).iterate_files(items)):
                yield from _read_json(file) if _is_json(file) else _read_rows(file.path, file.name)
    elif isinstance(source, Iterable) and not (isinstance(source, Mapping) or hasattr(source, "columns")):
        yield from ((name, row, record) for row, record in enumerate(source, 1))
    else:
        yield from _read_rows(source, name)


def _read_rows(source: Any, name: str) -> Iterator[Record]:
    frame = read_table(source, name=name).frame
    cells = frame.astype(object).where(frame.notna(), None)
    for column in frame:
        if pd.api.types.infer_dtype(frame[column]) == "string":
            # An empty cell in a column of text is an empty response.
            cells[column] = frame[column].fillna("").astype(object)
    return ((name, *row) for row in zip(frame.index, cells.to_dict("records"), strict=True))


def _is_json(file: InputFile) -> bool:
    with convert_errors(file.name), file.path.open("rb") as stream:
        starts_with_object = re.match(rb'\s*(\[\s*)?\{\s*"', stream.read(4096))
    return bool(starts_with_object) or file.origin.suffix.lower() in (".json", ".jsonl", ".ndjson")


def _read_json(file: InputFile) -> Iterator[Record]:
    """Read one list, or one object on each line. Either may have either suffix, as Hugging Face's exports do."""
    check_limit(file.name, file.path.stat().st_size, MAX_JSON_BYTES, "bytes of JSON")
    line_index = 0
    with convert_errors(file.name):
        content = file.path.read_bytes()
        text = content.decode(json.detect_encoding(content))
        try:
            if re.match(r"\s*\[", text):
                yield from ((file.name, *row) for row in enumerate(json.loads(text), 1))
                return
            for line_index, line in enumerate(io.StringIO(text, newline=None)):
                if line.strip():
                    yield file.name, line_index + 1, json.loads(line.rstrip())
        except json.JSONDecodeError as error:
            raise InputError(
                f"{file.name}, line {line_index + error.lineno}: not valid JSON ({error.msg}). "
                "The file must hold one list of pairs, or one pair on each line."
            ) from error
