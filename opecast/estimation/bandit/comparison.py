"""Ranking logs by the error to expect from each on a shared set of contexts."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor

from opecast.estimation.bandit.records import (
    SUMMARY_FORMAT,
    AssessSummary,
    BestTarget,
    Headline,
    Segment,
    TargetSummary,
)
from opecast.estimation.decision import Decision
from opecast.estimation.results import Check, Verdict
from opecast.functional.uncertainty import Decomposition
from opecast.functional.unit_scores import UnitScores

# Differences between two samples of contexts count beyond these numbers of standard errors.
VARIANCE_Z, SHIFT_Z = 3.0, 2.5
# A log's error has a Student's t distribution, because its expected error is itself an estimate.
DEGREES_OF_FREEDOM = 4
# A log whose value is this many standard errors from the other logs' is not reliable.
MAX_DISAGREEMENT_Z = 4.0


@dataclass(frozen=True)
class RankedLog:
    """After `add_population_bias`, the headline's `expected_error` is `total_error`."""

    log: str
    rows: int
    headline: Headline = field(metadata={"inline": True})
    effective_rows: float
    unsupported_mass: float
    own_error: float
    extrapolation_error: float = field(metadata={"key": "reach_error"})
    population_shift: float
    epistemic: float
    aleatoric: float
    disagreement_factor: float = 1.0

    @property
    def total_error(self) -> float:
        return self.disagreement_factor * math.hypot(self.own_error, self.extrapolation_error)


@dataclass(frozen=True)
class LogRanking:
    ranking: list[RankedLog]


@dataclass(frozen=True)
class SharedContexts:
    source: str = field(metadata={"key": "from"})
    rows: int


@dataclass(frozen=True, kw_only=True)
class CompareSummary:
    format: int = SUMMARY_FORMAT
    decision: Decision
    unit: str
    notes: list[str]
    contexts: SharedContexts
    targets: dict[str, LogRanking]
    best: BestTarget
    by: str | None = field(metadata={"omit_none": True})
    segments: list[Segment] | None = field(metadata={"omit_none": True})
    checks: list[Check]
    context: list[str]


def summarize_comparison(
    summaries: Mapping[str, AssessSummary], rankings: Mapping[str, list[RankedLog]], contexts: SharedContexts
) -> CompareSummary:
    """Combine the logs' summaries. A check fails if it fails in any log. The most accurate log decides."""
    errors = {
        name: sum(
            entry.total_error for entries in rankings.values() for entry in entries if entry.log == name
        )
        for name in summaries
    }
    selected = min(errors, key=errors.__getitem__)
    most_accurate, source = (
        summaries[selected],
        f"That is from {selected}, the log with the least expected error.",
    )
    checks: dict[str, Check] = {}
    for name, summary in summaries.items():
        for check in summary.checks:
            known = checks.setdefault(check.name, replace(check, passed=True))
            if not check.passed:
                earlier = "" if known.passed else f"{known.detail} "
                checks[check.name] = Check(check.name, False, f"{earlier}In {name}: {check.detail}")
    return CompareSummary(
        decision=replace(most_accurate.decision, details=[source, *most_accurate.decision.details]),
        unit=most_accurate.unit,
        notes=list(dict.fromkeys(note for summary in summaries.values() for note in summary.notes)),
        contexts=contexts,
        targets={
            name: LogRanking(sorted(entries, key=lambda entry: entry.total_error))
            for name, entries in rankings.items()
        },
        best=most_accurate.best,
        by=most_accurate.by,
        segments=most_accurate.segments,
        checks=list(checks.values()),
        context=list(dict.fromkeys(column for summary in summaries.values() for column in summary.context)),
    )


def score_log(
    name: str, row_count: int, target: TargetSummary, own: Decomposition, shared: Decomposition
) -> RankedLog:
    """Combine a log's assessment of `target` with its ensemble's predictions on its `own` and the `shared` contexts."""
    increase, standard_error = _subtract_means(shared.epistemic, own.epistemic)
    return RankedLog(
        name,
        row_count,
        target.headline,
        target.effective_rows,
        target.unsupported_mass,
        own_error=target.headline.expected_error or 0.0,
        extrapolation_error=math.sqrt(max(0.0, increase - VARIANCE_Z * standard_error)),
        population_shift=float(own.mean.mean() - shared.mean.mean()),
        epistemic=float(shared.epistemic.mean()),
        aleatoric=float(shared.aleatoric.mean()),
    )


def add_population_bias(
    entry: RankedLog, own_means: Tensor, shared_means: Tensor, has_pool: bool
) -> RankedLog:
    """Complete the error of `score_log`, given the logs' consensus on the log's own and the shared contexts.

    With a pool, the whole difference in value is bias. Without one the deployment population is unknown, so the
    bias is only the part of that difference that the log's own ensemble fails to predict.
    """
    shift, standard_error = _subtract_means(own_means, shared_means)
    bias = shift if has_pool else shift - entry.population_shift
    error = math.sqrt(entry.extrapolation_error**2 + max(0.0, bias**2 - (SHIFT_Z * standard_error) ** 2))
    headline = replace(entry.headline, expected_error=math.hypot(entry.own_error, error))
    if error > entry.own_error:
        headline = _downgrade_headline(
            headline, "The shared contexts differ from this log's, which adds to its error."
        )
    return replace(entry, headline=headline, extrapolation_error=error, population_shift=shift)


def add_disagreement(entries: Sequence[RankedLog], has_pool: bool) -> list[RankedLog]:
    """Update each log's expected error by how far its value is from the precision-weighted mean of the others'.

    A gap of z standard errors multiplies the squared scale of a t distribution with d degrees of freedom by
    (d + z²) / (d + 1). Without a pool, `population_shift` is no error, but it does explain a gap.
    """
    values = [entry.headline.value or 0.0 for entry in entries]
    # The floor is the rounding error of a value that has no sampling error.
    floor = max(1e-9 * max(map(abs, values)), 1e-50)
    variances = [
        entry.total_error**2 + (not has_pool) * entry.population_shift**2 + floor**2 for entry in entries
    ]
    updated = []
    for index, entry in enumerate(entries):
        others = [other for other in range(len(entries)) if other != index]
        precision = sum(1 / variances[other] for other in others)
        gap = sum((values[index] - values[other]) / variances[other] for other in others) / precision
        z = abs(gap) / math.sqrt(variances[index] + 1 / precision)
        factor = math.sqrt((DEGREES_OF_FREEDOM + z**2) / (DEGREES_OF_FREEDOM + 1))
        headline = replace(entry.headline, expected_error=factor * entry.total_error)
        if z > MAX_DISAGREEMENT_Z:
            headline = _downgrade_headline(
                headline, f"This value is {z:.0f} standard errors from the other logs'."
            )
        updated.append(replace(entry, headline=headline, disagreement_factor=factor))
    return updated


def _downgrade_headline(headline: Headline, reason: str) -> Headline:
    verdict = Verdict.select_worst(headline.verdict, Verdict.UNCERTAIN)
    return replace(headline, verdict=verdict, reasons=[reason, *headline.reasons])


def _subtract_means(first: Tensor, second: Tensor) -> tuple[float, float]:
    """Return the difference between the means of two samples, and its standard error."""
    scores = UnitScores(first), UnitScores(second)
    return scores[0].mean - scores[1].mean, math.hypot(*(each.standard_error for each in scores))
