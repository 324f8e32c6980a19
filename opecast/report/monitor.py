"""The result of `monitor`, in words, as a table and as a page."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import pandas as pd

from opecast.estimation.results import format_level
from opecast.report.assess_result import (
    MAX_DETAILED_TARGETS,
    describe_checks,
    describe_drift,
)
from opecast.report.decision import build_segment_context, build_segment_tables
from opecast.report.result import Result
from opecast.utilities.terminal import format_interval, format_number

if TYPE_CHECKING:
    from opecast.estimation.bandit.monitoring import MonitorSummary, SnapshotSummary, TargetSeries  # noqa: F401 (the base class names it)

PANELS = {
    "Value, with its interval": "value",
    "Uncertainty that more rows reduce (epistemic)": "epistemic",
    "Noise that they do not (aleatoric)": "aleatoric",
}
MEASURE_TITLES = {
    "coverage": "coverage",
    "epistemic": "epistemic",
    "epistemic_ratio": "times overall",
    "aleatoric": "aleatoric",
}


class Monitoring(Result["MonitorSummary"]):
    template = "monitor.html"

    def table(self) -> pd.DataFrame:
        tables = {
            name: self.build_snapshot_table(target.snapshots) for name, target in self.record.targets.items()
        }
        return pd.concat(tables, names=["target"]).reset_index("target").reset_index(drop=True)

    def extra_tables(self) -> dict[str, pd.DataFrame]:
        return build_segment_tables(self.record)

    def remarks(self) -> list[str]:
        targets = self.record.targets.items()
        lines = [
            f"{name}: {line}"
            for name, target in targets
            for line in describe_drift(target.periods) + _describe_subgroups(target)
        ]
        return [*lines, *describe_checks(self.record.checks), *self.record.notes]

    def build_page_context(self, redact: bool) -> dict[str, Any]:
        from opecast.report.curves import plot_over_time

        charts = {}
        for name, target in list(self.summary["targets"].items())[:MAX_DETAILED_TARGETS]:
            groups = {
                f"subgroup {number}" if redact else group["rule"]: group["snapshots"]
                for number, group in enumerate(target["subgroups"], 1)
            }
            charts[name] = plot_over_time({"all rows": target["snapshots"], **groups}, PANELS)
        return {
            "charts": charts,
            "describe_subgroups": _describe_subgroups,
            **build_segment_context(self.record, redact),
        }

    def build_snapshot_table(self, snapshots: Sequence["SnapshotSummary"]) -> pd.DataFrame:
        return pd.DataFrame(
            {
                "up to": snapshot.at,
                "rows": snapshot.rows,
                "value": snapshot.headline.value,
                f"{format_level(self.record.decision.level)} interval": format_interval(
                    snapshot.headline.interval
                ),
                **{
                    title: snapshot.measures[key]
                    for key, title in MEASURE_TITLES.items()
                    if key in snapshot.measures
                },
                "verdict": snapshot.headline.verdict.value,
            }
            for snapshot in snapshots
        )


def _describe_subgroups(target: "TargetSeries") -> list[str]:
    lines = [] if any(group.found for group in target.subgroups) else ["No weak subgroup was found."]
    for group in target.subgroups:
        first, last = group.snapshots[0], group.snapshots[-1]
        ratios = " and ".join(
            f"{format_number(snapshot.measures['coverage_ratio'], 2)}x at {snapshot.at}"
            for snapshot in ([last] if first is last else [first, last])
        )
        lines.append(
            f"{'Weak subgroup' if group.found else 'Subgroup'} {group.rule} ({group.share:.0%} of the rows): its "
            f"evidence on the target's decisions, against the average, is {ratios}."
        )
    return lines
