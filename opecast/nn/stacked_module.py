"""Copies of any `nn.Module`, stacked with `torch.func`."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.func import functional_call, stack_module_state, vmap

from opecast.nn.stacked import ALL, select_members


class StackedModule(nn.Module):
    """Runs `modules`, which share one architecture, as `StackedMLP` runs its members.

    Dropout and batch normalisation are in training mode only while gradients are enabled.
    """

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        super().__init__()
        parameters, buffers = stack_module_state(list(modules))
        self.names = [*parameters, *buffers]
        self.stacked = nn.ParameterList(
            nn.Parameter(value, value.requires_grad) for value in parameters.values()
        )
        for index, value in enumerate(buffers.values()):
            self.register_buffer(f"buffer_{index}", value)
        # A tuple keeps the template's own weights, which are never read, out of the state dict.
        self.template = (modules[0],)

    def forward(self, inputs: Tensor, members: slice = ALL) -> Tensor:
        """Map (members or 1, batch, inputs) to (members, batch, outputs)."""
        template = self.template[0].train(self.training and torch.is_grad_enabled())
        tensors = [select_members(tensor, members) for tensor in (*self.stacked, *self.buffers())]
        state = dict(zip(self.names, tensors, strict=True))
        run_members = vmap(lambda state, rows: functional_call(template, state, rows), randomness="different")
        return run_members(state, inputs.expand(len(tensors[0]), -1, -1))
