"""Statistical tests of whether a row's successor continues its episode or is a reset.

A jump is the mean squared change of the state between two rows, in units of each coordinate's usual change.
Every test is conservative: where the states are uninformative, it leaves the log's flags as they are.
"""

from functools import cached_property

import numpy as np

MAX_COLUMNS, MAX_SAMPLE_ROWS, CHUNK_ROW_COUNT = 64, 20_000, 2**16
MIN_TRANSITION_COUNT = 20
MAX_TIME_LIMIT, MAX_PERIOD_SEARCH_ROWS = 10_000, 200_000


def count_ages(ends: np.ndarray) -> np.ndarray:
    """Return each row's step number in its episode, from 1.

    >>> count_ages(np.array([False, True, False, False])).tolist()
    [1, 2, 1, 2]
    """
    numbers = np.arange(1, len(ends) + 1)
    return numbers - np.append(0, np.maximum.accumulate(numbers * ends)[:-1])


def _thin_rows(rows: np.ndarray, count: int) -> np.ndarray:
    # A random subset, since a stride could coincide with the episode length.
    return (
        rows if len(rows) <= count else np.sort(np.random.default_rng(0).choice(rows, count, replace=False))
    )


class ContinuityTests:
    """`ends` marks the last row of each episode, as far as it is known."""

    def __init__(self, observations: np.ndarray, actions: np.ndarray, ends: np.ndarray) -> None:
        self._observations, self._actions, self._ends = observations, actions, ends
        self._inner_rows = np.flatnonzero(~ends)
        self._start_rows = np.flatnonzero(np.roll(ends, 1))
        self._sample_rows = _thin_rows(self._inner_rows, MAX_SAMPLE_ROWS)
        self._columns = _thin_rows(np.flatnonzero(np.ptp(observations, axis=0)), MAX_COLUMNS)
        self.is_applicable = len(self._inner_rows) >= MIN_TRANSITION_COUNT and len(self._columns) > 0

    def _get_states(self, rows: np.ndarray) -> np.ndarray:
        return self._observations[np.ix_(rows, self._columns)].astype(np.float64)

    @cached_property
    def _step_scale(self) -> np.ndarray:
        changes = np.abs(self._get_states(self._sample_rows + 1) - self._get_states(self._sample_rows))
        floor = 1e-3 * np.ptp(self._observations, axis=0)[self._columns].astype(np.float64)
        return np.maximum(np.maximum(np.quantile(changes, 0.75, axis=0), changes.mean(0)), floor)

    def _measure_jumps(self, rows: np.ndarray, successors: np.ndarray | None = None) -> np.ndarray:
        pairs = np.stack([rows, rows + 1 if successors is None else successors], 1)
        return np.concatenate([
            np.square((self._get_states(chunk[:, 1]) - self._get_states(chunk[:, 0])) / self._step_scale).mean(1)
            for chunk in np.array_split(pairs, 1 + len(rows) // CHUNK_ROW_COUNT)
        ])  # fmt: skip

    def _get_usual_jump(self, quantile: float) -> float:
        return float(np.quantile(self._measure_jumps(self._sample_rows), quantile))

    def _measure_reset_jumps(self, rows: np.ndarray, start_rows: np.ndarray) -> np.ndarray:
        """Return the jump that a reset would make from each row: the median over five random start states."""
        samples = np.random.default_rng(0).choice(start_rows, (5, len(rows)))
        return np.median([self._measure_jumps(rows, starts) for starts in samples], axis=0)

    def _resembles_start(self, rows: np.ndarray) -> np.ndarray:
        starts = self._get_states(_thin_rows(self._start_rows, MAX_SAMPLE_ROWS))
        z_scores = (self._get_states(rows) - starts.mean(0)) / (starts.std(0) + 0.01 * self._step_scale)
        return np.square(z_scores).mean(1) < 16

    def are_continued(self, rows: np.ndarray, start_rows: np.ndarray) -> bool:
        """Whether the state after nearly all `rows` changes as usual, and far less than a reset would change it."""
        if not self.is_applicable or len(rows) < 5:
            return False
        jumps = self._measure_jumps(rows)
        is_near = 10 * jumps < self._measure_reset_jumps(rows, start_rows)
        return bool(is_near.mean() >= 0.9 and np.median(jumps) <= 2 * self._get_usual_jump(0.9))

    def is_continued(self, rows: np.ndarray, start_rows: np.ndarray) -> np.ndarray:
        """Classify each row's jump as usual or as a reset, at the geometric mean of the two sizes."""
        reset_jumps = self._measure_reset_jumps(rows, start_rows)
        return self._measure_jumps(rows) <= np.sqrt(reset_jumps * self._get_usual_jump(0.9))

    def find_missing_timeouts(self, time_limit: int, terminals: np.ndarray) -> np.ndarray:
        """Return the rows at multiples of `time_limit` in longer episodes, if the states there fit a reset."""
        ages, end_rows = count_ages(self._ends), np.flatnonzero(self._ends)
        rows = np.flatnonzero((ages % time_limit == 0) & ~self._ends)
        last_rows = end_rows[np.searchsorted(end_rows, rows)]
        fits = (ages[last_rows] % time_limit == 0) | terminals[last_rows] | (last_rows == end_rows[-1])
        rows, last_rows = rows[fits], last_rows[fits]
        if not len(rows) or (is_start := self._resembles_start(rows + 1)).mean() < 0.8:
            return rows[:0]
        jumps = self._measure_jumps(rows)
        if np.median(jumps) > self._get_usual_jump(0.9):
            return rows[is_start]
        # With no visible jump, a rare exception to the time limit is still most likely a missing flag.
        is_rare = len(np.unique(last_rows)) <= 0.05 * len(end_rows)
        return rows[is_rare & is_start & (100 * jumps >= self._measure_reset_jumps(rows, self._start_rows))]

    def find_isolated_resets(self) -> np.ndarray:
        """Return the rows that jump to a start state, if only known resets and few other rows jump so far."""
        threshold = 25 * self._get_usual_jump(0.99)
        if len(self._start_rows) < 5 or np.median(self._measure_jumps(self._start_rows[1:] - 1)) <= threshold:
            return self._inner_rows[:0]
        rows = self._inner_rows[self._measure_jumps(self._inner_rows) > threshold]
        are_resets = len(rows) <= len(self._start_rows) / 2 and self._resembles_start(rows + 1).all()
        return rows if are_resets else rows[:0]

    def _compute_residuals(self, rows: np.ndarray, targets: np.ndarray, degree: int = 1) -> np.ndarray:
        """Return the residuals of a regression of `targets` on powers of the states and actions of `rows`."""
        action_columns = _thin_rows(np.arange(self._actions.shape[1]), MAX_COLUMNS)
        inputs = np.hstack([self._get_states(rows), self._actions[np.ix_(rows, action_columns)]])
        inputs = (inputs - inputs.mean(0)) / (inputs.std(0) + 1e-12)
        inputs = np.hstack([inputs**power for power in range(1, degree + 1)])
        inputs, targets = inputs - inputs.mean(0), targets - targets.mean(0)
        return targets - inputs @ np.linalg.lstsq(inputs.T @ inputs, inputs.T @ targets, rcond=1e-10)[0]

    def find_periodic_resets(self) -> np.ndarray:
        """Return the rows at an unflagged time limit: a period at which the whole state is drawn anew."""
        ages, rows = count_ages(self._ends), self._inner_rows[:MAX_PERIOD_SEARCH_ROWS]
        next_states = self._get_states(rows + 1)
        changes = next_states - self._get_states(rows)
        # A counter, such as the hour of the day, wraps around without a reset.
        median_change = np.median(changes, axis=0)
        is_counter = np.median(np.abs(changes - median_change), axis=0) < 1e-3 * np.abs(median_change)
        residuals = np.abs(self._compute_residuals(rows, changes))[:, ~is_counter]
        errors = np.square(residuals / (residuals.mean(0) + 1e-3 * self._step_scale[~is_counter])).sum(1)
        # Without resets, minus the log of an error's tail probability is exponential with mean 1.
        surprises = -np.log(1 - np.searchsorted(np.sort(errors), errors) / len(errors))
        sums, counts = np.bincount(ages[rows], surprises), np.bincount(ages[rows])
        best_evidence, best_period = 15.0, 0
        for period in range(2, min(len(counts), MAX_TIME_LIMIT + 1)):
            count = counts[period::period].sum()
            mean = sums[period::period].sum() / max(count, 1)
            # The log-likelihood ratio of an exponential with this mean against one with mean 1.
            if mean > 1.5 and (evidence := count * (mean - 1 - np.log(mean))) > best_evidence:
                best_evidence, best_period = evidence, period
        if not best_period:
            return rows[:0]
        at_limit = ages[rows] % best_period == 0
        deviations = np.abs(next_states[at_limit] - np.median(next_states[at_limit], axis=0))
        if (np.abs(changes[at_limit]).mean(0) < 0.8 * deviations.mean(0)).any():
            return rows[:0]  # a coordinate carries over, so the jump is part of the dynamics
        return np.flatnonzero((ages % best_period == 0) & ~self._ends)

    def are_rows_unrelated(self, rewards: np.ndarray) -> bool:
        """Whether a row's state and action predict its reward, but nothing of the next row's state."""
        rows = self._sample_rows
        targets = np.column_stack([rewards[rows], self._get_states(rows + 1)])
        explained = 1 - (self._compute_residuals(rows, targets, degree=2).var(0) + 1e-30) / (
            targets.var(0) + 1e-30
        )
        chance_level = (6 * (len(self._columns) + min(self._actions.shape[1], MAX_COLUMNS)) + 25) / len(rows)
        return bool(explained[0] > 0.05 + chance_level and explained[1:].max() < chance_level)
