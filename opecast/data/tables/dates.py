"""Dates in text and in numbers. One column has one order of day and month."""

import datetime
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from opecast.data.tables.labels import TEXT

# The UTC offset is split off here, because dateutil reverses its sign in "GMT+0200".
_TIMESTAMP = (
    r"(?i)^\s*(?P<date>.*?)(?:[ T,:]+(?P<time>\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?[AP]M)?) ?"
    r"(?P<zone>(?:Z|UTC|GMT)? ?(?:(?P<hours>[+-]\d\d?):?(?P<minutes>\d\d)?)?)(?: \(.*\))?)?\s*$"
)
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_YEAR_LAST = r"^(\d\d?)[-/.](\d\d?)[-/.](\d{4})$"
_UNAMBIGUOUS = (
    rf"(?i:\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d{{4}}-\d\d|(?:19|20)\d{{6}}|{_MONTH} \d{{4}}|(?:[a-z]{{3,9}},? )?"
    rf"(?:\d\d?(?:st|nd|rd|th|\.)?[- /]?{_MONTH}|{_MONTH} \d\d?(?:st|nd|rd|th)?),?[- /]?\d{{4}})"
)
# The ranges of spreadsheet serials and of Unix time in four units do not overlap.
_NUMERIC_RANGES = [
    (1e4, 8e4, "D"),
    (1e8, 5e9, "s"),
    (1e11, 5e12, "ms"),
    (1e14, 5e15, "us"),
    (1e17, 5e18, "ns"),
]
MAX_FUTURE_YEARS = 10
# The spreadsheet serial of 1990-01-01. As days since 1970, it would be the year 2060.
MIN_NUMERIC_DATE = 32_874


class Dates(NamedTuple):
    """Attributes:
    local: Wall-clock time as datetime64[us]; NaT where the text is not a date.
    utc: The same instants in UTC. Equal to `local` where the text has no zone.
    ambiguous: Where the order of day and month matters, if it is neither given nor proven.
    day_first: That order, if some value proves it.
    """

    local: np.ndarray
    utc: np.ndarray
    ambiguous: np.ndarray
    day_first: bool | None


def cast_iso_dates(texts: pd.Series, keep_zone: bool) -> pd.Series:
    """The fast path: convert a column that is ISO 8601 throughout. Return any other column unchanged."""
    for zone in [None] if keep_zone else [None, "UTC"]:
        with suppress(pa.ArrowInvalid):
            pa.array(texts.iloc[:16]).cast(pa.timestamp("us", zone))
            return pa.array(texts).cast(pa.timestamp("us", zone)).to_pandas()
    return texts


def split_timestamps(texts: pd.Series) -> pd.DataFrame:
    """Return the text columns date, time, zone, hours and minutes. The last two are the UTC offset."""
    fields = pc.extract_regex(pa.array(texts.astype(TEXT)), _TIMESTAMP)
    return pa.table({"": fields}).flatten().to_pandas().rename(columns=lambda name: name[1:]).fillna("")


def parse_dates(texts: pd.Series, day_first: bool | None = None) -> Dates:
    """Parse one column. `day_first` applies if no value proves the order.

    >>> str(parse_dates(pd.Series(["31/01/2024 10:00 GMT+0200"])).utc[0])
    '2024-01-31T08:00:00.000000'
    """
    fields = split_timestamps(texts)
    date_codes, dates = pd.factorize(fields["date"])
    dates = _expand_years(pd.Series(dates, dtype=TEXT))
    first, second, year = dates.str.extract(_YEAR_LAST).astype(float).to_numpy().T
    day_count, month_count = np.sum(first > 12), np.sum(second > 12)
    proven = bool(day_count > month_count) if day_count or month_count else None
    day_first = day_first if proven is None else proven
    digits = year * 10_000 + (second * 100 + first if day_first else first * 100 + second)
    days = _convert(dates.where(dates.str.fullmatch(_UNAMBIGUOUS)), format="mixed")
    days = np.where(np.isnan(digits), days, _convert_digits(digits))

    time_codes, times = pd.factorize(fields["time"])
    local = (
        days[date_codes]
        + (_convert("1970-01-01 " + times, format="mixed") - np.datetime64(0, "us"))[time_codes]
    )
    offset_codes, offsets = pd.factorize(fields["hours"] + ":" + fields["minutes"])
    minutes = [
        int(hours or 0) * 60 + int(hours[:1] + (rest or "0"))
        for hours, rest in (text.split(":") for text in offsets)
    ]
    utc = local - np.array(minutes, "timedelta64[m]")[offset_codes]
    return Dates(local, utc, ((np.abs(first - second) > 0) & (day_first is None))[date_codes], proven)


def _expand_years(dates: pd.Series) -> pd.Series:
    """Put two-digit years in the past, except for a column that ends within `MAX_FUTURE_YEARS` from now."""
    is_short = dates.str.fullmatch(r"[^:]*\d[^:]*\D\d\d") & ~dates.str.contains(r"\d{4}")
    if not is_short.any():
        return dates
    years, current = dates[is_short].str[-2:].astype(int), datetime.date.today().year % 100
    latest = current + MAX_FUTURE_YEARS
    is_past = years > (current if years.between(latest + 1, latest + 10).any() else latest)
    return dates.mask(is_short, dates[is_short].str[:-2] + (years + 2000 - 100 * is_past).astype(str))


def convert_numeric_dates(numbers: np.ndarray) -> np.ndarray:
    """Convert years, spreadsheet serials, yyyymmdd or Unix time to datetime64[us]."""
    cells = pd.Series(numbers)
    median = cells.dropna().median()
    for low, high, unit in _NUMERIC_RANGES:
        if low <= median <= high:
            origin = "1899-12-30" if unit == "D" else "unix"
            return _convert(cells.where(cells.between(low, high)), unit=unit, origin=origin)
    digits = (cells * 10_000 + 101).where(cells % 1 == 0) if 1900 <= median <= 2200 else cells
    return _convert_digits(digits.where(digits.between(19000101, 22001231)).to_numpy())


def _convert_digits(digits: np.ndarray) -> np.ndarray:
    return _convert(np.nan_to_num(digits).astype(np.int64).astype(str), format="%Y%m%d")


def _convert(values: object, **options: str) -> np.ndarray:
    return np.asarray(pd.to_datetime(values, errors="coerce", **options), "datetime64[us]")
