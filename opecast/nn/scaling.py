"""Standardisation whose constants come from a spec, and so travel in a checkpoint."""

from typing import Any

import torch
from torch import Tensor, nn


class Scaler(nn.Module):
    """Standardises by `statistics`: mean, scale, low and high. A constant has scale 0, and stays constant."""

    mean: Tensor
    scale: Tensor
    low: Tensor
    high: Tensor
    inverse: Tensor

    def __init__(self, statistics: dict[str, Any]) -> None:
        super().__init__()
        for name in ("mean", "scale", "low", "high"):
            self.register_buffer(name, torch.tensor(statistics[name], dtype=torch.float32), persistent=False)
        self.register_buffer("inverse", torch.where(self.scale > 0, 1 / self.scale, 0.0), persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.mean) * self.inverse

    def restore(self, standard: Tensor) -> Tensor:
        return torch.addcmul(self.mean, standard, self.scale)

    def get_widened_range(self, margin: float) -> tuple[Tensor, Tensor]:
        """The logged range, with `margin` times its width added at each end."""
        extra = margin * (self.high - self.low)
        return self.low - extra, self.high + extra
