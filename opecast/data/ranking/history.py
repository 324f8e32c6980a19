"""The part of an episode's past that a model reads beside the observation, where that is not a Markov state."""

from typing import NamedTuple

import torch
from torch import Tensor


class History(NamedTuple):
    """A state is an observation followed by blocks that are 0 at the start of an episode.

    The blocks are the latest actions, the latest changes of the observation, one flag for each lag that the episode
    has reached, and the clock: the elapsed fraction of `clock_length` steps, and a flag for the last of them.

    >>> history, observations = History(action_lags=1, change_lags=1), torch.tensor([[1.0], [4.0]])
    >>> history.build_states(observations, torch.tensor([[7.0], [8.0]]), torch.arange(2)).tolist()
    [[1.0, 0.0, 0.0, 0.0], [4.0, 7.0, 3.0, 1.0]]
    """

    action_lags: int = 0
    change_lags: int = 0
    clock_length: int = 0

    def get_block_sizes(self, observation_size: int, action_size: int) -> list[int]:
        return [
            observation_size,
            self.action_lags * action_size,
            self.change_lags * observation_size,
            max(self.action_lags, self.change_lags),
            2 * bool(self.clock_length),
        ]

    def build_states(
        self, observations: Tensor, actions: Tensor, times: Tensor, rows: Tensor | None = None
    ) -> Tensor:
        """Return the states of concatenated episodes, or of their `rows`. `times` are step indices within them."""
        if not any(self):
            return observations if rows is None else observations[rows]
        rows = torch.arange(len(times)) if rows is None else rows
        lag_count = max(self.action_lags, self.change_lags)
        flags = [(times[rows, None] > lag).float() for lag in range(lag_count)]
        past = [(rows - lag).clamp_min(0) for lag in range(lag_count + 1)]
        return torch.cat(
            [
                observations[rows],
                *(actions[past[lag + 1]] * flags[lag] for lag in range(self.action_lags)),
                *(
                    (observations[past[lag]] - observations[past[lag + 1]]) * flags[lag]
                    for lag in range(self.change_lags)
                ),
                *flags,
                *self._encode_clock(times[rows, None].float()),
            ],
            dim=1,
        )

    def advance_states(self, states: Tensor, actions: Tensor, next_observations: Tensor) -> Tensor:
        if not any(self):
            return next_observations
        sizes = self.get_block_sizes(next_observations.shape[-1], actions.shape[-1])
        observations, *blocks, clock = states.split(sizes, -1)
        latest = actions, next_observations - observations, torch.ones_like(actions[..., :1])
        shifted = [torch.cat(pair, -1)[..., : pair[1].shape[-1]] for pair in zip(latest, blocks, strict=True)]
        times = (clock[..., :1] * self.clock_length).round() + 1
        return torch.cat([next_observations, *shifted, *self._encode_clock(times)], -1)

    def _encode_clock(self, times: Tensor) -> list[Tensor]:
        last = self.clock_length - 1
        return (
            [times.clamp_max(last) / self.clock_length, (times >= last).float()] if self.clock_length else []
        )

    def describe_blocks(self) -> str:
        parts = (
            f"the last {self.action_lags} action(s)",
            f"the last {self.change_lags} change(s) of the observation",
            "the step number",
        )
        return " and ".join(part for part, size in zip(parts, self, strict=True) if size)
