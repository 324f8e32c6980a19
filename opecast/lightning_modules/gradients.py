"""Gradients computed together with the loss, before Lightning asks for the backward pass.

On a GPU the two passes are then one CUDA graph. On a CPU they run in chunks of members that fit the cache.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from opecast.utilities.cuda_graphs import CudaGraphRunner


class _MemberLosses(nn.Module):
    """`functional_call` calls only `forward`."""

    def __init__(self, ensemble: Any) -> None:
        super().__init__()
        self.ensemble = ensemble

    def forward(self, batch: Any, members: slice) -> Tensor:
        return self.ensemble.member_losses(batch, members)


class GradientBuffer:
    """`compute` is the forward pass and `accumulate` the backward pass. Only `accumulate` touches `.grad`.

    Args:
        ensemble: A module with `member_losses(batch, members)`.
        scaler: The `GradScaler` of float16 training, or None.
        use_graph: Whether a GPU may capture the passes.
    """

    def __init__(self, ensemble: nn.Module, scaler: Any, use_graph: bool) -> None:
        self.losses, self.scaler = _MemberLosses(ensemble), scaler
        self.parameters = {
            name: value for name, value in self.losses.named_parameters() if value.requires_grad
        }
        parameters = list(self.parameters.values())
        self.runner = CudaGraphRunner(parameters[0].device, use_graph)
        # `.grad` is a view of this copy. Lightning zeroes `.grad` after the graph has written its output.
        self._flat = parameters[0].new_zeros(sum(parameter.numel() for parameter in parameters))
        self._views = self._unflatten(self._flat)
        self._pending: Tensor | None = None

    def compute(self, batch: Any, chunks: Sequence[slice]) -> Tensor:
        """The detached sum of the losses of the members in `chunks`, which a GPU must not change."""
        loss, self._pending = self.runner.run(lambda batch: self._differentiate(batch, chunks), batch)
        return loss

    def accumulate(self, scale: float) -> None:
        """Add `scale` times the last computed gradients to `.grad`."""
        pending, self._pending = self._pending, None
        if pending is None:
            return
        parameters = self.parameters.values()
        if all(parameter.grad is None for parameter in parameters):
            torch.mul(pending, scale, out=self._flat)
            for parameter, view in zip(parameters, self._views, strict=True):
                parameter.grad = view
            return
        for parameter, gradient in zip(parameters, self._unflatten(pending * scale), strict=True):
            parameter.grad = gradient if parameter.grad is None else parameter.grad.add_(gradient)

    def _differentiate(self, batch: Any, chunks: Sequence[slice]) -> tuple[Tensor, Tensor]:
        # DDP ties the parameters' own autograd nodes to another stream, which a capture must not touch.
        aliases = {name: value.detach().requires_grad_() for name, value in self.parameters.items()}
        total = self._flat.new_zeros(())
        for members in chunks:
            loss = functional_call(self.losses, aliases, (batch, members)).sum()
            with torch.autocast(loss.device.type, enabled=False):
                (self.scaler.scale(loss) if self.scaler else loss).backward()
            total += loss.detach()
        gradients = [
            torch.zeros_like(alias) if alias.grad is None else alias.grad for alias in aliases.values()
        ]
        return total, torch.cat([gradient.flatten() for gradient in gradients])

    def _unflatten(self, flat: Tensor) -> list[Tensor]:
        parameters = self.parameters.values()
        parts = flat.split([parameter.numel() for parameter in parameters])
        return [part.view_as(parameter) for part, parameter in zip(parts, parameters, strict=True)]
