"""A layer of sparse product units, with a leading members axis."""

import torch
from torch import Tensor, nn

from opecast.nn.stacked import ALL, select_members

MAX_TERM_COUNT, FACTOR_COUNT = 64, 3


class ProductTerms(nn.Module):
    """Σ_t c_t · Π_f clip((x[column_tf] - origin_tf) · slope_tf, 0, 1) for each member and output.

    All of its tensors are buffers, which a search sets before training. Until then its output is 0.
    """

    columns: Tensor
    origins: Tensor
    slopes: Tensor
    coefficients: Tensor
    perturbations: Tensor

    def __init__(self, members: int, output_size: int) -> None:
        super().__init__()
        shape = members, MAX_TERM_COUNT, FACTOR_COUNT
        self.register_buffer("columns", torch.zeros(shape, dtype=torch.long))
        for name in ("origins", "slopes"):
            self.register_buffer(name, torch.zeros(shape))
        for name in ("coefficients", "perturbations"):
            self.register_buffer(name, torch.zeros(members, MAX_TERM_COUNT, output_size))
        self.term_count = 1
        self.register_load_state_dict_post_hook(ProductTerms.count_terms)

    def count_terms(self, *_: object) -> None:
        """Call this after setting the buffers: the forward pass skips the terms that no member uses."""
        self.term_count = max(int(self.slopes.any(2).sum(1).max()), 1)

    def forward(self, inputs: Tensor, members: slice = ALL) -> tuple[Tensor, Tensor]:
        """Map (members or 1, batch, inputs) to the (members, batch, outputs) sums and their perturbations."""
        columns, origins, slopes, *weights = (
            select_members(buffer, members)[:, : self.term_count]
            for buffer in (self.columns, self.origins, self.slopes, self.coefficients, self.perturbations)
        )
        starts = inputs.shape[2] * torch.arange(len(inputs), device=inputs.device)[:, None]
        rows = inputs.mT.flatten(0, 1).contiguous()
        products = None
        for factor in range(FACTOR_COUNT):
            values = rows.index_select(0, (starts + columns[..., factor]).flatten())
            values = values.unflatten(0, columns.shape[:2]).sub_(origins[..., factor, None])
            values.mul_(slopes[..., factor, None]).clamp_(0, 1)
            products = values if products is None else products.mul_(values)
        assert products is not None
        # Collinear terms have large coefficients of opposite signs, which half precision would not cancel.
        with torch.autocast(inputs.device.type, enabled=False):
            sums, perturbations = torch.cat(weights, -1).mT.bmm(products).mT.chunk(2, -1)
        return sums, perturbations
