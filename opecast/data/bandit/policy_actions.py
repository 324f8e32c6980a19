"""The actions among which a policy is learned: the candidates, a budget's control, and the user's own spelling."""

import re
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from opecast.data.bandit.log import BanditLog
from opecast.data.bandit.models import build_model_context
from opecast.data.bandit.targets import build_deterministic_target
from opecast.data.tables import Table, normalize_label
from opecast.data.tables.header import quote_value
from opecast.data.tables.labels import match_labels
from opecast.utilities.errors import InputError

MIN_ACTION_ROWS = 10
MAX_CANDIDATES, MAX_CANDIDATE_CELLS = 100, 20_000_000
# The most frequent action is taken for the control only if it has this many times the rows of the next.
MIN_CONTROL_RATIO = 1.5
# The logger is within a budget if it exceeds it by no more than this factor.
MAX_BUDGET_RATIO = 1.05
_CONTROL_LABEL = re.compile(
    r"0|c|ctl|ctrl|control|none|nothing|placebo|sham|off|hold.?out|baseline|default|untreated|unexposed|status.quo"
    r"|(no|not|non|do.?n.?t|do.no\w+|without|control|usual|standard)([\W_].*)?"
)


class ActionValues(NamedTuple):
    """Actions as plain values with the name of their dtype. `categories` are those of a categorical column."""

    values: list[Any]
    dtype: str
    categories: list[Any] | None = None
    is_ordered: bool = False

    def build_series(self, indices: np.ndarray, index: pd.Index) -> pd.Series:
        dtype = (
            self.dtype if self.categories is None else pd.CategoricalDtype(self.categories, self.is_ordered)
        )
        return pd.Series(self.values, dtype=dtype).take(indices).set_axis(index)


def read_action_values(table: Table, column: str, log: BanditLog, candidates: np.ndarray) -> ActionValues:
    """Return the most frequent spelling of each of the action codes `candidates`."""

    def convert_values(values: Any) -> list[Any]:
        plain = (value.item() if isinstance(value, np.generic) else value for value in values)
        return [value if isinstance(value, int | float) else str(value) for value in plain]

    cells = build_model_context(table, [column]).iloc[:, 0]
    values = convert_values(cells[log.actions == code].value_counts().index[0] for code in candidates)
    if isinstance(cells.dtype, pd.CategoricalDtype):
        return ActionValues(
            values, "category", convert_values(cells.dtype.categories), bool(cells.dtype.ordered)
        )
    return ActionValues(values, str(cells.dtype))


def select_candidates(log: BanditLog) -> np.ndarray:
    """Return the codes of the most frequent actions. The choice ignores the rewards' values."""
    counts = np.bincount(log.actions, log.observed, len(log.labels or ()))
    limit = int(np.clip(MAX_CANDIDATE_CELLS // len(log), 10, MAX_CANDIDATES))
    codes = np.argsort(-counts, kind="stable")[: min(limit, np.count_nonzero(counts >= MIN_ACTION_ROWS))]
    if len(codes) < 2:
        raise InputError(
            f"{log.name} has {len(codes) or 'no'} action with at least {MIN_ACTION_ROWS} known rewards. Learning a "
            "policy needs two such actions to compare."
        )
    return np.sort(codes)


def describe_omitted_actions(log: BanditLog, candidates: np.ndarray) -> list[str]:
    if not (count := np.count_nonzero(log.action_counts) - len(candidates)):
        return []
    return [
        f"The policy chooses among the {len(candidates)} most frequent actions, and never the other {count:,}."
    ]


def select_control(log: BanditLog, candidates: np.ndarray, control: Any) -> int:
    """Return the index among `candidates` of the action that a budget does not count."""
    labels = [(log.labels or ())[code] for code in candidates]
    listed = ", ".join(map(quote_value, labels[:10]))
    if control is not None:
        if (index := match_labels(labels, [control])[0]) < 0:
            raise InputError(
                f"control is {quote_value(control)}, which is not among the actions with at least "
                f"{MIN_ACTION_ROWS} known rewards ({listed})."
            )
        return int(index)
    baseline, counts = log.targets.get(log.objective.baseline or ""), log.action_counts[candidates]
    for is_control in (
        [baseline is not None and (baseline.actions == code).all() for code in candidates],
        [_CONTROL_LABEL.fullmatch(normalize_label(label)) for label in labels],
        [not log.objective.costs.get(label) for label in labels],
        counts * MIN_CONTROL_RATIO > counts.max(),
    ):
        if len(indices := np.flatnonzero(list(map(bool, is_control)))) == 1:
            return int(indices[0])
    raise InputError(
        f"budget needs to know which of the actions ({listed}) means no treatment. Name it with --control ACTION "
        "(control= in Python)."
    )


def add_control_baseline(log: BanditLog, control: int, budget: float) -> BanditLog:
    """Make always taking the action code `control` the baseline, if keeping the logger would exceed the budget."""
    treated_fraction = np.average(log.actions != control, weights=log.sample_weights)
    if log.objective.baseline is not None or treated_fraction <= MAX_BUDGET_RATIO * budget:
        return log
    name = f"always {(log.labels or ())[control]}"
    target = build_deterministic_target(np.full(len(log), control), log.actions)
    return replace(
        log, targets={**log.targets, name: target}, objective=replace(log.objective, baseline=name)
    )
