"""Muon (Jordan et al. 2024), for stacks of weight matrices. `torch.optim.Muon` accepts only 2-D weights."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor

from opecast.optim.adamw import GraphedAdamW

MOMENTUM = 0.9


class MuonAdamW(GraphedAdamW):
    """A group with a `muon_scale` is updated by Muon at that multiple of `lr`, and the others by AdamW.

    Attributes:
        chunks: The slices of each stack that this process updates, one at a time.
        dtype: Of the Newton-Schulz iteration.
    """

    chunks: Sequence[slice] = (slice(None),)
    dtype = torch.float32

    def update_group(self, group: dict[str, Any], parameters: list[Any], learning_rate: Tensor) -> None:
        if "muon_scale" not in group:
            super().update_group(group, parameters, learning_rate)
            return
        # A process with no chunk needs the state too: it takes part in exchanging it.
        for parameter in parameters:
            if not self.state[parameter]:
                self.state[parameter]["momentum"] = torch.zeros_like(parameter)
        for parameter, members in product(parameters, self.chunks):
            weight, gradient = parameter[members], parameter.grad[members]
            momentum = self.state[parameter]["momentum"][members].lerp_(gradient, 1 - MOMENTUM)
            update = orthogonalize_matrices(gradient.lerp(momentum, MOMENTUM).to(self.dtype))
            weight.mul_(1 - learning_rate * group["weight_decay"])
            weight.addcmul_(update, learning_rate, value=-group["muon_scale"])


def orthogonalize_matrices(matrices: Tensor, iterations: int = 4) -> Tensor:
    """Move each matrix's singular values towards 1, by X <- 3.4445 X + (2.0315 G² - 4.775 G) X with G = X Xᵀ.

    >>> orthogonalize_matrices(torch.tensor([[[30.0, 0], [0, 1]]]))[0].diag().round().tolist()
    [1.0, 1.0]
    """
    current = matrices / (matrices.norm(dim=(-2, -1), keepdim=True) + 1e-12)
    for _ in range(iterations):
        gram = current @ current.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        current = torch.baddbmm(current, polynomial, current, beta=3.4445)
    return current
