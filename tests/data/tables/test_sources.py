"""Every kind of source gives the same table."""

import bz2
import decimal
import gzip
import io
import json
import lzma
import re
import sys
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pyreadstat
import pytest

from opecast import InputError
from opecast.data.tables import ReadOptions, delimited, read_table

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {"x": RNG.normal(size=90).round(4), "arm": RNG.choice(["call", "mail"], 90), "y": np.arange(90)}
)
CSV = FRAME.to_csv(index=False).encode()
THIRDS = [FRAME.iloc[start : start + 30] for start in (0, 30, 60)]


def assert_equals_frame(source, **arguments):
    table = read_table(source, ["x", "arm", "y"], **arguments)
    assert table.features(["x"]).x.tolist() == FRAME.x.tolist()
    assert list(table.labels("arm")) == FRAME.arm.tolist()
    assert table.numbers("y").tolist() == FRAME.y.tolist()
    return table


def write_zip(path, members):
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def write_workbook(path, sheets, hidden=()):
    with pd.ExcelWriter(path, engine="openpyxl") as writer:
        for title, frame in sheets.items():
            frame.to_excel(writer, sheet_name=title, index=False)
            writer.book[title].sheet_state = "hidden" if title in hidden else "visible"
        writer.book.active = len(sheets) - 1
    return path


WRITERS = {
    "log.csv.bz2": lambda path: path.write_bytes(bz2.compress(CSV)),
    "log.csv.xz": lambda path: path.write_bytes(lzma.compress(CSV)),
    "log.csv.zst": lambda path: path.write_bytes(pa.compress(CSV, "zstd", asbytes=True)),
    "gzip_without_suffix.csv": lambda path: path.write_bytes(gzip.compress(CSV)),
    "log.zip": lambda path: write_zip(
        path, {"log.csv": CSV, "__MACOSX/._log.csv": b"\0", "README.txt": "Notes"}
    ),
    "days.zip": lambda path: write_zip(path, {f"d/{9 + day}.csv": THIRDS[day].to_csv() for day in range(3)}),
    "concatenated.csv": lambda path: path.write_text("".join(part.to_csv(index=False) for part in THIRDS)),
    "log[1].csv": lambda path: path.write_bytes(CSV),
    "log.jsonl.gz": lambda path: FRAME.to_json(path, orient="records", lines=True),
    **{
        f"{orient}.json": lambda path, orient=orient: FRAME.to_json(path, orient=orient, indent=1)
        for orient in ("records", "columns", "index", "split", "table")
    },
    "lists.json": lambda path: path.write_text(json.dumps(FRAME.to_dict("list")), "utf-8-sig"),
    "log.feather": FRAME.to_feather,
    "log.parquet.gz": lambda path: path.write_bytes(gzip.compress(FRAME.to_parquet())),
    "log.dta": FRAME.to_stata,
    "log.sav": lambda path: pyreadstat.write_sav(FRAME, str(path)),
    "log.xpt": lambda path: pyreadstat.write_xport(FRAME, str(path)),
    "months.xlsx": lambda path: write_workbook(path, dict(zip(["Jan", "Feb", "Mar"], THIRDS, strict=True))),
    "hidden.xlsx": lambda path: write_workbook(
        path, {"old": FRAME.assign(y=0), "new": FRAME}, hidden=["old"]
    ),
    "summary.xlsx": lambda path: write_workbook(path, {"arms": FRAME[["arm"]].head(2), "data": FRAME}),
}


@pytest.mark.parametrize("name", WRITERS)
def test_file_formats(tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert_equals_frame(tmp_path / name)


def test_objects_and_streams(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(gzip.compress(CSV))))
    lines = FRAME.to_json(orient="records", lines=True)
    streams = ["-", io.BytesIO(CSV), io.StringIO(lines), io.BytesIO(FRAME.to_parquet())]
    arrow = [pa.table(FRAME), pa.table(FRAME).to_reader(), FRAME.convert_dtypes(dtype_backend="pyarrow")]
    for source in [
        *streams,
        *arrow,
        FRAME.to_dict("list"),
        FRAME.to_dict("records"),
        FRAME.to_records(),
        THIRDS,
    ]:
        assert_equals_frame(source)
    with pytest.raises(InputError, match="of type int"):
        read_table(3)


def test_files_of_different_forms_are_one_table(tmp_path):
    paths = [tmp_path / name for name in ("day2.csv.zip", "day9.parquet", "day10.csv")]
    THIRDS[0].to_csv(paths[0])
    THIRDS[1].to_parquet(paths[1])
    THIRDS[2].iloc[:, ::-1].rename(columns=str.upper).to_csv(paths[2], sep=";", decimal=",", index=False)
    (tmp_path / "metadata.json").write_text('{"version": 1}')
    for source in (paths, tmp_path, tmp_path / "day*"):
        table = assert_equals_frame(source)
    assert re.search(r"row 2 of .*day10.csv", str(table.build_row_error("y", [60], "cause")))
    with pytest.raises(InputError, match=r"day10\.csv repeats the rows of"):
        read_table([*paths, paths[2]], ["x"])
    FRAME.assign(x=FRAME.x + 9, extra=1).to_csv(tmp_path / "day11.csv")
    with pytest.raises(InputError, match=r"day2\.csv\.zip has no column 'extra', which .*day11\.csv has"):
        read_table(tmp_path, ["*"])


