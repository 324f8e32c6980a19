"""`opecast monitor`: how the evidence about a policy has grown, overall and for subgroups."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from opecast.data.bandit.log import require_rows
from opecast.data.bandit.tables import Source
from opecast.data.bandit.timeline import read_timeline
from opecast.report.monitor import Monitoring
from opecast.workflows.settings import split_options


def monitor(
    log: Source,
    *,
    time: str,
    at: Sequence[Any],
    subgroups: Mapping[str, str] | Sequence[str] = (),
    **options: Any,
) -> Monitoring:
    """Assess the log as it stood at each date in `at`.

    Args:
        log: A table, as in `opecast.assess`.
        time: The column that dates each decision.
        at: The snapshots' dates. Each holds every row up to and including its date.
        subgroups: Rules to follow beside those that are found, as in "age > 60 and region = North".
        options: Those of `opecast.assess`: the columns, `targets`, the ensemble's settings, `out`, `seed` and so on.
    """
    columns, settings, run_options = split_options(options)
    at = at.split(",") if isinstance(at, str) else list(at) if isinstance(at, Iterable) else [at]
    if not isinstance(subgroups, Mapping):
        subgroups = {rule: rule for rule in ([subgroups] if isinstance(subgroups, str) else subgroups)}
    timeline = read_timeline(log, columns, time, at, subgroups)
    if (weights := timeline.log.reward_weights) is not None:
        for date, rows in timeline.snapshots.items():
            name = f"{timeline.log.name} up to {date}, without the rows whose reward is missing or has no weight,"
            require_rows(name, int((weights[rows] > 0).sum()))

    from opecast.workflows.monitor.pipeline import run_monitoring

    column_settings = {**columns.settings(), "at": list(timeline.snapshots), "subgroups": subgroups}
    return run_monitoring(timeline, column_settings, settings, run_options)
