import gzip
import subprocess
import sys
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyreadstat
import pytest

from opecast import InputError
from opecast.data.tables import limits, read_table
from opecast.data.tables.encoding import FeatureEncoder

FRAME = pd.DataFrame(
    {"day": ["13/01/2024", "02/02/2024"] * 6, "arm": ["a", "b b"] * 6, "y": np.arange(12) / 8}
)
WRITERS = {
    "log.csv": lambda path: FRAME.to_csv(path, sep=";", decimal=",", index=False),
    "log.txt": lambda path: FRAME.to_csv(path, sep=" ", index=False),
    "log.csv.gz": lambda path: FRAME.to_csv(path, index=False, compression={"method": "gzip", "mtime": 0}),
    "log.parquet": FRAME.to_parquet,
    "log.feather": FRAME.to_feather,
    "log.json": FRAME.to_json,
    "log.sav": lambda path: pyreadstat.write_sav(FRAME, str(path)),
    "log.xlsx": lambda path: FRAME.to_excel(path, index=False),
    "log.dta": lambda path: FRAME.to_stata(path, write_index=False),
}


@pytest.mark.parametrize("file", WRITERS)
def test_a_damaged_file_is_read_or_refused(tmp_path, file):
    path = tmp_path / file
    WRITERS[file](path)
    assert read_table(path, ["y"]).numbers("y").tolist() == FRAME.y.tolist()
    whole, random, refused = path.read_bytes(), np.random.default_rng(0), 0
    for trial in range(20):
        damaged = bytearray(whole[: random.integers(len(whole))] if trial % 2 else whole)
        for index in random.integers(len(damaged), size=3) if damaged else ():
            damaged[index] = random.integers(256)
        path.write_bytes(damaged)
        try:
            table = read_table(path, ["day", "arm", "y"])
            features = table.features(table.columns)
            assert np.isfinite(FeatureEncoder.fit([features]).transform(features)).all()
            table.dates("day"), table.labels("arm"), table.numbers("y")
        except InputError as error:
            assert file in str(error)
            refused += 1
    assert refused


def test_the_row_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROWS", 10)
    for file, write in WRITERS.items():
        write(tmp_path / file)
        with pytest.raises(InputError, match="more than 10 rows"):
            read_table(tmp_path / file)


UNDER_CAPS = """
import resource, sys
from opecast import InputError
from opecast.data.tables import read_table
resource.setrlimit(resource.RLIMIT_CPU, (40, 40))
resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
for path in sys.argv[1:]:
    try:
        print(len(read_table(path)))
    except InputError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's resource limits")
def test_oversized_files_are_refused_under_caps_on_memory_and_time(tmp_path):
    (tmp_path / "rows.csv.gz").write_bytes(gzip.compress(b"a\n" + b"1\n" * 2**20) * 50)
    (tmp_path / "bytes.csv.gz").write_bytes(
        gzip.compress(b"a,b\n" + (b"1," + b"x" * 1021 + b"\n") * 2**12) * 70
    )
    (tmp_path / "line.csv.gz").write_bytes(gzip.compress(b"x" * 2**24))
    (tmp_path / "columns.csv").write_text("a," * 200_000 + "b\n" + "1," * 200_000 + "2\n")
    book = openpyxl.Workbook()
    book.active["A1"], book.active["XFD1048576"] = "a", 1
    book.save(tmp_path / "corner.xlsx")
    with zipfile.ZipFile(tmp_path / "swollen.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", bytes(2**28 + 1))
    # Cells may omit their reference, and the declared dimension may be false.
    cells = "<row>" + "<c/>" * 16_000 + "<c><v>1</v></c></row><row r='1000000'><c><v>1</v></c></row>"
    with (
        zipfile.ZipFile(tmp_path / "corner.xlsx") as original,
        zipfile.ZipFile(tmp_path / "understated.xlsx", "w") as archive,
    ):
        for member in original.namelist():
            sheet = f"<worksheet><dimension ref='A1:B2'/><sheetData>{cells}</sheetData></worksheet>"
            archive.writestr(member, sheet if member.endswith("sheet1.xml") else original.read(member))
    (tmp_path / "keys.jsonl").write_text("".join(f'{{"key{row}": 1}}\n' for row in range(50_000)))
    causes = {
        "understated.xlsx": "cells in the used area",
        "keys.jsonl": "10,000 columns",
        "rows.csv.gz": "50,000,000 rows",
        "bytes.csv.gz": "bytes once unpacked",
        "line.csv.gz": "bytes in one row",
        "columns.csv": "10,000 columns",
        "corner.xlsx": "cells in the used area",
        "swollen.xlsx": "bytes once unpacked",
    }
    done = subprocess.run(
        [sys.executable, "-c", UNDER_CAPS, *causes], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    for line, cause in zip(done.stdout.splitlines(), causes.values(), strict=True):
        assert cause in line
