"""Batched evaluation of many policies."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from opecast.policies.network import NetworkPolicy, NetworkStack
from opecast.policies.protocol import Policy


class PolicyBatch:
    """Networks of one shape run as one batched product, and other policies one by one.

    Inputs have the shape (policies or 1, batch, size). This is not an `nn.Module`, so a module that
    holds it neither trains nor saves the policies.
    """

    def __init__(self, policies: Iterable[Policy]) -> None:
        self.policies = list(policies)
        networks: dict[tuple, dict[int, NetworkStack]] = defaultdict(dict)
        self._groups: list[tuple[Tensor, NetworkStack | Policy]] = []
        for index, policy in enumerate(self.policies):
            if isinstance(policy, NetworkPolicy):
                networks[policy.stack.architecture][index] = policy.stack
            else:
                self._groups.append((torch.tensor([index]), policy))
        self._groups += [
            (torch.tensor(list(stacks)), NetworkStack.join(list(stacks.values())))
            for stacks in networks.values()
        ]

    def __len__(self) -> int:
        return len(self.policies)

    def to(self, device: torch.device | str) -> "PolicyBatch":
        self._groups = [(indices.to(device), group.to(device)) for indices, group in self._groups]
        return self

    def act(self, observations: Tensor, noise: Tensor) -> Tensor:
        """Actions of shape (policies, batch, action_size), in float32."""
        if len(self._groups) == 1:
            return self._groups[0][1].act(observations, noise)
        actions = noise.new_empty((len(self), observations.shape[1], noise.shape[-1]), dtype=torch.float32)
        for indices, group in self._groups:
            actions.index_copy_(
                0,
                indices,
                group.act(_select_policies(observations, indices), _select_policies(noise, indices)),
            )
        return actions

    def log_prob(self, observations: Tensor, actions: Tensor) -> Tensor:
        """Log-probabilities of shape (policies, batch): NaN for a policy that has no density."""
        log_probs = actions.new_full((len(self), observations.shape[1]), torch.nan, dtype=torch.float32)
        for indices, group in self._groups:
            group_log_probs = group.log_prob(
                _select_policies(observations, indices), _select_policies(actions, indices)
            )
            if group_log_probs is not None:
                log_probs[indices] = group_log_probs
        return log_probs


def _select_policies(values: Tensor, indices: Tensor) -> Tensor:
    return values if len(values) == 1 else values.index_select(0, indices)
