"""Deciding what a column holds: measurements, codes or vectors."""

import re
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from opecast.data.tables.labels import TEXT
from opecast.data.tables.limits import check_shape
from opecast.data.tables.numbers import Numbers
from opecast.utilities.errors import InputError

_CODE_NAME = re.compile(
    r"(^|[^a-z])(id|uid|code|zip|zipcode|zip5|postcode|postalcode|postal|plz|fips|sku|key)$"
)
_ELEMENTS = r"\s*[-+.\d][-+.\deE]*(?:[,\s]+[-+.\d][-+.\deE]*)+\s*"
_TEXT_VECTOR = rf"\s*(?:\[{_ELEMENTS}\]|\({_ELEMENTS}\))\s*"
MIN_ROWS_PER_CODE = 5


def infer_dtype(cells: pd.Series) -> pd.Series:
    """Give a column of Python objects, categories or strings the dtype that all its values have, if any."""
    if isinstance(cells.dtype, pd.ArrowDtype) and cells.dtype.kind == "M":
        return pa.array(cells).to_pandas(date_as_object=False)
    if cells.dtype == TEXT or cells.dtype.kind not in "OU":
        return cells
    cells = cells.astype(object)
    match pd.api.types.infer_dtype(cells):
        case "string":
            return cells.astype(TEXT)
        case "floating" | "integer" | "mixed-integer-float" | "decimal" | "boolean" | "empty":
            return cells.where(cells.notna(), np.nan).astype(float)
        case "timedelta":
            return pd.to_timedelta(cells)
    return cells.infer_objects()


def is_measurement(cells: pd.Series, parsed: Numbers) -> bool:
    """Return whether text is meant as numbers. One stray word is an error, but 0, 1, 2, '3+' are labels."""
    distinct = np.unique(parsed.values[np.isfinite(parsed.values)])
    if not parsed.unreadable.any():
        # Single letters are booleans only as a pair: F alone may stand for female.
        letters = (
            {str(cell).strip().lower() for cell in cells.dropna().unique()} if len(distinct) < 3 else {""}
        )
        return letters in (set(), {"y", "n"}, {"t", "f"}) or not all(
            len(text) == 1 and text.isalpha() for text in letters
        )
    if not len(distinct):
        return False
    invalid = cells[parsed.unreadable].astype(TEXT)
    # A numeral with the other decimal mark is no sign of labels.
    word_count = len(invalid) - invalid.str.fullmatch(r"[-+]?\d+[.,]\d+").sum()
    share = 1 - word_count / (len(invalid) + np.count_nonzero(~np.isnan(parsed.values)))
    is_graded = len(distinct) > 12 or bool(np.any(distinct % 1))
    return is_graded and (share >= 0.9 or (share > 0.5 and invalid.nunique() <= 5))


def is_text_code(cells: pd.Series, is_declared_text: bool) -> bool:
    """Return whether repeated numerals are labels: 01234, digits stored as text, or both 1.1 and 1.10."""
    if cells.iloc[:2000].nunique() > 1990:
        return False
    texts = pd.Series([cell for cell in cells.unique() if isinstance(cell, str)], dtype=TEXT).str.strip()
    if not 1 < len(texts) <= max(50, len(cells) / 2):
        return False
    versions = texts[texts.str.fullmatch(r"\d+\.\d*[1-9]0?")]
    if len(texts) <= 50 and versions.str.rstrip("0").duplicated().any():
        return True
    digits = texts[texts.str.contains(r"\d")]
    return (
        len(digits) > 0
        and digits.str.isdigit().all()
        and (is_declared_text or digits.str.match(r"0\d").any())
    )


def is_code(column: str, values: np.ndarray) -> bool:
    """Return whether whole numbers are codes: by the column's name, or because they repeat and are sparse."""
    has_code_name = _CODE_NAME.search(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", column).lower())
    if np.any(values[:200] % 1 > 0) or (not has_code_name and np.all(np.abs(values[:200]) < 1000)):
        return False
    distinct = pd.unique(values[~np.isnan(values)])
    if np.any(distinct % 1) or not len(distinct):
        return False
    is_repeated = len(distinct) * MIN_ROWS_PER_CODE <= len(values)
    if np.abs(distinct).max() >= 2**53:
        return is_repeated or len(values) < 50
    if len(distinct) < 3:
        return False
    if has_code_name:
        return len(distinct) <= max(50, len(values) / 2)
    # Prices and amounts end in 0, 5 or 9, and dates such as 20240131 and Unix times are in time order.
    is_arbitrary = (
        np.mean(np.isin(distinct % 10, (0, 5, 9))) < 0.6 and 1000 <= distinct.min() <= distinct.max() < 19e6
    )
    return bool(
        is_repeated and is_arbitrary and len(distinct) >= 8 and np.median(np.diff(np.sort(distinct))) > 20
    )


def expand_vectors(cells: pd.Series, location: str) -> pd.DataFrame | None:
    """Return a column for each element of lists, tuples, arrays, dicts or text like [0.1, 0.2]; else None."""
    if cells.dtype.kind not in "OU" or (present := cells.dropna()).empty:
        return None
    first = present.iloc[0]
    rows: list[Any]
    if isinstance(first, str) and re.fullmatch(_TEXT_VECTOR, first):
        if not present.astype(TEXT).str.fullmatch(_TEXT_VECTOR).all():
            return None
        rows = [np.array(text.strip(" \n[]()").replace(",", " ").split(), float) for text in present]
    elif isinstance(first, list | tuple | dict) or np.ndim(first):
        rows = [
            row
            if isinstance(row, dict)
            else np.ravel(np.array(row, None if hasattr(row, "ndim") else object))
            for row in present
        ]
    else:
        return None
    lengths = set(map(len, rows))
    if not isinstance(first, dict) and len(lengths) > 1:
        if all(isinstance(element, str) for row in rows for element in row):
            return None
        raise InputError(
            f"{location}: its lists have from {min(lengths)} to {max(lengths)} elements. "
            "Give every row the same number, or convert them to separate columns."
        )
    check_shape(
        location,
        len(cells),
        len({key for row in rows for key in row}) if isinstance(first, dict) else max(lengths),
    )
    elements = pd.DataFrame(
        rows if isinstance(first, dict) else np.stack(rows), np.flatnonzero(cells.notna())
    )
    elements = elements.reindex(range(len(cells))).set_axis(cells.index)
    return elements.rename(columns=lambda key: f"{cells.name}[{key}]")
