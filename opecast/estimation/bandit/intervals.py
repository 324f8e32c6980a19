"""Confidence intervals for a policy's value, and for the difference between two policies on the same rows.

Let q be the reward model, e = r - q(x, a) its residual, w the importance weight and c = min(w, threshold). Then

    value = E[q(x, target) + c·e] + E[(w - c)·e] + (the model's error on actions that the logger never takes).

The first term is the mean of the clipped doubly robust scores (Dudík et al. 2011), and has a sampling error. The
second is the clipped mass m = E[w - c] times the model's mean error there. That error's standard deviation s is the
posterior of `point_estimate`, which starts from the calibrated epistemic variance, so the bias has the standard
deviation m·s. The third is bounded only by the reward range (Manski 1990). Its mass is 1 - E[w], because E[w] is the
target's probability of the actions that the logger can take. The interval adds the first two variances, at the
threshold that minimises their sum, and then adds the bounds of the third.
"""

import math
from typing import NamedTuple

from scipy.special import ndtr, stdtrit
from torch import Tensor

from opecast.estimation.bandit.evidence import Evidence
from opecast.estimation.results import Interval
from opecast.functional.unit_scores import UnitScores

Z = 1.959964
# A shortfall of the mean weight counts as uncorrected mass beyond the first number of standard errors, and as
# unsupported mass beyond the second.
UNCORRECTED_Z, UNSUPPORTED_Z = 1.0, 3.0
# Fitted propensities are smoother than the true ones, which alone can cause a shortfall of up to this.
MAX_MISFIT = 0.15
# A bound on the correlation over rows between the errors of the behaviour model and of the reward model. They are
# fitted to independent noise, so only what both of them miss is correlated.
ERROR_CORRELATION = 0.5
# This many rows can check the model, so fewer are clipped.
MIN_CHECKING_ROWS = 30
# The model's variance forecast counts as this many rows when it is averaged with the sample variance.
PRIOR_ROW_COUNT = 30


class ClippedEstimate(NamedTuple):
    """The doubly robust estimate at one clipping threshold, with the allowances for what it omits.

    Attributes:
        scores: Per-row scores of the self-normalised estimate. Their mean is the interval's centre.
        weights: The clipped and normalised weights.
        bias: The allowance for the errors of the fitted models, at the 95% level.
        below, above: One-sided allowances, which are added to the interval's ends.
        uncorrected: The target's mass on which no residual corrects the reward model.
        unsupported: The part of `uncorrected` on which the log has no rows.
    """

    scores: UnitScores
    weights: Tensor
    bias: float = 0.0
    below: float = 0.0
    above: float = 0.0
    uncorrected: float = 0.0
    unsupported: float = 0.0

    @property
    def row_weights(self) -> Tensor:
        """`weights` times the sampling weights: the weight of each row's residual in the estimate."""
        return self.weights * self.scores.relative_weights

    @property
    def effective_rows(self) -> float:
        return compute_effective_count(self.row_weights)

    def subtract(self, other: "ClippedEstimate") -> "ClippedEstimate":
        """Return the paired difference between two policies."""
        return ClippedEstimate(
            self.scores.subtract(other.scores),
            self.weights - other.weights,
            math.hypot(self.bias, other.bias),
            self.below + other.above,
            self.above + other.below,
        )


def compute_effective_count(weights: Tensor) -> float:
    """Return (Σw)² / Σw² (Kish 1965).

    >>> import torch
    >>> compute_effective_count(torch.tensor([2.0, 2.0, 0.0]))
    2.0
    """
    return float(weights.sum().square() / weights.square().sum().clamp_min(1e-300))


