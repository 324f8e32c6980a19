"""The value, interval and expected error of a policy, and paired differences between policies."""

import math
from dataclasses import dataclass

import torch
from scipy.special import log_ndtr

from opecast.data.bandit.log import BanditLog
from opecast.estimation.bandit.evidence import Evidence
from opecast.estimation.bandit.intervals import ClippedEstimate, compute_clipped_dr, compute_interval
from opecast.estimation.bandit.point_estimate import compute_point_estimate
from opecast.estimation.results import Interval, PrivateInterval, ValueEstimate


@dataclass(frozen=True)
class PolicyEstimate:
    """`value`, `interval` and the scores of `clipped` are net of costs."""

    value: float
    interval: Interval
    expected_error: float
    clipped: ClippedEstimate
    evidence: Evidence


def estimate_value(evidence: Evidence, log: BanditLog, z: float | None = None) -> PolicyEstimate:
    """Estimate a target's value, at the log's confidence level unless the normal quantile `z` is given.

    `log` gives the reward's range, and `evidence` may cover only some of its rows.
    """
    z, (minimum, maximum) = z or log.objective.z, log.reward_range
    gross, posterior_std, model_error = compute_point_estimate(evidence)
    clipped = compute_clipped_dr(evidence, minimum, maximum, model_error)
    gross = min(max(gross, minimum), maximum)
    value = gross + evidence.average(evidence.add_costs(torch.zeros_like(evidence.direct)))
    low, high = compute_interval(clipped, evidence.noise, z)
    if log.is_binary or not evidence.reward_std:
        # A sample without successes, or without failures, has no variance although both are possible. An outcome
        # that is absent from n rows can have a probability of up to -log(tail probability) / n.
        unseen = min(-float(log_ndtr(-z)) / max(clipped.effective_rows, 1.0), 1.0)
        low, high = (
            min(low, value - unseen * (gross - minimum)),
            max(high, value + unseen * (maximum - gross)),
        )
    interval = _clip_interval(
        low, high, value, _get_value_range(evidence, log), log, bool(clipped.unsupported)
    )
    # On an action that was never logged, the model's error is about one standard deviation of the reward.
    error = math.hypot(
        posterior_std, evidence.bias_std, evidence.average(evidence.unlogged) * evidence.reward_std
    )
    if minimum < maximum and not evidence.reward_std:
        error = (interval.high - interval.low) / (2 * z)
    return PolicyEstimate(value, interval, error, clipped, evidence)


def estimate_logging_value(evidence: Evidence, log: BanditLog) -> PolicyEstimate:
    """Estimate the logging policy's value as the mean reward, which needs a model only if rewards are missing."""
    if not (evidence.weights == 1).all():
        return estimate_value(evidence, log)
    scores = evidence.build_scores(evidence.add_costs(evidence.rewards))
    clipped = ClippedEstimate(scores, evidence.weights, below=evidence.below, above=evidence.above)
    low, high = compute_interval(clipped, evidence.noise, log.objective.z)
    interval = _clip_interval(low, high, scores.mean, _get_value_range(evidence, log), log)
    return PolicyEstimate(scores.mean, interval, scores.standard_error, clipped, evidence)


def estimate_difference(
    first: PolicyEstimate, second: PolicyEstimate, log: BanditLog, z: float | None = None
) -> ValueEstimate:
    """Estimate the first policy's value minus the second's, with a paired interval."""
    value, difference = first.value - second.value, first.clipped.subtract(second.clipped)
    low, high = compute_interval(difference, first.evidence.noise, z or log.objective.z)
    if not first.evidence.reward_std:
        low, high = first.interval.low - second.interval.high, first.interval.high - second.interval.low
    minuend, subtrahend = _get_value_range(first.evidence, log), _get_value_range(second.evidence, log)
    possible = Interval(minuend.low - subtrahend.high, minuend.high - subtrahend.low)
    is_bounded = bool(first.clipped.unsupported or second.clipped.unsupported)
    return ValueEstimate(value, _clip_interval(low, high, value, possible, log, is_bounded))


def widen_interval(estimate: PolicyEstimate, log: BanditLog, z: float) -> Interval:
    """Return the estimate's interval at the larger normal quantile `z`, which makes several hold jointly."""
    low, high = compute_interval(estimate.clipped, estimate.evidence.noise, z)
    low, high = min(low, estimate.interval.low), max(high, estimate.interval.high)
    possible = _get_value_range(estimate.evidence, log)
    return _clip_interval(low, high, estimate.value, possible, log, bool(estimate.clipped.unsupported))


def _get_value_range(evidence: Evidence, log: BanditLog) -> Interval:
    """Return the reward's range, shifted by the policy's costs."""
    offsets = evidence.add_costs(torch.zeros_like(evidence.direct))
    return Interval(log.reward_range[0] + float(offsets.min()), log.reward_range[1] + float(offsets.max()))


def _clip_interval(
    low: float, high: float, value: float, possible: Interval, log: BanditLog, is_bounded: bool = False
) -> Interval:
    """Clip an interval to the `possible` range, and extend it to include `value`.

    `is_bounded` says that it allows any reward in that range for some decisions.
    """
    uses_range = is_bounded or low <= possible.low or high >= possible.high
    kind = PrivateInterval if uses_range and log.declared_range is None and not log.is_binary else Interval
    return kind(min(max(low, possible.low), value), max(min(high, possible.high), value))
