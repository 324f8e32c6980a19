"""Each target's value and lift within the segments of one column, with intervals that hold jointly."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from opecast.data.bandit.log import MIN_ROWS, BanditLog
from opecast.data.bandit.log_parts import take_rows
from opecast.data.tables.header import quote_value
from opecast.estimation.bandit.checks.dependence import encode_column
from opecast.estimation.bandit.checks.findings import SIGNIFICANCE, Finding
from opecast.estimation.bandit.checks.leaks import build_action_weights, compute_excess_p_value
from opecast.estimation.bandit.checks.selection import compute_joint_quantile, find_largest_errors
from opecast.estimation.bandit.contrasts import Contrasts
from opecast.estimation.bandit.records import Headline, Segment, SegmentTarget
from opecast.estimation.bandit.values import (
    PolicyEstimate,
    estimate_difference,
    estimate_logging_value,
    estimate_value,
    widen_interval,
)
from opecast.estimation.bandit.verdict import build_headline, list_findings
from opecast.estimation.decision import Recommendation, select_recommendation
from opecast.estimation.results import ValueEstimate, Verdict, mark_private
from opecast.functional.unit_scores import simulate_errors

MAX_SEGMENTED_TARGETS = 12
MAX_NAMED_SEGMENTS = 5
# Fitted propensities alone can raise a segment's mean weight by this factor.
MAX_MISFIT_RATIO = 1.1
TOO_FEW_ROWS = Headline(None, None, Verdict.UNSUPPORTED, ["It has too few rows."], None)


def has_enough_rows(log: BanditLog, rows: np.ndarray) -> bool:
    return (
        len(rows) if log.sample_weights is None else int(np.count_nonzero(log.sample_weights[rows]))
    ) >= MIN_ROWS


def take_subgroup(log: BanditLog, rows: np.ndarray) -> BanditLog:
    """Return the log of some `rows`, with the whole log's reward range."""
    return replace(take_rows(log, rows, log.name), declared_range=log.reward_range)


def build_subgroup_headline(
    estimate: PolicyEstimate, name: str, subgroup: BanditLog, findings: Sequence[Finding]
) -> Headline:
    """Judge the target `name` on a subgroup's own overlap, and on the whole log's failed checks among `findings`."""
    inherited = [finding for finding in findings if finding.check not in (None, "support")]
    return build_headline(
        estimate, [*inherited, *list_findings(estimate, subgroup.targets[name], subgroup)], subgroup
    )


def check_segments(log: BanditLog, propensities: Tensor) -> list[Finding]:
    """Test whether the segments predict the action better than `propensities` allow, which would bias their values."""
    is_fitted = log.propensities is None
    if log.segments is None or (is_fitted and log.segments.name in log.features):
        return []
    weights = build_action_weights(replace(log, propensities=propensities.numpy()))
    weights = weights / (MAX_MISFIT_RATIO if is_fitted else 1)
    if compute_excess_p_value(encode_column(log.segments), weights, log) >= SIGNIFICANCE:
        return []
    reason = (
        f"No values are given by {quote_value(log.segments.name)}, because it varies with the action more than the "
        "propensities allow. Either the action changed it, or it guided the action"
    )
    if is_fitted:
        return [Finding(Verdict.UNCERTAIN, f"{reason} and belongs in --context.", "leaks")]
    return [Finding(Verdict.RELIABLE, f"{reason} and the propensities are wrong.", "leaks")]


