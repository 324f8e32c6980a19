"""From a target's lift over a baseline to a recommendation, and the sentence that states it."""

import math
from dataclasses import dataclass, field
from enum import StrEnum
from statistics import NormalDist

from opecast.data.bandit.objective import Objective
from opecast.estimation.results import (
    Interval,
    PrivateInterval,
    ValueEstimate,
    Verdict,
    format_level,
    format_percent,
    mark_private,
    round_up,
)
from opecast.utilities.terminal import format_number

# The probability with which the advised number of rows settles the decision.
POWER = 0.8
# A lift near 0 would need endless rows, so the advice is for a lift of at least this share of the margin of error.
MIN_DETECTED_SHARE = 0.25


class Recommendation(StrEnum):
    SWITCH = "switch"
    KEEP = "keep"
    CANNOT_TELL = "cannot tell"


@dataclass(frozen=True)
class Sensitivity:
    """How strong a hidden confounder must be to change the decision.

    A strength is the share that it explains of the remaining variation in both the reward and the choice of action.

    Attributes:
        robustness_value: The strength at which the bias can equal the lift.
        interval_robustness_value: The strength at which the lift's interval can reach 0.
        strongest_column: The context column that confounds most, with its `strongest_strength`.
    """

    robustness_value: float
    interval_robustness_value: float
    strongest_column: str | None
    strongest_strength: float | None


@dataclass(frozen=True, kw_only=True)
class Decision:
    """`baseline` is None for the logging policy. `lift` is the target minus the baseline, whichever is better.

    Attributes:
        relative_lift: `lift` over the size of the baseline's value, or None if that value could be 0.
        more_rows: With `cannot tell`, the additional rows that would tell, or None if no number would.
        details: The sentences that follow `sentence`.
    """

    recommendation: Recommendation
    sentence: str
    details: list[str]
    target: str
    baseline: str | None
    lift: ValueEstimate
    relative_lift: ValueEstimate | None
    changed_fraction: float | None
    verdict: Verdict
    more_rows: int | None
    level: float
    lower_is_better: bool
    sensitivity: Sensitivity | None = field(metadata={"omit_none": True})


@dataclass(frozen=True, kw_only=True)
class Lift:
    """A target against its baseline: all that `build_decision` needs.

    Attributes:
        estimate: The target's value minus the baseline's, with a paired interval that allows for any selection.
        baseline_value: The baseline's own value.
        correlation: The correlation between the errors of those two.
        allowances: The lengths, below and above, of the parts of the interval that more rows do not shorten.
        unit: What a value is, as in "mean spend per decision".
        sample_size: The number of `sample_name`, such as rows or episodes, in the log.
        verdict: The worse of the two policies' verdicts, and its main `reason`.
        is_eligible: False if `reason` rules out a recommendation whatever the interval is.
        advice: What data would help, if more of the same would not.
    """

    target: str
    estimate: ValueEstimate
    baseline_value: ValueEstimate
    correlation: float = 0.0
    allowances: tuple[float, float] = (0.0, 0.0)
    changed_fraction: float | None
    unit: str
    sample_size: int
    sample_name: str = "rows"
    verdict: Verdict = Verdict.RELIABLE
    reason: str = ""
    is_eligible: bool = True
    advice: str = ""
    sensitivity: Sensitivity | None = None


def select_recommendation(interval: Interval, objective: Objective) -> Recommendation:
    """Recommend by the side of 0 on which the whole `interval` of a lift lies."""
    worst, best = sorted(objective.sign * end for end in interval)
    if worst > 0:
        return Recommendation.SWITCH
    return Recommendation.KEEP if best < 0 else Recommendation.CANNOT_TELL


def build_decision(lift: Lift, objective: Objective) -> Decision:
    """Decide between a target and the baseline of `objective`.

    >>> gain, baseline = ValueEstimate(0.5, Interval(0.3, 0.7)), ValueEstimate(2.0, Interval(2.0, 2.0))
    >>> lift = Lift(
    ...     target="new", estimate=gain, baseline_value=baseline, changed_fraction=0.4, unit="spend", sample_size=900
    ... )
    >>> print(build_decision(lift, Objective()).sentence.replace(", ", ",\\n"))
    Switch to 'new': against the logging policy it raises the spend by 0.5 (95% interval 0.3 to 0.7),
    or 25% (15% to 35%),
    and it changes 40% of the decisions.
    """
    recommendation = select_recommendation(lift.estimate.interval, objective)
    if lift.changed_fraction == 0:
        recommendation = Recommendation.KEEP
    elif not lift.is_eligible:
        recommendation = Recommendation.CANNOT_TELL
    relative, more_rows = compute_relative_lift(lift.estimate, lift.baseline_value, lift.correlation), None
    details = [] if lift.verdict == Verdict.RELIABLE else [f"The estimate is {lift.verdict}. {lift.reason}"]
    if recommendation == Recommendation.CANNOT_TELL and lift.is_eligible:
        more_rows, advice = _advise_on_sample_size(lift, objective)
        details.insert(0, advice)
    if recommendation == Recommendation.CANNOT_TELL and more_rows is None and lift.advice:
        details.append(lift.advice)
    if lift.sensitivity and lift.changed_fraction != 0 and recommendation != Recommendation.CANNOT_TELL:
        details.append(_describe_sensitivity(lift.sensitivity))
    return Decision(
        recommendation=recommendation,
        sentence=_describe_decision(recommendation, lift, relative, objective),
        details=details,
        target=lift.target,
        baseline=objective.baseline,
        lift=lift.estimate,
        relative_lift=relative,
        changed_fraction=lift.changed_fraction,
        verdict=lift.verdict,
        more_rows=more_rows,
        level=objective.level,
        lower_is_better=objective.lower_is_better,
        sensitivity=lift.sensitivity,
    )


