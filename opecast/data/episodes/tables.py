"""Reading episodes, and the targets at their steps, from a table."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from opecast.data.bandit.columns import Columns
from opecast.data.bandit.log_parts import take_rows
from opecast.data.bandit.rewards import read_rewards
from opecast.data.bandit.tables import Source, build_bandit_log, read_log_table
from opecast.data.episodes.endings import MIN_TIME_LIMIT_SHARE, Endings, read_endings
from opecast.data.episodes.log import EpisodeLog
from opecast.data.episodes.ordering import Ordering, build_episode_error, order_rows
from opecast.data.tables import Table
from opecast.data.tables.header import quote_value
from opecast.utilities.errors import InputError
from opecast.utilities.validation import check_integer, check_number


def parse_return_settings(columns: Columns) -> Columns:
    """Validate `discount` and `horizon`, which are strings on the command line."""
    discount, horizon = (_parse_number(value) for value in (columns.discount, columns.horizon))
    if discount is not None:
        check_number("discount", discount, 0, 1, exclude_minimum=True)
    if horizon is not None:
        check_integer("horizon", horizon)
    return replace(columns, discount=discount and float(discount), horizon=horizon and int(horizon))


def _parse_number(value: Any) -> Any:
    with suppress(TypeError, ValueError):
        return int(float(value)) if float(value).is_integer() else float(value)
    return value


def read_episode_log(source: Source, columns: Columns) -> EpisodeLog:
    columns = parse_return_settings(columns)
    columns.refuse_options(["cost", "weights", "by"], "to episodes")
    named = [name for name in (columns.episode, columns.step, columns.terminal) if name]
    single_step = replace(columns, episode=None, step=None, terminal=None, discount=None, horizon=None)
    # As a categorical column the id is read as text, so that 007 and 7 stay distinct.
    table, expanded = read_log_table(
        source, replace(single_step, categorical=[*columns.categorical, named[0]]), named
    )
    episode, reward = table.resolve(named[0]), table.resolve(columns.reward)
    step, terminal, time = (
        name and table.resolve(name) for name in (columns.step, columns.terminal, columns.time)
    )
    roles = table.match(columns.outcome_columns) + [name for name in (episode, step, terminal) if name]
    if repeated := [name for name in roles if roles.count(name) > 1 and not name == terminal == reward]:
        raise InputError(f"{table.name}, column {quote_value(repeated[0])}: it is given two roles.")

    ordering = order_rows(table, episode, step, time)
    rewards = read_rewards(table, columns, allow_missing=True)
    endings = read_endings(table, ordering, episode, reward, rewards, terminal)
    _check_horizon(table, ordering, endings, episode, columns.horizon)
    # A step that the user lists by name stays in the context, where a callable target can read it.
    listed = table.match([name for name in columns.context if "*" not in name])
    excluded = {episode, *endings.columns, *([] if step in listed else [step])}
    context = [name for name in expanded.context if name not in excluded]
    # The targets are read in the table's own order, to which arrays and pandas indexes refer.
    table = replace(table, frame=table.frame.assign(**{reward: np.nan_to_num(rewards)}))
    unsorted = build_bandit_log(table, replace(expanded, context=context, success=None))

    is_kept = endings.is_known & (ordering.steps < (columns.horizon or np.inf))
    rows, steps = ordering.rows[is_kept], ordering.steps[is_kept]
    decisions = take_rows(unsorted, rows, unsorted.name)
    if decisions.cluster_codes is not None:
        is_moved = (np.diff(decisions.cluster_codes, prepend=0) != 0) & (steps > 0)
        if is_moved.any():
            cause = f"its rows are in several clusters of {quote_value(decisions.cluster)}"
            raise build_episode_error(table, episode, rows[is_moved], cause)
    return EpisodeLog(
        decisions,
        steps,
        endings.is_terminal[is_kept],
        columns.discount or 1.0,
        ordering.names[is_kept[ordering.steps == 0]],
        has_ambiguous_ends=not endings.is_marked and (columns.horizon or 0) > ordering.steps.max(),
        notes=(*ordering.notes, *endings.notes),
    )


def _check_horizon(
    table: Table, ordering: Ordering, endings: Endings, episode: str, horizon: int | None
) -> None:
    """Refuse a horizon beyond the log's last step, unless the episodes have ended by then."""
    length = int(ordering.steps.max()) + 1
    if horizon is None or horizon <= length:
        return
    is_open = (ordering.steps == length - 1) & ~(endings.is_terminal & endings.is_marked)
    if is_open.sum() >= max(MIN_TIME_LIMIT_SHARE * len(ordering.names), 2):
        cause = (
            f"the log stops after {length} steps, so no row shows the rest of horizon={horizon}. Give a horizon of "
            f"at most {length} or, if these episodes ended there, mark that with --terminal"
        )
        raise build_episode_error(table, episode, ordering.rows[is_open], cause)
