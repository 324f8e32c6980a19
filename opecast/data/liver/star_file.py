"""OPTN's own export: a tab-delimited .DAT file with no header, and an HTML table of its columns beside it."""

import re
from collections.abc import Sequence
from html.parser import HTMLParser
from pathlib import Path

import pandas as pd
import pyarrow as pa
from pyarrow import csv

from opecast.utilities.errors import InputError


class _TableRows(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.rows: list[list[str]] = [[]]

    def handle_starttag(self, tag: str, attrs: object) -> None:
        if tag == "tr":
            self.rows.append([])
        elif tag in ("td", "th"):
            self.rows[-1].append("")

    def handle_data(self, data: str) -> None:
        if self.rows[-1]:
            self.rows[-1][-1] += data.strip()


def find_column_file(path: Path) -> Path | None:
    """Return the .htm file that has the stem of the .DAT file `path`, if there is one."""
    if path.suffix.lower() != ".dat" or not path.is_file():
        return None
    pattern = re.compile(rf"{re.escape(path.stem)}\.html?", re.IGNORECASE)
    return next((file for file in sorted(path.parent.iterdir()) if pattern.fullmatch(file.name)), None)


def read_star_file(path: Path, column_file: Path, columns: Sequence[str]) -> pd.DataFrame:
    """Return `columns` as text. They are named by the LABEL column of `column_file`, and "." is a missing value."""
    parser = _TableRows()
    parser.feed(column_file.read_text("latin-1"))
    header = next((row for row in parser.rows if "LABEL" in row), None)
    if header is None:
        raise InputError(
            f"{column_file} has no table with a LABEL column, which must name the columns of {path}."
        )
    rows = parser.rows[parser.rows.index(header) :]
    names = [row[header.index("LABEL")].upper() for row in rows if len(row) == len(header) and row != header]
    if missing := [column for column in columns if column not in names]:
        raise InputError(f"{column_file} lists no column {missing[0]!r}.")
    conversion = csv.ConvertOptions(
        column_types=dict.fromkeys(columns, pa.string()),
        include_columns=columns,
        null_values=[".", ""],
        strings_can_be_null=True,
    )
    try:
        parsing = csv.ParseOptions(delimiter="\t", quote_char=False)
        return csv.read_csv(path, csv.ReadOptions(column_names=names), parsing, conversion).to_pandas()
    except pa.ArrowInvalid as error:
        # Arrow's message quotes the line, which is a patient's record.
        raise InputError(
            f"{path}: not every line has the {len(names):,} tab-separated values that {column_file} lists."
        ) from error
