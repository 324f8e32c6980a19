"""Finding where episodes end, from the log's flags checked against its states."""

from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from opecast.data.sequential.continuity import ContinuityTests, count_ages
from opecast.data.sequential.ordering import chain_transitions, hash_rows
from opecast.utilities.errors import InputError

# A log with fewer unflagged ends than this is too small to be refused as unordered.
MIN_BREAK_COUNT = 20
_ORDER_HINT = (
    "so the horizon and the start states are unknown. Sort the rows by episode and step, or pass a list of "
    "episodes. If every row is a start state, set 'timeouts' on all rows and give the horizon"
)


@dataclass
class Boundaries:
    """The log's steps, which `resolve` reorders, drops and flags. `rows` holds their original indices."""

    observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    next_observations: np.ndarray | None
    has_next: np.ndarray
    terminals: np.ndarray
    ends: np.ndarray
    rows: np.ndarray
    notes: list[str] = field(default_factory=list)

    def resolve(self, time_limit: int | None, explicit_episodes: bool) -> None:
        """`time_limit` is the task's, if it is known. `explicit_episodes` means that no end lacks a flag."""
        self._compare_next_rows()
        breaks, reordered = self._find_breaks(), False
        if self.next_observations is not None and breaks.any():
            order = chain_transitions(self.observations, self.next_observations, self.ends, breaks)
            if order is not None:
                self._select_rows(order)
                self.notes.append(
                    "The rows were out of order, and were chained again by their next_observations."
                )
                breaks, reordered = self._find_breaks(), True
        has_timeouts = bool((self.ends & ~self.terminals)[:-1].any())
        self.ends = self.ends | breaks
        self.ends[-1] = True
        break_rows = self.rows[breaks]
        self._drop_rows_after_terminals()
        if len(break_rows):
            self._check_breaks(np.isin(self.rows, break_rows), reordered, has_timeouts)
        # Next observations that were shifted from the observations are no evidence of where episodes end.
        are_shifted = self.next_observations is None or (self._is_next_row_equal | ~self.has_next)[:-1].all()
        if self.next_observations is None and time_limit and not has_timeouts:
            self._add_ends(_place_timeouts(self.observations, self.ends, time_limit), time_limit)
        elif are_shifted and not explicit_episodes:
            self._find_unflagged_ends()
        if self.next_observations is None:
            self.has_next = ~self.ends
        else:
            self._discard_reset_observations(reordered)

    def _select_rows(self, rows: np.ndarray) -> None:
        for name, values in vars(self).items():
            if isinstance(values, np.ndarray):
                setattr(self, name, values[rows])
        self._compare_next_rows()

    def _create_tests(self) -> ContinuityTests:
        return ContinuityTests(self.observations, self.actions, self.ends)

    def _compare_next_rows(self) -> None:
        self._is_next_row_equal = np.ones(len(self.rows), bool)
        if self.next_observations is not None:
            is_equal = np.isclose(self.next_observations[:-1], self.observations[1:], rtol=1e-5, atol=1e-6)
            self._is_next_row_equal[:-1] = is_equal.all(1)

    def _find_breaks(self) -> np.ndarray:
        return ~self._is_next_row_equal & ~self.ends

    def _check_breaks(self, breaks: np.ndarray, reordered: bool, has_timeouts: bool) -> None:
        """Accept unflagged breaks as ends of episodes, unless they show that the log consists of fragments."""
        count, lengths = int(breaks.sum()), count_ages(self.ends)[breaks]
        message = (
            f"{count:,} of {len(breaks):,} rows, the next row does not continue from 'next_observations'"
        )
        if count >= MIN_BREAK_COUNT and not (lengths.max() > 1 and (lengths == lengths.max()).mean() >= 0.5):
            share = count / self.ends.sum()
            if (
                count > (~self.ends).sum() / 2
                or (reordered and share > 0.2)
                or (has_timeouts and share > 0.5)
            ):
                raise InputError(
                    f"at {message} and no flag ends the episode: rows are shuffled or missing, {_ORDER_HINT}"
                )
        if count:
            self.notes.append(
                f"At {message}, though no flag ends the episode. A new episode was started at each."
            )

    def _drop_rows_after_terminals(self) -> None:
        """Where `terminals` stays set and the task is not reset, as in antmaze, keep the steps up to the first."""
        rows = np.flatnonzero((self.terminals & self._is_next_row_equal & self.has_next)[:-1])
        repeated_rows = rows[self.terminals[rows + 1]]
        # A few repeats are ordinary: an episode that starts beside the goal has one step.
        if len(repeated_rows) <= 0.4 * self.terminals.sum():
            return
        tests, start_rows = (
            self._create_tests(),
            np.flatnonzero(np.append(True, (self.ends & ~self.terminals)[:-1])),
        )
        if not tests.are_continued(repeated_rows, start_rows):
            return
        resets = self.ends.copy()
        resets[rows] = ~tests.is_continued(rows, start_rows)
        earlier_terminals = np.cumsum(self.terminals) - self.terminals
        first_rows = np.arange(len(resets)) - count_ages(resets) + 1
        is_kept = earlier_terminals == earlier_terminals[first_rows]
        self.notes.append(
            f"{(~is_kept).sum():,} rows follow a terminal with no reset in between, and were dropped."
        )
        self._select_rows(is_kept)

    def _find_unflagged_ends(self) -> None:
        if not (tests := self._create_tests()).is_applicable:
            return
        ages = count_ages(self.ends)
        timeout_lengths = ages[:-1][(self.ends & ~self.terminals)[:-1]]
        is_irregular = len(timeout_lengths) >= 8 and timeout_lengths.std() > 0.7 * timeout_lengths.mean()
        if is_irregular and tests.are_rows_unrelated(self.rewards):
            raise InputError(
                "no row's state depends on the row before it, and the timeouts fall at random: rows are shuffled "
                f"or interleaved, {_ORDER_HINT}"
            )
        time_limit = _infer_time_limit(timeout_lengths)
        if time_limit:
            self._add_ends(tests.find_missing_timeouts(time_limit, self.terminals), time_limit)
        elif not len(timeout_lengths) and len(rows := tests.find_periodic_resets()):
            self._add_ends(rows, time_limit := int(ages[rows].min()))
        rows, end_rows = self._create_tests().find_isolated_resets(), np.flatnonzero(self.ends)
        # A jump inside an episode that runs exactly to the time limit is part of the dynamics.
        if not (count_ages(self.ends)[end_rows[np.searchsorted(end_rows, rows)]] == time_limit).any():
            self._add_ends(rows)

    def _add_ends(self, rows: np.ndarray, time_limit: int | None = None) -> None:
        if len(rows):
            self.ends[rows] = True
            self.has_next[rows] = False
            cause = (
                f"the time limit of {time_limit:,} steps is reached" if time_limit else "the state is reset"
            )
            self.notes.append(
                f"At {len(rows):,} rows, first at row {self.rows[rows[0]]}, {cause} though no flag ends the "
                "episode. A new episode was started after each."
            )

    def _discard_reset_observations(self, reordered: bool) -> None:
        """Where the next observation of an episode's last row is the next start state, mark it as unknown."""
        assert self.next_observations is not None
        is_start = self._is_next_row_equal
        start_rows = np.flatnonzero(np.roll(self.ends, 1))
        if reordered:
            is_start = np.isin(hash_rows(self.next_observations), hash_rows(self.observations[start_rows]))
        for is_end in (self.terminals, self.ends & ~self.terminals):
            rows = np.flatnonzero((is_end & self.has_next)[:-1])
            if (
                len(rows)
                and is_start[rows].mean() > 0.9
                and not self._create_tests().are_continued(rows, start_rows)
            ):
                self.has_next = self.has_next & ~is_end


