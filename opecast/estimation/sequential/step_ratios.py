"""The ratio π/b of a target's probability of each logged action to the logger's, and the mass that it misses."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from opecast.data.bandit.log import BanditLog, Target
from opecast.estimation.bandit.checks.support import SupportGap, mark_unlogged_actions
from opecast.functional.estimators import kernel_mass

# The kernel's bandwidth is this times the width of the logger's distribution times rows^(-1/5).
BANDWIDTH_FACTOR = 0.7
# The allowance for the value model's error at an action that no row corrects, in standard deviations of a residual.
MODEL_ERROR = 0.25
# Clipping also weakens the shift of all later states, so moderate ratios are never clipped.
MIN_THRESHOLD = 8.0
# A shortfall of the mean ratio below 1 counts as unsupported mass beyond this many standard errors.
UNSUPPORTED_Z = 3.0
# Fitted propensities and kernels are smoother than the true ratio, which alone can cause this shortfall.
MAX_MISFIT = 0.15


class StepRatios(NamedTuple):
    """The shares are of the target's decisions.

    Attributes:
        raw, clipped: (rows,) ratios.
        unlogged: (rows,) the target's probability of actions that the logger never took in such a context.
        uncorrected: The share on which no residual corrects the value model, apart from `unlogged` and `deficient`.
        deficient: A further share that the logger almost never took, as the mean ratio shows.
    """

    raw: np.ndarray
    clipped: np.ndarray
    unlogged: np.ndarray
    uncorrected: float
    deficient: float


def select_bandwidth(log: BanditLog, propensities: np.ndarray) -> float:
    """The kernel only weighs the value model's residuals, so its smoothing bias is of second order."""
    width = min(1 / float(np.median(propensities)), 4 * float(log.actions.std()))
    grid = np.diff(np.unique(log.actions))
    return max(BANDWIDTH_FACTOR * width * len(log) ** -0.2, float(np.median(grid)) / 2 if len(grid) else 1e-9)


def compute_step_ratios(
    log: BanditLog, target: Target, propensities: np.ndarray, gaps: Sequence[SupportGap]
) -> StepRatios:
    """Clip the ratios at the threshold that minimises their variance plus the squared allowance for bias."""
    if target.at_logged is None:
        bandwidth, actions = select_bandwidth(log, propensities), target.actions[:, 0]
        low, high = log.actions.min() - bandwidth / 2, log.actions.max() + bandwidth / 2
        unlogged = 1.0 * ((actions < low) | (actions > high))
        mass = kernel_mass(torch.tensor(log.actions), torch.tensor(actions), bandwidth, low, high).numpy() * (
            1 - unlogged
        )
    else:
        mass, unlogged = (
            target.at_logged,
            (target.mass * mark_unlogged_actions(target.actions, log, gaps)).sum(1),
        )
    # A single row cannot represent a large share of the mass, and its ratio would hide a shortfall.
    raw = np.minimum(mass / np.maximum(propensities, 1e-30), max(len(log) / 20, 20))
    shortfalls = 1 - unlogged - raw
    shortfall, error = float(shortfalls.mean()), float(shortfalls.std()) / math.sqrt(len(log)) + 1e-6
    misfit = MAX_MISFIT if log.propensities is None or log.labels is None else 0.0
    deficient = shortfall if shortfall > math.hypot(UNSUPPORTED_Z * error, misfit) else 0.0

    def estimate_uncorrected(threshold: float) -> float:
        return float((raw - threshold).clip(0).mean()) + max(shortfall - deficient - error, 0.0)

    def compute_squared_error(threshold: float) -> float:
        return (
            np.square(raw.clip(0, threshold)).mean() / len(log)
            + (MODEL_ERROR / 2 * estimate_uncorrected(threshold)) ** 2
        )

    thresholds = np.geomspace(max(raw.max(), MIN_THRESHOLD), MIN_THRESHOLD, 12)
    threshold = min(thresholds, key=compute_squared_error)
    return StepRatios(raw, raw.clip(0, threshold), unlogged, estimate_uncorrected(threshold), deficient)
