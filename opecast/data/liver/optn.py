"""The OPTN liver file, filtered as in DataCOPE's appendix E.3."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from opecast.data.liver.star_file import find_column_file, read_star_file
from opecast.data.tables import Table, normalize_label, read_table
from opecast.data.tables.header import quote_value
from opecast.utilities.errors import InputError

NUMBER_COLUMNS = ["AGE", "AGE_DON", "CREAT_TX", "INR_TX", "TBILI_TX", "WGT_KG_CALC", "WGT_KG_DON_CALC"]
DATE_COLUMNS = ["INIT_DATE", "END_DATE", "TX_DATE", "PX_STAT_DATE"]
_BLOOD_GROUPS = {"o": 0, "a": 1, "a1": 1, "a2": 1, "b": 2, "ab": 3, "a1b": 3, "a2b": 3}
_FLAGS = {"y": 1, "yes": 1, "1": 1, "n": 0, "no": 0, "0": 0}
# Alive, lost to follow-up, not seen and retransplanted all end the follow-up without a death.
_DIED = {"d": 1, "a": 0, "l": 0, "n": 0, "r": 0}
CODES = {
    "ABO": _BLOOD_GROUPS,
    "ABO_DON": _BLOOD_GROUPS,
    "DIAL_TX": _FLAGS,
    "LIFE_SUP_TRR": _FLAGS,
    "PX_STAT": _DIED,
}
SIMULATED = "SIMULATED"


@dataclass(frozen=True)
class Recipients:
    """`frame` has the file's columns as numbers and dates. `left_out` counts the other rows by cause."""

    name: str
    frame: pd.DataFrame
    left_out: dict[str, int]
    simulated: bool


def read_recipients(source: Any) -> Recipients:
    """The adults who received an adult's liver and have every value that the study needs."""
    table = _read_liver_table(source)
    columns = {column: table.numbers(column, allow_missing=True) for column in NUMBER_COLUMNS}
    columns |= {
        column: table.dates(column, allow_missing=True).astype("datetime64[D]") for column in DATE_COLUMNS
    }
    columns |= {column: _decode_column(table, column) for column in CODES}
    frame = pd.DataFrame(columns, index=table.frame.index)
    causes = {
        "had no transplant": frame.TX_DATE.isna(),
        "were under 18, or had a donor under 18": (frame.AGE < 18) | (frame.AGE_DON < 18),
        "have a missing or unknown value": frame.isna().any(axis=1),
        "have a negative value, or dates out of order": (frame[NUMBER_COLUMNS] < 0).any(axis=1)
        | (frame.PX_STAT_DATE < frame.TX_DATE)
        | (frame.TX_DATE < frame.INIT_DATE),
    }
    selected, left_out = np.ones(len(frame), bool), {}
    for cause, rows in causes.items():
        left_out[cause] = int(np.sum(selected & rows.to_numpy()))
        selected &= ~rows.to_numpy()
    if not selected.any():
        empty = [column for column in frame if frame[column].isna().all()]
        counts = "; ".join(f"{count:,} {cause}" for cause, count in left_out.items() if count)
        hint = f" Column {quote_value(empty[0])} has no usable value." if empty else ""
        raise InputError(f"{table.name} has no patient that the study can use: {counts}.{hint}")
    return Recipients(
        table.name,
        frame[selected],
        left_out,
        normalize_label(SIMULATED) in map(normalize_label, table.columns),
    )


def _read_liver_table(source: Any) -> Table:
    columns = [*NUMBER_COLUMNS, *DATE_COLUMNS, *CODES]
    path = Path(source).expanduser() if isinstance(source, str | os.PathLike) else Path()
    if column_file := find_column_file(path):
        return read_table(read_star_file(path, column_file, columns), columns, str(source))
    try:
        return read_table(source, columns, required_only=True, optional=[SIMULATED])
    except InputError:
        if path.suffix.lower() != ".dat" or not path.is_file():
            raise
    raise InputError(
        f"{source} has no header with the study's columns. Put OPTN's {path.stem}.htm beside it."
    )


def _decode_column(table: Table, column: str) -> np.ndarray:
    labels = table.labels(column, allow_missing=True)
    return np.array(
        [*(CODES[column].get(normalize_label(label), np.nan) for label in labels.categories), np.nan]
    )[labels.codes]
