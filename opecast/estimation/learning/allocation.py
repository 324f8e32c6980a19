"""Treating at most a given fraction of the rows: those that gain most over the control action."""

from typing import NamedTuple

import numpy as np
import pandas as pd

# Gains that differ by less than this share of the largest are tied: they come from float32 arithmetic.
TIE_TOLERANCE = 1e-5


class Allocation(NamedTuple):
    """Treats the rows whose gain is above `threshold`, and `tie_fraction` of those within `tolerance` of it."""

    control: int
    threshold: float
    tolerance: float
    tie_fraction: float

    def compute_probabilities(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's best treatment, and its probability of getting it."""
        treatments, gains = select_treatments(scores, self.control)
        is_tied = np.abs(gains - self.threshold) <= self.tolerance
        return treatments, np.where(is_tied, self.tie_fraction, gains > self.threshold)


def select_actions(scores: np.ndarray, allocation: Allocation | None, row_names: pd.Index) -> np.ndarray:
    """Return each row's action. A hash of the row's name breaks a budget's ties, so that a call is repeatable."""
    if allocation is None:
        return scores.argmax(1)
    treatments, probabilities = allocation.compute_probabilities(scores)
    draws = (pd.util.hash_pandas_object(row_names).to_numpy() / 2**64 + 0.5) % 1
    return np.where(draws < probabilities, treatments, allocation.control)


def compute_mass(scores: np.ndarray, allocation: Allocation | None) -> np.ndarray:
    """Return the (rows, actions) probabilities with which `select_actions` takes each action."""
    actions = np.arange(scores.shape[1])
    if allocation is None:
        return (scores.argmax(1)[:, None] == actions).astype(float)
    treatments, probabilities = (each[:, None] for each in allocation.compute_probabilities(scores))
    return np.where(actions == allocation.control, 1 - probabilities, probabilities * (actions == treatments))


def select_treatments(scores: np.ndarray, control: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's best action other than `control`, and its gain over `control`."""
    others = np.where(np.arange(scores.shape[1]) == control, -np.inf, scores)
    return others.argmax(1), others.max(1) - scores[:, control]


def fit_allocation(scores: np.ndarray, weights: np.ndarray, control: int, budget: float) -> Allocation:
    """Spend at most `budget` on these rows, and nothing on a row that does not gain.

    >>> scores = np.array([[0.0, 3.0], [0.0, 2.0], [0.0, 2.0], [0.0, -1.0]])
    >>> [fit_allocation(scores, np.ones(4), 0, budget).compute_probabilities(scores)[1].tolist() for budget in (0.5, 1)]
    [[1.0, 0.5, 0.5, 0.0], [1.0, 1.0, 1.0, 0.0]]
    """
    gains = select_treatments(scores, control)[1]
    threshold = -float(np.quantile(-gains, budget, weights=weights, method="inverted_cdf"))
    tolerance = TIE_TOLERANCE * float(np.abs(gains).max())
    if threshold <= tolerance:
        return Allocation(control, 0.0, tolerance, 0.0)
    above, tied = (
        weights @ (gains > threshold + tolerance),
        weights @ (np.abs(gains - threshold) <= tolerance),
    )
    return Allocation(
        control, threshold, tolerance, float(np.clip((budget * weights.sum() - above) / tied, 0, 1))
    )
