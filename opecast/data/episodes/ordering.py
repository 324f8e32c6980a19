"""Sorting a table's rows by episode and step. What cannot be sorted with certainty is refused by episode."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from opecast.data.bandit.auxiliary import read_auxiliary, read_times
from opecast.data.tables import Table
from opecast.data.tables.header import normalize_name, quote_value
from opecast.utilities.errors import InputError

# Steps lie on a grid if at least this share of them follow their predecessor directly.
MIN_GRID_SHARE = 0.5
# Episodes have a common first step if at least this share of them start there.
MIN_COMMON_START_SHARE = 0.7
_STEP_NAME = re.compile(
    r"(^|[^a-z])(t|(time)?step|stage|visit|round|turn|period|time(stamp)?|date|hour|day|week|month|bloc)($|[^a-z])"
)


class Ordering(NamedTuple):
    """`rows` index the table in sorted order, and `steps` count from 0. `names` has each episode's id.

    `times` are the sorted rows' values in the time or step column, as numbers.
    """

    rows: np.ndarray
    steps: np.ndarray
    names: pd.Index
    times: np.ndarray | None
    notes: list[str]


def find_step_column(columns: Mapping[str, pd.Series], ids: np.ndarray) -> str | None:
    """Return the first column that has the name of a step or holds dates, and rarely repeats within `ids`."""
    for column, cells in columns.items():
        is_candidate = cells.dtype.kind == "M" or (
            cells.dtype.kind in "iuf" and _STEP_NAME.search(normalize_name(column)) and not (cells % 1).any()
        )
        if is_candidate and cells.notna().all():
            pairs = pd.DataFrame({"id": ids, "step": cells.to_numpy()})
            if pairs.duplicated().sum() <= 0.02 * pairs["id"].duplicated().sum():
                return column
    return None


def order_rows(table: Table, episode: str, step: str | None, time: str | None) -> Ordering:
    """Order by `step`, else by `time`, else by a detected step column, else as the table does."""
    labels = table.labels(episode, exact=True)
    ids, names, files = labels.codes.astype(np.int64), pd.Index(labels.categories), _get_file_codes(table)
    notes = []
    column = step or time
    if column is None:
        candidates = [name for name in table.columns if name != episode and _may_be_step(table, name)]
        column = find_step_column(
            dict(read_auxiliary(table, candidates).items()), ids * (files.max() + 1) + files
        )
        notes += [
            f"Each episode's rows were ordered by {quote_value(column)}. --step overrides that."
        ] * bool(column)
    if column is None:
        return _keep_table_order(table, episode, ids, names, files)

    values = _read_step_values(table, column)
    ranks = np.unique(values, return_inverse=True)[1]
    keys = pd.DataFrame({"id": ids, "rank": ranks, "file": files})
    is_copy = keys.duplicated(["id", "rank"]).to_numpy(copy=True)
    if is_copy.any():
        is_copy &= table.frame.astype(str).duplicated().to_numpy()
        notes += [f"{is_copy.sum():,} rows repeat another row exactly, and were dropped."] * bool(
            is_copy.any()
        )
    keys = keys[~is_copy]
    if (reused := _find_reused_ids(keys)).size:
        notes.append(
            f"The steps of {reused.size:,} episode ids start again in another file, so those are separate episodes."
        )
    separate = keys["id"] * (files.max() + 1) + keys["file"] * keys["id"].isin(reused)
    rows = keys.index.to_numpy()[np.lexsort([keys["rank"], separate])]
    steps = _count_steps(separate[rows].to_numpy())
    is_regular = column != time or step is not None
    for is_faulty, cause in _find_step_faults(steps, ranks[rows], values[rows], is_regular):
        if is_faulty.any():
            raise build_episode_error(table, episode, rows[is_faulty], f"in {quote_value(column)}, {cause}")
    times = read_times(table, time) if step and time else values
    return Ordering(rows, steps, names[ids[rows[steps == 0]]], times[rows].astype(float), notes)


def build_episode_error(table: Table, episode: str, rows: np.ndarray, cause: str) -> InputError:
    """Build an error that names the first of `rows` and its episode, and counts the other episodes."""
    ids = table.labels(episode, exact=True)[rows]
    others = f" and {count - 1:,} more" if (count := len(ids.unique())) > 1 else ""
    return InputError(
        f"{table.name}, episode {quote_value(ids[0])} (row {table.frame.index[rows[0]]}){others}: {cause}."
    )


def _may_be_step(table: Table, column: str) -> bool:
    return bool(_STEP_NAME.search(normalize_name(column))) or table.has_dates(column)


def _read_step_values(table: Table, column: str) -> np.ndarray:
    """Return numbers or dates. Labels that differ only in a number, such as "week 3", are read as that number."""
    texts = table.frame[column].head(100).astype(str)
    if (
        texts.str.fullmatch(r"[^\W\d]\D*\d+").all()
        and texts.str.replace(r"\d+", "", regex=True).nunique() == 1
    ):
        labels = table.labels(column)
        numbers = pd.to_numeric(labels.categories.str.replace(r"\D", "", regex=True))
        if not numbers.hasnans:
            return numbers.to_numpy(float)[labels.codes]
    return read_times(table, column)


def _get_file_codes(table: Table) -> np.ndarray:
    """The rows of a table from several files or sheets are named "<row> of <file>"."""
    index = table.frame.index
    if table.user_labels is not None or index.dtype.kind in "iu":
        return np.zeros(len(index), np.int64)
    return pd.factorize(index.str.replace(r"^\d+ of ", "", regex=True))[0]


def _find_reused_ids(keys: pd.DataFrame) -> np.ndarray:
    """Return the ids that have the same first step in each of several files."""
    starts = keys.groupby(["id", "file"])["rank"].min().groupby("id").agg(["size", "nunique"])
    return starts.index[(starts["size"] > 1) & (starts["nunique"] == 1)].to_numpy()


def _count_steps(ids: np.ndarray) -> np.ndarray:
    """Return each row's index within its run of equal `ids`."""
    indices = np.arange(len(ids))
    return indices - np.maximum.accumulate(indices * np.append(True, ids[1:] != ids[:-1]))


