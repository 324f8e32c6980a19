"""Subgroup conditions, and rules such as `age > 60 and region = North` that join them."""

import operator
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from opecast.data.tables import Table, read_table
from opecast.data.tables.header import quote_value
from opecast.data.tables.labels import match_labels
from opecast.utilities.errors import InputError

_OPERATORS: dict[str, Callable] = {
    "<=": operator.le,
    ">=": operator.ge,
    "!=": operator.ne,
    "==": operator.eq,
    "=": operator.eq,
    "<": operator.lt,
    ">": operator.gt,
}
_CONDITION = re.compile(rf"\s*(.+?)\s*(?:({'|'.join(_OPERATORS)})\s*(\S.*?)|\sis missing)\s*")
# An "and" starts a new condition only if a comparison follows: "Trinidad and Tobago" is a label.
_AND = re.compile(r"\sand\s(?=(?:(?!\sand\s).)*(?:[<>=]|is missing))", re.IGNORECASE)


@dataclass(frozen=True)
class Condition:
    """A comparison of one column with `value`, or the operator "is missing". Missing cells fail comparisons."""

    column: str
    operator: str
    value: Any = None

    def mask(self, features: pd.DataFrame) -> np.ndarray:
        return self.match_values(features[self.column].values)

    def match_values(self, cells: np.ndarray | pd.Categorical) -> np.ndarray:
        if self.operator == "is missing":
            return pd.isna(cells)
        result = _OPERATORS[self.operator](cells, self.value)
        return result & ~pd.isna(cells) if self.operator == "!=" else result

    def __str__(self) -> str:
        value = f"{self.value:.10g}" if isinstance(self.value, float) else self.value
        return f"{self.column} {self.operator}" + ("" if value is None else f" {value}")


@dataclass(frozen=True)
class Rule:
    """A conjunction as the user wrote it. The values are text until `mask` reads them as the column's type."""

    text: str
    conditions: list[Condition]

    @classmethod
    def parse(cls, text: str) -> "Rule":
        matches = [_CONDITION.fullmatch(part) for part in _AND.split(text)]
        if not all(matches):
            raise InputError(
                f"The subgroup {quote_value(text)} is not a rule like 'age > 60 and region = North'."
            )
        groups = (match.groups() for match in matches if match)
        return cls(text, [Condition(column, sign or "is missing", value) for column, sign, value in groups])

    def mask(self, table: Table) -> np.ndarray:
        return np.logical_and.reduce([self._evaluate(table, condition) for condition in self.conditions])

    def _evaluate(self, table: Table, condition: Condition) -> np.ndarray:
        cells = table.features([condition.column]).iloc[:, 0].values
        if condition.value is None:
            return condition.match_values(cells)
        name, column = f"The subgroup {quote_value(self.text)}", quote_value(condition.column)
        text, is_ordered = condition.value.strip("'\""), condition.operator[0] in "<>"
        if isinstance(cells, pd.Categorical):
            if not is_ordered and (index := match_labels(cells.categories, [text])[0]) >= 0:
                return replace(condition, value=cells.categories[index]).match_values(cells)
            if not is_ordered or not cells.categories.str.isdigit().all():
                labels = ", ".join(map(quote_value, cells.categories[:12]))
                raise InputError(f"{name} must use = or != with one of the labels in {column}: {labels}.")
            cells = table.numbers(condition.column, allow_missing=True)
        bound = read_table(pd.DataFrame({"bound": [text]}), name=name).features(["bound"]).iloc[0, 0]
        if not isinstance(bound, float) or np.isnan(bound):
            raise InputError(f"{name} compares the numbers or dates in {column} with {quote_value(text)}.")
        return replace(condition, value=bound).match_values(cells)
