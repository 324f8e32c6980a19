"""Columns that identify a row's cluster or time."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from opecast.data.tables import Table
from opecast.data.tables.labels import TEXT
from opecast.utilities.errors import InputError


def read_auxiliary(table: Table, columns: Sequence[str]) -> pd.DataFrame:
    """Return dates as datetime64[us], and identifiers as int64 or categorical. Other columns are left out."""
    auxiliary = {}
    for column in columns:
        # The user did not name these columns, so a fault in one is no reason to refuse the log.
        with suppress(ValueError, TypeError, NotImplementedError, OverflowError):
            if (values := _read_dates_or_ids(table, column)) is not None:
                auxiliary[column] = values
    return pd.DataFrame(auxiliary, index=pd.RangeIndex(len(table)), copy=False)


def _read_dates_or_ids(table: Table, column: str) -> Any:
    cells = table.frame[column]
    with suppress(InputError):
        if table.has_dates(column) or table.has_numeric_dates(column):
            return table.dates(column, allow_missing=True)
    numbers = table.cast_numbers(cells.infer_objects())
    if numbers is not None and np.any(numbers > np.floor(numbers)):
        return None
    if numbers is not None and np.all(np.abs(numbers) < 2**53):
        return numbers.astype(np.int64)
    if cells.dtype == object and not isinstance(cells.dropna().iloc[:1].squeeze(), str | int | float):
        return None
    codes, labels = pd.factorize(cells.astype(TEXT).str.strip().mask(cells.isna()), sort=True)
    return pd.Categorical.from_codes(codes, labels)


def read_times(table: Table, column: str) -> np.ndarray:
    """Return a time column as datetime64[us], or as float64 if it counts periods such as weeks."""
    if (
        table.has_dates(column)
        or table.has_numeric_dates(column)
        or table.parse_numbers(column).unreadable.any()
    ):
        return table.dates(column)
    return table.numbers(column)
