"""Excel workbooks, as the user sees them: visible sheets only, with merged cells filled in."""

import itertools
import math
import re
import zipfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any
from xml.parsers import expat

import numpy as np
import pandas as pd

from opecast.data.tables.files import InputFile
from opecast.data.tables.header import HEAD_ROW_COUNT, count_matches, find_header, normalize_name, quote_value
from opecast.data.tables.limits import MAX_WORKBOOK_BYTES, MAX_WORKBOOK_CELLS, check_limit, check_unpacked
from opecast.data.tables.parts import Part, open_frame
from opecast.utilities.errors import InputError

# A sheet with other columns and at most this many rows is a summary, not a part of the table.
MAX_SUMMARY_ROWS = 20


def open_workbook(file: InputFile, patterns: Sequence[str], sheet: str | None) -> list[Part]:
    """Open the first sheet that matches the most `patterns`, and every other sheet with the same columns."""
    from python_calamine import CalamineWorkbook, SheetVisibleEnum

    uncomputed = _scan_workbook(file) if zipfile.is_zipfile(file.path) else {}
    with file.path.open("rb") as stream, CalamineWorkbook.from_filelike(stream) as book:
        titles = [info.name for info in book.sheets_metadata if info.visible == SheetVisibleEnum.Visible]
        if sheet is not None and sheet not in book.sheet_names:
            raise InputError(
                f"{file.name} has no sheet {quote_value(sheet)}. Its sheets are: {', '.join(titles)}."
            )
        sheets = {
            title: book.get_sheet_by_name(title, load_merged_cells=True)
            for title in (titles if sheet is None else [sheet])
        }
        headers = {}
        for title, content in sheets.items():
            head = content.to_python(skip_empty_area=False, nrows=HEAD_ROW_COUNT) if content.height else []
            if any(cell != "" for row in head for cell in row):
                headers[title] = find_header(file.name, head, patterns)
    if not headers:
        raise InputError(f"{file.name} is empty.")
    keys = {title: {*map(normalize_name, names)} - {""} for title, (_, names) in headers.items()}
    scores = {title: count_matches(names, patterns) for title, (_, names) in headers.items()}
    is_long = {title: sheets[title].height > MAX_SUMMARY_ROWS for title in headers}
    best = max(headers, key=lambda title: (scores[title], is_long[title]))
    selected = [title for title in headers if keys[title] == keys[best]]
    for title in headers.keys() - selected:
        is_similar = scores[title] == scores[best] or len(keys[title] ^ keys[best]) <= max(
            2, len(keys[best]) / 2
        )
        if scores[title] and is_similar and (is_long[title] or len(keys[title]) == len(keys[best])):
            raise InputError(
                f"{file.name}: the sheets {quote_value(best)} and {quote_value(title)} have similar columns, but only "
                f"one has {quote_value(min(keys[title] ^ keys[best]))}. Make them equal, or select one with --sheet."
            )
    names = [
        f"{file.name}, sheet {quote_value(title)}" if len(selected) > 1 else file.name for title in selected
    ]
    return [
        _open_sheet(sheets[title], name, *headers[title], uncomputed)
        for title, name in zip(selected, names, strict=True)
    ]


def _open_sheet(
    sheet: Any, name: str, skip: int, columns: list[str], uncomputed: dict[int, list[int]]
) -> Part:
    cells = np.array(sheet.to_python(skip_empty_area=False), object)
    for (top, left), (bottom, right) in sheet.merged_cell_ranges:
        if skip <= top < cells.shape[0] and left < cells.shape[1]:
            cells[top : bottom + 1, left : right + 1] = cells[top, left]
    cells[cells == ""] = None
    frame = pd.DataFrame(cells[skip:], columns=columns, dtype=object).infer_objects()
    part = open_frame(frame, name, skip + 1, is_typed=False)
    for index, column in enumerate(part.header.columns):
        rows = (row for row in uncomputed.get(index + 1, ()) if skip < row <= len(cells))
        if row := next((row for row in rows if not cells[row - 1, index]), None):
            part.column_errors[column] = (
                f"{name}, column {quote_value(column)}, row {row}: the formula has no stored result. "
                "Open the workbook in a spreadsheet program and save it."
            )
    return part


