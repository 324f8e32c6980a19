"""Logged decisions that form episodes, checked and in order."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np
import pandas as pd

from opecast.data.bandit.log import BanditLog
from opecast.data.bandit.log_parts import take_rows
from opecast.utilities.errors import InputError
from opecast.utilities.fingerprint import compute_digest

MIN_EPISODES, MAX_HORIZON = 20, 2_000


@dataclass(frozen=True)
class EpisodeLog:
    """A policy's value is its expected return Σ discount^t · reward_t over the steps t < `horizon`.

    Attributes:
        decisions: A row for each step, sorted by episode and step.
        steps: Each row's index within its episode.
        is_terminal: Whether the episode ended at this row. Any other last row is cut off, or is at the horizon.
        episode_names: Each episode's id as the user sees it.
        has_ambiguous_ends: Whether the user's horizon implies cut-off episodes that the table does not mark.
        notes: What the reader detected or repaired.
    """

    decisions: BanditLog
    steps: np.ndarray
    is_terminal: np.ndarray
    discount: float = 1.0
    episode_names: pd.Index | None = None
    has_ambiguous_ends: bool = False
    notes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        name = self.decisions.name
        if self.episode_count < MIN_EPISODES:
            raise InputError(f"{name} has {self.episode_count} episodes. At least {MIN_EPISODES} are needed.")
        if self.horizon > MAX_HORIZON:
            raise InputError(
                f"{name} has an episode of {self.horizon:,} steps; the limit is {MAX_HORIZON:,}. Set --horizon."
            )

    @cached_property
    def horizon(self) -> int:
        return int(self.steps.max()) + 1

    @cached_property
    def first_rows(self) -> np.ndarray:
        return np.flatnonzero(self.steps == 0)

    @property
    def episode_count(self) -> int:
        return len(self.first_rows)

    @cached_property
    def episode_indices(self) -> np.ndarray:
        return np.cumsum(self.steps == 0) - 1

    @cached_property
    def is_last(self) -> np.ndarray:
        return np.append(self.steps[1:] == 0, True)

    @cached_property
    def is_cut_off(self) -> np.ndarray:
        """Whether the row's episode continued within the horizon, but the log has no next row."""
        return self.is_last & ~self.is_terminal & (self.steps < self.horizon - 1)

    @cached_property
    def rows_by_step(self) -> list[np.ndarray]:
        order, edges = np.argsort(self.steps, kind="stable"), np.append(0, np.bincount(self.steps).cumsum())
        return [order[start:stop] for start, stop in pairwise(edges)]

    @cached_property
    def discounts(self) -> np.ndarray:
        return self.discount**self.steps

    def sum_discounted(self, values: np.ndarray) -> np.ndarray:
        """Return each episode's discounted sum of per-row `values`, which have shape (rows, ...)."""
        return np.add.reduceat((values.T * self.discounts).T, self.first_rows)

    @cached_property
    def return_range(self) -> tuple[float, float]:
        """The least and greatest return that rewards within their range allow."""
        rewards, (low, high) = self.decisions.rewards, self.decisions.reward_range
        if (self.is_last & (self.steps < self.horizon - 1)).any() or not rewards[~self.is_last].any():
            low, high = min(low, 0.0), max(high, 0.0)
        total = (
            float((self.discount ** np.arange(self.horizon)).sum()) if rewards[~self.is_last].any() else 1.0
        )
        return low * total, high * total

    @cached_property
    def returns(self) -> BanditLog:
        """A row for each episode, with its first context and action, and its logged return as the reward."""
        first = take_rows(self.decisions, self.first_rows, self.decisions.name)
        returns = self.sum_discounted(self.decisions.rewards)
        return replace(first, rewards=returns, declared_range=self.return_range)

    def compute_digests(self) -> dict[str, str]:
        episodes = compute_digest(self.steps, self.is_terminal, self.discount)
        return self.decisions.compute_digests() | {"the episodes": episodes}


def build_episode_log(
    observations: np.ndarray,
    actions: np.ndarray,
    rewards: np.ndarray,
    steps: np.ndarray,
    is_terminal: np.ndarray,
    action_count: int | None,
    discount: float = 1.0,
    horizon: int | None = None,
    propensities: np.ndarray | None = None,
) -> EpisodeLog:
    """Build a log from arrays whose episodes lie end to end. `action_count` is None for a continuous action."""
    rows = slice(None) if horizon is None else steps < horizon
    decisions = BanditLog(
        name="the trajectories",
        features=pd.DataFrame(observations[rows].astype(float)).add_prefix("observation_"),
        actions=actions[rows].astype(np.int64 if action_count else float),
        rewards=rewards[rows].astype(float),
        labels=tuple(map(str, range(action_count))) if action_count else None,
        propensities=None if propensities is None else propensities[rows],
    )
    return EpisodeLog(decisions, steps[rows].astype(np.int64), is_terminal[rows].astype(bool), discount)
