"""The verdict on one target, from its overlap, weights and precision and from the checks' findings."""

from collections.abc import Iterator, Sequence

import numpy as np

from opecast.data.bandit.log import BanditLog, Target
from opecast.data.bandit.objective import Objective
from opecast.data.tables.header import quote_value
from opecast.estimation.bandit.checks.findings import Finding, select_verdict
from opecast.estimation.bandit.checks.support import SupportGap
from opecast.estimation.bandit.checks.tails import check_rare_rewards
from opecast.estimation.bandit.intervals import compute_effective_count
from opecast.estimation.bandit.records import Headline
from opecast.estimation.bandit.values import PolicyEstimate
from opecast.estimation.results import Verdict, format_percent, mark_private
from opecast.functional.unit_scores import UnitScores
from opecast.utilities.terminal import format_number

MAX_UNSUPPORTED_MASS = 0.1
MAX_UNCORRECTED_MASS = 0.1
MIN_EFFECTIVE_ROWS = 30
MIN_EFFECTIVE_CLUSTERS = 10
# In standard deviations of the reward.
MAX_HALF_WIDTH = 0.4
MAX_WEIGHT_SHARE = 0.1
MAX_WEIGHT_RELATIVE_ERROR = 0.3


def list_findings(
    estimate: PolicyEstimate, target: Target, log: BanditLog, gaps: Sequence[SupportGap] = ()
) -> list[Finding]:
    findings = [*_check_overlap(estimate, target, log, gaps), *_check_weights(estimate, log)]
    if select_verdict(findings) != Verdict.UNSUPPORTED:
        findings += [*_check_precision(estimate, log), *check_rare_rewards(estimate.clipped.row_weights, log)]
    return findings


def build_headline(estimate: PolicyEstimate, findings: Sequence[Finding], log: BanditLog) -> Headline:
    """Combine `findings` into a verdict. Its reasons are in order of severity."""
    verdict = select_verdict(findings)
    reasons = [
        finding.reason for level in reversed(Verdict) for finding in findings if finding.verdict == level
    ]
    if verdict == Verdict.RELIABLE:
        reasons.append(
            f"The log covers the target's actions, with {estimate.clipped.effective_rows:,.0f} effective rows."
        )
    if log.propensities is None and len(log.features.columns):
        reasons.append("The log has no propensities, so the behaviour policy was fitted from the contexts.")
    return Headline(estimate.value, estimate.interval, verdict, reasons, estimate.expected_error)


def _check_overlap(
    estimate: PolicyEstimate, target: Target, log: BanditLog, gaps: Sequence[SupportGap]
) -> Iterator[Finding]:
    clipped, unlogged = estimate.clipped, estimate.evidence.average(estimate.evidence.unlogged)
    verdict = Verdict.UNSUPPORTED if clipped.unsupported >= MAX_UNSUPPORTED_MASS else Verdict.UNCERTAIN
    sparse_actions = describe_sparse_actions(estimate, target, log)
    mostly = f" (mostly {sparse_actions})" if sparse_actions else ""
    if unlogged > 0:
        reason = (
            f"{format_percent(unlogged)} of the target's decisions take {_describe_unlogged(target, log, gaps)}. "
            "The interval allows any reward there."
        )
        # A few continuous actions lie beyond the logged range by chance, and a softmax gives every action some mass.
        is_material = unlogged >= (0.005 if log.labels is None else min(0.005, 0.5 / len(log)))
        yield Finding(verdict, reason, "support") if is_material else Finding(Verdict.RELIABLE, reason)
    if (deficient := clipped.unsupported - unlogged) > 0:
        known = "" if log.observed is None else " with a known reward"
        reason = (
            f"In about {format_percent(deficient)} of its decisions the target does what the logger almost never did"
            f"{known} in such contexts{mostly}: the importance weights average "
            f"{estimate.evidence.average(estimate.evidence.weights):.2f}. The interval allows any reward there."
        )
        yield Finding(verdict, reason, "support")
    if (uncorrected := clipped.uncorrected - clipped.unsupported) >= MAX_UNCORRECTED_MASS:
        reason = (
            f"Overlap is poor: for about {format_percent(uncorrected)} of the target's decisions the log has too few "
            f"rows to check the reward model{mostly}."
        )
        yield Finding(
            Verdict.UNCERTAIN, reason, growth_factor=(clipped.uncorrected / MAX_UNCORRECTED_MASS) ** 2
        )


def _describe_unlogged(target: Target, log: BanditLog, gaps: Sequence[SupportGap]) -> str:
    if log.labels is None:
        return "values outside the logged range of actions"
    absent = np.flatnonzero((compute_action_shares(target, log) > 0) & (log.action_counts == 0))
    parts = [f"{describe_actions(log, absent)}, which the log never holds"] if len(absent) else []
    masses = [float((target.mass * (target.actions == gap.action))[gap.rows].sum()) for gap in gaps]
    if any(masses):
        action, _, rule = gaps[int(np.argmax(masses))]
        parts.append(
            f"{describe_actions(log, np.array([action]))} where {mark_private(rule)}, which the logger never took there"
        )
    return ", and ".join(parts) or "actions that the logger could not take in those contexts"


