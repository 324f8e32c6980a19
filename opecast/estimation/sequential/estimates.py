"""Each target's expected return and interval, from the cross-fitted recursions.

The interval is that of one-step estimates, over one score for each episode. Its allowance for bias combines the value
model's error on the mass that no residual corrects, the product of the two models' errors, and any significant
disagreement with products of per-step ratios. That product is not observable. It grows with the doubly robust
correction and with the shift of the states, so both enter. Episodes that leave the logger's support get any return.
"""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from opecast.data.bandit.log import Target
from opecast.data.episodes.inputs import EpisodeInputs
from opecast.data.episodes.log import EpisodeLog
from opecast.estimation.bandit.checks.findings import Finding
from opecast.estimation.bandit.checks.support import find_support_gaps
from opecast.estimation.bandit.checks.tails import add_tail_allowance, check_tail, estimate_tail
from opecast.estimation.bandit.evidence import Evidence
from opecast.estimation.bandit.intervals import ClippedEstimate
from opecast.estimation.bandit.values import PolicyEstimate, estimate_logging_value, widen_interval
from opecast.estimation.results import Check, Interval
from opecast.estimation.sequential.diagnostics import Diagnostics, compute_diagnostics
from opecast.estimation.sequential.markov import add_history
from opecast.estimation.sequential.recursions import FeatureMap, Nuisances, fit_linear_ratios, fit_nuisances
from opecast.estimation.sequential.screening import screen_episodes
from opecast.estimation.sequential.step_ratios import MODEL_ERROR, StepRatios, compute_step_ratios
from opecast.estimation.sequential.verdict import MAX_SUPPORTED_EXTRAPOLATION, list_checks, list_findings
from opecast.functional.feature_maps import expand_features

# The allowance for the product of the two models' errors, as a share of the doubly robust correction.
CORRECTION_SHARE = 0.5
RANDOM_FEATURE_COUNT = 96
# The targets' arrays are held for about this many (row, target, code) cells at a time.
CHUNK_CELL_COUNT = 2**25


class TargetFit(NamedTuple):
    """One target's (rows,) `nuisances` and `ratios`, and what was measured from them."""

    nuisances: Nuisances
    ratios: StepRatios
    diagnostics: Diagnostics


@dataclass(frozen=True)
class EpisodeEstimates:
    """Each estimate's `clipped.scores` has one score for each episode. `findings` include those that all share."""

    inputs: EpisodeInputs
    propensities: np.ndarray
    targets: dict[str, PolicyEstimate]
    logging: PolicyEstimate
    fits: dict[str, TargetFit]
    findings: dict[str, list[Finding]]
    checks: list[Check]


def _fit_random_features(inputs: EpisodeInputs) -> FeatureMap:
    return lambda states, fold: expand_features(states, RANDOM_FEATURE_COUNT, inputs.seed)


def estimate_returns(
    log: EpisodeLog,
    seed: int = 0,
    named_columns: Collection[str] = (),
    fit_features: Callable[[EpisodeInputs], FeatureMap] = _fit_random_features,
    fit_propensities: Callable[[EpisodeInputs], np.ndarray] | None = None,
) -> EpisodeEstimates:
    """Screen the log and estimate its targets. The defaults train nothing, and need the log's propensities."""
    log, findings = screen_episodes(log, named_columns)
    feature_map = fit_features(inputs := EpisodeInputs(log, seed))
    inputs, history_findings = add_history(inputs, feature_map(inputs.states, 0))
    feature_map = fit_features(inputs) if history_findings else feature_map
    if (propensities := log.decisions.propensities) is None:
        assert fit_propensities is not None
        propensities = fit_propensities(inputs)
    return estimate_targets(inputs, feature_map, propensities, [*findings, *history_findings])


