"""The interface that every policy implements."""

from typing import Protocol, runtime_checkable

import torch
from torch import Tensor


@runtime_checkable
class Policy(Protocol):
    """A map from raw observations, with any leading axes, to actions. Discrete actions are one-hot."""

    @property
    def observation_size(self) -> int: ...

    @property
    def action_size(self) -> int:
        """The length of an action, or the number of actions if they are discrete."""

    @property
    def discrete(self) -> bool: ...

    def act(self, observations: Tensor, noise: Tensor) -> Tensor:
        """Sample float32 actions, given standard normal `noise` of shape (..., action_size).

        The caller supplies the noise, so that runs repeat and policies share random numbers.
        Zero noise gives the policy's central action.
        """

    def log_prob(self, observations: Tensor, actions: Tensor) -> Tensor | None:
        """The log-density or log-probability of each action, or None if the policy has no density."""

    def digest(self) -> str:
        """A fingerprint that changes when the policy does."""

    def to(self, device: torch.device | str) -> "Policy":
        """The same policy for tensors on `device`. The original is unchanged."""
