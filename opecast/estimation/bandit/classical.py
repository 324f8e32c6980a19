"""The classical estimators on one target's evidence, with sampling intervals."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from opecast.data.bandit.log import BanditLog
from opecast.estimation.bandit.evidence import Evidence
from opecast.estimation.bandit.records import ClassicalEstimate
from opecast.estimation.results import Interval
from opecast.functional import estimators
from opecast.functional.estimators import Estimate
from opecast.functional.slope import select_threshold


def compute_classical_estimates(evidence: Evidence, seed: int) -> dict[str, tuple[Estimate, float | None]]:
    """Return each estimator by name, with the threshold that SLOPE selected if it has one."""
    row_count = len(evidence.weights)
    logged = evidence.rewards, evidence.weights
    modelled = (*logged, evidence.predicted, evidence.direct)
    max_weight = min(max(float(evidence.weights.max()), 1.0), row_count)
    clips = [max_weight / 2**power for power in range(int(math.log2(max_weight)) + 1)]
    # λ is compared with squared weights, and shrinks them little until it nears the largest.
    shrinkages = [1e4 * max_weight**2, 100 * max_weight**2, *(4 * clip**2 for clip in clips)]
    uniforms = torch.rand(row_count, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)

    def tune_estimator(
        estimator: Callable[[float], Estimate], thresholds: list[float]
    ) -> tuple[Estimate, float]:
        threshold = select_threshold(lambda each: _weight_rows(estimator(each), evidence), thresholds)
        return _weight_rows(estimator(threshold), evidence), threshold

    # The self-normalised estimators take the sampling weights as a factor of the importance weights.
    row_weights, direct = (
        evidence.weights * evidence.relative_weights,
        _weight_rows(estimators.dm(evidence.direct), evidence),
    )
    return {
        "dm": (direct, None),
        "ipw": (_weight_rows(estimators.ipw(*logged), evidence), None),
        "clipped_ipw": tune_estimator(partial(estimators.clipped_ipw, *logged), clips),
        "shrunk_ipw": tune_estimator(partial(estimators.shrunk_ipw, *logged), shrinkages),
        "snipw": (estimators.snipw(evidence.rewards, row_weights), None),
        "dr": (_weight_rows(estimators.dr(*modelled), evidence), None),
        "sndr": (_add_estimates(direct, estimators.snipw(evidence.residuals, row_weights)), None),
        "switch_dr": tune_estimator(partial(estimators.switch_dr, *modelled), clips),
        "dros": tune_estimator(partial(estimators.dros, *modelled), shrinkages),
        "replay": (estimators.replay(evidence.rewards, row_weights, uniforms), None),
    }


def _weight_rows(estimate: Estimate, evidence: Evidence) -> Estimate:
    """Turn a plain mean of terms into their mean under the sampling weights."""
    if evidence.sample_weights is None:
        return estimate
    weights, terms = evidence.relative_weights, estimate.terms
    return Estimate(weights * terms, weights * (terms - evidence.average(terms)))


def _add_estimates(first: Estimate, second: Estimate) -> Estimate:
    return Estimate(first.terms + second.terms, first.influence + second.influence)


def summarize_estimate(
    estimate: Estimate, evidence: Evidence, log: BanditLog, threshold: float | None = None
) -> ClassicalEstimate:
    """Add the costs and the interval to an `estimate` that already allows for any sampling weights."""
    minimum, maximum = log.reward_range
    tolerance = 1e-9 * max(abs(minimum), abs(maximum))
    out_of_range = not minimum - tolerance <= float(estimate.value) <= maximum + tolerance
    if evidence.cost_offsets is not None:
        estimate = _add_estimates(estimate, _weight_rows(estimators.dm(evidence.cost_offsets), evidence))
    error = replace(evidence.build_scores(estimate.influence), weights=None).standard_error
    value, half_width = float(estimate.value), log.objective.z * error
    if not math.isfinite(value + half_width):
        return ClassicalEstimate(None, None, False, threshold)
    return ClassicalEstimate(value, Interval(value - half_width, value + half_width), out_of_range, threshold)


def summarize_classical_estimates(
    evidence: Evidence, log: BanditLog, seed: int
) -> dict[str, ClassicalEstimate]:
    return {
        name: summarize_estimate(estimate, evidence, log, threshold)
        for name, (estimate, threshold) in compute_classical_estimates(evidence, seed).items()
    }