def _check_weights(estimate: PolicyEstimate, log: BanditLog) -> Iterator[Finding]:
    weights = estimate.evidence.weights
    if log.propensities is not None:
        row = int(weights.argmax())
        if weights[row] > max(MAX_WEIGHT_SHARE * len(log), 10):
            reason = f"{_describe_propensity(log, row)}, so its weight would dominate the estimate. It was clipped."
            yield Finding(
                Verdict.UNCERTAIN, reason, growth_factor=float(weights[row]) / MAX_WEIGHT_SHARE / len(log)
            )
        elif log.labels is not None and log.propensities.min() * len(log) * len(log.labels) < 1e-3:
            reason = (
                f"{_describe_propensity(log, int(log.propensities.argmin()))}, which is implausible in a log of this "
                "size. It has little weight for this target."
            )
            yield Finding(Verdict.RELIABLE, reason)
    elif (error := estimate.evidence.weight_relative_error) > MAX_WEIGHT_RELATIVE_ERROR:
        reason = f"The fitted propensities have a relative error of about {error:.0%}, which could hide poor overlap."
        yield Finding(Verdict.UNCERTAIN, reason, growth_factor=(error / MAX_WEIGHT_RELATIVE_ERROR) ** 2)
    clipped = estimate.evidence.build_scores(weights.clamp_max(len(log) ** 0.5))
    if clipped.mean > 1.05 + 4 * clipped.standard_error:
        reason = (
            f"The importance weights average {clipped.mean:.2f} where they should average 1, so the propensities do "
            "not fit the logged actions. The weights were rescaled."
        )
        yield Finding(Verdict.UNCERTAIN, reason, "support")


def _describe_propensity(log: BanditLog, row: int) -> str:
    propensity = mark_private(f"{np.asarray(log.propensities)[row]:.3g}")
    return f"Row {mark_private(log.get_row_name(row))} has a propensity of {propensity}"


def _check_precision(estimate: PolicyEstimate, log: BanditLog) -> Iterator[Finding]:
    clipped, reward_std = estimate.clipped, estimate.evidence.reward_std
    effective_rows = max(clipped.effective_rows, 1.0)
    units = UnitScores(clipped.weights, cluster_ids=estimate.evidence.cluster_ids)
    effective_clusters = max(compute_effective_count(units.sum_by_unit(clipped.row_weights)), 1.0)
    half_width = (estimate.interval.high - estimate.interval.low) / 2
    # The verdict does not depend on the confidence level.
    limit = MAX_HALF_WIDTH * reward_std * log.objective.z / Objective().z
    if effective_rows < MIN_EFFECTIVE_ROWS:
        reason = f"The estimate is based on only {effective_rows:.0f} effective rows."
        yield Finding(Verdict.UNCERTAIN, reason, growth_factor=MIN_EFFECTIVE_ROWS / effective_rows)
    elif effective_clusters < MIN_EFFECTIVE_CLUSTERS:
        reason = f"The estimate is based on only {effective_clusters:.0f} effective clusters."
        yield Finding(Verdict.UNCERTAIN, reason, growth_factor=MIN_EFFECTIVE_CLUSTERS / effective_clusters)
    elif half_width > limit > 0:
        reason = (
            f"The interval is wide: ±{format_number(half_width)}, where the reward's standard deviation is "
            f"{format_number(reward_std)}."
        )
        yield Finding(Verdict.UNCERTAIN, reason, growth_factor=(half_width / limit) ** 2)


def compute_action_shares(target: Target, log: BanditLog) -> np.ndarray:
    mass = target.mass if log.sample_weights is None else target.mass * log.sample_weights[:, None]
    return np.bincount(target.actions.ravel(), mass.ravel(), len(log.labels or ())) / mass.sum()


def describe_actions(log: BanditLog, codes: np.ndarray) -> str:
    names = ", ".join(quote_value((log.labels or ())[code]) for code in codes[:5])
    more = f" and {len(codes) - 5} more" if len(codes) > 5 else ""
    return f"the action{'s' * (len(codes) > 1)} {names}{more}"


def describe_sparse_actions(estimate: PolicyEstimate, target: Target, log: BanditLog) -> str | None:
    """Name the actions on which the target's mass most exceeds the weights' total."""
    if log.labels is None:
        return None
    weight_shares = np.bincount(log.actions, estimate.clipped.row_weights.numpy(), len(log.labels)) / len(log)
    gaps = compute_action_shares(target, log) - weight_shares
    largest = np.argsort(-gaps)[:3]
    return describe_actions(log, largest[gaps[largest] >= gaps.max() / 2]) if gaps.max() > 0 else None
