"""The default member of the bandit ensembles: sparse product terms, and perceptrons for what they leave."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

from opecast.nn.product_terms import ProductTerms
from opecast.nn.stacked import ALL, StackedMLP, select_members

MIXTURE_WIDTH = 16
# Multiplies the mixture's outputs, so that it converges within the few epochs that the mean needs.
MIXTURE_GAIN = 3.0


class TermNetwork(nn.Module):
    """Predicts a location (a mean, or logits) and, with `components`, a mixture of Gaussians that has that mean.

    The location is the terms' sum plus a perceptron with one head for each action input. A second perceptron
    shapes the mixture and sends no gradient to the mean (Stirn et al. 2023): the mean of a mixture that is fitted
    by likelihood alone is biased where outcomes are skewed or mostly zero.

    Args:
        input_size: The context's inputs followed by the `action_size` inputs of the action.
        location_size: 1, or the number of classes.
    """

    gates: Tensor
    predictor_means: Tensor
    predictor_stds: Tensor
    residual_stds: Tensor
    variance_scales: Tensor

    def __init__(
        self,
        members: int,
        input_size: int,
        action_size: int,
        hidden: Sequence[int],
        location_size: int = 1,
        components: int = 0,
    ) -> None:
        super().__init__()
        self.action_size, self.is_perturbed = action_size, False
        self.terms = ProductTerms(members, location_size)
        size = input_size + location_size
        self.parts = nn.ModuleList(
            [StackedMLP(members, [size, *hidden, location_size + action_size], "silu")]
        )
        if components:
            self.parts.append(StackedMLP(members, [size, MIXTURE_WIDTH, 3 * components]))
        with torch.no_grad():
            # Training starts from the terms' prediction, and early stopping can stay there.
            for part in cast(list[StackedMLP], self.parts):
                part.weights[-1].mul_(0.1)
                part.biases[-1].mul_(0.1 * (part is not self.parts[0]))
        self.register_buffer("gates", torch.ones(members, 1, input_size))
        self.register_buffer("predictor_means", torch.zeros(members, 1, location_size))
        self.register_buffer("predictor_stds", torch.ones(members, 1, location_size))
        self.register_buffer("residual_stds", torch.ones(members, 1, 1))
        self.register_buffer("variance_scales", torch.ones(1, 3))

    def forward(self, inputs: Tensor, members: slice = ALL) -> Tensor:
        """Map (members or 1, batch, inputs) to (members, batch, outputs). The location is last."""
        gates, centres, spreads, scales = (
            select_members(buffer, members)
            for buffer in (self.gates, self.predictor_means, self.predictor_stds, self.residual_stds)
        )
        sums, perturbations = self.terms(inputs, members)
        scores = (sums - centres) / spreads
        outputs = self.parts[0](torch.cat([inputs * gates, scores], -1), members).mT.to(sums.dtype)
        if self.action_size:
            actions = inputs[..., -self.action_size :].mT
            outputs = outputs[:, :1] + (outputs[:, 1:] * actions).sum(1, keepdim=True)
        location = (sums + perturbations if self.is_perturbed else sums).mT + scales * outputs
        if len(self.parts) == 1:
            return location.mT
        features = torch.cat([inputs.expand(len(scores), -1, -1), scores], -1)
        logits, offsets, raw_sigmas = (
            MIXTURE_GAIN * self.parts[1](features, members).mT.to(sums.dtype)
        ).chunk(3, 1)
        offsets = offsets - (logits.softmax(1) * offsets).sum(1, keepdim=True)
        means = location.detach() + scales * offsets
        return torch.cat([logits, means, raw_sigmas + scales.log(), location], 1).mT
