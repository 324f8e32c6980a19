"""SOPR-T (Jin et al. 2022), the baseline ranker, which scores one policy at a time."""

import torch
from torch import Tensor, nn

from opecast.nn.comparison import apply_layer, build_encoder_layers


class ScoringTransformer(nn.Module):
    """One transformer pools the state-action tokens of each cluster of states, and another the clusters.

    The states must come cluster by cluster, with equally many from each.
    """

    def __init__(
        self,
        state_size: int,
        action_size: int,
        clusters: int,
        width: int,
        heads: int,
        within: int = 2,
        across: int = 6,
    ) -> None:
        super().__init__()
        self.embedding = nn.Linear(state_size + action_size, width)
        self.positions = nn.Parameter(0.1 * torch.randn(clusters, width))
        self.within = build_encoder_layers(within, width, heads)
        self.across = build_encoder_layers(across, width, heads)
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 1, bias=False))

    def forward(self, states: Tensor, actions: Tensor) -> Tensor:
        """Logits (policies, policies): the differences between the policies' scores."""
        tokens = self.embedding(torch.cat([states.expand(len(actions), -1, -1), actions], dim=-1))
        tokens = tokens.view(len(actions) * len(self.positions), -1, tokens.shape[-1])
        for layer in self.within:
            tokens = apply_layer(layer, tokens)
        clusters = tokens.mean(1).unflatten(0, (len(actions), -1)) + self.positions
        for layer in self.across:
            clusters = apply_layer(layer, clusters)
        scores = self.head(clusters.mean(1)).float()
        return scores - scores.T