def summarize_segments(
    contrasts: Contrasts,
    findings: Mapping[str, Sequence[Finding]],
    challenger: str,
    excluded: Collection[str],
    seed: int,
) -> list[Segment]:
    """Estimate the `challenger` and the best targets in each segment. The `excluded` ones are recommended in none."""
    log, objective = contrasts.log, contrasts.objective
    assert log.segments is not None
    kept = {*contrasts.ranked[:MAX_SEGMENTED_TARGETS], challenger, objective.baseline}
    names = [name for name in contrasts.estimates if name in kept]
    rows_by_label = log.segments.groupby(log.segments, observed=True).indices
    estimates: dict[str, dict[str | None, PolicyEstimate]] = {
        str(label): {
            None: estimate_logging_value(contrasts.logging.evidence.select_rows(rows), log),
            **{
                name: estimate_value(contrasts.estimates[name].evidence.select_rows(rows), log)
                for name in names
            },
        }
        for label, rows in rows_by_label.items()
        if has_enough_rows(log, rows)
    }
    value_z, lift_z = _compute_quantiles(list(estimates.values()), log, seed)

    def summarize_target(
        name: str, policies: Mapping[str | None, PolicyEstimate], part: BanditLog
    ) -> SegmentTarget:
        headlines = {
            each: build_subgroup_headline(policies[each], each, part, findings[each])
            for each in (name, objective.baseline)
            if each is not None
        }
        value = ValueEstimate(policies[name].value, widen_interval(policies[name], log, value_z))
        verdict = Verdict.select_worst(*(headline.verdict for headline in headlines.values()))
        if name == objective.baseline:
            return SegmentTarget(value, verdict, None, None)
        lift = estimate_difference(policies[name], policies[objective.baseline], log, lift_z)
        if verdict == Verdict.UNSUPPORTED or any(each in excluded for each in headlines):
            return SegmentTarget(value, verdict, lift, Recommendation.CANNOT_TELL)
        return SegmentTarget(value, verdict, lift, select_recommendation(lift.interval, objective))

    segments, weights = [], contrasts.logging.evidence.relative_weights
    for label in log.segments.cat.remove_unused_categories().cat.categories:
        rows, logging, targets = rows_by_label[label], None, {}
        if policies := estimates.get(label):
            logging = ValueEstimate(policies[None].value, widen_interval(policies[None], log, value_z))
            part = take_subgroup(log, rows)
            targets = {name: summarize_target(name, policies, part) for name in names}
        segments.append(
            Segment(mark_private(label), len(rows), float(weights[rows].sum()) / len(log), logging, targets)
        )
    return segments


def describe_segments(segments: Sequence[Segment] | None, column: str | None, target: str) -> list[str]:
    """Say in which segments `target` is better than the baseline, and in which worse."""
    clauses = []
    for recommendation, word in ((Recommendation.SWITCH, "better"), (Recommendation.KEEP, "worse")):
        labels = [
            segment.segment
            for segment in segments or ()
            if target in segment.targets and segment.targets[target].recommendation == recommendation
        ]
        more = f" and {len(labels) - MAX_NAMED_SEGMENTS} more" * (len(labels) > MAX_NAMED_SEGMENTS)
        names = ", ".join(f"'{label}'" for label in labels[:MAX_NAMED_SEGMENTS])
        clauses += [f"{word} for {names}{more}"] if labels else []
    if not clauses:
        return [f"No single segment of {column!r} shows a clear difference."] if segments else []
    return [f"By {column!r}, it is {' and '.join(clauses)}."]


def _compute_quantiles(
    segments: Sequence[Mapping[str | None, PolicyEstimate]], log: BanditLog, seed: int
) -> tuple[float, float]:
    """Return the normal quantiles at which all the values, and all the lifts, hold together.

    The segments are simulated as independent. That is conservative if clusters span them (Šidák 1967).
    """
    values, lifts = [], []
    for index, policies in enumerate(segments):
        errors = simulate_errors([policy.clipped.scores for policy in policies.values()], seed + index).T
        baseline, scale = errors[list(policies).index(log.objective.baseline)], float(errors.std())
        values.append(find_largest_errors(errors, scale))
        lifts.append(find_largest_errors(errors[1:] - baseline, scale))
    return compute_joint_quantile(values, log.objective), compute_joint_quantile(lifts, log.objective)
