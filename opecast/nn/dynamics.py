"""An ensemble that predicts a step: the next state, the reward, and whether the episode ends."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from opecast.functional.noise import convert_to_gumbel
from opecast.nn.scaling import Scaler
from opecast.nn.stacked import ALL, StackedMLP, select_members

# Errors where the model expects to be accurate count for more, by this power of the expected error.
PRECISION_POWER = 0.35
REFERENCE_ERROR = math.exp(-2)
# The error's scale is an auxiliary target, and must not dominate the hidden features.
SCALE_LOSS_WEIGHT = 0.03
# Fraction of terminal steps that bounds may leave unexplained before a classifier is needed too.
MAX_UNEXPLAINED_STOPS = 0.1


class StepPrediction(NamedTuple):
    """Feature-major: (members, outputs, batch). The outputs are the next state's, then the reward's."""

    means: Tensor  # standardised change of state, or a logit for each of a finite set of states
    log_scales: Tensor  # of the absolute error, relative to USUAL_ERROR
    stop_logits: Tensor  # (members, batch)


class StateLimits(nn.Module):
    """The range of simulated observations, and the bounds past which an episode terminates.

    With `round_integers`, a coordinate that the log holds as an integer stays an integer within its logged range.
    """

    low: Tensor
    high: Tensor
    is_integer: Tensor
    normals: Tensor
    limits: Tensor

    def __init__(self, spec: dict[str, Any], round_integers: bool) -> None:
        super().__init__()
        size, bounds, logged = (
            spec["observation_size"],
            spec["stop_bounds"],
            Scaler(spec["next_observations"]),
        )
        is_integer = torch.tensor(spec["integer_coordinates"] if round_integers else [False] * size)
        low, high = logged.get_widened_range(0.5)
        normals = [[side * (axis == index) for axis in range(size)] for index, side, _ in bounds]
        buffers = {
            "low": logged.low.where(is_integer, low),
            "high": logged.high.where(is_integer, high),
            "is_integer": is_integer,
            "normals": torch.tensor(normals).float().reshape(-1, size),
            "limits": torch.tensor([side * limit for _, side, limit in bounds]),
        }
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer, persistent=False)
        self.classifies_stops = spec["unexplained_stops"] > MAX_UNEXPLAINED_STOPS

    def forward(self, observations: Tensor) -> Tensor:
        rounded = torch.where(self.is_integer, observations.round(), observations)
        return rounded.nan_to_num_().clamp_(self.low, self.high)

    def is_terminal(self, observations: Tensor) -> Tensor:
        return ((observations[..., None, :] * self.normals).sum(-1) > self.limits).any(-1)


class DynamicsEnsemble(nn.Module):
    """Each member is a linear model plus a perceptron: the linear part is what extrapolates.

    Its inputs are states, which are observations followed by any history. It predicts the next observation.
    """

    states: Tensor | None

    def __init__(
        self, spec: dict[str, Any], members: int, width: int, depth: int, bounded: bool = False
    ) -> None:
        super().__init__()
        size, finite = spec["observation_size"], spec["finite_states"]
        inputs = len(spec["observations"]["mean"]) + spec["action_size"]
        self.outputs = (len(finite) if finite else size) + 1
        self.net = StackedMLP(members, [inputs, *[width] * depth, 2 * self.outputs + 1], "silu")
        with torch.no_grad():
            for weight, bias in zip(self.net.weights, self.net.biases, strict=True):
                weight.mul_(3**0.5)
                bias.zero_()
            self.net.weights[-1].mul_(0.1)
        self.linear = nn.Parameter(torch.zeros(members, self.outputs, inputs))
        self.observation_size, self.changes, self.limits = (
            size,
            Scaler(spec["changes"]),
            StateLimits(spec, bounded),
        )
        self.register_buffer("states", torch.tensor(finite) if finite else None, persistent=False)
        rate = min(max(spec["stop_rate"], 1e-6), 1 - 1e-6)
        self.stop_prior = math.log(rate / (1 - rate))

    @property
    def square_weights(self) -> list[nn.Parameter]:
        return list(self.net.weights)[1:-1]

    def forward(self, inputs: Tensor, members: slice = ALL) -> StepPrediction:
        """`inputs` are standardised states and actions: (members or 1, batch, size)."""
        features = inputs.mT.contiguous()
        means, log_scales, stops = self.net(features.mT, members).mT.float().split(self.outputs, dim=1)
        linear = select_members(self.linear, members)
        with torch.autocast(inputs.device.type, enabled=False):
            means = torch.baddbmm(means, linear, features.expand(len(linear), -1, -1))
        return StepPrediction(means, log_scales, stops[:, 0] + self.stop_prior)

    def compute_targets(self, observations: Tensor, next_states: Tensor) -> Tensor:
        """What the members' means for the next state should be, as (outputs - 1, batch)."""
        if self.states is None:
            return self.changes(next_states - observations[:, : self.observation_size]).T.contiguous()
        nearest = (next_states[:, None] - self.states).abs().sum(-1).argmin(-1)
        return (nearest == torch.arange(len(self.states), device=nearest.device)[:, None]).float()

    def compute_expectations(self, prediction: StepPrediction) -> Tensor:
        """The means, with logits turned into probabilities."""
        means = prediction.means
        return means if self.states is None else torch.cat([means[:, :-1].softmax(1), means[:, -1:]], dim=1)

    def compute_losses(
        self,
        prediction: StepPrediction,
        targets: Tensor,
        has_next: Tensor,
        rewards: Tensor,
        terminals: Tensor,
    ) -> Tensor:
        """One for each member. States are fitted by absolute error, which contacts and other jumps do not
        dominate. Rewards are fitted by squared error, since a return needs their mean.

        `targets`, `has_next` and `rewards` are (members or 1, outputs, batch), and `terminals` has no outputs axis.
        """
        means, log_scales, stop_logits = prediction
        errors = self.compute_expectations(prediction) - torch.cat([targets, rewards], 1)
        known = torch.cat([has_next.expand_as(targets), torch.ones_like(has_next)], 1).float()
        bounded = log_scales.clamp(-6, 6)
        total = SCALE_LOSS_WEIGHT * (errors.detach().abs() * (-bounded).exp() / REFERENCE_ERROR + bounded)
        expected = bounded.detach()
        if self.states is None:
            state_errors = functional.smooth_l1_loss(
                errors[:, :-1], errors.new_zeros(()).expand_as(errors[:, :-1]), reduction="none", beta=0.03
            )
            state = state_errors * (-PRECISION_POWER * expected[:, :-1].clamp_min(-3)).exp()
        else:
            state = -targets * means[:, :-1].log_softmax(1)
        reward = errors[:, -1:].square() / (2 * REFERENCE_ERROR * expected[:, -1:].clamp_min(0).exp())
        losses = ((total + torch.cat([state, reward], dim=1)) * known).sum(1)
        if self.limits.classifies_stops:
            stops = terminals.float().expand_as(stop_logits)
            losses = losses + functional.binary_cross_entropy_with_logits(
                stop_logits, stops, reduction="none"
            )
        return losses.mean(-1) / self.outputs

    def sample_next_states(
        self, observations: Tensor, expected: Tensor, sigmas: Tensor, noise: Tensor
    ) -> Tensor:
        """The next states. The last axis of the other arguments runs over the next state's outputs."""
        if self.states is not None:
            return self.states[(expected.log() + convert_to_gumbel(noise)).argmax(-1)]
        return self.limits(observations + self.changes.restore(torch.addcmul(expected, sigmas, noise)))

    def compute_stop_probabilities(self, stop_logits: Tensor, next_states: Tensor) -> Tensor:
        """1 past a bound, and otherwise the classifier's probability."""
        probabilities = (
            stop_logits.sigmoid() if self.limits.classifies_stops else torch.zeros_like(stop_logits)
        )
        return torch.where(self.limits.is_terminal(next_states), 1.0, probabilities)