def test_partition_directories_become_columns(tmp_path):
    FRAME.assign(month=FRAME.y // 30 + 9).to_parquet(tmp_path / "log", partition_cols=["month", "arm"])
    (tmp_path / "log/_SUCCESS").touch()
    table = read_table(tmp_path / "log", ["arm", "y"])
    order = np.argsort(table.numbers("y"))
    assert list(table.labels("arm")[order]) == FRAME.arm.tolist()
    assert table.numbers("month")[order].tolist() == (FRAME.y // 30 + 9).tolist()


def test_nested_json_fields_are_columns():
    rows = [{"user": {"id": 2**53 + row if row else None, "age": row}, "y": 1} for row in range(4)]
    table = read_table(io.StringIO("\n".join(map(json.dumps, rows))), ["user"])
    assert table.match(["user"]) == ["user.id", "user.age"]
    assert table.labels("user.id", allow_missing=True).codes.tolist() == [-1, 0, 1, 2]
    with pytest.raises(InputError, match="line 2: invalid JSON"):
        read_table(io.StringIO('{"a": 1}\n{"a": }\n'))


@pytest.mark.parametrize("first_row", [0, 20_000])
@pytest.mark.parametrize(
    ("word", "encoding"),
    [("niño", "cp1252"), ("Éclair", "cp1252"), ("Москва", "cp1251"), ("niño", "utf-8"), ("niño", "utf-16")],
)
def test_encoding_is_detected_wherever_the_first_accent_is(word, encoding, first_row):
    content = "city,y\n" + "Lyon,1\n" * first_row + f"{word},0\nLyon,1\n" * 3
    assert read_table(io.BytesIO(content.encode(encoding)), ["city"]).labels("city")[first_row] == word


def test_options_resolve_ambiguous_files():
    content = "city;day;y\nZürich;03/04/2024;1,234\n".encode("mac_roman")
    table = read_table(io.BytesIO(content), options=ReadOptions(",", "dmy", "mac_roman"))
    assert (table.labels("city")[0], table.numbers("y")[0]) == ("Zürich", 1.234)
    assert table.dates("day")[0] == np.datetime64("2024-04-03")


@pytest.mark.parametrize(("delimiter", "mark"), [(",", "."), (";", ",")])
def test_long_files_give_the_same_values(monkeypatch, delimiter, mark):
    monkeypatch.setattr(delimited, "MAX_TEXT_ROWS", 10)
    content = FRAME.to_csv(index=False, sep=delimiter, decimal=mark)
    assert assert_equals_frame(io.StringIO(content)).frame.x.dtype == float
    late_text = read_table(io.StringIO(content + delimiter.join(["NA", "call", "1"])))
    np.testing.assert_array_equal(late_text.numbers("x", allow_missing=True), [*FRAME.x, np.nan])


def test_line_breaks_in_cells_across_blocks(monkeypatch):
    monkeypatch.setattr(delimited, "MAX_ROW_BYTES", 256)
    assert_equals_frame(io.StringIO(FRAME.assign(note="first\n1,call,2,second").to_csv(index=False)))


def test_parquet_keeps_its_types(tmp_path):
    columns = {
        "store": pa.array([3, 1, 2, 3]).dictionary_encode(),
        "user": pa.array([2**53, 2**53 + 1, None, 2**53]),
        "price": pa.array([decimal.Decimal("1.500")] * 4),
        "note": ["0,5"] * 4,
        "district": ["10", "20", "30", "10"],
    }
    pyarrow.parquet.write_table(pa.table(columns), tmp_path / "log.parquet")
    features = read_table(tmp_path / "log.parquet").features(list(columns))
    assert features.price.tolist() == [1.5] * 4
    assert [len(features[name].cat.categories) for name in ("store", "user", "district")] == [3, 2, 3]


def test_value_labels_make_categories_only_if_they_name_every_value(tmp_path):
    frame = pd.DataFrame({"age": [30, 41, 99, 52], "band": [1, 2, 3, 3], "outcome": [0, 1, 1, 0]})
    labels = {
        "age": {99: "99 or over"},
        "band": {1: "low", 2: "low", 3: "high"},
        "outcome": {0: "lost", 1: "won"},
    }
    frame.to_stata(tmp_path / "log.dta", value_labels=labels)
    table = read_table(tmp_path / "log.dta")
    assert table.features(["age", "band"]).to_dict("list") == frame[["age", "band"]].to_dict("list")
    assert list(table.labels("outcome")) == ["lost", "won", "won", "lost"]
    assert table.numbers("outcome").tolist() == [0, 1, 1, 0]


def test_merged_cells_are_filled_and_uncomputed_formulas_refused(tmp_path):
    book = openpyxl.Workbook()
    for row in [["Spring trial"], ["city", "y", "double"], ["Lyon", 1.5, "=2*B3"], [None, "2,5", "=2*B4"]]:
        book.active.append(row)
    book.active.merge_cells("A1:C1")
    book.active.merge_cells("A3:A4")
    book.save(tmp_path / "log.xlsx")
    table = read_table(tmp_path / "log.xlsx", ["city", "y"], required_only=True, with_auxiliary=True)
    assert (list(table.labels("city")), table.numbers("y").tolist()) == (["Lyon", "Lyon"], [1.5, 2.5])
    with pytest.raises(InputError, match="column 'double', row 3: the formula has no stored result"):
        read_table(tmp_path / "log.xlsx", ["city", "double"])


def test_sheets_with_a_renamed_column_are_refused_until_one_is_selected(tmp_path):
    path = write_workbook(tmp_path / "log.xlsx", {"Jan": THIRDS[0].rename(columns={"y": "yy"}), "Feb": FRAME})
    with pytest.raises(InputError, match=r"'Feb' and 'Jan' have similar columns.*--sheet"):
        read_table(path, ["x", "arm", "y"])
    assert_equals_frame(path, options=ReadOptions(sheet="Feb"))
