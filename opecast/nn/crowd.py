"""The crowd layer (Rodrigues and Pereira 2018)."""

import torch
from torch import Tensor, nn


class CrowdLayer(nn.Module):
    """Predicts each worker's label from the ranker's logit: sigmoid(slope * logit + bias).

    Slopes start at 1, which fixes the ranker's sign. One near 0 marks a worker as noise, and a negative
    one as reversed. Where `anchored`, the labels are true, and the logit passes through unchanged.
    """

    anchored: Tensor

    def __init__(self, anchored: list[bool]) -> None:
        super().__init__()
        self.slopes = nn.Parameter(torch.ones(len(anchored)))
        self.biases = nn.Parameter(torch.zeros(len(anchored)))
        self.register_buffer("anchored", torch.tensor(anchored), persistent=False)

    def forward(self, logits: Tensor) -> Tensor:
        """Map logits (policies, policies) to (workers, policies, policies)."""
        slopes, biases = (
            torch.where(self.anchored, 1.0, self.slopes),
            torch.where(self.anchored, 0.0, self.biases),
        )
        return slopes[:, None, None] * logits + biases[:, None, None]
