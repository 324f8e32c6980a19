"""A function of state and action for each of many policies, on shared features."""

import torch
from torch import Tensor, nn

from opecast.nn.stacked import ALL, StackedMLP, select_members


class PolicyHeads(nn.Module):
    """Each member is one trunk with a linear head for each of its `policies`. The heads start at zero."""

    def __init__(self, members: int, inputs: int, hidden: list[int], policies: int, outputs: int) -> None:
        super().__init__()
        self.trunk = StackedMLP(members, [inputs, *hidden], "relu")
        self.weight = nn.Parameter(torch.zeros(members, policies, outputs, hidden[-1]))
        self.bias = nn.Parameter(torch.zeros(members, policies, outputs, 1))

    def forward(self, inputs: Tensor, members: slice = ALL) -> Tensor:
        """Map (members or 1, policies or 1, batch, inputs) to (members, policies, outputs, batch)."""
        _, groups, batch, _ = inputs.shape
        # Bounded features keep a value from diverging at actions that the log never took.
        features = self.trunk(inputs.flatten(1, 2), members).mT.tanh()
        weight, bias = select_members(self.weight, members), select_members(self.bias, members)
        # Bootstrapping multiplies an error in the values by the horizon, so the heads stay in float32.
        with torch.autocast(inputs.device.type, enabled=False):
            if groups == 1:
                return (weight.flatten(1, 2) @ features.float()).view(*weight.shape[:3], batch) + bias
            by_policy = features.unflatten(-1, (groups, batch)).transpose(1, 2)
            return weight @ by_policy.to(torch.float32, memory_format=torch.contiguous_format) + bias
