"""What a command's Python function returns."""

import copy
from typing import Any, ClassVar, Generic, Self, TypeVar

import pandas as pd

from opecast.estimation.results import resolve_private, round_private_intervals, serialize
from opecast.utilities.terminal import format_number, print_table, print_text

Record = TypeVar("Record")


class Result(Generic[Record]):
    """A command's result. In a notebook it shows as its table.

    Attributes:
        record: The typed summary.
        summary: `record` as the dict that summary.json holds.
    """

    template: ClassVar[str]

    def __init__(self, record: Record) -> None:
        self.record = record
        self.summary: dict[str, Any] = serialize(record)

    def build_page_context(self, redact: bool) -> dict[str, Any]:
        """Return the template's variables besides `result`, `summary` and `redact`, such as its charts."""
        return {}

    def round_private_intervals(self) -> Self:
        """Return a copy in which no interval ends at one row's reward, for an upload."""
        result = copy.copy(self)
        result.record = round_private_intervals(self.record)
        result.summary = serialize(result.record)
        return result

    def render_html(self, redact: bool = False) -> str:
        """Return the report. With `redact` it holds no row's identity or value, so that it can be uploaded."""
        from opecast.report.page import render_page

        result = self.round_private_intervals() if redact else self
        context = {"result": result, "summary": serialize(result.record, redact), "redact": redact}
        return resolve_private(
            render_page(self.template, **context | result.build_page_context(redact)), redact
        )

    def table(self) -> pd.DataFrame:
        """Return the answer in a few rows."""
        raise NotImplementedError

    def remarks(self) -> list[str]:
        """Return the sentences that belong under the table."""
        return []

    def opening(self) -> list[str]:
        """Return the sentences that belong above the table: the record's decision, if it has one."""
        decision = getattr(self.record, "decision", None)
        return [decision.sentence, *decision.details] if decision else []

    def extra_tables(self) -> dict[str, pd.DataFrame]:
        """Return the tables that follow the first, by title."""
        return {}

    def _list_blocks(self) -> list[str | pd.DataFrame]:
        blocks: list[str | pd.DataFrame] = [*self.opening(), self.table()]
        for title, table in self.extra_tables().items():
            blocks += [title, table]
        return [
            resolve_private(each) if isinstance(each, str) else each for each in (*blocks, *self.remarks())
        ]

    def show(self) -> None:
        for block in self._list_blocks():
            if isinstance(block, str):
                print_text(block)
            else:
                print_table(block)

    def __repr__(self) -> str:
        return "\n".join(
            block if isinstance(block, str) else block.to_string(index=False, float_format=format_number)
            for block in self._list_blocks()
        )

    def _repr_html_(self) -> str:
        from markupsafe import escape

        return "".join(
            f"<p>{escape(block)}</p>"
            if isinstance(block, str)
            else block.to_html(index=False, float_format=format_number, border=0)
            for block in self._list_blocks()
        )
