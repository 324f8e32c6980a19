"""Rewards whose sample says too little about their mean: heavy tails, one dominant row, and rare values."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from opecast.data.bandit.log import BanditLog
from opecast.estimation.bandit.checks.findings import Finding
from opecast.estimation.bandit.evidence import Evidence
from opecast.estimation.bandit.intervals import compute_effective_count
from opecast.estimation.results import Verdict, mark_private
from opecast.utilities.terminal import format_number

# Above this tail index the variance is infinite, and the central limit theorem does not apply.
MAX_TAIL_INDEX = 0.5
MIN_TAIL_ROWS = 8
# Limits on one row's share of the rewards' sum of squares: the least in a heavy tail, and the most in any sample.
MIN_HEAVY_SHARE, MAX_ROW_SHARE = 0.1, 0.85
# Rewards that vary in size need more occurrences than those with two values.
MIN_RARE_OUTCOMES, MIN_RARE_AMOUNTS = 5, 20


class Tail(NamedTuple):
    """The most extreme `rows`, their `pareto_index`, and the fitted tail's mean minus their own, with its sign."""

    rows: np.ndarray
    pareto_index: float
    missing_mean: float


def estimate_tail(rewards: np.ndarray) -> Tail | None:
    """Fit a Pareto tail to the m ≈ √n largest deviations from the median, or return None if the tail is light.

    The index is ξ = mean(log(x / u)) above the threshold u (Hill 1975), with standard error ξ / √m, and the tail's
    mean is u / (1 - ξ) (Peng 2001). That mean is taken at one standard error above ξ.

    >>> quantiles = np.arange(1, 10_001) / 10_001
    >>> round(estimate_tail(quantiles**-0.8).pareto_index, 1), estimate_tail(quantiles)
    (0.8, None)
    """
    deviations = rewards - np.median(rewards)
    sizes = np.abs(deviations)
    count = min(math.isqrt(len(sizes)), int(np.count_nonzero(sizes)) // 12)
    if count < MIN_TAIL_ROWS or sizes.max() ** 2 < MIN_HEAVY_SHARE * (sizes @ sizes):
        return None
    threshold_row, *rows = np.argpartition(sizes, -count - 1)[-count - 1 :]
    index = float(np.log(sizes[rows] / sizes[threshold_row]).mean())
    if index <= MAX_TAIL_INDEX:
        return None
    fitted_mean = sizes[threshold_row] / (1 - min(index * (1 + count**-0.5), 0.9))
    return Tail(
        np.array(rows),
        index,
        float(max(fitted_mean - sizes[rows].mean(), 0) * np.sign(deviations[rows]).mean()),
    )


def neutralize_placeholders(log: BanditLog) -> np.ndarray:
    """Return the rewards with the median in place of those that are missing or have no weight."""
    weights = log.reward_weights
    return log.rewards if weights is None else np.where(weights > 0, log.rewards, np.median(log.rewards))


def add_tail_allowance(evidence: Evidence, tail: Tail | None) -> Evidence:
    """Lengthen the interval towards the tail by the part of its mean that the sample is likely to lack."""
    if tail is None:
        return evidence
    row_count = len(evidence.weights)
    weights = evidence.relative_weights * evidence.weights.clamp_max(row_count**0.5)
    shift = tail.missing_mean * float(weights[tail.rows].sum()) / row_count
    return evidence._replace(below=evidence.below + max(-shift, 0), above=evidence.above + max(shift, 0))


def check_tail(log: BanditLog, tail: Tail | None) -> Iterator[Finding]:
    if not np.ptp(log.rewards):
        if log.declared_range is None:
            reason = (
                f"Every logged reward is {log.rewards[0]:g}, so the log cannot show how large another one would be. "
                "--reward-range states that."
            )
            yield Finding(Verdict.UNCERTAIN, reason, "tails")
        return
    squares = np.square(neutralize_placeholders(log) - np.median(log.rewards))
    row = int(squares.argmax())
    largest = (
        f"Row {mark_private(log.get_row_name(row))} has a reward of "
        f"{mark_private(format_number(log.rewards[row]))}"
    )
    if tail and tail.pareto_index > MAX_TAIL_INDEX * (1 + len(tail.rows) ** -0.5):
        reason = (
            f"The rewards have a heavy tail (Pareto index {tail.pareto_index:.2f}), so their mean depends on "
            f"rare rows that the log may lack. {largest}. The interval was lengthened; "
            "capping the rewards gives a reliable answer."
        )
        yield Finding(Verdict.UNCERTAIN, reason, "tails")
    elif squares[row] > MAX_ROW_SHARE * squares.sum() and not log.is_binary:
        reason = f"{largest}, which is {squares[row] / squares.sum():.0%} of the rewards' variance. Check that row."
        yield Finding(Verdict.UNCERTAIN, reason, "tails")


def check_rare_rewards(weights: torch.Tensor, log: BanditLog) -> Iterator[Finding]:
    """Require enough effective rows, under the target's `weights`, whose reward is not the usual one."""
    usual = np.median(log.rewards)
    is_unusual = log.rewards != usual
    if not 0 < is_unusual.mean() < 0.5:
        return
    if np.ptp(log.rewards[is_unusual]):
        count, minimum = compute_effective_count(weights[is_unusual]), MIN_RARE_AMOUNTS
    else:
        count, minimum = float(is_unusual.mean()) * compute_effective_count(weights), MIN_RARE_OUTCOMES
    if count < minimum:
        reason = f"Rewards other than {usual:g} are rare: only about {count:.1f} of them bear on this target."
        yield Finding(Verdict.UNCERTAIN, reason, "tails", minimum / max(count, 0.5))
