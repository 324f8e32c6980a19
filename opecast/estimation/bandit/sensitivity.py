"""How strong a hidden confounder must be to reverse a lift (Chernozhukov, Cinelli, Newey, Sharma and Syrgkanis 2022).

The bias from omitting a confounder is at most sqrt(s²·v²·y·d / (1 - d)). Here s² is the reward's residual variance,
v² the mean square of the lift's importance weights (its Riesz representer), and y and d the shares that the
confounder explains of the residual reward and of those weights.
"""

import math

import numpy as np
from torch import Tensor

from opecast.data.bandit.log import BanditLog
from opecast.estimation.bandit.basis import expand_column, group_actions, select_columns
from opecast.estimation.bandit.values import PolicyEstimate
from opecast.estimation.decision import Sensitivity
from opecast.estimation.results import ValueEstimate

MAX_ROWS = 10_000


def compute_robustness_value(bias: float, scale: float) -> float:
    """Return the strength r = y = d at which the bound equals `bias`, where `scale` is sqrt(s²·v²).

    With f = bias / scale, r² / (1 - r) = f², so r = (sqrt(f⁴ + 4f²) - f²) / 2.

    >>> round(compute_robustness_value(1.0, 2**0.5), 6), compute_robustness_value(0.0, 1.0)
    (0.5, 0.0)
    """
    return 2 * abs(bias) / (abs(bias) + math.hypot(bias, 2 * scale)) if bias else 0.0


def estimate_sensitivity(
    target: PolicyEstimate,
    baseline: PolicyEstimate,
    lift: ValueEstimate,
    log: BanditLog,
    propensities: Tensor,
) -> Sensitivity:
    """Return the robustness values of `lift`, beside the strength of the strongest context column."""
    evidence = target.evidence
    residual_variance = float(np.average(evidence.residuals.square(), weights=log.reward_weights))
    representer = target.clipped.weights - baseline.clipped.weights
    scale = math.sqrt(residual_variance * evidence.average(representer.square()))
    inverse_propensities = 1 / propensities.numpy()
    inverse_propensities = inverse_propensities.clip(max=np.median(inverse_propensities) * len(log) ** 0.5)
    strengths = _benchmark_columns(log, evidence.predicted.numpy(), residual_variance, inverse_propensities)
    strongest = max(strengths, key=strengths.__getitem__, default=None)
    return Sensitivity(
        compute_robustness_value(lift.value, scale),
        compute_robustness_value(max(lift.interval.low, -lift.interval.high, 0.0), scale),
        strongest,
        None if strongest is None else strengths[strongest],
    )


def _benchmark_columns(
    log: BanditLog, predicted: np.ndarray, residual_variance: float, inverse_propensities: np.ndarray
) -> dict[str, float]:
    """Return the strength r of a hidden confounder that adds to both models as much as each column does.

    A column's contribution is what a model loses without it. In place of training both models again for each
    column, their outputs are projected on an additive basis within each action, where that loss has a closed form.
    """
    rows = np.random.default_rng(0).permutation(len(log))[:MAX_ROWS]
    terms = {
        column: expand_column(log.features[column].iloc[rows])
        for column in select_columns(log.features, predicted)
    }
    owners = np.repeat(np.arange(-1, len(terms)), [1, *(each.shape[1] for each in terms.values())])
    roots = np.ones((len(rows), 1)) if log.sample_weights is None else np.sqrt(log.sample_weights[rows, None])
    design = roots * np.hstack([np.ones((len(rows), 1)), *terms.values()])
    outputs = roots * np.column_stack([predicted[rows], inverse_propensities[rows]])
    groups, losses = group_actions(log)[rows], np.zeros((len(terms), 2))
    for group in np.unique(groups):
        inputs, values = design[groups == group], outputs[groups == group]
        inverse = np.linalg.inv(inputs.T @ inputs + np.diag(np.where(owners < 0, 1e-9, 1.0)))
        coefficients = inverse @ inputs.T @ values
        noise = np.square(values - inputs @ coefficients).sum(0) / max(len(inputs) - len(owners), 1)
        for index in range(len(terms)):
            block = coefficients[owners == index]
            explained = block * np.linalg.solve(inverse[np.ix_(owners == index, owners == index)], block)
            losses[index] += explained.sum(0) - len(block) * noise
    reward_losses, weight_losses = losses.clip(0).T
    reward_gains = (reward_losses / max(np.square(roots).sum() * residual_variance, 1e-300)).clip(max=1)
    weight_gains = weight_losses / (np.square(outputs[:, 1]).sum() - weight_losses)
    return {
        column: compute_robustness_value(math.sqrt(gain), 1.0)
        for column, gain in zip(terms, reward_gains * weight_gains, strict=True)
    }
