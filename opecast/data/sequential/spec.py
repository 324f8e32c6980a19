"""Statistics of a log, as the plain values that workers store in their checkpoints."""

from typing import Any

import numpy as np

from opecast.data.sequential.trajectories import Trajectories

MAX_FINITE_STATES = 128
MAX_STATISTICS_ROWS = 200_000
# A bound must separate at least this many terminal states, since any one state is extreme in some coordinate.
MIN_TERMINALS_PER_BOUND = 2
# An extreme reward that this many steps share exactly is taken to be a limit of the task.
MIN_STEPS_AT_LIMIT = 5


def build_spec(log: Trajectories) -> dict[str, Any]:
    rows = np.flatnonzero(log.has_next)
    rows = rows[:: 1 + len(rows) // MAX_STATISTICS_ROWS]
    next_states = log.next_observations[rows]
    changes = next_states - log.observations[rows]
    bounds, unexplained = find_terminal_bounds(log)
    return {
        "observation_size": log.observation_size,
        "action_size": log.action_size,
        "discrete": log.discrete,
        "observations": compute_statistics(log.observations),
        "next_observations": compute_statistics(next_states if len(next_states) else log.observations),
        "changes": compute_statistics(changes if len(changes) else np.zeros((1, log.observation_size))),
        "actions": compute_statistics(log.actions),
        "rewards": compute_statistics(log.rewards),
        "poor_reward": float(np.quantile(log.rewards, 0.01)),
        "reward_range": find_reward_range(log.rewards),
        "integer_coordinates": find_integer_coordinates(log),
        "stop_rate": float(log.terminals.mean()),
        "stop_bounds": bounds,
        "unexplained_stops": unexplained / max(int(log.terminals.sum()), 1),
        "finite_states": find_finite_states(log),
        "mean_episode_length": float(log.episode_lengths.mean()),
    }


def compute_statistics(values: np.ndarray) -> dict[str, Any]:
    low, high = values.min(0), values.max(0)
    # The range keeps a rare spike, such as a contact force, from standardising to hundreds.
    std = values[:: 1 + len(values) // MAX_STATISTICS_ROWS].std(0, dtype=np.float64)
    scale = np.where(high > low, np.maximum(std, (high - low) / 20), 0)
    columns = {"mean": values.mean(0, dtype=np.float64), "scale": scale, "low": low, "high": high}
    return {name: column.tolist() for name, column in columns.items()}


def find_terminal_bounds(log: Trajectories) -> tuple[list[tuple[int, int, float]], int]:
    """Find bounds on single coordinates that only terminal states exceed.

    Returns each as (coordinate, side, limit), and the number of terminal steps that exceed none of them.
    """
    terminal_states = log.next_observations[log.terminals & log.has_next]
    unknown_count = int((log.terminals & ~log.has_next).sum())
    non_terminal = (~log.terminals & log.has_next)[:, None]
    low = np.minimum(
        log.observations.min(0), log.next_observations.min(0, initial=np.inf, where=non_terminal)
    )
    high = np.maximum(
        log.observations.max(0), log.next_observations.max(0, initial=-np.inf, where=non_terminal)
    )
    crossed = np.concatenate([terminal_states < low, terminal_states > high], axis=1)
    bounds = []
    while (counts := crossed.sum(0)).max() >= MIN_TERMINALS_PER_BOUND:
        best = int(counts.argmax())
        above, coordinate = divmod(best, log.observation_size)
        edge, nearest = (high if above else low)[coordinate], terminal_states[crossed[:, best], coordinate]
        limit = (edge + (nearest.min() if above else nearest.max())) / 2
        bounds.append((coordinate, 1 if above else -1, float(limit)))
        terminal_states, crossed = terminal_states[~crossed[:, best]], crossed[~crossed[:, best]]
    return bounds, len(terminal_states) + unknown_count


def find_finite_states(log: Trajectories) -> list[list[float]] | None:
    """Return the distinct states if the state space is small and finite, else None."""
    if len(np.unique(log.observations[:2000], axis=0)) > MAX_FINITE_STATES:
        return None
    states = np.unique(np.concatenate([log.observations, log.next_observations]), axis=0)
    return states.tolist() if len(states) <= min(MAX_FINITE_STATES, len(log) / 4) else None


def find_reward_range(rewards: np.ndarray) -> list[float]:
    """Return the least and greatest reward that a step can plausibly pay.

    An end of the logged range is widened by the range's width, unless it is a limit. It never crosses 0.

    >>> find_reward_range(np.array([0.0, 1.0] * 5)), find_reward_range(np.array([-3.0, -1.0]))
    ([0.0, 1.0], [-5.0, 0.0])
    """
    low, high = float(rewards.min()), float(rewards.max())
    below, above = ((high - low) * bool((rewards == end).sum() < MIN_STEPS_AT_LIMIT) for end in (low, high))
    return [max(low - below, 0.0 if low >= 0 else -np.inf), min(high + above, 0.0 if high <= 0 else np.inf)]


def find_integer_coordinates(log: Trajectories) -> list[bool]:
    """Return whether each coordinate of the observation is a count, a flag or an id."""
    observations = log.observations[:: 1 + len(log) // MAX_STATISTICS_ROWS]
    return (observations == observations.round()).all(0).tolist()
