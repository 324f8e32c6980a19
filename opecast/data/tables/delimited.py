"""Delimited text. chardet detects the encoding and CleverCSV the delimiter; Arrow parses the rows."""

import contextlib
import csv
import io
import itertools
import re
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import chardet
import clevercsv
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from opecast.data.tables.conventions import ReadOptions
from opecast.data.tables.files import InputFile
from opecast.data.tables.header import HEAD_ROW_COUNT, Header, find_header, quote_value
from opecast.data.tables.labels import TEXT
from opecast.data.tables.limits import MAX_ROW_BYTES, check_limit, check_shape
from opecast.data.tables.numbers import cast_numbers
from opecast.data.tables.parts import Part
from opecast.data.tables.writing import unescape_formulas
from opecast.utilities.errors import InputError

# Unicode and the Windows code pages. Rarer encodings would win on a few accented letters by chance.
ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
ENCODINGS += [f"cp{page}" for page in (1252, 1250, 1251, 1253, 1254, 1255, 1256, 932, 949)] + ["gb18030"]
SAMPLE_SIZE = 20_000
# In a longer file, Arrow converts numbers while it parses, so that their text is never held in memory.
MAX_TEXT_ROWS = 50_000
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,11}")


def open_delimited(file: InputFile, patterns: Sequence[str], options: ReadOptions) -> Part:
    reader = _Reader(file, patterns, options)
    return Part(reader.header, reader.line_count, reader.read, False, reader.head, reader.delimiter)


