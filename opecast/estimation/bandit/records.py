"""The typed summary of `assess`. docs/assess.md describes the serialised keys."""

from dataclasses import dataclass, field

from opecast.estimation.decision import Decision, Recommendation
from opecast.estimation.results import Check, Interval, ValueEstimate, Verdict

SUMMARY_FORMAT = 1


@dataclass(frozen=True)
class Headline:
    """What every command reports about a target. The numbers are None for a subgroup with too few rows."""

    value: float | None
    interval: Interval | None
    verdict: Verdict
    reasons: list[str]
    expected_error: float | None


@dataclass(frozen=True)
class ClassicalEstimate:
    """`value` and `interval` are None if no logged row matches the target."""

    value: float | None
    interval: Interval | None
    out_of_range: bool
    threshold: float | None = field(metadata={"omit_none": True})


@dataclass(frozen=True)
class SubgroupSummary:
    rule: str
    share: float
    ratio: float


@dataclass(frozen=True)
class PoolRow:
    row: int | str
    epistemic: float
    action: str | float


@dataclass(frozen=True)
class Period:
    start: str
    end: str
    rows: int
    estimate: ValueEstimate = field(metadata={"inline": True})
    versus_logging: ValueEstimate


@dataclass(frozen=True)
class BestTarget:
    """The target with the best value. `estimate` and `beats_baseline` allow for its having been selected."""

    target: str
    estimate: ValueEstimate = field(metadata={"inline": True})
    beats_baseline: bool
    is_eligible: bool = field(metadata={"exclude": True})


@dataclass(frozen=True)
class TargetSummary:
    headline: Headline = field(metadata={"inline": True})
    advice: list[str]
    epistemic: float
    aleatoric: float
    hardness: float
    unsupported_mass: float
    mean_weight: float
    max_weight: float
    effective_rows: float
    versus_logging: ValueEstimate
    versus_baseline: ValueEstimate | None = field(default=None, kw_only=True, metadata={"omit_none": True})
    changed_fraction: float
    per_changed_decision: ValueEstimate | None
    subgroups: list[SubgroupSummary]
    overlap_gaps: list[SubgroupSummary]
    estimators: dict[str, ClassicalEstimate]
    periods: list[Period] | None = field(metadata={"omit_none": True})
    collect_next: list[PoolRow] | None = field(default=None, metadata={"omit_none": True})


@dataclass(frozen=True)
class Difference:
    """`verdict` says whether the interval can be trusted, and `first_is_better` whether it shows a winner."""

    first: str
    second: str
    estimate: ValueEstimate = field(metadata={"inline": True})
    verdict: Verdict
    first_is_better: bool


@dataclass(frozen=True)
class SegmentTarget:
    """`lift` is the target minus the baseline. It and `recommendation` are None for the baseline itself."""

    estimate: ValueEstimate = field(metadata={"inline": True})
    verdict: Verdict
    lift: ValueEstimate | None
    recommendation: Recommendation | None


@dataclass(frozen=True)
class Segment:
    """A segment with too few rows has no estimates."""

    segment: str
    rows: int
    share: float
    logging_policy: ValueEstimate | None
    targets: dict[str, SegmentTarget]


@dataclass(frozen=True, kw_only=True)
class AssessSummary:
    format: int = SUMMARY_FORMAT
    decision: Decision
    log: str
    rows: int
    unit: str
    reward_range: tuple[float, float]
    likelihood: str
    propensities: str
    bandwidth: float | None
    reward_model: dict[str, float]
    hardness: dict[str, float]
    logging_policy: ValueEstimate
    targets: dict[str, TargetSummary]
    differences: list[Difference]
    best: BestTarget
    recommendations: dict[str, Recommendation] = field(default_factory=dict)
    by: str | None = field(default=None, metadata={"omit_none": True})
    segments: list[Segment] | None = field(default=None, metadata={"omit_none": True})
    checks: list[Check]
    context: list[str]
    cluster: str | None
    time: str | None
    assumptions: list[str]
    notes: list[str]
