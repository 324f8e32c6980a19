"""A small additive basis of the context, for the auxiliary regressions on missing rewards and on confounding."""

import numpy as np
import pandas as pd

from opecast.data.bandit.log import BanditLog
from opecast.estimation.bandit.checks.dependence import encode_column

MAX_ACTION_GROUPS = 10
MAX_COLUMNS = 60
MAX_SCREENING_ROWS = 10_000


def expand_column(cells: pd.Series) -> np.ndarray:
    """Return standardised (rows, terms): a category's commonest levels, or a number with its rank and squared rank."""
    terms = encode_column(cells)
    if cells.dtype != "category" and cells.nunique() > 2:
        values = ((cells - cells.mean()) / cells.std()).fillna(0).clip(-5, 5)
        terms = np.vstack([terms, terms[:1] ** 2, values])
    terms = terms - terms.mean(1, keepdims=True)
    return (terms / np.maximum(terms.std(1, keepdims=True), 1e-12)).T.astype(np.float32)


def select_columns(features: pd.DataFrame, outcome: np.ndarray) -> list[str]:
    """Return all the columns or, of more than `MAX_COLUMNS`, those that correlate most with `outcome`."""
    if features.shape[1] <= MAX_COLUMNS:
        return list(features)
    rows = slice(None, None, len(outcome) // MAX_SCREENING_ROWS + 1)
    strengths = {
        str(column): np.abs(outcome[rows] @ expand_column(cells.iloc[rows])).max(initial=0)
        for column, cells in features.items()
    }
    return sorted(strengths, key=lambda column: -strengths[column])[:MAX_COLUMNS]


def group_actions(log: BanditLog) -> np.ndarray:
    """Return each row's group: one for each common action and one for the rest, or quartiles of a quantity."""
    if log.labels is None:
        return np.searchsorted(np.quantile(log.actions, [0.25, 0.5, 0.75]), log.actions)
    ranks = np.argsort(np.argsort(-log.action_counts, kind="stable"))
    return np.minimum(ranks, MAX_ACTION_GROUPS - 1)[log.actions]