class _Reader:
    def __init__(self, file: InputFile, patterns: Sequence[str], options: ReadOptions) -> None:
        self.path, self.name, self.options = file.path, file.name, options
        sample = self._scan()
        encoding = options.encoding or chardet.detect(sample, include_encodings=ENCODINGS)["encoding"]
        if encoding is None:
            raise InputError(f"{self.name} is neither text nor a supported table format.")
        self.encoding = encoding.replace("ascii", "utf-8")
        lines = list(itertools.islice(self._iterate_lines(), HEAD_ROW_COUNT))
        dialect = clevercsv.Detector().detect(_mask_words(lines, patterns), delimiters=list(",;\t| "))
        if dialect is None:
            raise InputError(f"{self.name} has no clear delimiter. Save it with commas, semicolons or tabs.")
        self.delimiter = dialect.delimiter or ","
        csv.field_size_limit(max(MAX_ROW_BYTES, csv.field_size_limit()))
        rows = list(self._split(iter(lines)))
        self.skip, names = find_header(self.name, rows, patterns)
        body = [row for row in rows[self.skip :] if "".join(row).strip()]
        width = statistics.mode(map(len, body)) if body else len(names)
        # A delimiter may end only the rows or only the header, and R gives no name to its column of row names.
        if width > len(names) and not any("".join(row[len(names) :]).strip() for row in body):
            names += [""] * (width - len(names))
        elif width == len(names) + 1 and self.delimiter in " \t":
            names.insert(0, "")
        elif not any(names[width:]):
            names = names[:width]
        self.header = Header(self.name, list(unescape_formulas(pd.Series(names, dtype=TEXT))))
        self.head = pd.DataFrame(
            [row for row in body if len(row) == len(names)], columns=self.header.columns, dtype=object
        )

    def _scan(self) -> bytes:
        """Count the lines. Return the file's start, followed by the first lines after it that are not ASCII."""
        counts, extra, self.has_quotes = np.zeros(2, int), b"", False
        with self.path.open("rb") as stream:
            start = block = stream.read(SAMPLE_SIZE) + stream.readline(SAMPLE_SIZE)
            while block:
                counts += [
                    np.count_nonzero(np.frombuffer(block, np.uint8) == end) if end in block else 0
                    for end in b"\n\r"
                ]
                check_shape(self.name, counts.max(), 1)
                self.has_quotes |= b'"' in block
                if (
                    len(extra) < SAMPLE_SIZE
                    and block is not start
                    and b"\0" not in start
                    and not block.isascii()
                ):
                    extra += b"".join(line for line in block.splitlines(keepends=True) if not line.isascii())
                self.line_count = int(counts.max()) + (block.rstrip(b"\0")[-1:] not in b"\r\n")
                block = stream.read(2**20) + stream.readline(SAMPLE_SIZE)
        return (b"" if extra and start.isascii() else start) + extra[
            : extra.find(b"\n", SAMPLE_SIZE) + 1 or None
        ]

    def read(self, indices: Sequence[int]) -> pd.DataFrame:
        check_shape(self.name, self.line_count, len(indices))
        floats, mark = self._select_float_columns(indices)
        table, is_complete = None, False
        # Allowing for line breaks in cells makes Arrow 50% slower, so that is the second attempt.
        for attempt in dict.fromkeys([(floats, False), (floats, self.has_quotes), ((), self.has_quotes)]):
            with contextlib.suppress(pa.ArrowInvalid):
                parsed = (
                    None
                    if self.delimiter == " "
                    else self._parse(self.path, self.encoding, indices, mark, *attempt)
                )
                is_complete = parsed is not None and self.skip + len(parsed) == self.line_count
                if is_complete or attempt[1] == self.has_quotes:
                    table, parsed = parsed, None
                    break
        if self.has_quotes and not is_complete:
            self._check_quotes()
        if table is None:
            table = self._parse(self._rewrite(), "utf-8", indices, mark, (), is_multiline=True)
        columns = {}
        for index in indices:
            cells, table = table.column(0), table.remove_column(0)
            is_float = pa.types.is_floating(cells.type)
            columns[index] = (
                cells.to_numpy()
                if is_float
                else unescape_formulas(pd.Series(pd.array(cells, dtype=TEXT))).array
            )
        frame = pd.DataFrame(columns, copy=False)
        frame.index += self.skip + 1
        return frame

    def _select_float_columns(self, indices: Sequence[int]) -> tuple[tuple[int, ...], str]:
        """Select the columns that start with plain integers or with distinct fractions, and their decimal mark."""
        labels = {column for name in self.options.label_columns for column in self.header.find_columns(name)}
        integers: list[int] = []
        fractions: dict[str, list[int]] = {".": [], ",": []}
        for index in indices if self.line_count > MAX_TEXT_ROWS else ():
            texts = set(self.head.iloc[:, index]) - {""}
            if self.header.columns[index] in labels or not texts:
                continue
            if all(map(_INTEGER.fullmatch, texts)):
                integers.append(index)
            elif len(texts) > HEAD_ROW_COUNT / 2:
                for mark in self.options.decimal or ".,":
                    values = cast_numbers(pa.array(texts, pa.string()), mark)
                    fractions[mark] += [index] if values is not None and np.any(values % 1 > 0) else []
        mark = self.options.decimal or max(fractions, key=lambda mark: len(fractions[mark]))
        # Unless fractions prove the mark, a later 1.234 among integers may be in thousands.
        is_proven = bool(fractions[mark]) or self.delimiter == ","
        return tuple(fractions[mark] + integers * is_proven), mark

    def _parse(
        self,
        source: Any,
        encoding: str,
        indices: Sequence[int],
        mark: str,
        floats: Sequence[int],
        is_multiline: bool,
    ) -> pa.Table:
        names = [str(index) for index in range(len(self.header.columns))]
        types = dict.fromkeys(names, pa.large_string()) | {names[index]: pa.float64() for index in floats}
        with pa.input_stream(source, compression=None) as stream:
            return pyarrow.csv.read_csv(
                stream,
                pyarrow.csv.ReadOptions(
                    block_size=MAX_ROW_BYTES,
                    skip_rows_after_names=self.skip,
                    column_names=names,
                    encoding=encoding.lower().removesuffix("-sig"),
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=self.delimiter, newlines_in_values=is_multiline, ignore_empty_lines=False
                ),
                pyarrow.csv.ConvertOptions(
                    column_types=types,
                    include_columns=[names[index] for index in indices],
                    null_values=[""],
                    strings_can_be_null=True,
                    decimal_point=mark,
                ),
            )

    def _rewrite(self) -> pa.Buffer:
        """Rewrite what Arrow rejects: alignment with spaces, and blank rows of any width. Name a ragged row."""
        width, output = len(self.header.columns), io.TextIOWrapper(io.BytesIO(), "utf-8", newline="")
        writer = csv.writer(output, delimiter=self.delimiter)
        for number, row in enumerate(self._split(self._iterate_lines()), 1):
            is_blank = number <= self.skip or not "".join(row).strip(" \t\0\x1a")
            if not is_blank and len(row) != width:
                raise InputError(
                    f"{self.name}, row {number}: {quote_value(self.delimiter.join(row))} has {len(row)} "
                    f"cell{'s' * (len(row) != 1)} where the table has {width}. Look for a note outside the table, "
                    f"a truncated row, a stray quote, or a {self.delimiter!r} in a value without quotes."
                )
            writer.writerow([""] * width if is_blank else row)
        writer.writerow([""] * width)
        return pa.py_buffer(output.detach().getvalue())

    def _check_quotes(self) -> None:
        """Arrow reads all the rows after an unclosed quote as one cell. In strict mode, csv raises an error."""
        rows = self._split(self._iterate_lines(), strict=True)
        for number in itertools.count(1):
            first_line = rows.line_num + 1
            try:
                if next(rows, None) is None:
                    return
            except csv.Error as error:
                if rows.line_num > first_line:
                    raise InputError(f"{self.name}, row {number}: a quote is never closed.") from error

    def _iterate_lines(self) -> Iterator[str]:
        with self.path.open(encoding=self.encoding) as text:
            while line := text.readline(MAX_ROW_BYTES + 1):
                check_limit(self.name, len(line), MAX_ROW_BYTES, "bytes in one row")
                yield line

    def _split(self, lines: Iterator[str], strict: bool = False) -> Any:
        is_aligned = self.delimiter == " "
        lines = map(str.strip, lines) if is_aligned else lines
        return csv.reader(lines, delimiter=self.delimiter, skipinitialspace=is_aligned, strict=strict)


def _mask_words(lines: list[str], patterns: Sequence[str]) -> str:
    """Return the lines that name the most columns, with words masked so that prose cannot mislead the detector."""
    alternatives = "|".join(re.escape(str(name)) for name in patterns if name) or "(?!)"
    names = re.compile(rf"(?<!\w)(?:{alternatives})(?!\w)", re.IGNORECASE)
    lines = [line[:SAMPLE_SIZE] for line in lines]
    counts = [len(set(names.findall(line))) for line in lines]
    text = "".join(line for line, count in zip(lines, counts, strict=True) if count == max(counts))
    return re.sub(r'(?:"[^"]*(?:"|$)|[^,;\t| \n])+', "x", names.sub("x", text))[:SAMPLE_SIZE]
