"""Reading a log's rewards, of which some may be missing."""

import numpy as np

from opecast.data.bandit.columns import Columns
from opecast.data.bandit.log import MIN_ROWS
from opecast.data.tables import Table
from opecast.data.tables.header import quote_value
from opecast.data.tables.labels import match_labels
from opecast.utilities.errors import InputError


def read_rewards(table: Table, columns: Columns, allow_missing: bool = False) -> np.ndarray:
    """Return the rewards as numbers, with NaN for the missing ones if those are allowed."""
    rewards = _read_numbers_or_labels(table, columns, allow_missing)
    missing = np.isnan(rewards)
    known = rewards[~missing]
    if missing.any() and len(known) < MIN_ROWS:
        cause = (
            f"the reward is missing, which leaves {len(known)} known rewards. At least {MIN_ROWS} are needed"
        )
        raise table.build_row_error(columns.reward, missing, cause)
    if missing.any() and not np.ptp(known) and known[0]:
        cause = f"the reward is missing, and every other reward is {known[0]:g}. If a blank means 0, write 0"
        raise table.build_row_error(columns.reward, missing, cause)
    return rewards


def _read_numbers_or_labels(table: Table, columns: Columns, allow_missing: bool) -> np.ndarray:
    try:
        if columns.success is None:
            return table.numbers(columns.reward, allow_missing)
    except InputError:
        is_text = table.parse_numbers(table.resolve(columns.reward)).unreadable.mean() > 0.1
        if not is_text or table.frame[table.resolve(columns.reward)].astype(str).nunique() > 10:
            raise
    labels = table.labels(columns.reward, allow_missing)
    if columns.success is None or (code := match_labels(labels.categories, [columns.success])[0]) < 0:
        raise InputError(
            f"{table.name}, column {quote_value(columns.reward)}: the rewards are the labels "
            f"{', '.join(map(quote_value, labels.categories[:10]))}. Name the good one with --success LABEL "
            "(success= in Python), or give numbers."
        )
    return np.where(labels.codes < 0, np.nan, labels.codes == code)


def fill_missing_rewards(rewards: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """Return finite rewards, and the mask of the observed ones or None if all are.

    A missing reward gets a placeholder, drawn from the known rewards of its group of actions, so that the rewards keep
    their range and type. Placeholders have a weight of 0 in every estimate.
    """
    observed = ~np.isnan(rewards)
    if observed.all():
        return rewards, None
    donors = np.flatnonzero(observed)[np.argsort(groups[observed], kind="stable")]
    starts, ends = (np.searchsorted(groups[donors], groups[~observed], side) for side in ("left", "right"))
    has_donors, filled = starts < ends, rewards.copy()
    draws = np.random.default_rng(0).integers(starts * has_donors, np.where(has_donors, ends, len(donors)))
    filled[~observed] = rewards[donors[draws]]
    return filled, observed
