"""Other noise from standard normal noise, which is the only kind that callers supply."""

import torch
from torch import Tensor


def convert_to_gumbel(normal: Tensor) -> Tensor:
    """Standard Gumbel noise -log(-log Φ(z)), by inverse transform sampling.

    >>> round(convert_to_gumbel(torch.zeros(1)).item(), 3)
    0.367
    """
    return -(-torch.special.ndtr(normal).clamp(1e-12, 1 - 1e-7).log()).log()
