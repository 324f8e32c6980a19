"""Reading a bandit log, its targets and a pool of new contexts from tables."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from opecast.data.bandit.actions import (
    get_read_options,
    read_action_features,
    read_actions,
    read_propensities,
)
from opecast.data.bandit.auxiliary import read_auxiliary, read_times
from opecast.data.bandit.column_checks import (
    find_code_columns,
)
from opecast.data.bandit.columns import Always, Columns, list_target_columns
from opecast.data.bandit.columns import build_named_targets as build_named_targets
from opecast.data.bandit.log import (
    MIN_ROWS,
    BanditLog,
    Target,
    check_rewards,
    compute_feature_digests,
    require_rows,
)
from opecast.data.bandit.models import build_model_context, is_model
from opecast.data.bandit.objective import Objective
from opecast.data.bandit.population import read_sample_weights, read_segments
from opecast.data.bandit.rewards import fill_missing_rewards, read_rewards
from opecast.data.bandit.targets import ActionSet, TargetReader
from opecast.data.tables import ReadOptions, Table, normalize_label, read_table
from opecast.data.tables.header import Header, quote_value
from opecast.data.tables.labels import match_labels, to_labels
from opecast.utilities.errors import InputError
from opecast.utilities.fingerprint import compute_digest

# Any source that `read_table` accepts.
Source: TypeAlias = Any
# The Open Bandit Dataset has its items' features in this file, beside each log.
OPEN_BANDIT_ITEMS = "item_context.csv"


def read_bandit_log(source: Source, columns: Columns) -> BanditLog:
    return build_bandit_log(*read_log_table(source, columns))


def read_log_table(
    source: Source, columns: Columns, extra: Sequence[str] = (), name: str | None = None
) -> tuple[Table, Columns]:
    """Return the table with the named and `extra` columns, and `columns` with the context's globs expanded."""
    if isinstance(source, str | os.PathLike) and normalize_label(columns.action) == "item_id":
        items = (Path(source) if Path(source).is_dir() else Path(source).parent) / OPEN_BANDIT_ITEMS
        if columns.action_features is None and items.is_file():
            columns = replace(columns, action_features=items)
    # A cluster or segment may be a confounder, so unlike the columns with other roles it stays in a context glob.
    roles = [*columns.outcome_columns, *list_target_columns(columns.targets)]
    roles += filter(None, [columns.time, columns.weights])
    patterns = [*columns.context, *roles, *columns.cluster_columns, *columns.categorical, *extra]
    patterns += filter(None, [columns.by])
    options = get_read_options(columns)
    table = read_table(
        source, patterns, name, True, minimum_rows=MIN_ROWS, options=options, with_auxiliary=True
    )
    outcomes = [table.resolve(column) for column in columns.outcome_columns]
    context = table.match(columns.context, exclude=table.match(roles))
    if repeated := [column for column in outcomes if [*outcomes, *context].count(column) > 1]:
        raise InputError(
            f"{table.name}, column {quote_value(repeated[0])}: it is given two roles. The context, action, reward "
            "and propensity must be different columns."
        )
    return table, replace(columns, context=context)


def build_bandit_log(table: Table, columns: Columns) -> BanditLog:
    """Validate and convert a table from `read_log_table`, or some of its rows."""
    columns.refuse_options(["episode"], "here. It works with assess and rank")
    require_rows(table.name, len(table))
    rewards = read_rewards(table, columns, allow_missing=True)
    declared: Any = columns.reward_range and tuple(map(float, columns.reward_range))
    known = np.where(np.isnan(rewards), np.nanmedian(rewards), rewards)
    check_rewards(known, declared, columns.reward, table.build_row_error)
    categorical = table.match(columns.categorical)
    actions, action_set = read_actions(
        table, columns, rewards, exact=table.resolve(columns.action) in categorical
    )
    propensities = read_propensities(table, columns, actions, action_set)
    rewards, observed = fill_missing_rewards(rewards, actions if action_set else np.zeros_like(actions))

    columns = add_baseline_target(columns, table, action_set.labels if action_set else ())

    features = table.features(columns.context, categorical)
    numeric = [column for column in columns.context if column in features and features[column].dtype == float]
    dates = [column for column in numeric if table.has_dates(column) or table.has_numeric_dates(column)]
    for column in find_code_columns(features.drop(columns=dates), actions, rewards, columns.continuous):
        features[column] = to_labels(features[column])
    roles = table.match(
        [*columns.outcome_columns, *list_target_columns(columns.targets), *filter(None, [columns.weights])]
    )
    auxiliary = read_auxiliary(
        table, [column for column in table.columns if column not in {*roles, *columns.context}]
    )
    cluster = next(map(table.resolve, columns.cluster_columns), None)
    time = columns.time and table.resolve(columns.time)

    context = (
        build_model_context(table, columns.context) if any(map(is_model, columns.targets.values())) else None
    )
    reader = TargetReader(
        table, context, action_set, actions if action_set else None, columns.outcome_columns
    )
    targets = {str(name): reader.read(name, spec) for name, spec in columns.targets.items()}
    return BanditLog(
        name=table.name,
        features=features,
        actions=actions,
        rewards=rewards,
        labels=tuple(action_set.labels) if action_set else None,
        targets=targets,
        propensities=propensities,
        declared_range=declared,
        action_features=read_action_features(columns, action_set),
        row_names=table.frame.index,
        reward_name=table.resolve(columns.reward),
        auxiliary=auxiliary,
        date_columns=(*dates, *auxiliary.select_dtypes("datetime")),
        cluster=cluster or columns.cluster,
        cluster_codes=table.labels(cluster).codes.astype(np.int64) if cluster else None,
        time=time,
        times=read_times(table, time) if time else None,
        target_specs={str(name): spec for name, spec in columns.targets.items()},
        model_context=context,
        class_order=action_set.class_order if action_set else None,
        objective=build_objective(columns, action_set.labels if action_set else ()),
        sample_weights=read_sample_weights(table, columns),
        observed=observed,
        segments=read_segments(table, columns),
    )


