"""The headline value: the direct method plus an empirical Bayes estimate of the reward model's error.

Rows are grouped into bands b by importance weight, in powers of two. Band b holds the share m_b = Σw / n of the
target's mass, and the model's mean error on it is δ_b, so that

    value = mean(q(x, target)) + Σ m_b·δ_b.

The band's weighted mean residual y_b = Σw·e / Σw is an unbiased estimate of δ_b, with variance v_b = Σw²·σ² / (Σw)².
Under the prior δ ~ N(0, s²K), the posterior mean of the correction is

    mᵀ·s²K·(s²K + diag(v))⁻¹·y.

It tends to the doubly robust correction as v → 0 and to 0 as v → ∞, so it blends the Switch-DR estimators (Wang et
al. 2017). The scale s is integrated over a log-normal prior. Mass without rows is a band without an observation.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from opecast.estimation.bandit.evidence import Evidence

# The correlation in K between the errors of two bands.
BAND_CORRELATION = 0.75


class PointEstimate(NamedTuple):
    """`model_error` is the root of the posterior mean of s²."""

    value: float
    posterior_std: float
    model_error: float


def compute_point_estimate(evidence: Evidence) -> PointEstimate:
    """Return the posterior mean of the value before costs, and its standard deviation.

    Precise residuals override a reward model that predicts 0 where every reward is 1:

    >>> ones, zeros = torch.ones(100, dtype=torch.float64), torch.zeros(100, dtype=torch.float64)
    >>> evidence = Evidence(ones, ones, zeros, 0.01 * ones, zeros, zeros, zeros, reward_model_std=0.5)
    >>> round(compute_point_estimate(evidence).value, 3)
    1.0
    """
    row_count = len(evidence.weights)
    weights = evidence.weights.clamp_max(row_count)
    bands = weights.clamp_min(1).log2().floor().long()
    row_weights = weights * evidence.relative_weights
    per_row = (
        row_weights,
        row_weights * evidence.residuals,
        row_weights.square(),
        row_weights.square() * evidence.residual_variances,
    )
    sums = torch.stack([torch.bincount(bands, values) for values in per_row])
    totals, corrections, squares, noise = sums[:, sums[0] > 0]
    observations, variances = corrections / totals, noise / totals.square()
    mass = _estimate_band_mass(
        totals / row_count, squares / row_count**2, evidence.average(evidence.unlogged)
    )

    shape = BAND_CORRELATION + (1 - BAND_CORRELATION) * torch.eye(len(mass), dtype=mass.dtype)
    # log s is standard normal around the log of the calibrated epistemic standard deviation.
    log_scales = torch.linspace(-3, 8, 45, dtype=torch.float64)
    scales = max(evidence.reward_model_std, 1e-3 * evidence.reward_std, 1e-30) * log_scales.exp()
    prior = scales[:, None, None].square() * shape

    covariance, cross_covariance = prior[:, :-1, :-1] + torch.diag(variances), prior[:, :-1] @ mass
    gains = torch.linalg.solve(covariance, cross_covariance)
    precision_weighted = torch.linalg.solve(covariance, observations.expand_as(gains))
    posterior = (
        -0.5 * (log_scales.square() + covariance.logdet() + precision_weighted @ observations)
    ).softmax(0)
    shifts = gains @ observations
    shift_variances = (prior @ mass @ mass - (gains * cross_covariance).sum(1)).clamp_min(0)
    shift, direct = float(posterior @ shifts), evidence.build_scores(evidence.direct)
    variance = posterior @ (shift_variances + (shifts - shift).square()) + direct.standard_error**2
    return PointEstimate(direct.mean + shift, math.sqrt(variance), math.sqrt(posterior @ scales.square()))


def _estimate_band_mass(mass: Tensor, variances: Tensor, unlogged: float) -> Tensor:
    """Make the bands' noisy masses sum to 1, with a last entry for the mass that has no rows."""
    # A surplus is subtracted in proportion to each band's variance.
    mass = (mass - (mass.sum() + unlogged - 1).clamp_min(0) * variances / variances.sum()).clamp_min(0)
    shortfall = max(0.0, 1 - unlogged - float(mass.sum()))
    # A shortfall is shrunk towards 0, by half at two standard errors.
    missing = shortfall**3 / (shortfall**2 + 4 * float(variances.sum())) if shortfall else 0.0
    mass = mass * (1 - unlogged - missing) / mass.sum().clamp_min(1e-300)
    return torch.cat([mass, mass.new_tensor([unlogged + missing])])
