"""How episodes end: marks of terminal and cut-off rows, and rewards that are given only at the last step."""

import re
from typing import NamedTuple

import numpy as np

from opecast.data.episodes.ordering import MIN_COMMON_START_SHARE, Ordering, build_episode_error
from opecast.data.tables import Table
from opecast.data.tables.header import normalize_name, quote_value

_TERMINAL_NAME = re.compile(r"(is_)?(done|terminal|terminated|ended)s?")
_CUT_OFF_NAME = re.compile(r"(is_)?(truncated|timeout|censored|cut_?off)s?")
MIN_EVIDENCE_EPISODES = 20
# If at least this share of the episodes stops where the log does, they did not end there by chance.
MIN_TIME_LIMIT_SHARE = 0.05


class Endings(NamedTuple):
    """Arrays in the order of `Ordering.rows`.

    Attributes:
        is_known: False for a last row whose reward is still unknown. Its episode is cut off before that row.
        is_marked: Whether the table tells terminal rows from cut-off ones.
        columns: The columns that mark the ends.
    """

    rewards: np.ndarray
    is_known: np.ndarray
    is_terminal: np.ndarray
    is_marked: bool
    columns: list[str]
    notes: list[str]


def read_endings(
    table: Table, ordering: Ordering, episode: str, reward: str, rewards: np.ndarray, terminal: str | None
) -> Endings:
    """`rewards` has NaN for empty cells, and is in the table's order."""
    rows, steps = ordering.rows, ordering.steps
    rewards, is_last = rewards[rows], np.append(steps[1:] == 0, True)
    marks = _find_marks(table, ordering, is_last, exclude=reward)
    if terminal:
        marks = {terminal: _read_flags(table, terminal)[rows]}
        if (is_early := marks[terminal] & ~is_last).any():
            cause = f"{quote_value(terminal)} marks its end, but later rows follow"
            raise build_episode_error(table, episode, rows[is_early], cause)
    is_terminal = np.logical_and.reduce([is_last, *marks.values()])
    notes = [
        f"Column {quote_value(name)} tells ended episodes from cut-off ones."
        for name in marks
        if not terminal
    ]

    is_open = np.zeros(len(rows), bool) if marks else _find_open_episodes(ordering, is_last, rewards)
    if is_open.any():
        notes.append(
            f"{is_open.sum():,} episodes were still running when the log stops, so they count as cut off."
        )

    is_empty = np.isnan(rewards)
    is_paid_last = not np.nan_to_num(rewards[~is_last]).any() and is_empty[~is_last].any()
    if (is_missing := is_empty & ~is_last & (not is_paid_last)).any():
        cause = f"{quote_value(reward)} is missing. Give 0 for a step without a reward"
        raise build_episode_error(table, episode, rows[is_missing], cause)
    is_pending = is_empty & is_last
    if is_pending.any():
        notes.append(
            f"{is_pending.sum():,} episodes have no reward in their last row, so they count as cut off."
        )
    # Where only the end pays, an earlier cut-off row has a known reward of 0.
    is_known = ~is_pending | (is_paid_last & (steps < steps.max()) & ~(is_terminal & bool(marks)))
    _check_repeated_outcome(table, ordering, episode, reward, rewards)
    is_marked = bool(marks) or bool((is_pending | is_open).any())
    return Endings(
        np.nan_to_num(rewards), is_known, is_terminal & ~is_pending & ~is_open, is_marked, list(marks), notes
    )


def _find_open_episodes(ordering: Ordering, is_last: np.ndarray, rewards: np.ndarray) -> np.ndarray:
    """Return the last rows whose next step would fall after the log's end, if episodes start at different times."""
    times, is_first = ordering.times, ordering.steps == 0
    if (
        times is None
        or is_first.all()
        or np.mean(times[is_first] == np.median(times[is_first])) >= MIN_COMMON_START_SHARE
    ):
        return np.zeros_like(is_last)
    is_open = is_last & (times + np.median(np.diff(times, prepend=0)[~is_first]) > times.max())
    # Where only the end pays, a reward shows that the episode ended.
    is_open &= np.nan_to_num(rewards[~is_last]).any() | (np.nan_to_num(rewards) == 0)
    is_open &= ordering.steps < ordering.steps.max()
    return is_open & (is_open.sum() >= MIN_TIME_LIMIT_SHARE * is_first.sum())


def _read_flags(table: Table, column: str) -> np.ndarray:
    """Read 0/1, true/false or yes/no. An empty cell is false."""
    values = np.nan_to_num(table.numbers(column, allow_missing=True))
    if (is_other := (values != 0) & (values != 1)).any():
        raise table.build_row_error(
            column, is_other, "give 1 or true where the episode ended, else 0 or false"
        )
    return values == 1


def _find_marks(table: Table, ordering: Ordering, is_last: np.ndarray, exclude: str) -> dict[str, np.ndarray]:
    """Return the terminal rows according to each column with a usual name that is set only in last rows."""
    marks = {}
    for column in table.columns:
        is_cut_off = bool(_CUT_OFF_NAME.fullmatch(name := normalize_name(column)))
        if column != exclude and (is_cut_off or _TERMINAL_NAME.fullmatch(name)):
            flags = np.nan_to_num(table.parse_numbers(column).values)[ordering.rows] != 0
            if flags.any() and not flags[~is_last].any():
                marks[column] = flags != is_cut_off
    return marks


def _check_repeated_outcome(
    table: Table, ordering: Ordering, episode: str, reward: str, rewards: np.ndarray
) -> None:
    """Refuse a binary outcome that was copied to all of its episode's rows, since it would count once per step."""
    later = np.flatnonzero(ordering.steps > 0)
    later = later[~np.isnan(rewards[later])]
    values = np.unique(rewards[later])
    is_constant = np.array_equal(rewards[later], rewards[later - 1])
    if is_constant and len(values) == 2 and np.sum(ordering.steps == 1) >= MIN_EVIDENCE_EPISODES:
        cause = (
            f"{quote_value(reward)} is the same in every row of an episode, so it looks like a final outcome that "
            "would be counted at each step. Keep it in the last row, and leave the others 0 or empty"
        )
        raise build_episode_error(table, episode, ordering.rows[later[rewards[later] != 0]], cause)
