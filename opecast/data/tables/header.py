"""Column names: finding the header row, and resolving the names and globs that the user gives."""

import difflib
import fnmatch
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

from opecast.data.tables.labels import clean_text, normalize_label
from opecast.data.tables.limits import check_shape
from opecast.utilities.errors import InputError

HEAD_ROW_COUNT = 50
UNNAMED = re.compile(r"Unnamed: \d+")
_NUMERIC = re.compile(r"[+-]?[\d.,]+(e[+-]?\d+)?", re.IGNORECASE)


def quote_value(value: object) -> str:
    """Return the user's text quoted, truncated and safe to print."""
    text = clean_text(value)
    return repr(text if len(text) <= 60 else text[:57] + "...")


def normalize_name(name: object) -> str:
    """Return the key under which column names are compared: 'Visit Date' is 'visit_date'."""
    return normalize_label(name).replace(" ", "_")


class Header:
    """The column names of the table called `name`. Globs skip the unnamed columns and those in `hidden`."""

    def __init__(self, name: str, cells: Sequence[object], hidden: Collection[str] = ()) -> None:
        check_shape(name, 0, len(cells))
        self.name, self.cells = name, cells
        self.columns: list[str] = []
        self._by_key = defaultdict(list)
        self._counts: Counter[str] = Counter()
        for index, cell in enumerate(cells):
            column = clean_text(cell) or f"Unnamed: {index}"
            self._counts[column] += 1
            self.columns.append(column if self._counts[column] == 1 else f"{column} (column {index + 1})")
            self._by_key[normalize_name(self.columns[-1])].append(self.columns[-1])
        self.hidden = {*hidden, *filter(UNNAMED.fullmatch, self.columns)}

    def select(self, name: str, columns: list[str]) -> "Header":
        """Return the header of the `columns` that were read."""
        header = Header(name, columns, self.hidden)
        header._counts = self._counts
        return header

    def find_columns(self, name: object) -> list[str]:
        """Return the columns called `name`. The name of a vector's element, such as x[0], selects the vector."""
        text = clean_text(name)
        found = self._by_key.get(normalize_name(text), [])
        if not found and (element := re.fullmatch(r"(.+)\[\w+\]", text)):
            return [] if fnmatch.filter(self.columns, text) else self.find_columns(element[1])
        return [text] if text in found else found

    def resolve(self, name: object) -> str:
        found = self.find_columns(name)
        if not found:
            raise self._build_missing_error(name)
        if len(found) > 1 or self._counts[found[0]] > 1:
            raise InputError(
                f"{self.name} has more than one column named {quote_value(name)}. Rename all but one."
            )
        return found[0]

    def match(self, patterns: Sequence[str], exclude: Sequence[str] = ()) -> list[str]:
        """Return the columns that names and globs select. `exclude` applies to the globs."""
        excluded = {column for name in exclude for column in self.find_columns(name)}
        selected: list[str] = []
        for pattern in patterns:
            if self.find_columns(pattern):
                selected.append(self.resolve(pattern))
                continue
            # The name of a nested JSON object selects its fields.
            glob = normalize_label(pattern) + ".*" * (not re.search(r"[*?\[]", clean_text(pattern)))
            visible = (column for column in self.columns if column not in self.hidden)
            found = [column for column in visible if fnmatch.fnmatchcase(normalize_label(column), glob)]
            if not found:
                raise self._build_missing_error(pattern)
            selected += [self.resolve(column) for column in found if column not in excluded]
        return list(dict.fromkeys(selected))

    def _build_missing_error(self, name: object) -> InputError:
        by_key = {normalize_label(column): column for column in self.columns}
        close = difflib.get_close_matches(normalize_label(name), by_key, n=1)
        hint = f" Did you mean {quote_value(by_key[close[0]])}?" if close else ""
        listed = ", ".join(map(quote_value, self.columns[:20])) + (", ..." if len(self.columns) > 20 else "")
        return InputError(f"{self.name} has no column {quote_value(name)}.{hint} Its columns are: {listed}.")


def count_matches(row: Sequence[object], patterns: Sequence[str]) -> int:
    """Count the names and globs that match a cell of `row`. A bare '*' is not counted."""
    keys = {normalize_name(cell) for cell in row} - {""}
    return sum(
        key in keys or bool(fnmatch.filter(keys, key)) for key in {*map(normalize_name, patterns)} - {"*"}
    )


def find_header(
    name: str, rows: Sequence[Sequence[object]], patterns: Sequence[str]
) -> tuple[int, list[str]]:
    """Return the number of leading `rows` above the data, and the column names."""
    texts = [[clean_text(cell) for cell in row] for row in rows]
    cell_counts = [sum(map(bool, row)) for row in texts]
    if not any(cell_counts):
        raise InputError(f"{name} is empty.")
    # Titles and export notes fill few cells, whereas a header leaves few unnamed.
    upper_quartile = sorted(filter(None, cell_counts))[-(sum(map(bool, cell_counts)) + 3) // 4]
    scores = [
        (count_matches(row, patterns), count > upper_quartile / 2)
        for row, count in zip(texts, cell_counts, strict=True)
    ]
    index = scores.index(max(scores))
    cells = list(filter(None, texts[index]))
    is_range = cells == [str(number) for number in range(len(cells))]
    if not scores[index][0] and not is_range and all(map(_NUMERIC.fullmatch, cells)):
        return index, [f"column{number + 1}" for number in range(len(texts[index]))]
    return index + 1, texts[index]
