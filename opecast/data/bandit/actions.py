"""Reading a log's actions, their propensities and their features."""

from dataclasses import replace

import numpy as np
import pandas as pd

from opecast.data.bandit.column_checks import (
    check_merged_spellings,
    find_complemented_action,
)
from opecast.data.bandit.columns import Columns, list_target_columns
from opecast.data.bandit.log import (
    MAX_ACTIONS,
    check_propensities,
)
from opecast.data.bandit.targets import ActionSet
from opecast.data.tables import ReadOptions, Table, read_table
from opecast.data.tables.header import quote_value
from opecast.data.tables.inference import infer_dtype
from opecast.data.tables.labels import TEXT, match_labels
from opecast.utilities.errors import InputError


def get_read_options(columns: Columns) -> ReadOptions:
    labels = [] if columns.continuous else [columns.action, *list_target_columns(columns.targets)]
    labels += [*columns.categorical, *columns.cluster_columns]
    return ReadOptions(columns.decimal, columns.date_order, columns.encoding, columns.sheet, labels)


def read_actions(
    table: Table, columns: Columns, rewards: np.ndarray, exact: bool
) -> tuple[np.ndarray, ActionSet | None]:
    if columns.continuous:
        return table.numbers(columns.action), None
    labels = table.labels(columns.action, exact=exact)
    codes, count = labels.codes.astype(np.int64), len(labels.categories)
    if count > MAX_ACTIONS or count > max(15, 0.9 * len(table)):
        raise InputError(
            f"{table.name}, column {quote_value(columns.action)}: {count:,} different actions in {len(table):,} rows. "
            f"Discrete actions must repeat, and the limit is {MAX_ACTIONS:,}. For a quantity, add --continuous."
        )
    check_merged_spellings(table, columns.action, codes, rewards)
    actions = ActionSet(labels.categories)
    cells = table.frame[table.resolve(columns.action)]
    if table.is_typed and infer_dtype(cells.iloc[:100]).dtype == TEXT:
        actions.class_order = sorted(actions.labels)
    # scikit-learn sorts the classes, whereas pandas and LightGBM keep the order of the categories.
    if cells.dtype == "category" and not cells.cat.categories.is_monotonic_increasing:
        actions.class_order = ()
    return codes, actions


def read_propensities(
    table: Table, columns: Columns, actions: np.ndarray, action_set: ActionSet | None
) -> np.ndarray | None:
    given = columns.propensity
    if given is None:
        return None
    if np.ndim(given):
        raise InputError("propensity must be a column's name or one number.")
    if isinstance(given, str):
        values, location = table.numbers(given), f"{table.name}, column {quote_value(given)}"
        check_propensities(values, columns.continuous, given, table.build_row_error)
    else:
        values, location = np.full(len(table), float(given)), f"The propensity {given:g}"
        check_propensities(
            values, columns.continuous, "", lambda _, __, cause: InputError(f"The propensity {cause}.")
        )
    # Sampling can depend on the action, so that weighted rows need not follow the propensities.
    if action_set and not columns.weights and (code := find_complemented_action(values, actions)) is not None:
        raise InputError(
            f"{location} looks like the probability of {quote_value(action_set.labels[1 - code])} on every row. The "
            f"propensity is the probability of the logged action: give 1 minus it where the action is "
            f"{quote_value(action_set.labels[code])}."
        )
    return values


def read_action_features(columns: Columns, actions: ActionSet | None) -> pd.DataFrame | None:
    if columns.action_features is None:
        return None
    if actions is None:
        raise InputError("Action features describe discrete actions, and these actions are continuous.")
    table = read_table(
        columns.action_features, [columns.action], options=replace(get_read_options(columns), sheet=None)
    )
    labels = table.labels(columns.action, exact=actions.has_similar_labels)
    if (repeated := pd.Index(labels.codes).duplicated()).any():
        raise table.build_row_error(columns.action, repeated, "the action is listed twice")
    rows = match_labels(labels, actions.labels)
    if (rows < 0).any():
        missing = quote_value(actions.labels[int(rows.argmin())])
        raise InputError(
            f"{table.name}, column {quote_value(columns.action)}: the action {missing} has no row."
        )
    return table.features(table.match(["*"], exclude=[columns.action])).iloc[rows].reset_index(drop=True)
