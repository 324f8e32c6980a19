"""One target's evidence through the snapshots of a log, overall and for subgroups."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from opecast.data.bandit.log import BanditLog
from opecast.data.bandit.timeline import Timeline
from opecast.estimation.bandit.checks.findings import Finding
from opecast.estimation.bandit.evidence import Evidence
from opecast.estimation.bandit.records import (
    SUMMARY_FORMAT,
    BestTarget,
    Headline,
    Period,
    Segment,
    TargetSummary,
)
from opecast.estimation.bandit.segments import (
    TOO_FEW_ROWS,
    build_subgroup_headline,
    has_enough_rows,
    take_subgroup,
)
from opecast.estimation.bandit.snapshots import (
    SubgroupSeries,
    average_scores,
    measure_subgroup,
    select_distinct_subgroups,
)
from opecast.estimation.bandit.subgroups import find_overlap_gaps, select_held_out_rows
from opecast.estimation.bandit.values import estimate_value
from opecast.estimation.decision import Decision
from opecast.estimation.results import Check, mark_private
from opecast.functional.uncertainty import Decomposition


@dataclass(frozen=True)
class Snapshot:
    """One target at one date. `evidence` covers the `rows` known by then, and `uncertainty` the whole timeline."""

    date: str
    rows: np.ndarray
    summary: TargetSummary
    findings: list[Finding]
    evidence: Evidence
    uncertainty: Decomposition

    def build_measures(self) -> pd.DataFrame:
        coverage = np.zeros(len(self.uncertainty.mean))
        # Weights clipped at 1 average to the probability mass that the logger and the target share.
        coverage[self.rows] = self.evidence.weights.clamp_max(1).numpy()
        _, epistemic, aleatoric = (part.numpy() for part in self.uncertainty)
        return pd.DataFrame({"epistemic": epistemic, "aleatoric": aleatoric, "coverage": coverage})


@dataclass(frozen=True)
class SnapshotSummary:
    """`measures` has the mean epistemic, aleatoric and coverage and, for a subgroup, their ratios to all rows'."""

    at: str
    rows: int
    headline: Headline = field(metadata={"inline": True})
    measures: dict[str, float | None] = field(metadata={"inline": True})


@dataclass(frozen=True)
class TargetSeries:
    snapshots: list[SnapshotSummary]
    subgroups: list[SubgroupSeries[SnapshotSummary]]
    periods: list[Period] | None = field(metadata={"omit_none": True})


@dataclass(frozen=True, kw_only=True)
class MonitorSummary:
    format: int = SUMMARY_FORMAT
    decision: Decision
    log: str
    rows: int
    unit: str
    propensities: str
    assumptions: list[str]
    notes: list[str]
    best: BestTarget
    by: str | None = field(metadata={"omit_none": True})
    segments: list[Segment] | None = field(metadata={"omit_none": True})
    checks: list[Check]
    context: list[str]
    cluster: str | None
    targets: dict[str, TargetSeries]


def summarize_snapshots(
    timeline: Timeline, name: str, snapshots: Sequence[Snapshot], seed: int
) -> TargetSeries:
    """Summarise the target `name` at each date, for all rows and for the weak and the named subgroups."""
    log, pairs = timeline.log, [(snapshot, snapshot.build_measures()) for snapshot in snapshots]
    weights = np.ones(len(log)) if log.sample_weights is None else log.sample_weights
    gaps = [
        gap
        for _, measures in pairs
        for gap in find_overlap_gaps(log.features, measures.coverage.to_numpy(), seed)
    ]

    def summarize_subgroup(rule: str, mask: np.ndarray, found: bool) -> SubgroupSeries[SnapshotSummary]:
        # A rule that was found is measured only on the rows that did not select it.
        measured = weights * select_held_out_rows(len(log), seed) if found else weights
        summaries = [
            SnapshotSummary(
                snapshot.date,
                int(mask[snapshot.rows].sum()),
                _assess_subgroup(log, name, snapshot, mask),
                measure_subgroup(measures, mask, measured),
            )
            for snapshot, measures in pairs
        ]
        return SubgroupSeries(mark_private(rule), found, float(np.average(mask, weights=weights)), summaries)

    return TargetSeries(
        [
            SnapshotSummary(
                each.date, len(each.rows), each.summary.headline, average_scores(measures, weights).to_dict()
            )
            for each, measures in pairs
        ],
        [
            *(
                summarize_subgroup(*group, True)
                for group in select_distinct_subgroups(log.features, gaps).items()
            ),
            *(summarize_subgroup(*group, False) for group in timeline.subgroups.items()),
        ],
        snapshots[-1].summary.periods,
    )


def _assess_subgroup(log: BanditLog, name: str, snapshot: Snapshot, mask: np.ndarray) -> Headline:
    inside = np.flatnonzero(mask[snapshot.rows])
    if not has_enough_rows(log, snapshot.rows[inside]):
        return TOO_FEW_ROWS
    estimate = estimate_value(snapshot.evidence.select_rows(inside), log)
    return build_subgroup_headline(
        estimate, name, take_subgroup(log, snapshot.rows[inside]), snapshot.findings
    )
