"""The files or sheets that make up one table."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from opecast.data.tables.header import Header, quote_value
from opecast.data.tables.labels import TEXT, normalize_label
from opecast.data.tables.limits import check_shape
from opecast.data.tables.numbers import cast_numbers
from opecast.utilities.errors import InputError

_TOTALS = {"total", "totals", "total:", "grand total", "sum"}
COMPARED_ROW_COUNT = 200


@dataclass
class Part:
    """One file, sheet or in-memory object, opened as far as its header.

    Attributes:
        read: Reads the columns at the given indices. The frame's index has the row numbers that the user sees.
        is_typed: Whether a program chose each column's type. Typed-in text and spreadsheet cells are not.
        head: The first rows of a delimited file, as text.
        user_labels: For a table in memory, the user's own label for each column.
        value_codes: For each column with value labels, the number that each label stands for.
        column_errors: For each column that cannot be read, the message to raise if it is required.
    """

    header: Header
    row_count: int
    read: Callable[[Sequence[int]], pd.DataFrame]
    is_typed: bool = True
    head: pd.DataFrame = field(default_factory=pd.DataFrame)
    delimiter: str | None = None
    user_labels: dict[str, Any] | None = None
    value_codes: dict[str, dict[str, float]] = field(default_factory=dict)
    column_errors: dict[str, str] = field(default_factory=dict)
    added_columns: Mapping[str, Any] = field(default_factory=dict)

    def add_columns(self, columns: Mapping[str, Any], is_hidden: bool) -> "Part":
        """Add index levels or partition values as columns, unless the part has columns with their names."""
        added = {key: value for key, value in columns.items() if key and not self.header.find_columns(key)}
        header = Header(self.header.name, [*self.header.cells, *added], added if is_hidden else ())
        names = header.columns[len(self.header.columns) :]
        return replace(self, header=header, added_columns=dict(zip(names, added.values(), strict=True)))

    def read_columns(
        self, selected: Sequence[str] | None = None, required: Sequence[str] = ()
    ) -> pd.DataFrame:
        """Read the `selected` columns, or all. Rows that are empty in all `required` columns are not data."""
        columns = set(self.header.columns if selected is None else selected)
        for column in filter(
            self.column_errors.__contains__, self.header.columns if selected is None else required
        ):
            raise InputError(self.column_errors[column])
        columns -= self.column_errors.keys()
        stored = [column for column in self.header.columns if column not in self.added_columns]
        indices = [index for index, column in enumerate(stored) if column in columns] or [0][: len(stored)]
        frame = self.read(indices)
        frame.columns = [stored[index] for index in indices]
        if not self.is_typed and len(frame):
            frame = self._drop_non_data(
                frame, [column for column in required if column in frame] or list(frame)
            )
        for column in filter(columns.__contains__, self.added_columns):
            frame[column] = self.added_columns[column]
        return frame

    def _drop_non_data(self, frame: pd.DataFrame, columns: list[str]) -> pd.DataFrame:
        """Drop empty rows, and the repeated headers of concatenated files. Refuse a last row of totals."""
        is_empty, is_header = np.ones(len(frame), bool), np.full(len(frame), len(columns) > 1)
        for column in columns:
            if is_empty.any():
                is_empty &= frame[column].isna().to_numpy()
            if is_header.any():
                is_header &= frame[column].eq(column).to_numpy()
        frame = frame[~is_empty & ~is_header].copy(deep=False) if is_empty.any() or is_header.any() else frame
        last = frame.iloc[-1].dropna() if len(frame) else pd.Series()
        if (
            len(last) > 1
            and normalize_label(last.iloc[0]) in _TOTALS
            and frame[last.index[0]].eq(last.iloc[0]).sum() == 1
        ):
            raise InputError(
                f"{self.header.name}, row {last.name}: {quote_value(last.iloc[0])} looks like a row of totals. "
                "Remove it."
            )
        return frame


def open_frame(frame: pd.DataFrame, name: str, first_row: int | None = None, **fields: Any) -> Part:
    """With `first_row`, the frame's index is replaced by row numbers."""
    check_shape(name, *frame.shape)
    if first_row is not None:
        frame.index = pd.RangeIndex(first_row, first_row + len(frame))

    def read(indices: Sequence[int]) -> pd.DataFrame:
        return (frame if len(indices) == frame.shape[1] else frame.iloc[:, list(indices)]).copy(deep=False)

    return Part(Header(name, list(frame.columns)), len(frame), read, **fields)


