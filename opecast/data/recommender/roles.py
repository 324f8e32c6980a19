"""Reading a log that has columns with roles which `Columns` does not describe."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from opecast.data.bandit.columns import Columns, Probabilities
from opecast.data.bandit.tables import Source, read_log_table
from opecast.data.tables import Table


def read_role_table(
    source: Source, columns: Columns, roles: Sequence[str | Probabilities], name: str | None = None
) -> tuple[Table, Columns]:
    """As `read_log_table`, with the columns and prefixes `roles`, which the context's globs do not select."""
    # A target's columns are read, kept out of the globs and left as text, which is what these need.
    extra: dict[Any, Any] = {(role,): role for role in roles}
    table, expanded = read_log_table(
        source, replace(columns, targets={**columns.targets, **extra}), name=name
    )
    return table, replace(expanded, targets=columns.targets)
