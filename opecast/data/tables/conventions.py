"""The decimal mark and date order of a table, for columns whose own values do not prove them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from opecast.data.tables.dates import parse_dates
from opecast.data.tables.numbers import parse_numbers

MAX_SAMPLED_COLUMNS = 100
# With this many distinct values like 4.392, it is no coincidence that each has three digits after the separator.
MIN_PATTERN_COUNT = 10


@dataclass(frozen=True)
class ReadOptions:
    """What the user states about a file. None means that it is inferred.

    Attributes:
        decimal: The decimal mark, "." or ",".
        date_order: "dmy" or "mdy".
        encoding: The name of a text encoding.
        sheet: The one sheet to read from a workbook.
        label_columns: Columns that are read as text, however much they resemble measurements.
    """

    decimal: str | None = None
    date_order: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    label_columns: Sequence[str] = ()


@dataclass(frozen=True)
class Conventions:
    """`samples` holds some cells of each text column. `options` is None for a command that takes none."""

    samples: Sequence[pd.Series] = ()
    delimiter: str | None = None
    options: ReadOptions | None = None

    @cached_property
    def _texts(self) -> list[pd.Series]:
        texts = (
            pd.Series([cell for cell in cells if isinstance(cell, str)], dtype=str) for cells in self.samples
        )
        return [cells for cells in texts if cells.str.contains(r"\d[-.,/]\d").any()][:MAX_SAMPLED_COLUMNS]

    @cached_property
    def _proven_mark(self) -> str | None:
        marks = {parsed.mark for parsed in map(parse_numbers, self._texts) if not parsed.unreadable.any()} - {
            None
        }
        return marks.pop() if len(marks) == 1 else None

    @cached_property
    def day_first(self) -> bool | None:
        if self.options and self.options.date_order:
            return self.options.date_order == "dmy"
        orders = {parse_dates(texts).day_first for texts in self._texts} - {None}
        return orders.pop() if len(orders) == 1 else None

    def infer_decimal_mark(self, texts: pd.Series, ambiguous: np.ndarray) -> str | None:
        """Return the mark for a column's distinct texts, whose separators are all as in 1.234; None if in doubt."""
        is_pattern = ambiguous.sum() >= MIN_PATTERN_COUNT
        # A format with three decimals writes 585 as 585.000, so 585 beside 4.392 suggests thousands.
        has_hundreds = texts.str.fullmatch(r"\D*[1-9]\d\d\D*").any()
        if texts[ambiguous].str.contains(",").any():
            return self._proven_mark or ("." if is_pattern and has_hundreds else None)
        # Spreadsheets write semicolons in the locales that have decimal commas.
        suspects_comma = self._proven_mark is None and self.delimiter == ";"
        if self._proven_mark == "," or (suspects_comma and is_pattern and has_hundreds):
            return ","
        return None if sum([suspects_comma, is_pattern, has_hundreds]) > 1 else "."

    def suggest_option(self, option: str) -> str:
        return f", or give {option}" if self.options else ""
