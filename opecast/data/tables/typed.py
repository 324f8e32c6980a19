"""Sources whose cells have types: DataFrames, Arrow, Parquet, JSON, and statistics packages' files."""

import base64
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from opecast.data.tables.files import InputFile
from opecast.data.tables.header import Header
from opecast.data.tables.labels import TEXT, clean_text
from opecast.data.tables.limits import MAX_JSON_BYTES, check_limit, check_shape, check_unpacked
from opecast.data.tables.parts import Part, open_frame
from opecast.utilities.errors import InputError


def convert_to_frame(source: Any, name: str) -> pd.DataFrame:
    """Convert a dict of columns, a list of records, a record array, or an object with the Arrow interface."""
    if isinstance(source, pd.DataFrame):
        return source
    # Lazy frames and Arrow datasets are evaluated first.
    for method in ("collect", "to_table"):
        source = getattr(source, method)() if hasattr(type(source), method) else source
    source = list(source) if isinstance(source, Iterator) and not hasattr(source, "schema") else source
    if hasattr(source, "__arrow_c_stream__") or hasattr(source, "__arrow_c_array__"):
        table = pa.table(source)
        return open_arrow(table.schema, table.num_rows, table.column, name, 0).read(range(table.num_columns))
    if isinstance(source, Mapping):
        return pd.DataFrame(
            {key: list(cells) if getattr(cells, "ndim", 1) > 1 else cells for key, cells in source.items()}
        )
    if isinstance(source, list | tuple) and source and hasattr(source[0], "columns"):
        return pd.concat([convert_to_frame(item, name) for item in source], ignore_index=True)
    if isinstance(source, list | tuple) or getattr(getattr(source, "dtype", None), "names", None):
        return pd.DataFrame(source)
    raise InputError(
        f"The table is of type {type(source).__name__}. Give a path, a file object, a DataFrame, a dict of columns, "
        "or an object with the Arrow interface."
    )


def open_arrow(
    schema: pa.Schema, row_count: int, get_column: Callable, name: str, first_row: int = 1
) -> Part:
    check_shape(name, row_count, len(schema))

    def convert_column(index: int) -> pd.Series:
        cells = get_column(index)
        if (
            pa.types.is_string(cells.type)
            or pa.types.is_large_string(cells.type)
            or cells.type == pa.string_view()
        ):
            return pd.Series(pd.array(cells.cast(pa.large_string()), dtype=TEXT))
        if pa.types.is_decimal(cells.type):
            # Through text, the result is the float nearest to the decimal value.
            cells = cells.cast(pa.string()).cast(pa.float64() if cells.type.scale else pa.int64())
        # Nullable integers are exact above 2^53, where floats are not.
        nullable = {pa.int64(): pd.Int64Dtype(), pa.uint64(): pd.UInt64Dtype()} if cells.null_count else {}
        series = cells.to_pandas(types_mapper=nullable.get, date_as_object=False)
        return series.astype("category") if pa.types.is_dictionary(schema.types[index]) else series

    def read(indices: Sequence[int]) -> pd.DataFrame:
        frame = pd.DataFrame({index: convert_column(index) for index in indices}, copy=False)
        frame.index, frame.columns = frame.index + first_row, [schema.names[index] for index in indices]
        return frame

    names = ["" if column.startswith("__index_level_") else column for column in schema.names]
    return Part(Header(name, names), row_count, read)


def open_parquet(file: InputFile) -> Part:
    import pyarrow.parquet

    reader = pyarrow.parquet.ParquetFile(file.path)
    metadata, schema = reader.metadata, read_parquet_schema(reader)
    size = sum(metadata.row_group(group).total_byte_size for group in range(metadata.num_row_groups))
    check_unpacked(file.name, size, file.path.stat().st_size)
    return open_arrow(
        schema, metadata.num_rows, lambda index: reader.read([schema.names[index]])[0], file.name
    )


