"""What commands print. Users' text is never read as markup or as terminal control codes."""

import math
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from opecast.utilities.processes import is_rank_zero

if TYPE_CHECKING:
    import pandas as pd


def escape_control_characters(text: str) -> str:
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text)


def format_number(value: Any, digits: int = 4) -> str:
    """A value as people read it: four significant digits, and no exponent at everyday sizes."""
    if not isinstance(value, float):
        return "–" if value is None else str(value)  # noqa: RUF001
    if not math.isfinite(value):
        return format_number(None)
    return f"{value:,.0f}" if 10 ** (digits - 1) <= abs(value) < 1e12 else f"{value:.{digits}g}"


def format_interval(interval: Sequence[float] | None) -> str:
    return f"{format_number(interval[0])} to {format_number(interval[1])}" if interval else ""


def print_status(message: str) -> None:
    """Tell the user something about the run, on standard error."""
    if is_rank_zero():
        print(escape_control_characters(message), file=sys.stderr)


def print_text(text: str) -> None:
    if is_rank_zero():
        print(escape_control_characters(text))


def print_table(frame: "pd.DataFrame", title: str | None = None) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    if not is_rank_zero():
        return
    table = Table(
        box=box.SIMPLE_HEAD, title=title and Text(escape_control_characters(title)), title_justify="left"
    )
    for column in frame:
        justify: Any = "right" if frame[column].dtype.kind in "fiu" else "left"
        table.add_column(Text(escape_control_characters(str(column))), justify=justify, overflow="fold")
    for row in frame.itertuples(index=False):
        table.add_row(*(Text(escape_control_characters(format_number(value))) for value in row))
    Console(width=None if sys.stdout.isatty() else 160).print(table)
