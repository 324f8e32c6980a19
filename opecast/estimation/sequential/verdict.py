"""The findings on one multi-step target, the list of checks, and the assumptions that remain."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from scipy.special import ndtri

from opecast.data.bandit.log import Target
from opecast.data.episodes.log import EpisodeLog
from opecast.estimation.bandit.checks.balance import check_balance
from opecast.estimation.bandit.checks.findings import SIGNIFICANCE, Finding, select_verdict, summarize_checks
from opecast.estimation.bandit.checks.fitted_targets import OverfittingTest
from opecast.estimation.bandit.checks.tails import check_rare_rewards
from opecast.estimation.bandit.evidence import Evidence
from opecast.estimation.bandit.intervals import compute_effective_count
from opecast.estimation.bandit.values import PolicyEstimate
from opecast.estimation.bandit.verdict import MAX_UNSUPPORTED_MASS, MIN_EFFECTIVE_CLUSTERS, MIN_EFFECTIVE_ROWS
from opecast.estimation.results import Check, Verdict, format_percent
from opecast.estimation.sequential.diagnostics import Diagnostics
from opecast.estimation.sequential.recursions import Nuisances
from opecast.estimation.sequential.step_ratios import StepRatios
from opecast.utilities.terminal import format_number

MIN_EXIT_PROBABILITY = 0.01
MAX_UNCORRECTED_MASS = 0.2
# A normal state that the target shifts by 1.5 standard deviations has about the first, and by 3 the second.
MAX_EXTRAPOLATION, MAX_SUPPORTED_EXTRAPOLATION = 0.2, 0.75
# In standard deviations of the logged returns.
MAX_HALF_WIDTH = 0.5
PASSED_DETAILS = {
    "markov": "Given the context, an episode's past was not found to predict its future.",
    "ratios": "Products of the per-step importance ratios give the same values as the marginal ratios.",
    "extrapolation": "No target was found to lead to states that the logged episodes lack.",
}


def list_findings(
    log: EpisodeLog,
    target: Target,
    estimate: PolicyEstimate,
    nuisances: Nuisances,
    ratios: StepRatios,
    diagnostics: Diagnostics,
) -> list[Finding]:
    findings = [*_check_overlap(ratios, diagnostics), *_check_ratios(log, ratios, diagnostics)]
    if select_verdict(findings) != Verdict.UNSUPPORTED:
        findings += _check_precision(log, estimate, diagnostics)
    return [*findings, *_check_decisions(log, target, nuisances, ratios, diagnostics)]


def _check_overlap(ratios: StepRatios, diagnostics: Diagnostics) -> Iterator[Finding]:
    if (share := diagnostics.exit_probability) >= MIN_EXIT_PROBABILITY:
        reason = (
            f"In about {format_percent(share)} of its episodes the target does what the logger almost never did in "
            "such a context. The interval allows any return for those."
        )
        yield Finding(
            Verdict.UNSUPPORTED if share >= MAX_UNSUPPORTED_MASS else Verdict.UNCERTAIN, reason, "support"
        )
    if diagnostics.extrapolation > MAX_EXTRAPOLATION:
        reason = "Step by step the target leads to states that few logged episodes reach, so its value is extrapolated."
        is_far = diagnostics.extrapolation > MAX_SUPPORTED_EXTRAPOLATION
        yield Finding(Verdict.UNSUPPORTED if is_far else Verdict.UNCERTAIN, reason, "extrapolation")
    if ratios.uncorrected > MAX_UNCORRECTED_MASS:
        reason = (
            f"Overlap is poor: for about {format_percent(ratios.uncorrected)} of the target's decisions the log has "
            "too few rows to check the value model."
        )
        yield Finding(
            Verdict.UNCERTAIN, reason, growth_factor=(ratios.uncorrected / MAX_UNCORRECTED_MASS) ** 2
        )


def _check_ratios(log: EpisodeLog, ratios: StepRatios, diagnostics: Diagnostics) -> Iterator[Finding]:
    if abs(diagnostics.history_z) > -ndtri(SIGNIFICANCE / 2 / len(log.decisions.targets)):
        reason = (
            "Products of the per-step importance ratios give another value, so the context seems to omit part of the "
            "state. The interval was widened."
        )
        yield Finding(Verdict.UNCERTAIN, reason, "ratios")
    if (mean := ratios.clipped.mean()) > 1.05 + 4 * ratios.clipped.std() / len(log.steps) ** 0.5:
        reason = (
            f"The importance ratios average {mean:.2f} instead of 1, so the propensities do not fit the log."
        )
        yield Finding(Verdict.UNCERTAIN, reason, "support")


def _check_precision(
    log: EpisodeLog, estimate: PolicyEstimate, diagnostics: Diagnostics
) -> Iterator[Finding]:
    count, std = max(diagnostics.effective_episodes, 1.0), estimate.evidence.reward_std
    half_width = (estimate.interval.high - estimate.interval.low) / 2
    scores = estimate.clipped.scores
    cluster_count = compute_effective_count(scores.sum_by_unit(estimate.clipped.weights))
    if count < MIN_EFFECTIVE_ROWS:
        reason = f"The estimate is based on only {count:.0f} effective episodes."
        yield Finding(Verdict.UNCERTAIN, reason, growth_factor=MIN_EFFECTIVE_ROWS / count)
    elif scores.cluster_ids is not None and cluster_count < MIN_EFFECTIVE_CLUSTERS:
        reason = f"The estimate is based on only {cluster_count:.0f} effective clusters."
        yield Finding(Verdict.UNCERTAIN, reason, growth_factor=MIN_EFFECTIVE_CLUSTERS / max(cluster_count, 1))
    elif half_width > MAX_HALF_WIDTH * std > 0:
        reason = (
            f"The interval is wide: ±{format_number(half_width)}, where the return's standard deviation is "
            f"{format_number(std)}."
        )
        yield Finding(Verdict.UNCERTAIN, reason, growth_factor=(half_width / (MAX_HALF_WIDTH * std)) ** 2)
    yield from check_rare_rewards(estimate.clipped.weights, log.returns)


def _check_decisions(
    log: EpisodeLog, target: Target, nuisances: Nuisances, ratios: StepRatios, diagnostics: Diagnostics
) -> Iterator[Finding]:
    """Run the one-step checks on single decisions, whose outcome is the reward plus the next state's value."""
    outcomes = nuisances.action_values + nuisances.residuals
    noise = diagnostics.residual_stds[log.steps] ** 2
    arrays = (
        outcomes,
        ratios.clipped,
        nuisances.action_values,
        noise,
        nuisances.values,
        ratios.unlogged,
        0 * noise,
    )
    evidence = Evidence(*map(torch.from_numpy, arrays))  # type: ignore[arg-type]
    decisions = replace(log.decisions, rewards=outcomes)
    # Where states repeat, a sound target can know effects of single states that the value model cannot learn.
    if decisions.features.iloc[:10_000].duplicated().mean() < 0.5:
        yield from OverfittingTest(decisions).check_target(target, evidence)
    if decisions.propensities is None:
        yield from (finding for _, finding in check_balance(decisions, {"": evidence}))


