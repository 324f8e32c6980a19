"""Time and peak memory to read and encode a wide numeric CSV: `python -m benchmarks.tables [ROWS]`."""

import multiprocessing
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from opecast.data.tables import read_table
from opecast.data.tables.encoding import FeatureEncoder

COLUMN_COUNT = 100


def write_table(path: Path, rows: int) -> None:
    random = np.random.default_rng(0)
    columns = {f"x{index}": random.normal(size=rows).round(6) for index in range(COLUMN_COUNT)}
    pyarrow.csv.write_csv(pa.table({**columns, "arm": random.choice(["call", "mail"], rows)}), path)


def read_with_opecast(path: Path) -> None:
    read_table(path, ["x*", "arm"])


def read_and_encode(path: Path) -> None:
    table = read_table(path, ["x*", "arm"])
    table.labels("arm")
    features = table.features(table.match(["x*"]))
    FeatureEncoder.fit([features]).transform(features)


def read_with_pandas(path: Path) -> None:
    pd.read_csv(path)


def read_with_pandas_arrow(path: Path) -> None:
    pd.read_csv(path, engine="pyarrow")


def measure_job(job, path: Path) -> str:
    start, start_cpu = time.perf_counter(), time.process_time()
    job(path)
    seconds, cpu = time.perf_counter() - start, time.process_time() - start_cpu
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return f"{job.__name__:<26}{seconds:6.1f} s {cpu:6.1f} core-s {peak:6.2f} GiB"


if __name__ == "__main__":
    rows = int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000
    # A fresh process for each job gives each its own peak.
    with (
        tempfile.TemporaryDirectory() as directory,
        multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool,
    ):
        path = Path(directory) / "log.csv"
        pool.apply(write_table, (path, rows))
        for job in (read_with_opecast, read_and_encode, read_with_pandas, read_with_pandas_arrow):
            print(pool.apply(measure_job, (job, path)), flush=True)
