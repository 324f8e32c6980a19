"""`opecast compare`: which of several logs can best evaluate a target policy."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from opecast.data.bandit.log import BanditLog
from opecast.data.bandit.log_parts import share_labels
from opecast.data.bandit.tables import Columns, Source, build_bandit_log, read_log_table, read_pool
from opecast.data.tables.header import Header, normalize_name, quote_value
from opecast.data.tables.source_names import name_sources
from opecast.report.compare import Comparison
from opecast.utilities.errors import InputError
from opecast.workflows.settings import split_options

MAX_LOGS = 50


def compare(
    logs: Mapping[str, Source] | Sequence[Source], *, pool: Source | None = None, **options: Any
) -> Comparison:
    """Rank logs by the error to expect when each is used to evaluate each target.

    Args:
        logs: Tables with the same columns: paths, or paths and DataFrames by name.
        pool: The contexts in which the policy will run. By default, an equal sample from each log.
        options: Those of `opecast.assess`: the columns, `targets`, the ensemble's settings, `out`, `seed` and so on.
    """
    columns, settings, run_options = split_options(options)
    checked = _read_logs(name_sources(logs, "log", min_count=2, max_count=MAX_LOGS), columns)
    contexts = None if pool is None else read_pool(pool, columns, next(iter(checked.values())))

    from opecast.workflows.compare.pipeline import run_comparison

    return run_comparison(checked, contexts, columns.settings(), settings, run_options)


def _read_logs(sources: dict[str, tuple[Source, str]], columns: Columns) -> dict[str, BanditLog]:
    """Read the logs, and give all of them the first one's context names and order."""
    logs: list[BanditLog] = []
    for source, label in sources.values():
        table, found = read_log_table(source, columns, name=label)
        # A model that takes an array needs the same column order in every log.
        order = {
            normalize_name(column): index for index, column in enumerate(logs[0].features if logs else ())
        }
        context = sorted(found.context, key=lambda column: order.get(normalize_name(column), len(order)))
        log = build_bandit_log(table, replace(found, context=context))
        first = logs[0] if logs else log
        if unshared := set(map(normalize_name, first.features)) ^ set(map(normalize_name, log.features)):
            raise InputError(
                f"Column {quote_value(min(unshared))} is a context in only one of {first.name} and {log.name}. "
                "Name the context columns that all the logs have."
            )
        header = Header(log.name, list(log.features))
        names = {header.resolve(column): column for column in first.features}
        dates = tuple(names.get(column, column) for column in log.date_columns)
        logs.append(
            replace(log, features=log.features[list(names)].rename(columns=names), date_columns=dates)
        )
    return dict(zip(sources, share_labels(logs), strict=True))