def estimate_targets(
    inputs: EpisodeInputs, feature_map: FeatureMap, propensities: np.ndarray, shared: Sequence[Finding]
) -> EpisodeEstimates:
    """Estimate every target of a screened log. `shared` are the findings of the screening."""
    log, decisions = inputs.log, inputs.log.decisions
    gaps = find_support_gaps(decisions)
    policies = [
        (target, compute_step_ratios(decisions, target, propensities, gaps))
        for target in decisions.targets.values()
    ]
    if log.is_cut_off.any():
        # The logger's own return is then incomplete too, so it is estimated as a target.
        mass = np.ones(len(decisions))
        logger = Target(decisions.actions[:, None], mass[:, None], None)
        policies.append((logger, StepRatios(mass, mass, 0 * mass, 0.0, 0.0)))
    fits, chunk_size = [], max(CHUNK_CELL_COUNT // (inputs.codes.size + 10 * len(decisions)), 6)
    for start in range(0, len(policies), chunk_size):
        targets, ratios = zip(*policies[start : start + chunk_size], strict=True)
        codes = np.stack([inputs.encode_target(target) for target in targets], 2)
        clipped = np.stack([each.clipped for each in ratios], 1)
        fitted, linear = (
            fit_nuisances(inputs, feature_map, codes, clipped),
            fit_linear_ratios(inputs, clipped),
        )
        for index, each in enumerate(ratios):
            nuisances = Nuisances._make(np.ascontiguousarray(values[:, index]) for values in fitted)
            fits.append(
                TargetFit(nuisances, each, compute_diagnostics(log, nuisances, each, linear[:, index]))
            )

    returns, tail = torch.from_numpy(log.returns.rewards), estimate_tail(log.returns.rewards)
    ones, clusters = torch.ones_like(returns), log.returns.cluster_codes
    evidence = Evidence(returns, ones, returns, returns.var() * ones, returns, 0 * ones, 0 * ones)
    evidence = add_tail_allowance(
        evidence._replace(cluster_ids=None if clusters is None else torch.tensor(clusters)), tail
    )
    estimates = [_build_estimate(log, fit, evidence) for fit in fits]
    logging = estimates[-1] if log.is_cut_off.any() else estimate_logging_value(evidence, log.returns)
    shared = [*shared, *check_tail(replace(log.returns, declared_range=decisions.declared_range), tail)]
    findings = {
        name: list_findings(log, target, estimate, fit.nuisances, fit.ratios, fit.diagnostics)
        for (name, target), estimate, fit in zip(decisions.targets.items(), estimates, fits, strict=False)
    }
    return EpisodeEstimates(
        inputs,
        propensities,
        dict(zip(findings, estimates, strict=False)),
        logging,
        dict(zip(findings, fits, strict=False)),
        {name: [*shared, *own] for name, own in findings.items()},
        list_checks(log, shared, findings),
    )


def _build_estimate(log: EpisodeLog, fit: TargetFit, logged: Evidence) -> PolicyEstimate:
    """`logged` is the evidence of the logged returns."""
    nuisances, diagnostics, (low, high) = fit.nuisances, fit.diagnostics, log.return_range
    direct = torch.from_numpy(nuisances.values[log.first_rows])
    corrections = torch.from_numpy(log.sum_discounted(nuisances.weights * nuisances.residuals))
    scores, correction = logged.build_scores(direct + corrections), logged.build_scores(corrections)
    # The value drops up to half of a correction that does not stand out from its own noise.
    noise_share = correction.standard_error**2 / (correction.standard_error**2 + correction.mean**2 + 1e-300)
    value = min(max(scores.mean - noise_share / 2 * correction.mean, low), high)
    uncorrected = fit.ratios.uncorrected + diagnostics.extrapolation * (1 + diagnostics.extrapolation)
    bias = math.hypot(
        MODEL_ERROR * uncorrected * diagnostics.residual_scale,
        CORRECTION_SHARE * correction.mean,
        min(diagnostics.state_shift, 1.0) * correction.standard_error,
        diagnostics.history_bias,
    )
    # Weights for which weight² · noise is the model's forecast of the variance of an episode's correction.
    variances = log.discounts * diagnostics.residual_stds[log.steps] ** 2
    noise = max(float(log.sum_discounted(variances).mean()), 1e-300)
    weights = torch.from_numpy(np.sqrt(log.sum_discounted(nuisances.weights**2 * variances) / noise))
    unsupported = (
        1.0 if diagnostics.extrapolation > MAX_SUPPORTED_EXTRAPOLATION else diagnostics.exit_probability
    )
    clipped = ClippedEstimate(
        scores,
        weights,
        bias,
        below=logged.below + unsupported * (value - low),
        above=logged.above + unsupported * (high - value),
        uncorrected=uncorrected,
        unsupported=unsupported,
    )
    evidence = logged._replace(weights=weights, noise=noise * logged.weights, direct=direct)
    error = math.hypot(scores.standard_error, bias / 2, unsupported * logged.reward_std)
    estimate = PolicyEstimate(value, Interval(value, value), error, clipped, evidence)
    return replace(estimate, interval=widen_interval(estimate, log.returns, log.returns.objective.z))