def read_parquet_schema(reader: Any) -> pa.Schema:
    """Return the writer's schema. Parquet itself restores the dictionary type for text, but not for integers."""
    stored = (reader.metadata.metadata or {}).get(b"ARROW:schema")
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(stored))) if stored else reader.schema_arrow


def open_feather(file: InputFile, is_stream: bool) -> Part:
    batches, size = [], 0
    with pa.OSFile(str(file.path)) as stream:
        reader = (pa.ipc.open_stream if is_stream else pa.ipc.open_file)(stream)
        for batch in reader if is_stream else map(reader.get_batch, range(reader.num_record_batches)):
            batch.validate(full=True)
            check_unpacked(file.name, size := size + batch.nbytes, stream.size())
            batches.append(batch)
    table = pa.Table.from_batches(batches, reader.schema)
    return open_arrow(table.schema, table.num_rows, table.column, file.name)


def open_statistics_file(file: InputFile, file_format: str) -> Part:
    """Read Stata, SPSS or SAS. Value labels make a column categorical only if they name all its values uniquely."""
    import pyreadstat

    read = getattr(pyreadstat, f"read_{file_format}")
    metadata = read(str(file.path), metadataonly=True)[1]
    check_shape(file.name, metadata.number_rows or 0, metadata.number_columns)
    check_unpacked(file.name, (metadata.number_rows or 0) * metadata.number_columns, file.path.stat().st_size)
    frame, metadata = read(str(file.path))
    value_codes = {}
    for column, labels in metadata.variable_value_labels.items():
        present = frame[column].dropna().unique()
        codes = {labels[value]: value for value in present if value in labels}
        if len(codes) == len(present):
            frame[column], value_codes[clean_text(column)] = (
                frame[column].map(labels).astype("category"),
                codes,
            )
    return open_frame(frame, file.name, 1, value_codes=value_codes)


def open_json(file: InputFile) -> Part:
    """Read JSON Lines, a list of records, or an object in one of the layouts of `DataFrame.to_json`."""
    check_limit(file.name, file.path.stat().st_size, MAX_JSON_BYTES, "bytes of JSON")
    content = file.path.read_bytes()
    text, decoder = content.decode(json.detect_encoding(content)), json.JSONDecoder()
    rows, end = [], len(text) - len(text.lstrip())
    try:
        while end < len(text):
            row, end = decoder.raw_decode(text, end)
            rows.append(row)
            while text[end : end + 1].isspace():
                end += 1
    except json.JSONDecodeError as error:
        raise InputError(f"{file.name}, line {error.lineno}: invalid JSON ({error.msg}).") from error
    rows = _get_records(rows[0]) if len(rows) == 1 else rows
    if not all(isinstance(row, dict) for row in rows):
        raise InputError(f"{file.name} must hold one JSON object for each row.")
    rows = list(map(_flatten_record, rows))
    check_shape(file.name, len(rows), len({key for row in rows for key in row}))
    return open_frame(pd.DataFrame(rows, dtype=object), file.name, 1)


def _get_records(document: Any) -> list:
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    if {"columns", "data"} <= document.keys():
        return [dict(zip(document["columns"], row, strict=True)) for row in document["data"]]
    lists = [
        value
        for value in document.values()
        if isinstance(value, list) and value and isinstance(value[0], dict)
    ]
    if len(lists) == 1:
        return lists[0]
    if not all(isinstance(value, list | dict) for value in document.values()):
        return [document]
    if all(map(str.isdigit, document)) and all(isinstance(value, dict) for value in document.values()):
        return list(document.values())
    return pd.DataFrame(document, dtype=object).replace({np.nan: None}).to_dict("records")


def _flatten_record(record: dict, prefix: str = "") -> dict:
    """Name nested fields `outer.inner`. `pandas.json_normalize` would round large integers beside nulls."""
    if not prefix and dict not in map(type, record.values()):
        return record
    flat: dict = {}
    for key, value in record.items():
        flat |= (
            _flatten_record(value, f"{prefix}{key}.")
            if isinstance(value, dict)
            else {f"{prefix}{key}": value}
        )
    return flat