@dataclass
class _SheetScanner:
    """XML handlers that limit a sheet's used area, since the reader allocates it as a full rectangle."""

    name: str
    row: int = 0
    column: int = 0
    area: tuple[int, int] = (0, 0)
    merged_cell_count: int = 0
    # The text of each formula's stored result, by (row, column). `result_key` is the one being parsed.
    results: dict[tuple[int, int], str] = field(default_factory=dict)
    result_key: tuple[int, int] | None = None
    is_text: bool = False

    def start_element(self, tag: str, attributes: dict[str, str]) -> None:
        match tag.rpartition(":")[2]:
            case "c":
                position = attributes.get("r")
                self.row, self.column = _parse_position(position) if position else (self.row, self.column + 1)
                self.result_key, self.is_text = None, attributes.get("t") == "str"
            case "v" | "is":
                self.result_key = (self.row, self.column) if (self.row, self.column) in self.results else None
                if self.result_key and self.is_text:
                    self.results[self.result_key] = "text"
                if self.row > self.area[0] or self.column > self.area[1]:
                    self.area = max(self.row, self.area[0]), max(self.column, self.area[1])
                    check_limit(
                        self.name,
                        math.prod(self.area),
                        MAX_WORKBOOK_CELLS,
                        "cells in the used area of a sheet",
                    )
            case "row":
                self.row, self.column = int(attributes.get("r", self.row + 1)), 0
            case "f":
                self.results[self.row, self.column] = ""
            case "mergeCell":
                corners = np.minimum(
                    [_parse_position(corner) for corner in attributes["ref"].split(":")], self.area
                )
                self.merged_cell_count += math.prod(np.ptp(corners, axis=0) + 1)
                check_limit(self.name, self.merged_cell_count, MAX_WORKBOOK_CELLS, "merged cells")

    def add_text(self, text: str) -> None:
        if self.result_key:
            self.results[self.result_key] += text.strip()


def _scan_workbook(file: InputFile) -> dict[int, list[int]]:
    """Check the size limits. Return the row numbers of the formulas that were never computed, by column number."""
    uncomputed = defaultdict(list)
    with zipfile.ZipFile(file.path) as archive:
        size = sum(member.file_size for member in archive.infolist())
        check_unpacked(file.name, size, file.path.stat().st_size, MAX_WORKBOOK_BYTES)
        # XlsxWriter stores 0 as the result of every formula, and asks for a recalculation.
        is_stale = "xl/workbook.xml" in archive.namelist() and b'fullCalcOnLoad="1"' in archive.read(
            "xl/workbook.xml"
        )
        for member in archive.namelist():
            if member.lower().endswith(".xml") and not re.search(
                r"sharedStrings|calcChain|chart|pivot|external", member
            ):
                if _is_plain_sheet(archive, member):
                    continue
                scanner, parser = _SheetScanner(file.name), expat.ParserCreate()
                parser.StartElementHandler, parser.CharacterDataHandler = (
                    scanner.start_element,
                    scanner.add_text,
                )
                with archive.open(member) as stream:
                    parser.ParseFile(stream)
                placeholder = "0" if is_stale and set(scanner.results.values()) == {"0"} else ""
                for row, column in (key for key, result in scanner.results.items() if result == placeholder):
                    uncomputed[column].append(row)
    return uncomputed


def _is_plain_sheet(archive: zipfile.ZipFile, member: str) -> bool:
    """The fast path: no formulas or merged cells, and every cell has a reference within the area limit."""
    area = np.zeros(2, int)
    with archive.open(member) as stream:
        while block := stream.read(2**22):
            block += b"".join(itertools.takewhile(b">".__ne__, iter(lambda: stream.read(1), b""))) + b">"
            cells = re.findall(rb'<c r="([A-Z]{1,3})(\d{1,7})"(?: [st]="\w+")* ?/?>', block)
            if len(cells) != len(re.findall(rb"[<:](?:[cf][\s/>]|mergeCell)", block)) or b"\0" in block:
                return False
            letters, rows = zip(*cells, (b"A", b"1"), strict=True)
            corner = max(set(letters), key=lambda name: (len(name), name)).decode() + str(
                max(map(int, set(rows)))
            )
            area = np.maximum(area, _parse_position(corner))
    return area.prod() <= MAX_WORKBOOK_CELLS


def _parse_position(position: str) -> tuple[int, int]:
    """Return the 1-based row and column of a cell reference such as B3."""
    letters, column = position.rstrip("0123456789"), 0
    for letter in letters[:8].upper():
        column = 26 * column + ord(letter) - ord("@")
    return int(position[len(letters) :]), column
