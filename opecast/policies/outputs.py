"""Decoding what a user's policy returns. The kind of output is decided once, on a sample of the log."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import (
    Bernoulli,
    ComposeTransform,
    Distribution,
    Independent,
    TransformedDistribution,
)
from torch.nn.functional import one_hot

from opecast.policies.distributions import select_argmax
from opecast.policies.seeding import seed_global_generators
from opecast.policies.spaces import Spaces, find_action_indices
from opecast.utilities.errors import InputError


@dataclass
class OutputDecoder:
    """The first output decides whether rows of one value for each discrete action are probabilities or scores."""

    spaces: Spaces
    are_probabilities: bool | None = None

    def decode(self, output: Any, row_count: int) -> Tensor:
        """Return float32 actions, or their probabilities if they are discrete."""
        size, discrete, labels = self.spaces.action_size, self.spaces.discrete, self.spaces.action_labels
        if isinstance(output, Distribution):
            if discrete and isinstance(output, Bernoulli):
                output = torch.stack([1 - output.probs.flatten(), output.probs.flatten()], 1)
            else:
                output = getattr(output, "probs", None) if discrete else output.sample()
        try:
            values = torch.as_tensor(output).detach()
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(
                f"the policy returned a {type(output).__name__}, not a tensor of actions"
            ) from error
        shape = tuple(values.shape)
        if shape[:1] == (row_count,):
            values = values.reshape(row_count, -1)
        if discrete and values.shape == (row_count, 1 if labels is None else labels.shape[1]):
            try:
                ids = values.cpu().double().numpy()
                indices = find_action_indices(ids, np.arange(size)[:, None] if labels is None else labels)
            except InputError as error:
                raise InputError(f"the policy returned an invalid action in {error}") from error
            return one_hot(torch.from_numpy(indices), size).to(values.device, torch.float32)
        if values.shape != (row_count, size):
            raise InputError(
                f"the policy returned the shape {shape} for {row_count} observations, "
                f"but actions have size {size}: expected ({row_count}, {size})"
            )
        return (
            self._convert_to_probabilities(values.float())
            if discrete
            else values.to(torch.float32, copy=True)
        )

    def _convert_to_probabilities(self, values: Tensor) -> Tensor:
        if self.are_probabilities is False:
            return select_argmax(values)
        sums = values.sum(-1, keepdim=True)
        # Enough for bfloat16, and for rounding each probability to two decimals.
        tolerance = min(0.01 + 0.005 * values.shape[1], 0.1)
        is_valid = (values >= 0).all(-1) & ((sums[:, 0] - 1).abs() <= tolerance)
        if self.are_probabilities is None:
            if values.isnan().any():
                raise InputError("the policy returned NaN among its probabilities or scores")
            self.are_probabilities = bool(is_valid.float().mean() >= 0.9)
            if not self.are_probabilities:
                return select_argmax(values)
        # A model rollout may diverge to states at which any policy returns NaN.
        if len(invalid := values[~is_valid & sums[:, 0].isfinite()]):
            raise InputError(
                f"the policy returned probabilities for most observations, but also {invalid[0, :10].tolist()}, "
                "which are not. Return probabilities that sum to 1, or the chosen action"
            )
        return torch.where((sums - 1).abs() < 1e-4, values, values / sums)


def compute_central_action(distribution: Distribution) -> Tensor:
    if isinstance(distribution, Independent):
        return compute_central_action(distribution.base_dist)
    if isinstance(distribution, TransformedDistribution):
        return ComposeTransform(distribution.transforms)(compute_central_action(distribution.base_dist))
    return distribution.mean


def compute_continuous_log_prob(distribution: Distribution, actions: Tensor) -> Tensor:
    shape = distribution.batch_shape + distribution.event_shape
    # torch raises on a value outside the support, where a logged action may lie.
    inside = distribution.support.check(actions.reshape(shape))  # type: ignore[union-attr]
    inside = inside.reshape(len(actions), -1).all(-1)
    with seed_global_generators(0):
        substitutes = distribution.sample().reshape(actions.shape)
    log_probs = distribution.log_prob(torch.where(inside[:, None], actions, substitutes).reshape(shape))
    log_probs = log_probs.detach().reshape(len(actions), -1).sum(-1)
    return torch.where(inside & ~log_probs.isnan(), log_probs, -torch.inf)
