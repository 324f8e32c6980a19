"""Per-decision importance sampling (Precup, Sutton and Singh 2000), which the report lists for comparison."""

import numpy as np

from opecast.data.episodes.log import EpisodeLog

# Keeps products of ratios, and their squares, finite.
MAX_WEIGHT = 1e100


def compute_per_decision_scores(log: EpisodeLog, ratios: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each episode's score of Σ_t g^t·mean(W_t·r_t), and of Σ_t g^t·mean(W_t·r_t) / mean(W_t).

    W_t is the product of `ratios` up to step t. An episode that has ended keeps its weight and has a reward of 0. One
    that is cut off passes its weight to those that continue. Where no episode has weight, a step adds nothing.
    """
    weights, (plain, weighted) = np.ones(log.episode_count), np.zeros((2, log.episode_count))
    for step, rows in enumerate(log.rows_by_step):
        episodes, rewards = log.episode_indices[rows], np.zeros(log.episode_count)
        weights[episodes] = np.minimum(weights[episodes] * ratios[rows], MAX_WEIGHT)
        rewards[episodes] = log.discount**step * log.decisions.rewards[rows]
        shares = weights / max(weights.sum(), 1e-300)
        plain += weights * rewards
        weighted += shares @ rewards + len(shares) * shares * (rewards - shares @ rewards)
        has_next, is_cut_off = ~log.is_last[rows], log.is_cut_off[rows]
        weights[episodes[has_next]] *= 1 + is_cut_off.sum() / max(has_next.sum(), 1)
        weights[episodes[is_cut_off]] = 0
    return plain, weighted
