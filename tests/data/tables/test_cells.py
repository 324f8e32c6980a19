"""What a column's cells are taken to mean, and what is refused."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from opecast import InputError
from opecast.data.tables import normalize_label, read_table
from opecast.data.tables.writing import write_csv


@pytest.fixture
def read_text(tmp_path):
    def read(content, names=()):
        (tmp_path / "log.csv").write_bytes(content.encode())
        return read_table(tmp_path / "log.csv", names, name="log.csv")

    return read


def make_column(*cells):
    return read_table(pd.DataFrame({"x": list(cells)}))


def test_ambiguous_comma_is_refused(read_text):
    with pytest.raises(InputError, match=r"log.csv, column 'y', rows 2, 3: the separator in '1,234' could"):
        read_text("arm;y\na;1,234\nb;12,500\na;7\n").numbers("y")


@pytest.mark.parametrize(
    ("y", "other", "expected"),
    [
        ("1,234", "0,5", 1.234),
        ("1,234", "0.5", 1234),
        ("1.234", "0,5", 1234),
        ("1.234", "0.5", 1.234),
        ("1.234", "5", 1.234),
    ],
)
def test_decimal_mark_is_inferred_from_other_columns(read_text, y, other, expected):
    table = read_text(f"arm;y;p\na;{y};{other}\nb;7;1\n")
    assert table.numbers("y").tolist() == [expected, 7]
    assert table.take([0]).numbers("y").tolist() == [expected]


def test_mixed_decimal_marks_are_refused():
    with pytest.raises(InputError, match="row 2: '2,5' is not a number like the others"):
        make_column("1.5", "0.25", "2,5").numbers("x")
    with pytest.raises(InputError, match="is not a number like the others"):
        make_column(*(f"{whole}{mark}5" for whole in range(20) for mark in ".,")).features(["x"])


def test_ambiguous_date_order_is_refused():
    with pytest.raises(InputError, match="'03/04/2024' could be day/month or month/day"):
        make_column("03/04/2024", "05/05/2024").dates("x")
    with pytest.raises(InputError, match="row 2: '04/25/2024' is not a date like the others"):
        make_column("13/04/2024", "14/04/2024", "04/25/2024").dates("x")


def test_take_preserves_date_order():
    assert make_column("03/04/2024", "25/04/2024").take([0]).dates("x")[0] == np.datetime64("2024-04-03")


def test_text_in_a_numeric_column_is_refused():
    with pytest.raises(InputError, match="row 30: 'about 7' is not a number"):
        make_column(*map(str, range(30)), "about 7").features(["x"])


def test_missing_value_markers_become_nan():
    values = make_column("1.5", "NA", "?", "#DIV/0!", " ", None, "2").features(["x"]).x
    np.testing.assert_array_equal(values, [1.5, *[np.nan] * 5, 2])


def test_durations_are_numbers_of_days():
    assert make_column(*pd.to_timedelta(["36h", "6h"])).features(["x"]).x.tolist() == [1.5, 0.25]


def test_top_coded_counts_are_categories():
    assert list(make_column("0", "1", "2", "3+", "0").features(["x"]).x.cat.categories) == [
        "0",
        "1",
        "2",
        "3+",
    ]


def test_large_integer_ids_stay_distinct(read_text):
    labels = read_text("item,y\n9007199254740992,1\n9007199254740993,0\n").labels("item")
    assert list(labels) == ["9007199254740992", "9007199254740993"]


def test_numeric_labels_merge_and_sort_by_value():
    labels = make_column("10", 2, "2.0", " 1", 1.0, True).labels("x")
    assert list(labels.categories) == ["1", "2", "10"]
    assert labels.codes.tolist() == [2, 1, 1, 0, 0, 0]


@given(
    st.lists(st.sampled_from(["a", " A", "b", "B ", "é", "E\u0301", "1", "1.0"]), min_size=1), st.randoms()
)
def test_labels_do_not_depend_on_the_rows_order(cells, random):
    order = random.sample(range(len(cells)), len(cells))
    labels, shuffled = (
        make_column(*cells).labels("x"),
        make_column(*(cells[index] for index in order)).labels("x"),
    )
    assert list(labels.categories) == list(shuffled.categories)
    assert labels.codes[order].tolist() == shuffled.codes.tolist()
    assert len(labels.categories) == len(set(map(normalize_label, cells))) <= 4


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "log.csv is empty"),
        ("arm,reward\n", "no rows of data"),
        ("arm,rewrad\na,1\n", "no column 'reward'. Did you mean 'rewrad'"),
        ("arm,reward,reward\na,1,0\n", "more than one column named 'reward'"),
        ("Title\narm,reward\na,1\n\nb,NA\n", "column 'reward', row 5: the value is missing"),
        ("arm,reward\na,1\nb,inf\n", "row 3: 'inf' is not a finite number"),
        ("arm,reward\na,1\na,0\nb,1,5\na,1\n", "row 4: 'b,1,5' has 3 cells where the table has 2"),
        ("arm,reward\na,1\nb,1\nTotal,2\n", "row 4: 'Total' looks like a row of totals"),
        ('arm,reward,note\na,1,x\nb,1,"open\na,0,x\nb,0,x\n', "row 3.*quote"),
    ],
)
def test_errors_report_location_and_cause(read_text, content, message):
    with pytest.raises(InputError, match=message):
        read_text(content, ["arm", "reward"]).numbers("reward")


def test_errors_contain_no_control_characters():
    with pytest.raises(InputError) as error_info:
        make_column("\x1b]0;title\x07\x9b2J").numbers("x")
    assert str(error_info.value).isprintable()


def test_written_text_is_never_a_formula(tmp_path):
    names = ["=1+1", " @cmd", "-2+3", "plain\r=1"]
    write_csv(pd.DataFrame({"=policy": names, "return": [-1.5, 0, 1, 2]}), tmp_path / "out.csv")
    written = pd.read_csv(tmp_path / "out.csv")
    assert written["'=policy"].tolist() == ["'=1+1", "' @cmd", "'-2+3", "plain\r=1"]
    assert written["return"].tolist() == [-1.5, 0, 1, 2]


def test_written_text_reads_back(tmp_path):
    names = ["=1+1", "-0.5", "'-0.5", "'quoted", "007", "0.10", "NA", "two\nlines"]
    write_csv(pd.DataFrame({"+policy": names, "return": range(8)}), tmp_path / "out.csv")
    assert read_table(tmp_path / "out.csv", ["+policy"]).frame["+policy"].tolist() == names


def test_write_csv_replaces_only_its_own_file(tmp_path):
    path = tmp_path / "out.csv"
    for value in (1, 2):
        write_csv(pd.DataFrame({"return": [value]}), path)
    with pytest.raises(InputError, match="opecast did not write it"):
        write_csv(pd.DataFrame({"other": [3]}), path)
    assert path.read_bytes() == b"return\r\n2\r\n"


@pytest.mark.parametrize(
    ("delimiter", "small", "expected"),
    [(";", "585", 1040), (",", "0.5", 1.04), (",", "5", 1.04), (";", "5", None), (",", "585", None)],
)
def test_three_digits_after_every_point(read_text, delimiter, small, expected):
    cells = [*(f"{whole}.040" for whole in range(1, 13)), small]
    table = read_text(
        "".join(f"{arm}{delimiter}{y}\n" for arm, y in [("arm", "y"), *(("a", y) for y in cells)])
    )
    if expected is None:
        with pytest.raises(InputError, match="decimals or thousands"):
            table.numbers("y")
    else:
        assert table.numbers("y")[0] == expected


@pytest.mark.parametrize("cells", [("$10", "€10"), ("10 USD", "¥1000"), ("40%", "35"), ("$5", "5%")])
def test_mixed_units_are_refused(cells):
    with pytest.raises(InputError, match=r"row 1: .* differs in currency or unit"):
        make_column(*cells).numbers("x")


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1/31/65"], "1965-01-31"),
        (["31-Jan-58", "1-Feb-02"], "1958-01-31"),
        (["1/31/24", "1/31/65"], "2024-01-31"),
        (["2024-03-05 10:00 GMT+0200"], "2024-03-05T08:00"),
        (["2024-03-05 10:00 UTC-3"], "2024-03-05T13:00"),
        (["2024-03-05 10:00:00-00:30"], "2024-03-05T10:30"),
        (["Tue Mar 05 2024 10:00:00 GMT+0530 (India Standard Time)"], "2024-03-05T04:30"),
        (["05/Mar/2024:10:00:00 -0700"], "2024-03-05T17:00"),
        (["2024-03-05T10:00:00.250Z"], "2024-03-05T10:00:00.25"),
        (["3/25/2024 12:30 am"], "2024-03-25T00:30"),
        ([1709632800 * 10**9], "2024-03-05T10:00"),
    ],
)
def test_date_forms(cells, expected):
    assert make_column(*cells).dates("x")[0] == np.datetime64(expected)


@pytest.mark.parametrize(
    "cells", [("1.1", "1.10"), ("007", "7"), ("aB3x", "Ab3X"), ("1,5", "1,50"), ("1e+3", "1000")]
)
def test_distinct_labels_are_not_merged(read_text, cells):
    assert list(read_text("x;y\n" + "".join(f"{cell};1\n" for cell in cells)).labels("x")) == list(cells)


@pytest.mark.parametrize(
    ("name", "cells", "is_categorical"),
    [
        ("area", ["01234", "10115", "80331"], True),
        ("area", [47781, 60116, 88878, 62006, 10117, 20457, 33102, 75003, 94103], True),
        ("storeId", [1, 2, 3], True),
        ("ZIP code", [10115, 10117, 10119], True),
        ("app", ["1.1", "1.10", "1.2"], True),
        ("release", ["1.2.10", "1.10.11"], True),
        ("band", ["(0.5; 1.5]", "(1.5; 2.5]"], True),
        ("grade", ["N", "F"], True),
        ("year", range(1990, 2020), False),
        ("price", range(1999, 9999, 500), False),
        ("paid", [1, 2, 3], False),
        ("has_id", [0, 1], False),
        ("member", ["Y", "N"], False),
    ],
)
def test_codes_are_categories(read_text, name, cells, is_categorical):
    table = read_text(f"{name},y\n" + "".join(f"{cell},1\n" for cell in cells) * 6)
    assert (table.features([name])[name].dtype == "category") == is_categorical


@pytest.mark.parametrize(
    "convert", [list, tuple, np.array, str, lambda row: str(np.array(row)), lambda row: dict(enumerate(row))]
)
def test_vectors_become_columns(convert):
    table = make_column(convert([0.5, 1.0]), None, convert([-2.0, 3.0]))
    for names in (["x"], ["x[0]", "x[1]"]):
        features = table.features(names)
        assert list(features) == ["x[0]", "x[1]"]
        np.testing.assert_array_equal(features, [[0.5, 1], [np.nan, np.nan], [-2, 3]])


def test_vectors_of_different_lengths_are_refused():
    with pytest.raises(InputError, match="column 'x': its lists have from 1 to 2 elements"):
        make_column([1.0], [1.0, 2.0]).features(["x"])