def add_baseline_target(columns: Columns, table: Table, labels: Sequence[str]) -> Columns:
    """If the baseline names no target, but one of the actions `labels` or a column, add that as a target."""
    name = columns.baseline
    if name is None or match_labels(map(str, columns.targets), [name])[0] >= 0:
        return columns
    if match_labels(labels, [name])[0] >= 0:
        return replace(columns, targets={**columns.targets, name: Always(name)})
    is_column = name in table.columns and name not in table.match(columns.outcome_columns)
    return replace(columns, targets={**columns.targets, name: name}) if is_column else columns


def build_objective(columns: Columns, labels: Sequence[str]) -> Objective:
    """Match the baseline to a target, and each cost to one of the actions `labels`."""
    names, baseline, costs = list(map(str, columns.targets)), columns.baseline, columns.cost or {}
    if baseline is not None:
        if (index := match_labels(names, [baseline])[0]) < 0:
            raise InputError(
                f"baseline is {quote_value(baseline)}, which is not among the targets "
                f"({', '.join(map(quote_value, names[:10]))}). Add it with --always, --target or --target-probs."
            )
        if len(names) == 1:
            raise InputError(
                f"baseline is {quote_value(baseline)}, the only target. Add one to compare with it."
            )
        baseline = names[index]
    codes = match_labels(labels, costs)
    for action, code in zip(costs, codes, strict=True):
        if code < 0:
            raise InputError(
                f"cost names {quote_value(action)}, which is not among the actions "
                f"({', '.join(map(quote_value, labels[:10]))})."
            )
        if np.sum(codes == code) > 1:
            raise InputError(f"cost is given twice for the action {quote_value(labels[code])}.")
    matched = {labels[code]: amount for code, amount in zip(codes, costs.values(), strict=True)}
    return Objective(bool(columns.lower_is_better), baseline, float(columns.level), matched)


def read_target(log: BanditLog, name: str, spec: Any) -> Target:
    """Read a model, a callable, or actions or probabilities that are in the order of the rows of `log`."""
    context = (log.features if log.model_context is None else log.model_context).reset_index(drop=True)
    actions = None if log.labels is None else ActionSet(log.labels, log.class_order)
    spec = spec.reset_index(drop=True) if isinstance(spec, pd.Series | pd.DataFrame) else spec
    table = read_table({"reward": log.rewards}, name=log.name)
    return TargetReader(table, context, actions, log.actions if actions else None).read(name, spec)


@dataclass(frozen=True)
class Pool:
    """Contexts with no outcome yet, and what each target would do in them."""

    features: pd.DataFrame
    targets: Mapping[str, Target]
    row_names: pd.Index

    def digest(self) -> str:
        return compute_digest(
            compute_feature_digests(self.features), *(target.actions for target in self.targets.values())
        )


def read_pool(source: Source, columns: Columns, log: BanditLog) -> Pool:
    categorical = list(log.features.select_dtypes("category"))
    options = replace(get_read_options(columns), sheet=None, label_columns=categorical)
    return read_unlabelled_rows(
        source, list(log.features), log.target_specs, log.labels, log.class_order, options
    )


def read_unlabelled_rows(
    source: Source,
    context: Sequence[str],
    targets: Mapping[str, Any],
    labels: Sequence[str] | None,
    class_order: Sequence[str] | None = None,
    options: ReadOptions | None = None,
) -> Pool:
    """Read rows without an action or reward, for a model that was fitted on `context` and the actions `labels`."""
    patterns = [*context, *list_target_columns(targets)]
    table = read_table(source, patterns, required_only=bool(patterns), options=options)
    features = table.features(context, table.match(options.label_columns if options else ()))
    if features.shape[1] > len(context):
        header = Header(table.name, list(features))
        features = features[[header.resolve(column) for column in context]]
    if features.shape[1] < len(context):
        raise InputError(f"{table.name} has vectors with fewer elements than those in the log.")
    actions = None if labels is None else ActionSet(labels, class_order)
    model_context = build_model_context(table, context) if any(map(is_model, targets.values())) else None
    reader = TargetReader(table, model_context, actions, None)
    read = {str(name): reader.read(name, spec) for name, spec in targets.items()}
    if actions and len(actions.labels) > actions.logged_count:
        raise InputError(
            f"{table.name}: a target takes the action {quote_value(actions.labels[-1])}, which is not in the log."
        )
    return Pool(features.set_axis(list(context), axis=1), read, table.frame.index)
