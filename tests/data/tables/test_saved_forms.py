"""One table, saved in the ways that people save it, always reads the same."""

import datetime
import gzip

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from opecast.data.tables import delimited, read_table

NAMES = ["day", "home town", "arm", "p", "clicked", "spend"]
ROWS = [
    ["2024-01-03", "Zürich", "Send E-Mail", "0.25", "1", "1234.5"],
    ["2024-02-15", "São Paulo", "None", "0.5", "0", "0"],
    ["2024-03-20", "Zürich", "Send E-Mail", "0.125", "1", "-20345.25"],
    ["2024-04-05", "Genève", "None", "0.75", "0", "17"],
]


def build_text(delimiter=",", names=NAMES, end="\n", **columns):
    rows = [
        [columns[name][index] if name in columns else cell for name, cell in zip(NAMES, row, strict=True)]
        for index, row in enumerate(ROWS)
    ]
    quoted = [[f'"{cell}"' if delimiter[-1] in cell else cell for cell in row] for row in [names, *rows]]
    return "".join(delimiter.join(row) + end for row in quoted)


def assert_equals_rows(source):
    table = read_table(source, NAMES)
    assert table.dates("day").astype("datetime64[D]").astype(str).tolist() == [row[0] for row in ROWS]
    assert list(table.features(["home town"]).iloc[:, 0]) == [row[1] for row in ROWS]
    assert table.labels("arm").codes.tolist() == [1, 0, 1, 0]
    for index in (3, 4, 5):
        expected = [float(row[index]) for row in ROWS]
        assert table.numbers(NAMES[index]).tolist() == expected
        assert table.features([NAMES[index]]).iloc[:, 0].tolist() == expected


TEXTS = {
    "clean": build_text(),
    "semicolons": build_text(";"),
    "tabs": build_text("\t"),
    "bars": build_text("|"),
    "spaces": build_text(" "),
    "aligned": build_text("    "),
    "crlf": build_text(end="\r\n"),
    "cr": build_text(end="\r"),
    "no last line end": build_text().strip(),
    "title": "Spring trial, 2024\n\n" + build_text(),
    "title over semicolons": "Spring trial;;;;;\n;;;;;\n" + build_text(";"),
    "title that names a column": "spend\n" + build_text(),
    "separator line": "sep=;\n" + build_text(";"),
    "empty rows": build_text(end="\n\n") + ",,,,,\n  \n",
    "unnamed columns": build_text(end=",,\n"),
    "rows end in a delimiter": build_text(end=",\n").replace("spend,", "spend"),
    "header ends in a delimiter": build_text().replace("spend", "spend,"),
    "names in any case": build_text(names=[f" {name.upper()} " for name in NAMES]),
    "underscores for spaces": build_text().replace("home town", "Home_Town"),
    "labels in any case": build_text(arm=["send  e-mail ", " NONE.", "Send E-Mail", "none"]),
    "decimal commas": build_text(
        ";", p=["0,25", "0,5", "0,125", "0,75"], spend=["1.234,5", "0", "-20 345,25", "17"]
    ),
    "money": build_text(spend=["$1,234.50", "$0", "($20,345.25)", "$17"]),
    "percentages": build_text(p=["25%", "50 %", "12.5%", "75%"]),
    "yes and no": build_text(clicked=["Yes", "no", "TRUE", "N"]),
    "day first": build_text(day=["03/01/2024", "15/02/2024", "20/03/2024", "05/04/2024"]),
    "month first": build_text(day=["1/3/24", "2/15/24", "3/20/24", "4/5/24 9:30 PM"]),
    "named months": build_text(day=["3 Jan 2024", "February 15, 2024", "20-Mar-24", "05APR2024"]),
    "compact dates": build_text(day=["20240103", "20240215", "20240320", "20240405"]),
    "serial dates": build_text(day=["45294", "45337", "45371", "45387"]),
    "zones": build_text(
        day=["2024-01-02T23:00:00-05:00", "2024-02-15T00:00Z", "2024-03-20 12:00", "2024-04-05"]
    ),
}


@pytest.mark.parametrize("form", TEXTS)
def test_text_forms(tmp_path, form):
    (tmp_path / "log.csv").write_bytes(TEXTS[form].encode())
    assert_equals_rows(tmp_path / "log.csv")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_encodings(tmp_path, encoding):
    (tmp_path / "log.txt").write_bytes(build_text("\t").encode(encoding))
    assert_equals_rows(tmp_path / "log.txt")


def test_gzip(tmp_path):
    (tmp_path / "LOG.CSV.GZ").write_bytes(gzip.compress(build_text(";").encode()))
    assert_equals_rows(tmp_path / "LOG.CSV.GZ")


