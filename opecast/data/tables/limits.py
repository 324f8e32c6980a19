"""Size limits for tables. docs/tables.md states the same figures."""

from opecast.utilities.errors import InputError

MAX_ROWS = 50_000_000
MAX_COLUMNS = 10_000
MAX_CELLS = 1_000_000_000
MAX_FILES = 10_000
MAX_ROW_BYTES = 4 * 2**20
MAX_UNPACKED_BYTES = 16 * 2**30
MAX_COMPRESSION_RATIO = 200
MAX_JSON_BYTES = MAX_WORKBOOK_BYTES = 2 * 2**30
MAX_WORKBOOK_CELLS = 50_000_000


def check_limit(name: str, count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise InputError(f"{name} has more than {limit:,} {unit}, which is the limit.")


def check_shape(name: str, row_count: int, column_count: int) -> None:
    check_limit(name, row_count, MAX_ROWS, "rows")
    check_limit(name, column_count, MAX_COLUMNS, "columns")
    check_limit(name, row_count * column_count, MAX_CELLS, "cells")


def check_unpacked(name: str, unpacked: int, packed: int, limit: int = MAX_UNPACKED_BYTES) -> None:
    """Limit the decompressed size in bytes, and above 256 MiB also the compression ratio."""
    check_limit(name, unpacked, min(limit, max(2**28, packed * MAX_COMPRESSION_RATIO)), "bytes once unpacked")
