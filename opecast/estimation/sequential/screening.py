"""The checks that run before training and can change an episode log: leaks, clusters and ends."""

from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from opecast.data.bandit.log import BanditLog
from opecast.data.episodes.log import EpisodeLog
from opecast.data.tables.header import normalize_name, quote_value
from opecast.estimation.bandit.checks.clusters import find_clusters
from opecast.estimation.bandit.checks.dependence import (
    compute_dependence_p_value,
    encode_actions,
    encode_column,
)
from opecast.estimation.bandit.checks.findings import SIGNIFICANCE, Finding
from opecast.estimation.bandit.checks.leaks import (
    build_action_weights,
    compute_excess_p_value,
    find_caused_columns,
    find_outcome_columns,
)
from opecast.estimation.results import Verdict

MAX_COMPARED_ROWS = 10_000


def screen_episodes(log: EpisodeLog, named_columns: Collection[str] = ()) -> tuple[EpisodeLog, list[Finding]]:
    """Return the log to train on, and the findings that concern every target."""
    leaks = list(_find_leaks(log, named_columns))
    findings = [finding for _, finding in leaks]
    log = _drop_columns(log, [column for column, _ in leaks if column])
    clusters, cluster_findings = find_clusters(_describe_episodes(log))
    if clusters:
        codes = clusters.ids[log.episode_indices]
        log = replace(log, decisions=replace(log.decisions, cluster=clusters.column, cluster_codes=codes))
    if log.has_ambiguous_ends and _are_ends_random(log):
        is_short = log.is_last & (log.steps < log.horizon - 1)
        log = replace(log, is_terminal=log.is_terminal & ~is_short)
        reason = (
            f"{is_short.sum():,} episodes stop before the horizon for no reason that the log shows, so they were "
            "taken as cut off. Confirm that with --terminal. If they really ended, omit --horizon."
        )
        findings.append(Finding(Verdict.UNCERTAIN, reason, "endings"))
    return _add_logger_probability(log), [*findings, *cluster_findings]


def _describe_episodes(log: EpisodeLog) -> BanditLog:
    """Return `log.returns` with only the columns that are constant within episodes."""
    rows = np.flatnonzero(~log.is_last)[:MAX_COMPARED_ROWS]

    def select_constant(frame: pd.DataFrame) -> list[str]:
        codes = {
            column: pd.factorize(cells.iloc[: rows.max(initial=0) + 2])[0] for column, cells in frame.items()
        }
        return [str(column) for column, each in codes.items() if np.array_equal(each[rows], each[rows + 1])]

    features, auxiliary = select_constant(log.decisions.features), select_constant(log.decisions.auxiliary)
    return replace(
        log.returns, features=log.returns.features[features], auxiliary=log.returns.auxiliary[auxiliary]
    )


def _add_logger_probability(log: EpisodeLog) -> EpisodeLog:
    """With two actions the propensities reveal the logger's whole policy, even where it used more than the context.

    Given that policy the action is unconfounded (Rosenbaum and Rubin 1983), so it becomes part of the state.
    """
    decisions, propensities = log.decisions, log.decisions.propensities
    if propensities is None or decisions.labels is None or decisions.actions.max() != 1:
        return log
    probabilities = np.where(decisions.actions == 1, propensities, 1 - propensities).round(6)
    # Wrong propensities would make this column reveal the action.
    p_value = compute_excess_p_value(encode_column(probabilities), build_action_weights(decisions), decisions)
    if np.ptp(probabilities) < 0.02 or p_value < SIGNIFICANCE:
        return log
    features = decisions.features.assign(**{"the logger's probability": probabilities})
    return replace(log, decisions=replace(decisions, features=features))


def _drop_columns(log: EpisodeLog, columns: list[str]) -> EpisodeLog:
    decisions = log.decisions
    dates = tuple(column for column in decisions.date_columns if column not in columns)
    return replace(
        log,
        decisions=replace(decisions, features=decisions.features.drop(columns=columns), date_columns=dates),
    )


def _find_leaks(log: EpisodeLog, named_columns: Collection[str]) -> Iterator[tuple[str | None, Finding]]:
    """Yield findings on columns from after the decision, each with the column to drop.

    A state may determine the reward of its own step, so only a column that is constant within episodes can reveal one.
    """
    features, rows = log.decisions.features, np.flatnonzero(~log.is_last)[:MAX_COMPARED_ROWS]
    numbers, copies = features.select_dtypes("number").iloc[: rows.max(initial=0) + 2], []
    for column in (name for name in numbers if "next" in normalize_name(name)):
        others = numbers.drop(columns=column).to_numpy()[rows + 1]
        if len(rows) and np.isclose(numbers[[column]].to_numpy()[rows], others, equal_nan=True).all(0).any():
            copies.append(column)
            reason = f"Column {quote_value(column)} holds the next step's context, so it was left out."
            yield column, Finding(Verdict.RELIABLE, reason, "leaks")
    constants = _describe_episodes(log)
    outcomes = list(find_outcome_columns(constants, named_columns))
    yield from outcomes
    if log.decisions.propensities is not None:
        remaining = _drop_columns(log, [*copies, *(column for column, _ in outcomes if column)])
        yield from find_caused_columns(remaining.decisions)


def _are_ends_random(log: EpisodeLog) -> bool:
    """Whether some episodes stop early, and stopping is unrelated to the context, the action and the reward."""
    rows = log.steps < log.horizon - 1
    steps, stops, decisions = log.steps[rows], log.is_last[rows] * 1.0, log.decisions
    if not stops.any():
        return False
    surprises = stops - (np.bincount(steps, stops) / np.bincount(steps))[steps]
    columns = [cells for _, cells in decisions.features.items()] + [
        decisions.rewards,
        np.abs(decisions.rewards),
    ]
    contrasts = np.vstack([*map(encode_column, columns), encode_actions(decisions)])[:, rows]
    return compute_dependence_p_value(contrasts, surprises[None], None) > SIGNIFICANCE
