"""Tables from files, streams and in-memory objects, with errors that name the file, column and row."""

from opecast.data.tables.conventions import ReadOptions
from opecast.data.tables.labels import normalize_label
from opecast.data.tables.reading import read_table
from opecast.data.tables.table import Table

__all__ = ["ReadOptions", "Table", "normalize_label", "read_table"]
