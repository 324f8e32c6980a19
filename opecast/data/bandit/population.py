"""The population that a log's rows stand for: their sampling weights, and its segments."""

from itertools import pairwise

import numpy as np
import pandas as pd

from opecast.data.bandit.columns import Columns
from opecast.data.bandit.log import MIN_ROWS
from opecast.data.tables import Table
from opecast.data.tables.header import quote_value
from opecast.data.tables.labels import to_labels
from opecast.utilities.errors import InputError

MAX_SEGMENTS = 100
# A quantity or date with more distinct values than this is split at its quartiles.
MAX_NUMERIC_LEVELS = 12
MISSING_SEGMENT = "(missing)"


def read_sample_weights(table: Table, columns: Columns) -> np.ndarray | None:
    """Return the column `weights`, scaled to a mean of 1."""
    if columns.weights is None:
        return None
    if table.resolve(columns.weights) in table.match([columns.action, columns.reward]):
        raise InputError(
            f"weights is {quote_value(columns.weights)}, which is already the action or the reward."
        )
    weights = table.numbers(columns.weights)
    if (negative := weights < 0).any():
        raise table.build_row_error(
            columns.weights, negative, f"the weight {weights[negative][0]:g} is negative"
        )
    if (count := np.count_nonzero(weights)) < MIN_ROWS:
        raise InputError(
            f"{table.name}, column {quote_value(columns.weights)}: {count} rows have a weight above 0. "
            f"At least {MIN_ROWS} are needed."
        )
    return weights / weights.mean()


def read_segments(table: Table, columns: Columns) -> pd.Series | None:
    """Return each row's segment by the column `by`, as a categorical that is named after the column."""
    if columns.by is None:
        return None
    column = table.resolve(columns.by)
    if column in table.match([columns.action, columns.reward]):
        raise InputError(f"by must be known before the decision, and column {quote_value(column)} is not.")
    features = table.features([column], table.match(columns.categorical))
    if column not in features:
        raise InputError(
            f"by is {quote_value(column)}, which holds vectors; give a column of labels or numbers."
        )
    cells = features[column]
    if cells.dtype == "category":
        segments = cells.array
    elif cells.nunique() <= MAX_NUMERIC_LEVELS:
        segments = to_labels(table.frame[column])
    else:
        segments = _split_at_quartiles(cells, table.has_dates(column))
    if len(segments.categories) > MAX_SEGMENTS:
        raise InputError(
            f"by is {quote_value(column)}, which has {len(segments.categories):,} different values; the limit is "
            f"{MAX_SEGMENTS}."
        )
    if segments.isna().any():
        segments = segments.set_categories(segments.categories.union([MISSING_SEGMENT], sort=False))
        segments = segments.fillna(MISSING_SEGMENT)
    return pd.Series(segments, name=column)


def _split_at_quartiles(values: pd.Series, is_date: bool) -> pd.Categorical:
    edges = np.unique(values.quantile([0.25, 0.5, 0.75], interpolation="lower"))
    if is_date:
        edges = np.unique(np.floor(edges))
        values, texts = np.floor(values), [str(np.datetime64(int(edge), "D")) for edge in edges]
    else:
        digits = next(
            count for count in range(4, 18) if len({f"{edge:.{count}g}" for edge in edges}) == len(edges)
        )
        edges = np.array([float(f"{edge:.{digits}g}") if edge % 1 else edge for edge in edges])
        texts = [np.format_float_positional(edge, trim="-") for edge in edges]
    labels = [
        f"up to {texts[0]}",
        *(f"over {low}, up to {high}" for low, high in pairwise(texts)),
        f"over {texts[-1]}",
    ]
    return pd.cut(values.to_numpy(), [-np.inf, *edges, np.inf], labels=labels).remove_unused_categories()
