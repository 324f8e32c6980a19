"""The policies that a ranker trains on: the candidates, and mixtures derived from them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from opecast.policies.batch import PolicyBatch
from opecast.policies.distributions import select_argmax
from opecast.policies.network import NetworkPolicy, network_policy
from opecast.policies.protocol import Policy

CLONE_FEATURE_COUNT = 256


class PolicyMixture(NamedTuple):
    """A policy that acts as (1 - weight) * sources[first] + weight * sources[second], plus noise.

    With discrete actions, `weight` is the probability of taking the action of `second`, and `noise` that of a
    uniformly random action.
    """

    first: int
    second: int
    weight: float = 0.0
    noise: float = 0.0


def clone_behaviour(
    observations: Tensor, actions: Tensor, discrete: bool, generator: torch.Generator
) -> Policy:
    """Imitate the logged actions by ridge regression on random features, which needs no training loop."""
    shift, std = observations.mean(0), observations.std(0, correction=0)
    scale = torch.where(std > 0, std, 1.0)
    weight = torch.randn(CLONE_FEATURE_COUNT, len(shift), generator=generator) / len(shift) ** 0.5
    bias = torch.randn(CLONE_FEATURE_COUNT, generator=generator)
    features = torch.addmm(bias.double(), ((observations - shift) / scale).double(), weight.double().T).relu()
    feature_mean, mean_action = features.mean(0), actions.double().mean(0)
    features -= feature_mean
    gram = features.T @ features + torch.eye(CLONE_FEATURE_COUNT)
    readout = torch.linalg.solve(gram, features.T @ (actions - mean_action))
    limits = {} if discrete else {"action_low": actions.amin(0), "action_high": actions.amax(0)}
    return network_policy(
        [(weight, bias), (readout.T, mean_action - feature_mean @ readout)],
        "relu",
        "argmax" if discrete else "linear",
        log_std=None,
        observation_shift=shift,
        observation_scale=scale,
        **limits,
    )


def sample_mixtures(source_count: int, count: int, generator: torch.Generator) -> list[PolicyMixture]:
    """Alternate mixtures of two sources and noisy copies of one. Each source is used before any is repeated."""
    order = torch.randperm(source_count, generator=generator).tolist()
    mixtures = []
    for index, (offset, strength) in enumerate(torch.rand(count, 2, generator=generator).tolist()):
        first = order[index % source_count]
        if (index + index // source_count * (1 - source_count % 2)) % 2:
            mixtures.append(PolicyMixture(first, first, noise=0.1 + 0.5 * strength))
        else:
            second = (first + 1 + int(offset * (source_count - 1))) % source_count
            mixtures.append(PolicyMixture(first, second, weight=0.1 + 0.4 * strength))
    return mixtures


class PolicyPool:
    """Mixtures of `sources`, evaluated as one batch. Over network policies, `act` is safe in a CUDA graph.

    Args:
        sources: The policies that the mixtures index.
        mixtures: One mixture for each member of the pool.
        logged_actions: Their standard deviation scales the noise, and their range bounds a noisy action.
    """

    def __init__(
        self, sources: Sequence[Policy], mixtures: Sequence[PolicyMixture], logged_actions: Tensor
    ) -> None:
        self.sources, self.mixtures, self.logged_actions = list(sources), list(mixtures), logged_actions
        self.discrete, self.action_size = sources[0].discrete, sources[0].action_size
        self.noise_size = 2 * self.action_size + 1
        mixed_rows = [row for row, mixture in enumerate(mixtures) if mixture.weight]
        # One component for each member's first source, followed by one for each nonzero-weight second source.
        components = [mixture.first for mixture in mixtures] + [mixtures[row].second for row in mixed_rows]
        used = sorted(set(components))
        second_components = list(range(len(mixtures)))
        for index, row in enumerate(mixed_rows):
            second_components[row] = len(mixtures) + index
        device = logged_actions.device
        self._components = PolicyBatch(sources[component] for component in components).to(device)
        self._used = PolicyBatch(sources[component] for component in used).to(device)
        self._component_sources, self._component_members, self._second_components = (
            torch.tensor(rows, device=device)
            for rows in (
                [used.index(component) for component in components],
                [*range(len(mixtures)), *mixed_rows],
                second_components,
            )
        )
        self._weights, self._noises = torch.tensor([mixture[2:] for mixture in mixtures], device=device).T[
            ..., None, None
        ]
        self._has_derived = any(mixture.weight or mixture.noise for mixture in mixtures)
        self._action_std = logged_actions.std(0, correction=0)
        self._low, self._high = logged_actions.aminmax(dim=0)

    def __len__(self) -> int:
        return len(self.mixtures)

    @property
    def replayable(self) -> bool:
        """Whether `act` can be captured in a CUDA graph, which a user's function rules out."""
        return all(isinstance(source, NetworkPolicy) for source in self.sources)

    def to(self, device: torch.device) -> "PolicyPool":
        return PolicyPool(self.sources, self.mixtures, self.logged_actions.to(device))

    def split(self, size: int) -> list["PolicyPool"]:
        starts = range(0, len(self), size)
        return [
            PolicyPool(self.sources, self.mixtures[start : start + size], self.logged_actions)
            for start in starts
        ]

    def act(self, observations: Tensor, noise: Tensor) -> Tensor:
        """Map (policies or 1, batch, observation) to (policies, batch, action).

        `noise` is (batch, noise_size): all policies share it, which reduces the variance of their differences.
        """
        policy_noise, added_noise, selector = noise[None].split([self.action_size, self.action_size, 1], -1)
        if len(observations) == 1:
            components = self._used.act(observations, policy_noise)[self._component_sources]
        else:
            components = self._components.act(observations[self._component_members], policy_noise)
        first = components[: len(self)]
        if not self._has_derived:
            return first
        second = components[self._second_components]
        if self.discrete:
            uniform = torch.special.ndtr(selector)
            mixed = torch.where(uniform < self._weights, second, first)
            return torch.where(1 - uniform < self._noises, select_argmax(added_noise), mixed)
        mixed = first.lerp(second, self._weights)
        noisy = mixed + self._noises * self._action_std * added_noise
        return noisy.clamp(mixed.minimum(self._low), mixed.maximum(self._high))

    def log_prob(self, observations: Tensor, actions: Tensor) -> Tensor:
        """Shape (policies, batch): NaN for a derived policy, and for one that has no density."""
        log_probs = self._used.log_prob(observations[None], actions[None])[
            self._component_sources[: len(self)]
        ]
        return torch.where((self._weights + self._noises)[..., 0] > 0, torch.nan, log_probs)
