"""Parquet files as a sequence of small tables, so that memory does not grow with the number of rows."""

import os
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet

from opecast.data.tables.conventions import Conventions, ReadOptions
from opecast.data.tables.files import convert_errors, list_input_files
from opecast.data.tables.header import Header
from opecast.data.tables.limits import check_unpacked
from opecast.data.tables.parts import Part
from opecast.data.tables.reading import parse_partition
from opecast.data.tables.table import Table
from opecast.data.tables.typed import open_arrow, read_parquet_schema

SHARD_ROW_COUNT = 1_000_000
MAX_BATCH_ROWS, MAX_BATCH_CELLS = 250_000, 4_000_000


class Shard(NamedTuple):
    """Consecutive row groups of one file: the unit that a process scores, and that a resumed pass skips.

    `first_row` is counted from 1 within the file, and `offset` from 0 over all the files.
    """

    path: Path
    row_groups: list[int]
    first_row: int
    offset: int
    row_count: int


@dataclass(frozen=True)
class ParquetDataset:
    """Parquet files with one schema. `name` is what messages call them."""

    name: str
    paths: list[Path]
    schema: pa.Schema
    shards: list[Shard]

    @property
    def row_count(self) -> int:
        return sum(shard.row_count for shard in self.shards)

    def open_part(self, path: Path, batch: Any = None, first_row: int = 1) -> Part:
        """Open a batch of some of the columns of `path`, or without one only its header."""
        schema, count = self.schema, 0 if batch is None else batch.num_rows
        part = open_arrow(schema, count, lambda index: batch[schema.names[index]], str(path), first_row)
        return part.add_columns(parse_partition(path), is_hidden=len(self.paths) == 1)

    def iterate_tables(self, shard: Shard, columns: Sequence[str], options: ReadOptions) -> Iterator[Table]:
        """Yield the `columns` of a shard in batches, whose rows are numbered as in the file."""
        header, first_row = self.open_part(shard.path).header, shard.first_row
        stored = [
            name for name, column in zip(self.schema.names, header.columns, strict=False) if column in columns
        ]
        batch_size = max(1000, min(MAX_BATCH_ROWS, MAX_BATCH_CELLS // len(columns)))
        with convert_errors(str(shard.path)):
            reader = pyarrow.parquet.ParquetFile(shard.path, buffer_size=2**20, pre_buffer=False)
            batches = reader.iter_batches(batch_size, shard.row_groups, stored)
        while True:
            with convert_errors(str(shard.path)):
                if (batch := next(batches, None)) is None:
                    return
                frame = self.open_part(shard.path, batch, first_row).read_columns(columns)
            first_row += len(frame)
            yield build_table(frame, header.select(str(shard.path), list(frame)), options)

    def compute_checksums(self) -> np.ndarray:
        checksums = np.zeros(len(self.paths), np.int64)
        for index, path in enumerate(self.paths):
            with path.open("rb") as file:
                while block := file.read(2**22):
                    checksums[index] = zlib.crc32(block, int(checksums[index]))
        return checksums


def build_table(frame: pd.DataFrame, header: Header, options: ReadOptions) -> Table:
    samples = [cells for _, cells in frame.iloc[:2000].items() if cells.dtype.kind == "O"]
    return Table(frame, header, Conventions(samples, None, options))


def open_parquet_dataset(source: Any) -> ParquetDataset | None:
    """Return the files of `source` if all are Parquet with the same columns and types, and else None."""
    items = source if isinstance(source, list | tuple) else [source]
    if not items or not all(isinstance(item, str | os.PathLike) and item != "-" for item in items):
        return None
    paths, layouts, offset = list_input_files(source), [], 0
    shards: list[Shard] = []
    for path in paths:
        with convert_errors(str(path)):
            if not _is_parquet(path):
                return None
            reader = pyarrow.parquet.ParquetFile(path)
            layouts.append((read_parquet_schema(reader), list(parse_partition(path))))
            groups = [reader.metadata.row_group(index) for index in range(reader.num_row_groups)]
        if layouts[-1] != layouts[0]:
            return None
        check_unpacked(
            str(path), max((group.total_byte_size for group in groups), default=0), path.stat().st_size
        )
        starts = np.cumsum([0, *(group.num_rows for group in groups)])
        for _, indices in pd.Series(range(len(groups))).groupby(starts[:-1] // SHARD_ROW_COUNT):
            start, end = int(starts[indices.iloc[0]]), int(starts[indices.iloc[-1] + 1])
            shards += [Shard(path, indices.tolist(), start + 1, offset + start, end - start)] * (end > start)
        offset += int(starts[-1])
    name = str(items[0]) + (f" and {len(items) - 1:,} more" if len(items) > 1 else "")
    return ParquetDataset(name if len(paths) > 1 else str(paths[0]), paths, layouts[0][0], shards)


def _is_parquet(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) == b"PAR1"
