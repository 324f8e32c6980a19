"""A table whose columns are converted and validated on access, with errors that point into the user's file."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Number
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import ArrayLike

from opecast.data.tables.conventions import Conventions
from opecast.data.tables.dates import MIN_NUMERIC_DATE, cast_iso_dates, convert_numeric_dates, parse_dates
from opecast.data.tables.header import Header, normalize_name, quote_value
from opecast.data.tables.inference import expand_vectors, infer_dtype, is_code, is_measurement, is_text_code
from opecast.data.tables.labels import TEXT, clean_text, to_labels
from opecast.data.tables.limits import check_shape
from opecast.data.tables.numbers import MISSING_NUMBERS, Numbers, cast_numbers, parse_numbers
from opecast.utilities.errors import InputError

SAMPLE_ROW_COUNT = 2_000
_DATE_NAME = re.compile(
    r"(^|[_.])(date|day|time|datetime|timestamp|created|epoch|ts|dt|at)(_(ms|s|utc))?$|^date_"
)
# Plain numbers and versions such as 1.2.10 are not dates.
_DATE_LIKE = re.compile(r"(?!([-+]?\d*[.,]?\d*|\d\.\d\d?\.\d\d?)$).{0,40}(\d[-/ .,a-zA-Z]+\d|[a-z] \d{4})")


@dataclass(eq=False, repr=False)
class Table:
    """`frame` holds the cells as the source has them, indexed by the row numbers that the user sees.

    The attributes after `conventions` are those of `Part`.
    """

    frame: pd.DataFrame
    header: Header
    conventions: Conventions
    is_typed: bool = True
    user_labels: Mapping[str, Any] | None = None
    value_codes: Mapping[str, Mapping[str, float]] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.header.name

    @property
    def columns(self) -> list[str]:
        return list(self.frame.columns)

    def __len__(self) -> int:
        return len(self.frame)

    def resolve(self, name: str) -> str:
        """Return the column that `name` refers to, regardless of case and whitespace."""
        return self.header.resolve(name)

    def match(self, patterns: Sequence[str], exclude: Sequence[str] = ()) -> list[str]:
        """Return the columns that names and globs select. `exclude` applies to the globs."""
        return self.header.match(patterns, exclude)

    def take(self, rows: ArrayLike) -> "Table":
        """Select rows by position or mask. They keep their numbers, and the whole table's conventions."""
        return replace(self, frame=self.frame.iloc[np.asarray(rows)])

    def build_row_error(self, column: str, rows: ArrayLike, cause: str) -> InputError:
        """Build the error for some cells of a column. `rows` holds positions, or is a mask."""
        numbers = self.frame.index[np.atleast_1d(rows)]
        location = f"row{'s' * (len(numbers) > 1)} " + ", ".join(map(str, numbers[:5]))
        location += f" and {len(numbers) - 5:,} more" if len(numbers) > 5 else ""
        return InputError(f"{self.name}, column {quote_value(column)}, {location}: {cause.rstrip('.')}.")

    def numbers(self, column: str, allow_missing: bool = False) -> np.ndarray:
        """Return finite float64 values, with NaN for missing ones if allowed. They may be a read-only view."""
        column = self.resolve(column)
        values = self._validate_numbers(column, self.parse_numbers(column))
        if not allow_missing:
            self._check(column, np.isnan(values), "the value is missing")
        return values

    def labels(self, column: str, allow_missing: bool = False, exact: bool = False) -> pd.Categorical:
        """Return text labels, in an order that depends on neither the rows' order nor their spelling."""
        column = self.resolve(column)
        labels = to_labels(self.frame[column], exact)
        if not allow_missing:
            self._check(column, labels.codes < 0, "the value is missing")
        return labels

    def dates(self, column: str, allow_missing: bool = False, local: bool = False) -> np.ndarray:
        """Return datetime64[us] values: in UTC where the table has a zone, or with `local` as wall-clock time."""
        column = self.resolve(column)
        cells = infer_dtype(self.frame[column])
        cells = cast_iso_dates(cells, keep_zone=local) if cells.dtype == TEXT else cells
        numbers = None if cells.dtype.kind == "M" else self.cast_numbers(cells)
        if cells.dtype.kind == "M":
            cells = cells.dt.tz_localize(None) if local or cells.dt.tz is None else cells.dt.tz_convert(None)
            values, missing = cells.to_numpy("datetime64[us]"), cells.isna().to_numpy()
        elif numbers is not None:
            values, missing = convert_numeric_dates(numbers), np.isnan(numbers)
        else:
            codes, texts = _factorize_text(cells)
            parsed = parse_dates(texts)
            parsed = parse_dates(texts, self.conventions.day_first) if parsed.ambiguous.any() else parsed
            advice = "Write the dates as year-month-day" + self.conventions.suggest_option(
                "--date-order dmy or mdy"
            )
            self._check(column, parsed.ambiguous[codes], "{} could be day/month or month/day. " + advice)
            values, missing = (parsed.local if local else parsed.utc)[codes], _is_missing(texts)[codes]
        self._check(
            column,
            np.isnat(values) & ~missing,
            "{} is not a date like the others. Write it as year-month-day",
        )
        if not allow_missing:
            self._check(column, missing, "the date is missing")
        return values

    def features(self, columns: Sequence[str], categorical: Collection[str] = ()) -> pd.DataFrame:
        """Return each column as float64 (dates as days since 1970) or categorical, with NaN where missing.

        A column of vectors becomes one column for each element. Columns in `categorical` are always labels.
        """
        features: dict[str, Any] = {}
        for column in dict.fromkeys(map(self.resolve, columns)):
            cells = self.frame[column]
            if column in categorical or cells.dtype == "category":
                features[column] = to_labels(cells)
            elif (
                elements := expand_vectors(cells, f"{self.name}, column {quote_value(column)}")
            ) is not None:
                check_shape(self.name, len(self), len(features) + elements.shape[1])
                table = Table(elements, Header(self.name, list(elements)), self.conventions)
                features |= {name: values.values for name, values in table.features(table.columns).items()}
            elif self.has_dates(column):
                features[column] = (self.dates(column, True) - np.datetime64(0, "us")) / np.timedelta64(
                    1, "D"
                )
            else:
                features[column] = self._infer_feature(column)
        return pd.DataFrame(features, index=pd.RangeIndex(len(self)), copy=False)

    def _infer_feature(self, column: str) -> np.ndarray | pd.Categorical:
        cells, parsed = self.frame[column], self.parse_numbers(column)
        is_text = infer_dtype(cells).dtype.kind == "O"
        # Beside numeric columns, a program stored digits as text on purpose.
        is_declared_text = (
            is_text and self.is_typed and any(dtype.kind in "iuf" for dtype in self.frame.dtypes)
        )
        if is_text and (not is_measurement(cells, parsed) or is_text_code(cells, is_declared_text)):
            return to_labels(cells)
        values = self._validate_numbers(column, parsed)
        if not is_code(column, values) or self.has_numeric_dates(column):
            return values
        # Integers from 2^53 up are exact only in the source's own type.
        return to_labels(
            cells.where(~np.isnan(values)) if np.nanmax(np.abs(values)) >= 2**53 else pd.Series(values)
        )

    def has_numeric_dates(self, column: str) -> bool:
        """Return whether a column has the name of a date, and spreadsheet serials, yyyymmdd or Unix times."""
        numbers = (
            self.cast_numbers(infer_dtype(self.frame[column]))
            if _DATE_NAME.search(normalize_name(column))
            else None
        )
        numbers = np.zeros(0) if numbers is None else numbers[~np.isnan(numbers)]
        is_large = len(numbers) > 0 and numbers.min() > MIN_NUMERIC_DATE
        return bool(is_large and not np.isnat(convert_numeric_dates(numbers)).any())

    def has_dates(self, column: str) -> bool:
        """Return whether a column has a date type, or text that is mostly dates."""
        cells = self.frame[column]
        if cells.dtype.kind not in "OU":
            return cells.dtype.kind == "M"
        sample = cells.iloc[:: max(1, len(cells) // 200)].dropna()
        texts = [clean_text(cell) for cell in (sample if len(sample) > 20 else cells.dropna().iloc[:200])]
        texts = [text for text in texts if text.lower() not in MISSING_NUMBERS]
        candidates = pd.Series(list(filter(_DATE_LIKE.match, texts)), dtype=TEXT)
        return len(candidates) > len(texts) / 2 < np.sum(~np.isnat(parse_dates(candidates).local))

    def parse_numbers(self, column: str) -> Numbers:
        """Parse a column without raising errors. Cells that are already numbers are not read as text."""
        cells = self.frame[column]
        cells = infer_dtype(
            cells.astype(object).map(self.value_codes[column]) if column in self.value_codes else cells
        )
        if (values := self.cast_numbers(cells)) is not None:
            return Numbers(values, *np.zeros((3, len(values)), bool))
        is_number = (
            np.array([isinstance(cell, Number | np.bool_) for cell in cells])
            if cells.dtype == object
            else None
        )
        codes, texts = _factorize_text(cells if is_number is None else cells.mask(is_number))
        parsed = parse_numbers(texts, self._stated_mark)
        if parsed.ambiguous.any():
            parsed = parse_numbers(texts, self.conventions.infer_decimal_mark(texts, parsed.ambiguous))
        parsed = Numbers(
            parsed.values[codes], parsed.unreadable[codes], parsed.ambiguous[codes], parsed.other_unit[codes]
        )
        if is_number is not None:
            parsed.values[is_number] = cells[is_number].to_numpy(float)
        return parsed

    @property
    def _stated_mark(self) -> str | None:
        return self.conventions.options.decimal if self.conventions.options else None

    def cast_numbers(self, cells: pd.Series) -> np.ndarray | None:
        """Convert cells that have a numeric dtype or are plain numerals. Return None for any others."""
        if cells.dtype.kind in "biufm":
            cells = cells.dt.total_seconds() / 86_400 if cells.dtype.kind == "m" else cells
            return (
                cells.to_numpy()
                if cells.dtype == float
                else cells.astype("Float64").to_numpy(float, na_value=np.nan)
            )
        candidates = (
            cast_numbers(pa.array(cells), mark) for mark in (self._stated_mark or ".,") if cells.dtype == TEXT
        )
        return next((values for values in candidates if values is not None), None)

    def _validate_numbers(self, column: str, parsed: Numbers) -> np.ndarray:
        self._check(column, parsed.unreadable, "{} is not a number like the others. Correct it")
        advice = "Write the numbers like 1234.5" + self.conventions.suggest_option(
            "--decimal , or --decimal ."
        )
        self._check(
            column, parsed.ambiguous, "the separator in {} could mark decimals or thousands. " + advice
        )
        self._check(
            column, parsed.other_unit, "{} differs in currency or unit from the others. Convert all to one"
        )
        self._check(column, np.isinf(parsed.values), "{} is not a finite number")
        return parsed.values

    def _check(self, column: str, is_invalid: np.ndarray, cause: str) -> None:
        if is_invalid.any():
            raise self.build_row_error(
                column, is_invalid, cause.format(quote_value(self.frame[column].iloc[is_invalid.argmax()]))
            )


def _factorize_text(cells: pd.Series) -> tuple[np.ndarray, pd.Series]:
    """Return each cell's index among the distinct texts. The last text is empty, and stands for missing cells."""
    codes, values = pd.factorize(cells if cells.dtype == TEXT else cells.map(clean_text, na_action="ignore"))
    texts = pd.concat([pd.Series(values).astype(TEXT), pd.Series([""], dtype=TEXT)], ignore_index=True)
    return codes % len(texts), texts


def _is_missing(texts: pd.Series) -> np.ndarray:
    return texts.str.strip().str.lower().isin(MISSING_NUMBERS).to_numpy()
