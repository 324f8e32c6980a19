"""Writing CSV files in which the user's text stays text, and which read back unchanged."""

import re
from pathlib import Path

import pandas as pd

from opecast.utilities.errors import InputError
from opecast.utilities.files import write_atomically

# Text that already starts with an apostrophe gets another, which makes the escaping reversible.
_FORMULA = r"'*\s*[-=+@]"


def write_csv(frame: pd.DataFrame, path: str | Path, overwrite: bool = False) -> None:
    """Write `frame` without its index. Text that a spreadsheet would run as a formula gets a leading '.

    Without `overwrite`, an existing file is replaced only if it starts with the header that is being written.
    """
    path = Path(path)
    escaped = frame.apply(lambda cells: cells.map(_escape_formula) if cells.dtype.kind == "O" else cells)
    escaped = escaped.rename(columns=_escape_formula)
    if not overwrite and path.is_file():
        header = escaped.head(0).to_csv(index=False, lineterminator="\r\n").encode()
        with path.open("rb") as existing:
            if existing.read(len(header)) not in (header, b""):
                raise InputError(f"{path} exists, and opecast did not write it. Choose another path.")
    with write_atomically(path) as partial:
        escaped.to_csv(partial, index=False, lineterminator="\r\n")


def _escape_formula(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and re.match(_FORMULA, cell) else cell


def unescape_formulas(texts: pd.Series) -> pd.Series:
    has_apostrophe = texts.str.startswith("'", na=False).any()
    return texts.str.replace(f"^'({_FORMULA})", r"\1", regex=True) if has_apostrophe else texts
