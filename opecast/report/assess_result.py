"""The result of `assess`, as tables and sentences."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from opecast.estimation.bandit.records import AssessSummary, BestTarget, Period
from opecast.estimation.decision import name_baseline
from opecast.estimation.results import Check, ValueEstimate, Verdict, format_level
from opecast.report.decision import build_segment_context, build_segment_tables, describe_outcome, plot_lifts
from opecast.report.result import Result
from opecast.utilities.terminal import format_interval, format_number

MAX_DETAILED_TARGETS = 12


class Assessment(Result[AssessSummary]):
    """The result of `assess`.

    Attributes:
        rows: One line for each row of the log and each target.
        models: The fitted models. `models.ensemble.predict(contexts, actions)` predicts on new rows.
        pool: One line for each row of the pool and each target, in collection order.
    """

    template = "assess.html"

    def __init__(
        self, record: AssessSummary, rows: pd.DataFrame, models: Any, pool: pd.DataFrame | None
    ) -> None:
        super().__init__(record)
        self.rows, self.models, self.pool = rows, models, pool

    def table(self) -> pd.DataFrame:
        record, lifts = self.record, self._get_lifts()
        baseline = "logging policy" if record.decision.baseline is None else "baseline"
        return pd.DataFrame(
            {
                "target": name,
                "value": target.headline.value,
                f"{format_level(record.decision.level)} interval": format_interval(target.headline.interval),
                "expected error": target.headline.expected_error,
                f"minus {baseline}": format_interval(lifts[name].interval) if name in lifts else "",
                "result": describe_outcome(record.recommendations.get(name), self._get_lift_verdict(name)),
                "verdict": target.headline.verdict.value,
            }
            for name, target in record.targets.items()
        )

    def extra_tables(self) -> dict[str, pd.DataFrame]:
        return build_segment_tables(self.record)

    def _get_lifts(self) -> dict[str, ValueEstimate]:
        """Return each target's difference from the baseline."""
        return {
            name: target.versus_baseline or target.versus_logging
            for name, target in self.record.targets.items()
            if name != self.record.decision.baseline
        }

    def _get_lift_verdict(self, name: str) -> Verdict:
        targets, baseline = self.record.targets, self.record.decision.baseline
        return Verdict.select_worst(*(targets[each].headline.verdict for each in (name, baseline or name)))

    def estimates(self, redact: bool = False) -> pd.DataFrame:
        """Return every classical estimate of every target. `redact` omits those that can be one row's reward."""
        lines = [
            [name, estimator, estimate.value, *(estimate.interval or (None, None)), estimate.out_of_range]
            for name, target in self.record.targets.items()
            if not (redact and self.has_dominant_row(name))
            for estimator, estimate in target.estimators.items()
        ]
        return pd.DataFrame(lines, columns=["target", "estimator", "value", "low", "high", "out_of_range"])

    def has_dominant_row(self, name: str) -> bool:
        """Whether one row has over a tenth of the target's total weight."""
        target = self.record.targets[name]
        return target.max_weight > 0.1 * target.mean_weight * self.record.rows

    def remarks(self) -> list[str]:
        record = self.record
        lines = [
            *(
                f"{name}: {line}"
                for name, target in record.targets.items()
                for line in describe_drift(target.periods)
            ),
            f"Values are the {record.unit}. The logging policy's is {format_number(record.logging_policy.value)}.",
        ]
        if len(record.targets) > 1:
            lines.append(describe_best(record.best, record.decision.baseline))
        if record.propensities == "fitted":
            lines.append("No propensities were given, so the behaviour policy was fitted.")
        lines += describe_checks(record.checks)
        for name, target in record.targets.items():
            reason = target.headline.reasons[0]
            if target.headline.verdict != Verdict.RELIABLE and not any(
                reason in line for line in (*record.decision.details, *lines)
            ):
                lines.append(f"{name}: {reason}")
            if target.collect_next:
                rows = ", ".join(f"{entry.row} (action {entry.action})" for entry in target.collect_next[:5])
                lines.append(f"{name}: collect pool rows {rows} first.")
        return [*lines, *(note for note in record.notes if not any(note in line for line in lines))]

    def build_page_context(self, redact: bool) -> dict[str, Any]:
        from opecast.report import assess

        record, decision, lifts = self.record, self.record.decision, self._get_lifts()
        sign = -1 if decision.lower_is_better else 1
        ranked = sorted(record.targets, key=lambda name: -sign * record.targets[name].versus_logging.value)
        detailed = list(dict.fromkeys([decision.target, *ranked]))[:MAX_DETAILED_TARGETS]
        plotted = {name: (lifts[name], record.recommendations[name]) for name in detailed if name in lifts}
        return {
            "detailed": detailed,
            "baseline": name_baseline(decision.baseline),
            "best": describe_best(record.best, decision.baseline),
            "overview": plot_lifts(plotted, decision, record.unit),
            **build_segment_context(self.record, redact),
            "diagnostics": {
                name: assess.plot_diagnostics(self.rows[self.rows["target"] == name], redact)
                for name in detailed
            },
        }


def describe_best(best: BestTarget, baseline: str | None = None) -> str:
    if not best.is_eligible:
        return "No target can be called the best: each is unsupported, fitted on the log, or drifting."
    claim = f"{'It beats' if best.beats_baseline else 'It is not shown to beat'} {name_baseline(baseline)}"
    return (
        f"The best target is {best.target!r}: {format_number(best.estimate.value)} "
        f"({format_interval(best.estimate.interval)}), allowing for the luck in picking it. "
        f"{'It is the baseline' if best.target == baseline else claim}."
    )


def describe_checks(checks: Sequence[Check]) -> list[str]:
    passed = ", ".join(check.name for check in checks if check.passed)
    failures = [f"Check {check.name} failed. {check.detail}" for check in checks if not check.passed]
    return [*failures, *([f"Checks passed: {passed}."] if passed else [])]


def describe_drift(periods: Sequence[Period] | None) -> list[str]:
    lines = [
        f"{period.start} to {period.end}: {format_number(period.estimate.value)} "
        f"({format_interval(period.estimate.interval)}); minus logging policy "
        f"{format_interval(period.versus_logging.interval)}"
        for period in periods or ()
    ]
    return ["its effect drifts over time. Each period's own value is:", *lines] if lines else []