def _keep_table_order(
    table: Table, episode: str, ids: np.ndarray, names: pd.Index, files: np.ndarray
) -> Ordering:
    starts = np.flatnonzero(_count_steps(ids * (files.max() + 1) + files) == 0)
    if (is_resumed := pd.Index(ids[starts]).duplicated()).any():
        cause = "its rows are in several files" if files.any() else "its rows are not adjacent"
        raise build_episode_error(
            table,
            episode,
            starts[is_resumed],
            f"{cause}, so their order is unknown. Name a column with --step",
        )
    rows = np.argsort(ids, kind="stable")
    return Ordering(rows, _count_steps(ids[rows]), names, None, [])


def _find_step_faults(
    steps: np.ndarray, ranks: np.ndarray, values: np.ndarray, is_regular: bool
) -> Iterator[tuple[np.ndarray, str]]:
    """Yield masks of the sorted rows, each with its fault."""
    is_later = steps > 0
    yield (
        is_later & (np.diff(ranks, prepend=0) == 0),
        "two different rows have the same step. Keep one, or give each episode an id of its own",
    )
    if not is_regular or not is_later.any():
        return
    intervals = np.diff(values.astype(float), prepend=0)
    # The tolerance allows for months of different lengths.
    relative = intervals / np.quantile(intervals[is_later], 0.25)
    advice = (
        "Add the rows, or remove the episode. If the steps are irregular times, use --time instead of --step"
    )
    if np.mean(np.abs(relative[is_later] - 1) < 0.15) >= MIN_GRID_SHARE:
        # A value that no episode has, such as a weekend, is not a step.
        is_gap = (relative > 1.5) & (np.diff(ranks, prepend=0) > 1)
        yield is_later & is_gap, f"the step before this row is missing. {advice}"
    first = np.bincount(ranks[~is_later]).argmax()
    if values.dtype.kind != "M" and np.mean(ranks[~is_later] == first) >= MIN_COMMON_START_SHARE:
        start = values[ranks == first][0]
        yield ~is_later & (ranks > first), f"the first step, {start:g}, is missing. {advice}"