def compute_clipped_dr(evidence: Evidence, low: float, high: float, model_error: float) -> ClippedEstimate:
    """Clip the weights at the threshold with the least mean squared error. Rewards lie in [low, high].

    `model_error` is s, from `compute_point_estimate`.
    """
    row_count, residuals = len(evidence.weights), evidence.residuals
    average, sample_weights = evidence.average, evidence.relative_weights
    # A single row cannot represent a large share of the mass, and its weight would hide a shortfall.
    weights = evidence.weights.clamp_max(min(row_count / 2, max(row_count / 20, 100)))
    unlogged = average(evidence.unlogged)
    shortfall, shortfall_error = compute_shortfall(evidence, weights)
    misfit = min(2 * evidence.weight_relative_error, MAX_MISFIT) + evidence.chance_shortfall
    is_deficient = shortfall > math.hypot(UNSUPPORTED_Z * shortfall_error, misfit)
    deficient = min(shortfall + shortfall_error, 1 - unlogged) if is_deficient else 0.0
    squared_errors = sample_weights.square() * (residuals.square() + evidence.noise) / 2
    # No residual can check the model where the log has no rows, and neither could the calibration of its variance.
    unseen = max(shortfall - UNCORRECTED_Z * shortfall_error, 0.0)
    unseen_error = 0.0 if deficient else unseen * evidence.reward_std / Z

    def estimate_uncorrected(clipped: Tensor) -> float:
        """Estimate 1 - E[c] as the clipped mass plus the shortfall, within the bounds that mean(c) gives."""
        gap, error = compute_shortfall(evidence, clipped)
        estimate = average(weights - clipped) + unseen
        return min(max(min(estimate, gap + Z * error), gap - UNCORRECTED_Z * error, 0.0), 1 - unlogged)

    def estimate_squared_bias(clipped: Tensor) -> float:
        return (max(estimate_uncorrected(clipped) - deficient, 0.0) * model_error) ** 2 + unseen_error**2

    def compute_squared_error(threshold: float) -> float:
        clipped = weights.clamp_max(threshold)
        return float(clipped.square() @ squared_errors) / row_count**2 + estimate_squared_bias(clipped)

    lowest = max(float(weights.topk(min(MIN_CHECKING_ROWS, row_count)).values[-1]), 1.0)
    max_power = math.ceil(math.log2(max(float(weights.max()) / lowest, 1)))
    thresholds = (lowest * 2.0**power for power in range(max_power, -1, -1))
    clipped = weights.clamp_max(min(thresholds, key=compute_squared_error))
    uncorrected, mean_weight = estimate_uncorrected(clipped), average(clipped)
    clipping_bias = Z * math.sqrt(estimate_squared_bias(clipped))
    clipped = clipped * ((1 - unlogged - uncorrected) / mean_weight if mean_weight else 0.0)
    shares = sample_weights * clipped / (sample_weights @ clipped).clamp_min(1e-300)

    # The centre includes the model's prediction on the unsupported mass. The bounds replace it by low and high.
    extrapolated = average(evidence.direct_unlogged)
    if deficient:
        remainder = average(evidence.direct - weights * evidence.predicted) - extrapolated
        extrapolated += deficient * min(max(remainder / shortfall, low), high)
    # Self-normalisation removes the variance of the mean weight, and leaves the mean unchanged.
    correction = clipped * residuals - (clipped - average(clipped)) * (shares @ residuals)
    if evidence.score_adjustment is not None:
        correction += evidence.score_adjustment - average(evidence.score_adjustment)
    return ClippedEstimate(
        evidence.build_scores(evidence.add_costs(evidence.direct + correction)),
        clipped,
        # With fitted propensities the bias is the product of the two models' errors (Chernozhukov et al. 2018).
        bias=math.hypot(
            clipping_bias,
            ERROR_CORRELATION * evidence.weight_relative_error * evidence.reward_model_std,
            Z * evidence.bias_std,
        ),
        below=evidence.below + extrapolated - (unlogged + deficient) * low,
        above=evidence.above + (unlogged + deficient) * high - extrapolated,
        uncorrected=unlogged + (max(shortfall, uncorrected) if deficient else uncorrected),
        unsupported=unlogged + (shortfall if deficient else 0.0),
    )


def compute_shortfall(evidence: Evidence, weights: Tensor) -> tuple[float, float]:
    """Return the target's mass on logged actions minus the mean weight, and the standard error of that."""
    gaps = evidence.build_scores(1 - evidence.unlogged - weights)
    return gaps.mean, gaps.standard_error + 1e-6


def compute_interval(estimate: ClippedEstimate, noise: Tensor, z: float = Z) -> Interval:
    """Return the interval at the normal quantile `z`. `noise` is the forecast of each row's squared residual.

    With u the units' influences scaled to Σu² = 1, the quantile is Student's with 2 / Σu⁴ degrees of freedom
    (Satterthwaite 1946) or, if that is larger, z ± Σu³·(2z² + 1) / 6, which corrects for skew (Johnson 1978).

    >>> import torch
    >>> scores = torch.tensor([0.0, 1.0] * 5000, dtype=torch.float64)
    >>> estimate = ClippedEstimate(UnitScores(scores), torch.ones_like(scores))
    >>> [round(end, 4) for end in compute_interval(estimate, torch.full_like(scores, 0.25))]
    [0.4902, 0.5098]
    """
    scores, squares = estimate.scores, estimate.row_weights.square()
    observed = scores.standard_error**2
    forecast = float(squares @ noise) / len(noise) ** 2
    # With few effective rows the sample variance is often too small, so the forecast can raise it.
    prior_weight = PRIOR_ROW_COUNT / (PRIOR_ROW_COUNT + compute_effective_count(squares))
    error = math.sqrt(observed + prior_weight * max(forecast - observed, 0.0))
    quantile, skew = z, 0.0
    if 0 < observed < math.inf:
        normalised = scores.influence / scores.influence.norm()
        freedom = min(max(2 / float(normalised.pow(4).sum()), 4.0), max(scores.unit_count - 2, 1))
        quantile = float(stdtrit(freedom, ndtr(z)))
        skew = float(normalised.pow(3).sum()) * (2 * z**2 + 1) / 6
    down, up = (math.hypot(error * max(quantile, z + side * skew), estimate.bias * z / Z) for side in (-1, 1))
    return Interval(scores.mean - down - estimate.below, scores.mean + up + estimate.above)
