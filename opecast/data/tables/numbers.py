"""Numbers in text: 12,5 and 1,234.5 and $12 and 40% and (17) and yes."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from opecast.data.tables.labels import MISSING, TEXT

MISSING_NUMBERS = MISSING | {"none", "missing", "unknown", "-", "--", "\u2013", "\u2014", "?", "."}
MISSING_NUMBERS |= {"#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"}
# The separator in 1.234 or 1,234 may be a decimal mark or a thousands separator.
AMBIGUOUS_NUMBER = r"^[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}$"
_CURRENCY = r"(?:us|[acr])?\$|[€£¥₹₩₽₺]|usd|eur|gbp|jpy|chf|cad|aud|inr|cny"
_WORDS = {
    **dict.fromkeys(["yes", "y", "true", "t"], 1.0),
    **dict.fromkeys(["no", "n", "false", "f"], 0.0),
    **dict.fromkeys(["inf", "+inf", "infinity", "∞"], np.inf),
    **dict.fromkeys(["-inf", "-infinity", "-∞"], -np.inf),
}


class Numbers(NamedTuple):
    """Attributes:
    values: NaN where the text is missing or `unreadable`.
    ambiguous: Where the value depends on the decimal mark, if that is neither given nor proven.
    other_unit: Where the currency or percent sign conflicts with the column's first.
    mark: The decimal mark, if some value proves it.
    """

    values: np.ndarray
    unreadable: np.ndarray
    ambiguous: np.ndarray
    other_unit: np.ndarray
    mark: str | None = None


def cast_numbers(texts: pa.Array | pa.ChunkedArray, mark: str) -> np.ndarray | None:
    """The fast path: convert a column of plain numerals, or return None. Numerals with `mark` must prove it."""
    marked = texts[:2000] if pc.any(pc.match_substring(texts[:2000], mark)).as_py() else texts
    marked = marked.filter(pc.match_substring(marked, mark))
    if pc.all(pc.match_substring_regex(marked, AMBIGUOUS_NUMBER)).as_py():
        return None
    try:
        # A failing cast is slow, so a sample goes first.
        for part in (texts[:16], texts):
            plain = (
                pc.replace_substring(pc.replace_substring(part, ".", "x"), ",", ".") if mark == "," else part
            )
            is_missing = pc.is_in(plain, pa.array(["NA", "N/A", "n/a", "NULL", "null"], plain.type))
            values = (pc.if_else(is_missing, None, plain) if pc.any(is_missing).as_py() else plain).cast("f8")
    except pa.ArrowInvalid:
        return None
    return values.to_numpy(zero_copy_only=False)


def parse_numbers(texts: pd.Series, mark: str | None = None) -> Numbers:
    """Parse one column with a single decimal mark: `mark`, or else the one that most values prove.

    >>> parse_numbers(pd.Series(["1.234,5", "(17)", "yes"])).values.tolist()
    [1234.5, -17.0, 1.0]
    """
    texts = (
        texts.astype(TEXT).str.normalize("NFKC").str.strip(" \t\r\n\0").str.lower().str.replace("\u2212", "-")
    )
    units = pd.Series(pc.struct_field(pc.extract_regex(pa.array(texts), f"(?P<unit>%|{_CURRENCY})"), 0))
    bare = texts.str.replace(rf"\s?(?:{_CURRENCY}|%$)\s?", "", regex=True)
    bare = bare.str.replace(r"^\((.+)\)$", r"-\1", regex=True).str.replace(r"^(.+)-$", r"-\1", regex=True)

    point, comma = _convert(bare, ".", ","), _convert(bare, ",", ".")
    point_count, comma_count = (
        np.sum(np.isnan(comma) > np.isnan(point)),
        np.sum(np.isnan(point) > np.isnan(comma)),
    )
    proven = "," if comma_count > point_count else "." if point_count else None
    values = comma if (mark or proven) == "," else point
    ambiguous = (np.abs(point - comma) > 0) & ((mark or proven) is None)

    has_unit = units.notna().to_numpy() & ~np.isnan(values)
    unit = units[has_unit].iloc[0] if has_unit.any() else ""
    # Beside 40%, 0.35 is a fraction, but 35 may lack only its sign.
    other_unit = np.where(has_unit, units != unit, (unit == "%") & (np.abs(values) > 1))
    values = np.where(
        np.isnan(values), texts.map(_WORDS).to_numpy(float), values / np.where(units == "%", 100, 1)
    )
    return Numbers(
        values, np.isnan(values) & ~texts.isin(MISSING_NUMBERS).to_numpy(), ambiguous, other_unit, proven
    )


def _convert(texts: pd.Series, mark: str, thousands: str) -> np.ndarray:
    gap = f"[{thousands} '\u2019]"
    whole = f"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:{gap}[0-9]{{3}})+|[1-9][0-9]?(?:{gap}[0-9]{{2}})+{gap}[0-9]{{3}})"
    is_valid = texts.str.fullmatch(
        f"[+-]?(?:{whole}(?:[{mark}][0-9]*)?|[{mark}][0-9]+)(?:e[+-]?[0-9]+)?", na=False
    )
    plain = texts.where(is_valid).str.replace(gap, "", regex=True).str.replace(mark, ".")
    return pa.array(plain).cast("f8").to_numpy(zero_copy_only=False)
