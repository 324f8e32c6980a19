"""How far one target's episodes stray from the log, and whether marginal ratios can be trusted for it."""

import math
from typing import NamedTuple

import numpy as np

from opecast.data.episodes.log import EpisodeLog
from opecast.estimation.sequential.recursions import Nuisances
from opecast.estimation.sequential.step_ratios import StepRatios

MAX_PRODUCT_STEPS = 10
# A disagreement counts as bias beyond this many of its standard errors.
HISTORY_Z = 2.0


class Diagnostics(NamedTuple):
    """Means are over the target's own decisions, discounted.

    Attributes:
        residual_stds: (steps,) the standard deviation of the temporal-difference errors.
        residual_scale: Their sum along one of the target's episodes.
        exit_probability: The probability that an episode has an action that the logger almost never takes there.
        state_shift: The standard deviation of the state ratios, over their mean.
        extrapolation: The negative part of the state ratios, over their total. It is 0 within the logged states.
        effective_episodes: The episodes that would give the same variance with weights of 1.
        history_z: The z-score of the change in the estimate when the last steps' ratios are multiplied instead.
        history_bias: The part of that change that is beyond chance.
    """

    residual_stds: np.ndarray
    residual_scale: float
    exit_probability: float
    state_shift: float
    extrapolation: float
    effective_episodes: float
    history_z: float
    history_bias: float


def compute_diagnostics(
    log: EpisodeLog, nuisances: Nuisances, ratios: StepRatios, linear_ratios: np.ndarray
) -> Diagnostics:
    state_ratios, count = nuisances.state_ratios, log.episode_count
    stds = np.sqrt(np.bincount(log.steps, nuisances.residuals**2) / np.bincount(log.steps))
    occupancy = log.discounts * state_ratios.clip(0)
    occupancy *= max(log.discounts @ state_ratios, count) / max(occupancy.sum(), 1e-9)
    exits = np.bincount(log.steps, occupancy * (ratios.unlogged + ratios.deficient)) / count
    changes = log.sum_discounted(
        (_multiply_ratios(log, nuisances, ratios) - nuisances.weights) * nuisances.residuals
    )
    change, error = (
        float(changes.mean()),
        float(changes.std()) / math.sqrt(count) + 1e-6 * stds.sum() + 1e-300,
    )
    return Diagnostics(
        stds,
        float(occupancy @ stds[log.steps]) / count,
        1 - float(np.prod(1 - exits.clip(0, 1))),
        float(state_ratios.std() / max(state_ratios.mean(), 1e-9)),
        max(
            float(log.discounts @ (-each).clip(0) / occupancy.sum()) for each in (state_ratios, linear_ratios)
        ),
        count
        * float(occupancy.sum() ** 2 / log.discounts.sum() / max(log.discounts @ nuisances.weights**2, 1e-9)),
        change / error,
        math.sqrt(max(change**2 - (HISTORY_Z * error) ** 2, 0.0)),
    )


def _multiply_ratios(log: EpisodeLog, nuisances: Nuisances, ratios: StepRatios) -> np.ndarray:
    """Return weights that need no Markov assumption over as many past steps as their variance allows."""
    factors = ratios.clipped + 1 - ratios.clipped.mean()
    growth = math.log(max(float(np.square(factors).mean()), 1.01))
    window = int(np.clip(math.log(log.episode_count) / 2 / growth - 1, 1, MAX_PRODUCT_STEPS))
    # The marginal weights include the correction for cut-off rows, which each further factor needs too.
    continuation = 1 - np.bincount(log.steps, log.is_cut_off) / np.bincount(log.steps, ~log.is_terminal).clip(
        1
    )
    factors = factors * ~log.is_cut_off / np.where(log.is_terminal, 1, continuation[log.steps].clip(0.1))
    weights = nuisances.weights
    for _ in range(window):
        weights = np.where(log.steps > 0, np.roll(weights, 1) * factors, weights)
    return weights