def concatenate_parts(
    headers: Sequence[Header], frames: Sequence[pd.DataFrame], patterns: Sequence[str]
) -> pd.DataFrame:
    """Stack the columns that all parts have. Each row is named by its part and its number there."""
    if len(frames) == 1:
        return frames[0]
    for header in headers:
        for owner, other in ((headers[0], header), (header, headers[0])):
            if absent := [column for column in owner.match(patterns) if not other.find_columns(column)]:
                raise InputError(
                    f"{other.name} has no column {quote_value(absent[0])}, which {owner.name} has."
                )
    columns = {}
    for column in frames[0]:
        found = [header.find_columns(column) for header in headers]
        if all(names and names[0] in frame for names, frame in zip(found, frames, strict=True)):
            columns[column] = _concatenate_cells(
                [frame[names[0]] for names, frame in zip(found, frames, strict=True)]
            )
    table = pd.DataFrame(columns, copy=False)
    check_duplicate_parts(headers, table, [len(frame) for frame in frames])
    names = [
        frame.index.astype(TEXT) + f" of {header.name}" for header, frame in zip(headers, frames, strict=True)
    ]
    table.index = names[0].append(names[1:])
    return table


def _concatenate_cells(pieces: list[pd.Series]) -> pd.Series:
    pieces = [cells for cells in pieces if len(cells)] or pieces[:1]
    # One file may have decimal commas, and another decimal points or a numeric type.
    marks = [_find_decimal_mark(cells) for cells in pieces]
    if "." in marks and "," in marks:
        pieces = [
            cells.str.replace(",", ".") if mark == "," else cells
            for cells, mark in zip(pieces, marks, strict=True)
        ]
    if any(cells.dtype == float for cells in pieces):
        numbers = [cast_numbers(pa.array(cells), ".") if cells.dtype == TEXT else None for cells in pieces]
        pieces = [
            cells if values is None else pd.Series(values)
            for cells, values in zip(pieces, numbers, strict=True)
        ]
    joined = pd.concat(pieces, ignore_index=True)
    return joined.astype("category") if all(cells.dtype == "category" for cells in pieces) else joined


def _find_decimal_mark(cells: pd.Series) -> str | None:
    if cells.dtype != TEXT:
        return "." if cells.dtype == float else None
    marks = [mark for mark in ".," if cast_numbers(pa.array(cells), mark) is not None]
    return marks[0] if len(marks) == 1 else None


def check_duplicate_parts(headers: Sequence[Header], table: pd.DataFrame, lengths: list[int]) -> None:
    """Refuse a part that starts with the rows of another, such as a backup copy or a second export."""
    owners: dict[tuple, str] = {}
    for header, start, length in zip(headers, np.cumsum([0, *lengths]), lengths, strict=False):
        head = table.iloc[start : start + min(length, COMPARED_ROW_COUNT), :20]
        rows = set(head.map(normalize_label).itertuples(index=False, name=None))
        # Rows that repeat within one part may also repeat across parts by chance.
        if len(rows) >= max(10, 0.9 * len(head)):
            for owner, count in Counter(owners[row] for row in rows if row in owners).most_common(1):
                if count > len(rows) / 2:
                    raise InputError(f"{header.name} repeats the rows of {owner}. Give each row once.")
            owners |= dict.fromkeys(rows, header.name)