@pytest.fixture
def typed():
    frame = pd.DataFrame(ROWS, columns=NAMES).astype({"p": float, "clicked": int, "spend": float})
    return frame.assign(day=pd.to_datetime(frame.day), clicked=frame.clicked > 0)


def test_frames_and_parquet(tmp_path, typed):
    typed.set_axis([9, 2, 7, 4]).to_parquet(tmp_path / "log.parquet")
    for source in (
        typed,
        typed.astype(object),
        typed.astype(str),
        typed.convert_dtypes(),
        tmp_path / "log.parquet",
    ):
        assert_equals_rows(source)


def test_workbook_with_a_cover_sheet_and_a_title(tmp_path, typed):
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet("data")
    for row in [
        ["Spring trial"],
        [],
        [None, *NAMES],
        *([None, *row] for row in typed.astype(object).to_numpy()),
    ]:
        sheet.append(row)
    sheet["E4"], sheet["B5"] = "25%", datetime.date(2024, 2, 15)
    book.save(tmp_path / "log.xlsx")
    assert_equals_rows(tmp_path / "log.xlsx")
    table = read_table(tmp_path / "log.xlsx", NAMES)
    assert table.columns == NAMES
    assert "row 4:" in str(table.build_row_error("p", [0], "wrong"))


def test_columns_that_change_after_the_first_block(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "MAX_ROW_BYTES", 4096)
    lines = [f"{index % 3},{index}.5,x" for index in range(20_000)]
    lines[7], lines[12_000], lines[-1] = "", " ", 'Zoë,"1,234.5",x'
    (tmp_path / "log.csv").write_bytes("\n".join(["arm,spend,note", *lines]).encode())
    table = read_table(tmp_path / "log.csv", ["arm"])
    assert list(table.labels("arm").categories) == ["0", "1", "2", "Zoë"]
    assert table.numbers("spend")[-2:].tolist() == [19_998.5, 1234.5]
    assert np.array_equal(table.frame.index[:-1], table.numbers("spend")[:-1] + 1.5)


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("names", [[], ["arm", "weight, kg"]])
def test_delimiter_is_detected_beside_free_text(tmp_path, delimiter, names):
    notes = [
        f"Called {index} times, no answer; will try again\nnext week if the line is free"
        for index in range(60)
    ]
    frame = pd.DataFrame({"arm": "No E-Mail", "weight, kg": np.arange(60.0), "free text": notes})
    frame.to_csv(tmp_path / "log.csv", sep=delimiter, index=False)
    assert read_table(tmp_path / "log.csv", names).frame.to_dict("list") == frame.astype(str).to_dict("list")


def test_an_index_column_is_not_a_feature(tmp_path, typed):
    typed.to_csv(tmp_path / "log.csv")
    assert read_table(tmp_path / "log.csv").match(["*"], exclude=["ARM", "p"]) == [
        "day",
        "home town",
        "clicked",
        "spend",
    ]


@given(
    st.lists(st.floats(-1e15, 1e15), min_size=2, max_size=30),
    st.sampled_from([(",", "."), (";", "."), (";", ","), ("\t", ",")]),
)
def test_numbers_survive_a_round_trip(tmp_path_factory, values, marks):
    path = tmp_path_factory.mktemp("table") / "log.csv"
    pd.DataFrame({"arm": "a", "y": values, "p": 0.5}).to_csv(
        path, sep=marks[0], decimal=marks[1], index=False
    )
    assert read_table(path, ["y"]).numbers("y").tolist() == values


PUBLIC_TABLES = {
    "treatment/hillstrom/hillstrom.csv": (64_000, 12),
    "treatment/ihdp/ihdp_npci_1.csv": (747, 30),
    "treatment/ihdp/ihdp_npci_2.csv": (747, 30),
    "treatment/ihdp/ihdp_npci_3.csv": (747, 30),
    "treatment/lalonde/lalonde.csv": (614, 10),
    "treatment/lalonde/nsw_mixtape.dta": (445, 11),
    "treatment/lalonde/cps_mixtape.dta": (15_992, 11),
    "supervised/BostonHousing.csv": (506, 14),
    "supervised/BostonHousing.xlsx": (506, 15),
}


@pytest.mark.parametrize("file", PUBLIC_TABLES)
def test_public_tables_open(public_data, file):
    table = read_table(public_data / file)
    assert table.features(table.match(["*"])).shape == PUBLIC_TABLES[file]


def test_a_file_without_a_header_keeps_its_first_row(public_data):
    table = read_table(public_data / "treatment/ihdp/ihdp_npci_1.csv", ["column4"])
    assert table.numbers("column4").mean() == pytest.approx(2.4325, abs=1e-4)
