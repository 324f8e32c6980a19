"""Lifts over the baseline, overall and by segment, as tables and charts."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from opecast.estimation.bandit.records import Segment
from opecast.estimation.decision import Decision, Recommendation, name_baseline
from opecast.estimation.results import ValueEstimate, Verdict, format_level, resolve_private
from opecast.utilities.terminal import format_interval

if TYPE_CHECKING:
    from opecast.estimation.bandit.comparison import CompareSummary
    from opecast.estimation.bandit.monitoring import MonitorSummary
    from opecast.estimation.bandit.records import AssessSummary

    Summary = AssessSummary | CompareSummary | MonitorSummary

MAX_CHART_ROWS = 30
MAX_WIDTH_RATIO = 10
OUTCOMES = {
    Recommendation.SWITCH: "better",
    Recommendation.KEEP: "worse",
    Recommendation.CANNOT_TELL: "cannot tell",
}


def describe_outcome(recommendation: Recommendation | None, verdict: Verdict) -> str:
    """Say in a word or two how a target does against the baseline. `recommendation` is None for the baseline."""
    if recommendation is None:
        return "baseline"
    is_tentative = verdict != Verdict.RELIABLE and recommendation != Recommendation.CANNOT_TELL
    return "probably " * is_tentative + OUTCOMES[recommendation]


def build_segment_tables(record: "Summary", redact: bool = False) -> dict[str, pd.DataFrame]:
    """Return a table for each target besides the baseline, by title. The decision's own target comes first."""
    segments, decision = record.segments, record.decision
    names = dict.fromkeys(
        [decision.target, *(name for segment in segments or () for name in segment.targets)]
    )
    return {
        f"{name!r} against {name_baseline(decision.baseline)}, by {record.by}": pd.DataFrame(
            _describe_segment(segment, _name_segment(segment, number, redact), name, decision)
            for number, segment in enumerate(segments, 1)
        )
        for name in names
        if segments
        and name != decision.baseline
        and (name == decision.target or _is_supported(name, segments))
    }


def _is_supported(name: str, segments: list[Segment]) -> bool:
    return any(each.targets[name].verdict != Verdict.UNSUPPORTED for each in segments if each.targets)


def _name_segment(segment: Segment, number: int, redact: bool) -> str:
    return f"segment {number}" if redact else resolve_private(segment.segment)


def _describe_segment(segment: Segment, label: str, name: str, decision: Decision) -> dict[str, object]:
    target = segment.targets.get(name)
    lift, baseline = target.lift if target else None, segment.logging_policy
    if target and decision.baseline is not None:
        baseline = segment.targets[decision.baseline].estimate
    return {
        "segment": label,
        "rows": segment.rows,
        "baseline": baseline and baseline.value,
        "value": target and target.estimate.value,
        "difference": lift and lift.value,
        f"{format_level(decision.level)} interval": format_interval(lift.interval if lift else None),
        "result": describe_outcome(target.recommendation, target.verdict) if target else "too few rows",
    }


def build_segment_context(record: "Summary", redact: bool) -> dict[str, Any]:
    """Return the arguments of the templates' macro `segments`."""
    lifts = {
        _name_segment(segment, number, redact): (target.lift, target.recommendation)
        for number, segment in enumerate(record.segments or (), 1)
        if (target := segment.targets.get(record.decision.target)) and target.lift and target.recommendation
    }
    chart = plot_lifts(lifts, record.decision, record.unit) if 0 < len(lifts) <= MAX_CHART_ROWS else None
    return {"segment_tables": build_segment_tables(record, redact), "segment_chart": chart}


def plot_lifts(
    lifts: Mapping[str, tuple[ValueEstimate, Recommendation]], decision: Decision, unit: str
) -> str:
    """Plot each lift with its interval, beside a line at 0."""
    from opecast.report.page import COLOURS, create_figure, encode_figure

    colours = dict(zip(Recommendation, (COLOURS[2], COLOURS[3], COLOURS[5]), strict=True))
    with create_figure(8, 1.0 + 0.3 * len(lifts)) as figure:
        axes = figure.subplots()
        for index, (lift, recommendation) in enumerate(lifts.values()):
            axes.plot(list(lift.interval), [index, index], color=colours[recommendation], linewidth=2.5)
            axes.plot(lift.value, index, "o", color=colours[recommendation])
            axes.text(
                1.02,
                index,
                OUTCOMES[recommendation],
                transform=axes.get_yaxis_transform(),
                va="center",
                color=colours[recommendation],
            )
        # One interval that allows any reward must not squeeze the informative ones, so it runs off the chart.
        ends = np.array([lift.interval for lift, _ in lifts.values()])
        widths = np.ptp(ends, axis=1)
        shown = np.append(ends[widths <= MAX_WIDTH_RATIO * (widths[0] or np.inf)], 0.0)
        margin = 0.1 * np.ptp(shown) or 1.0
        axes.set_xlim(shown.min() - margin, shown.max() + margin)
        axes.axvline(0, color=COLOURS[5], linestyle="--", linewidth=1)
        axes.set_yticks(range(len(lifts)), [name[:40] for name in lifts])
        side = "left" if decision.lower_is_better else "right"
        axes.set(
            ylim=(len(lifts) - 0.5, -0.5), xlabel=f"Difference in {unit[:70]}; {side} of the line is better"
        )
        return encode_figure(figure)
