"""A log as it stood at several dates."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from opecast.data.bandit.log import BanditLog, require_rows
from opecast.data.bandit.models import align_rows, is_model
from opecast.data.bandit.subgroup_rules import Rule
from opecast.data.bandit.tables import Columns, Source, build_bandit_log, read_log_table
from opecast.data.tables import ReadOptions, Table, read_table
from opecast.data.tables.dates import split_timestamps
from opecast.data.tables.header import quote_value
from opecast.utilities.errors import InputError

MAX_SNAPSHOTS = 120
MAX_SUBGROUPS = 20


@dataclass(frozen=True)
class Timeline:
    """`log` has the rows up to the last date. `snapshots` and `subgroups` hold masks of its rows, by name."""

    log: BanditLog
    snapshots: dict[str, np.ndarray]
    subgroups: dict[str, np.ndarray]


def read_timeline(
    source: Source, columns: Columns, time: str, at: Sequence[Any], subgroups: Mapping[str, str]
) -> Timeline:
    if not 1 <= len(at) <= MAX_SNAPSHOTS or len(subgroups) > MAX_SUBGROUPS:
        raise InputError(f"Give from 1 to {MAX_SNAPSHOTS} dates, and at most {MAX_SUBGROUPS} subgroups.")
    rules = {name: Rule.parse(text) for name, text in subgroups.items()}
    named = [condition.column for rule in rules.values() for condition in rule.conditions]
    table, found = read_log_table(source, replace(columns, time=time), named)
    if outcomes := set(table.match(named)) & set(table.match(columns.outcome_columns)):
        raise InputError(
            f"A subgroup must be known before the decision, and column {quote_value(min(outcomes))} is not."
        )
    snapshots = _select_snapshots(table, table.resolve(time), at, columns.date_order)
    for date, rows in snapshots.items():
        require_rows(f"{table.name} up to {date}", int(rows.sum()))
    kept = np.flatnonzero(np.logical_or.reduce(list(snapshots.values())))
    targets = {name: _take_target_rows(name, spec, table, kept) for name, spec in columns.targets.items()}
    log = build_bandit_log(
        table.take(kept) if len(kept) < len(table) else table, replace(found, targets=targets)
    )
    masks = {name: rule.mask(table)[kept] for name, rule in rules.items()}
    if empty := [name for name, mask in masks.items() if not mask.any()]:
        raise InputError(f"{table.name} has no row in the subgroup {quote_value(empty[0])}.")
    return Timeline(log, {date: rows[kept] for date, rows in snapshots.items()}, masks)


def _take_target_rows(name: str, spec: Any, table: Table, rows: np.ndarray) -> Any:
    """Restrict a target that has a value for every row of `table` to `rows`."""
    if (
        isinstance(spec, str)
        or is_model(spec)
        or not np.ndim(spec)
        or len(spec := align_rows(name, spec, table)) != len(table)
    ):
        return spec
    return spec.iloc[rows] if isinstance(spec, pd.Series | pd.DataFrame) else np.asarray(spec)[rows]


def _select_snapshots(
    table: Table, time: str, at: Sequence[Any], date_order: str | None
) -> dict[str, np.ndarray]:
    """Return a row mask for each end in `at`, in order. Plain numbers, such as weeks, work too.

    A date includes its whole day. An end without a zone is in the log's own wall-clock time.
    """
    # pandas represents a date as a timestamp at midnight.
    texts = [
        str(end) if isinstance(end, str) else re.sub(r"[ T]00:00:00(\.0+)?", "", str(end), count=1)
        for end in at
    ]
    texts = [re.sub(r"^(\d{4}-\d\d-\d\d)[-+].*", r"\1", text) for text in texts]
    options = ReadOptions(date_order=date_order)
    ends = read_table(pd.DataFrame({"at": texts}, range(1, len(at) + 1)), name="the dates", options=options)
    if not any(
        source.has_dates(column) or source.parse_numbers(column).unreadable.any()
        for source, column in ((table, time), (ends, "at"))
    ):
        times = table.numbers(time)
        return {f"{end:.15g}": times <= end for end in np.unique(ends.numbers("at"))}
    local_times, utc_times = table.dates(time, local=True), table.dates(time)
    snapshots = {}
    for end, fields in zip(ends.dates("at"), split_timestamps(ends.frame["at"]).itertuples(), strict=True):
        if fields.zone.strip():
            snapshots[f"{end.astype('datetime64[s]')}Z"] = utc_times <= end
        elif fields.time or end != end.astype("datetime64[D]"):
            snapshots[str(end.astype("datetime64[s]"))] = local_times <= end
        else:
            snapshots[str(end.astype("datetime64[D]"))] = local_times < end.astype("datetime64[D]") + 1
    return dict(sorted(snapshots.items(), key=lambda item: (item[1].sum(), item[0])))
