"""A learned policy, as a function from the user's own table to the user's own actions."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from opecast.data.bandit.policy_actions import ActionValues
from opecast.data.bandit.tables import read_unlabelled_rows
from opecast.data.tables import ReadOptions, read_table
from opecast.estimation.learning.allocation import Allocation, select_actions
from opecast.estimation.learning.learner import FlexibleRule
from opecast.estimation.learning.network import PolicyNetwork
from opecast.estimation.learning.tree import Leaf, predict_tree_scores


class FlexibleScorer(NamedTuple):
    network: PolicyNetwork
    rule: FlexibleRule

    def list_columns(self) -> dict[str, bool]:
        """Return the columns that are read, and whether each is categorical."""
        encoder = self.network.encoder
        return dict.fromkeys(encoder.columns, False) | dict.fromkeys(encoder.categorical_columns, True)

    def predict_scores(self, features: pd.DataFrame) -> np.ndarray:
        contexts = self.network.encoder.transform(features)
        return self.rule.predict_scores(contexts, self.network.predict_means(contexts))


class TreeScorer(NamedTuple):
    leaves: list[Leaf]

    def list_columns(self) -> dict[str, bool]:
        columns: dict[str, bool] = {}
        for condition, _ in (step for leaf in self.leaves for step in leaf.path):
            columns[condition.column] = columns.get(condition.column, False) or condition.operator == "="
        return columns

    def predict_scores(self, features: pd.DataFrame) -> np.ndarray:
        compared = {
            condition.column
            for leaf in self.leaves
            for condition, _ in leaf.path
            if condition.operator[0] in "<>"
        }
        # Numbers can look like codes in another table.
        for column in compared.intersection(features.select_dtypes("category")):
            table = read_table(features[[column]].astype(object), name="the new rows")
            features = features.assign(**{column: table.numbers(column, allow_missing=True)})
        return predict_tree_scores(self.leaves, features)


@dataclass(frozen=True, repr=False)
class LearnedPolicy:
    """Call it on a table with its `columns` to get a Series of actions. It is also a target for `opecast.assess`.

    `decimal` and `date_order` are what the user stated about the log, and apply to new rows too.
    """

    scorer: FlexibleScorer | TreeScorer
    allocation: Allocation | None
    actions: ActionValues
    decimal: str | None = None
    date_order: str | None = None

    @property
    def columns(self) -> list[str]:
        return list(self.scorer.list_columns())

    def __call__(self, rows: Any) -> pd.Series:
        if isinstance(rows, pd.DataFrame) and not len(rows):
            return self.actions.build_series(np.empty(0, np.int64), rows.index)
        if isinstance(rows, pd.DataFrame) and not self.columns:
            features, index = pd.DataFrame(index=pd.RangeIndex(len(rows))), rows.index
        else:
            categorical = [column for column, is_label in self.scorer.list_columns().items() if is_label]
            options = ReadOptions(self.decimal, self.date_order, label_columns=categorical)
            pool = read_unlabelled_rows(rows, self.columns, {}, None, options=options)
            features, index = pool.features, rows.index if isinstance(rows, pd.DataFrame) else pool.row_names
        return self.actions.build_series(
            select_actions(self.scorer.predict_scores(features), self.allocation, index), index
        )

    def __repr__(self) -> str:
        return f"LearnedPolicy(columns={self.columns}, actions={self.actions.values})"