def _infer_time_limit(lengths: np.ndarray) -> int:
    """Return the shortest frequent length that divides the most frequent one, or 0 if there is none.

    >>> _infer_time_limit(np.array([20, 40, 40, 20, 40, 7]))
    20
    """
    values, counts = np.unique(lengths, return_counts=True)
    if counts.max(initial=0) < len(lengths) / 4 or not len(lengths):
        return 0
    is_candidate = (
        (counts >= max(2, len(lengths) / 20)) & (values[counts.argmax()] % values == 0) & (values > 1)
    )
    return int(values[is_candidate][0]) if is_candidate.any() else 0


def _place_timeouts(observations: np.ndarray, ends: np.ndarray, time_limit: int) -> np.ndarray:
    """Return the rows at every `time_limit` steps after an end.

    A file need not begin at a reset, so the first timeouts take the phase at which the state jumps furthest.
    """
    is_timeout, end_rows = np.zeros_like(ends), np.flatnonzero(ends)
    for start, stop in pairwise(end_rows):
        is_timeout[start + time_limit : stop : time_limit] = True
    if end_rows[0] >= time_limit:
        states = observations[: end_rows[0] + 1]
        jumps = np.square(np.diff(states, axis=0) / (states.std(0) + 1e-6)).sum(1)
        phases = np.arange(len(jumps)) % time_limit
        phase = np.argmax(np.bincount(phases, jumps) / np.bincount(phases))
        is_timeout[phase : end_rows[0] : time_limit] = True
    return np.flatnonzero(is_timeout)
