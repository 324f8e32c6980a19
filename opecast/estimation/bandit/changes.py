"""How many decisions a target would change, and its gain on each of those."""

import numpy as np
import torch
from scipy.sparse import coo_array
from torch import Tensor

from opecast.data.bandit.log import BanditLog, Target
from opecast.estimation.bandit.intervals import ClippedEstimate, compute_interval
from opecast.estimation.bandit.values import PolicyEstimate
from opecast.estimation.results import ValueEstimate


def compute_logged_changes(target: Target, log: BanditLog, weights: Tensor) -> Tensor:
    """Return each row's probability that `target` replaces the logged action.

    A stochastic target keeps the logged action with probability min(w, 1), where w is the importance weight. That is
    the maximal coupling, so the mean is the total variation distance, and a copy of the logger changes nothing. For a
    deterministic target it reduces to whether the two actions differ, which also defines it for continuous actions.
    """
    if log.labels is None:
        return torch.from_numpy(_differ(log.actions, target.actions[:, 0])).double()
    return 1 - weights.clamp_max(1)


def compute_target_changes(first: Target, second: Target, log: BanditLog) -> Tensor:
    """Return each row's total variation distance between two targets' action probabilities."""
    if log.labels is None:
        return torch.from_numpy(_differ(first.actions[:, 0], second.actions[:, 0])).double()
    mass, actions = np.hstack([first.mass, -second.mass]), np.hstack([first.actions, second.actions])
    rows = np.arange(len(mass)).repeat(mass.shape[1])
    return torch.from_numpy(abs(coo_array((mass.ravel(), (rows, actions.ravel()))).tocsr()).sum(1) / 2)


def _differ(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    # The tolerance covers a round trip through float32.
    return ~np.isclose(first, second, rtol=1e-6, atol=0)


def estimate_gain_per_change(
    target: PolicyEstimate, logging: PolicyEstimate, changes: Tensor, z: float
) -> ValueEstimate | None:
    """Return θ = mean(g) / mean(c), or None if the target changes no decision.

    g is the target's doubly robust score minus the logger's, and c is `changes`. By the delta method a row's
    influence is (g - θ·c) / mean(c). For "never treat" that is the efficient influence function of minus the effect
    on the treated (Hahn 1998): a row that keeps its action enters only through its residual times the odds w - 1.
    """
    gain = target.clipped.subtract(logging.clipped)
    fraction = target.evidence.average(changes)
    if fraction < 1e-6:
        return None
    value = gain.scores.mean / fraction
    ratio = ClippedEstimate(
        target.evidence.build_scores(value + (gain.scores.scores - value * changes) / fraction),
        gain.weights / fraction,
        bias=gain.bias / fraction,
        below=gain.below / fraction,
        above=gain.above / fraction,
    )
    return ValueEstimate(value, compute_interval(ratio, target.evidence.noise, z))