def compute_relative_lift(
    lift: ValueEstimate, baseline: ValueEstimate, correlation: float
) -> ValueEstimate | None:
    """Return r = d / |b| for the lift d and the baseline's value b, or None if b could be 0.

    Each end solves (d - r·b)² = h² - 2·r·c·h·k + r²·k² (Fieller 1954), where h and k are the margins of d and b, and
    c is their `correlation`. The interval therefore excludes 0 exactly when the lift's does.

    >>> exact, noisy = ValueEstimate(1.0, Interval(1.0, 1.0)), ValueEstimate(3.0, Interval(2.0, 4.0))
    >>> compute_relative_lift(exact, noisy, 0.0).interval
    Interval(low=0.25, high=0.5)
    """
    size, baseline_margin = abs(baseline.value), max(abs(end - baseline.value) for end in baseline.interval)
    if size <= baseline_margin:
        return None
    quadratic, ends = size**2 - baseline_margin**2, []
    for side, end in zip((-1, 1), lift.interval, strict=True):
        margin = abs(end - lift.value)
        linear = lift.value * size - correlation * math.copysign(margin * baseline_margin, baseline.value)
        root = math.sqrt(max(linear**2 - quadratic * (lift.value**2 - margin**2), 0.0))
        ends.append((linear + side * root) / quadratic)
    return ValueEstimate(lift.value / size, type(lift.interval)(*ends))


def _advise_on_sample_size(lift: Lift, objective: Objective) -> tuple[int | None, str]:
    """Size the log so that a true lift equal to the estimate is detected with probability `POWER`."""
    value, (low, high) = lift.estimate.value, lift.estimate.interval
    margin, allowance = (value - low, lift.allowances[0]) if value > 0 else (high - value, lift.allowances[1])
    effect = max(abs(value), MIN_DETECTED_SHARE * margin)
    if allowance >= effect:
        return (
            None,
            f"More {lift.sample_name} like these would not tell: they say nothing about some of the decisions.",
        )
    factor = (
        (1 + NormalDist().inv_cdf(POWER) / objective.z) * (margin - allowance) / (effect - allowance)
    ) ** 2
    count = round_up((factor - 1) * lift.sample_size)
    return count, (
        f"About {count:,} more {lift.sample_name}, beyond the {lift.sample_size:,} in the log, would probably tell if "
        f"the true difference is at least {format_number(effect, 2)}."
    )


def name_baseline(baseline: str | None) -> str:
    return "the logging policy" if baseline is None else repr(baseline)


def _describe_decision(
    recommendation: Recommendation, lift: Lift, relative: ValueEstimate | None, objective: Objective
) -> str:
    target, baseline = repr(lift.target), name_baseline(objective.baseline)
    if lift.changed_fraction == 0:
        return f"Keep {baseline}: {target} makes the same decisions."
    is_tentative, is_signed = lift.verdict != Verdict.RELIABLE, recommendation == Recommendation.CANNOT_TELL
    direction, verb = (1, "raises") if lift.estimate.value > 0 else (-1, "lowers")
    qualifier = "" if lift.is_eligible else "taken at face value "
    opening = {
        Recommendation.SWITCH: f"{'Probably switch' if is_tentative else 'Switch'} to {target}: against {baseline} it",
        Recommendation.KEEP: f"{'Probably keep' if is_tentative else 'Keep'} {baseline}: against it {target}",
        Recommendation.CANNOT_TELL: f"Cannot tell whether {target} beats {baseline}: {qualifier}it",
    }[recommendation]

    def describe_estimate(estimate: ValueEstimate, scale: int, suffix: str, label: str) -> str:
        factor = scale if is_signed else scale * direction
        value, low, high = (
            f"{'+' * (is_signed and number > 0)}{format_number(float(number), 2 if suffix else 3)}{suffix}"
            for number in (factor * estimate.value, *sorted(factor * end for end in estimate.interval))
        )
        ends = f"{low} to {high}"
        return f"{value} ({label}{mark_private(ends) if isinstance(lift.estimate.interval, PrivateInterval) else ends})"

    absolute = describe_estimate(lift.estimate, 1, "", f"{format_level(objective.level)} interval ")
    parts = [f"{opening} {'moves' if is_signed else verb} the {lift.unit} by {absolute}"]
    parts += [f"or {describe_estimate(relative, 100, '%', '')}"] if relative else []
    if lift.changed_fraction is not None:
        parts.append(f"and it changes {format_percent(lift.changed_fraction)} of the decisions")
    return f"{', '.join(parts)}."


def _describe_sensitivity(sensitivity: Sensitivity) -> str:
    sentence = (
        "The logged actions may not have been random. To reverse this decision, a factor that is not in the log would "
        f"have to explain {format_percent(sensitivity.robustness_value)} of what is still unexplained in both the "
        "choice of action and the outcome; "
        f"{format_percent(sensitivity.interval_robustness_value)} would put it in doubt."
    )
    if sensitivity.strongest_strength is None:
        return sentence
    comparison = "would" if sensitivity.strongest_strength >= sensitivity.robustness_value else "would not"
    return (
        f"{sentence} The strongest factor in the log, {sensitivity.strongest_column!r}, explains "
        f"{format_percent(sensitivity.strongest_strength)}, so a hidden one like it {comparison} be enough."
    )