def list_checks(
    log: EpisodeLog, shared: Sequence[Finding], by_target: Mapping[str, Sequence[Finding]]
) -> list[Check]:
    cut_off_count = int(log.is_cut_off.sum())
    endings = (
        f"{cut_off_count:,} episodes are cut off, and the others stand in for them."
        if cut_off_count
        else "Every episode is taken to end at its last row. If some were cut off, mark the ends with --terminal."
    )
    checks = [
        check
        for check in summarize_checks(log.returns, shared, by_target)
        if check.name not in ("time", "kernel_bias", "episodes")
    ]
    for name, passed_detail in {"endings": endings, **PASSED_DETAILS}.items():
        reasons = [each.reason for each in shared if each.check == name]
        failed = {
            target: each.reason for target, own in by_target.items() for each in own if each.check == name
        }
        reasons += [f"For {', '.join(map(repr, failed))}: {reason}" for reason in set(failed.values())]
        checks.append(Check(name, not reasons, " ".join(reasons) or passed_detail))
    return checks


def list_assumptions(log: EpisodeLog) -> list[str]:
    assumptions = [
        "No hidden confounding: whatever guided the logged actions and also affects later rewards is in the context.",
        "Each row's context was recorded before its action, and a target uses only the episode's past and present.",
        "The targets were not fitted on these episodes. The check for that needs contexts that rarely repeat.",
        "After the log ends, episodes start and respond to actions as they did, and do not affect one another.",
    ]
    if log.is_cut_off.any():
        assumptions.append(
            "Given the context, an episode that was cut off would have continued as the others did."
        )
    if log.decisions.declared_range is None and not log.decisions.is_binary:
        assumptions.append(
            "Rewards of actions that were not logged lie within the observed range, unless --reward-range is set."
        )
    return assumptions
