"""Multilayer perceptron policies, the common representation of every weight file."""

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opecast.policies import distributions
from opecast.policies.sources import check_unpacked_size
from opecast.utilities.errors import InputError

Layer = tuple[Any, Any]  # weight (out, in) and bias (out,), as tensors or arrays

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu_,
    "tanh": torch.tanh_,
    "elu": functional.elu_,
    "leaky_relu": functional.leaky_relu_,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "none": lambda hidden: hidden,
}
# With these, the last layer holds the means and then the log standard deviations.
GAUSSIAN_OUTPUTS = ("tanh_gaussian", "gaussian")
DISCRETE_OUTPUTS = ("categorical", "argmax")
OUTPUTS = (*GAUSSIAN_OUTPUTS, *DISCRETE_OUTPUTS, "tanh", "linear")
# The network's input is (observation - shift) / scale. Its output is scaled, shifted, then clipped.
SCALER_DEFAULTS = {
    "observation_shift": 0.0,
    "observation_scale": 1.0,
    "observation_clip": math.inf,
    "action_shift": 0.0,
    "action_scale": 1.0,
    "action_low": -math.inf,
    "action_high": math.inf,
    "log_std_low": -20.0,
    "log_std_high": 2.0,
}


@dataclass(frozen=True, eq=False, repr=False)
class NetworkStack:
    """Networks of one shape. Every tensor has a leading policies axis."""

    weights: tuple[Tensor, ...]  # (policies, in, out)
    biases: tuple[Tensor, ...]  # (policies, 1, out)
    scalers: dict[str, Tensor]  # (policies, 1, size); identity scalers are omitted
    activation: str
    output: str
    _cast_layers: dict[torch.dtype, list[Layer]] = field(default_factory=dict, init=False)

    @property
    def architecture(self) -> tuple:
        """Stacks with equal architectures can be joined."""
        sizes = tuple(weight.shape[1:] for weight in self.weights)
        return sizes, self.activation, self.output, tuple(sorted(self.scalers))

    @staticmethod
    def join(stacks: Sequence["NetworkStack"]) -> "NetworkStack":
        return replace(
            stacks[0],
            weights=tuple(map(torch.cat, zip(*(stack.weights for stack in stacks), strict=True))),
            biases=tuple(map(torch.cat, zip(*(stack.biases for stack in stacks), strict=True))),
            scalers={key: torch.cat([stack.scalers[key] for stack in stacks]) for key in stacks[0].scalers},
        )

    def to(self, device: torch.device | str) -> "NetworkStack":
        return replace(
            self,
            weights=tuple(weight.to(device) for weight in self.weights),
            biases=tuple(bias.to(device) for bias in self.biases),
            scalers={key: value.to(device) for key, value in self.scalers.items()},
        )

    def act(self, observations: Tensor, noise: Tensor) -> Tensor:
        """Under autocast, the layers after the first run in its type; everything else is float32."""
        device = observations.device.type
        if not torch.is_autocast_enabled(device):
            return self._sample(self._forward(observations, torch.float32), noise)
        with torch.autocast(device, enabled=False):
            return self._sample(self._forward(observations, torch.get_autocast_dtype(device)), noise.float())

    def log_prob(self, observations: Tensor, actions: Tensor) -> Tensor | None:
        if self.output in ("tanh", "linear"):
            return None
        with torch.autocast(observations.device.type, enabled=False):
            outputs = self._forward(observations, torch.float32)
        if self.output == "argmax":
            return distributions.compute_categorical_log_prob(
                distributions.select_argmax(outputs).log(), actions
            )
        if self.output == "categorical":
            return distributions.compute_categorical_log_prob(outputs.log_softmax(-1), actions)
        mean, log_std = self._split_gaussian(outputs)
        scale = torch.as_tensor(self._get_scaler("action_scale"))
        values = (actions.float() - self._get_scaler("action_shift")) / scale
        if self.output == "tanh_gaussian":
            return (distributions.compute_tanh_gaussian_log_prob(mean, log_std, values) - scale.log()).sum(-1)
        density = distributions.compute_gaussian_log_prob(mean, log_std, values) - scale.log()
        at_high, at_low = (
            actions >= self._get_scaler("action_high"),
            actions <= self._get_scaler("action_low"),
        )
        tail = distributions.compute_gaussian_log_tail(mean, log_std, values, upper=at_high)
        return torch.where(at_high | at_low, tail, density).sum(-1)

    def _get_scaler(self, key: str) -> Any:
        return self.scalers.get(key, SCALER_DEFAULTS[key])

    def _forward(self, observations: Tensor, dtype: torch.dtype) -> Tensor:
        hidden = observations.float()
        if "observation_shift" in self.scalers:
            hidden = hidden - self.scalers["observation_shift"]
        if "observation_scale" in self.scalers:
            hidden = hidden / self.scalers["observation_scale"]
        if "observation_clip" in self.scalers:
            hidden = hidden.clamp(-self.scalers["observation_clip"], self.scalers["observation_clip"])
        if dtype not in self._cast_layers:
            hidden_layers = zip(self.weights[1:], self.biases[1:], strict=True)
            self._cast_layers[dtype] = [(weight.to(dtype), bias.to(dtype)) for weight, bias in hidden_layers]
        # Raw observations may lie far from zero, where bf16 cannot resolve their differences.
        hidden = torch.baddbmm(self.biases[0], hidden.expand(len(self.weights[0]), -1, -1), self.weights[0])
        for weight, bias in self._cast_layers[dtype]:
            hidden = torch.baddbmm(bias, ACTIVATIONS[self.activation](hidden.to(dtype)), weight)
        return hidden.float()

    def _split_gaussian(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = outputs.chunk(2, dim=-1)
        return mean, log_std.clamp_min(self._get_scaler("log_std_low")).clamp_max(
            self._get_scaler("log_std_high")
        )

    def _sample(self, outputs: Tensor, noise: Tensor) -> Tensor:
        if self.output == "categorical":
            return distributions.sample_categorical(outputs, noise)
        if self.output == "argmax":
            return distributions.select_argmax(outputs)
        if self.output in GAUSSIAN_OUTPUTS:
            mean, log_std = self._split_gaussian(outputs)
            outputs = torch.addcmul(mean, log_std.exp(), noise)
        actions = outputs.tanh() if self.output in ("tanh", "tanh_gaussian") else outputs
        for key, apply in _ACTION_TRANSFORMS.items():
            if key in self.scalers:
                actions = apply(actions, self.scalers[key])
        return actions


_ACTION_TRANSFORMS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "action_scale": torch.mul,
    "action_shift": torch.add,
    "action_low": torch.maximum,
    "action_high": torch.minimum,
}


@dataclass(frozen=True, eq=False, repr=False)
class NetworkPolicy:
    """One network, as a `Policy`. Build it with `network_policy`."""

    stack: NetworkStack

    @property
    def observation_size(self) -> int:
        return self.stack.weights[0].shape[1]

    @property
    def action_size(self) -> int:
        return self.stack.weights[-1].shape[2] // (2 if self.stack.output in GAUSSIAN_OUTPUTS else 1)

    @property
    def discrete(self) -> bool:
        return self.stack.output in DISCRETE_OUTPUTS

    @property
    def layers(self) -> list[Layer]:
        """The layers as `network_policy` takes them."""
        return [(w[0].T, b[0, 0]) for w, b in zip(self.stack.weights, self.stack.biases, strict=True)]

    def act(self, observations: Tensor, noise: Tensor) -> Tensor:
        shape = (*observations.shape[:-1], self.action_size)
        return self.stack.act(_flatten_batch(observations), _flatten_batch(noise.expand(shape))).reshape(
            shape
        )

    def log_prob(self, observations: Tensor, actions: Tensor) -> Tensor | None:
        log_probs = self.stack.log_prob(_flatten_batch(observations), _flatten_batch(actions))
        return None if log_probs is None else log_probs.reshape(observations.shape[:-1])

    def digest(self) -> str:
        stack = self.stack
        digest = hashlib.sha256(f"{stack.activation} {stack.output} {sorted(stack.scalers)}".encode())
        for tensor in (*stack.weights, *stack.biases, *(stack.scalers[key] for key in sorted(stack.scalers))):
            digest.update(tensor.cpu().numpy().tobytes())
        return digest.hexdigest()

    def to(self, device: torch.device | str) -> "NetworkPolicy":
        return NetworkPolicy(self.stack.to(device))


def _flatten_batch(values: Tensor) -> Tensor:
    return values.reshape(1, -1, values.shape[-1])


def _copy_tensor(values: Any) -> Tensor:
    if isinstance(values, Tensor):
        # A view can be far larger than the bytes that a file stores for it.
        check_unpacked_size(4 * values.numel())
        return values.detach().to("cpu", torch.float32, copy=True)
    return torch.tensor(values, dtype=torch.float32)


def network_policy(
    layers: Sequence[Layer], activation: str, output: str, log_std: Layer | None = None, **scalers: Any
) -> NetworkPolicy:
    """Check and copy a network's weights.

    `log_std` is a layer beside the last one. Its weight may be None, for a state-independent standard deviation.
    `scalers` are numbers or vectors, named as in `SCALER_DEFAULTS`.
    """
    if activation not in ACTIVATIONS:
        raise InputError(f"activation {activation!r} is not one of {', '.join(ACTIVATIONS)}")
    if output not in OUTPUTS:
        raise InputError(f"the output {output!r} is not one of {', '.join(OUTPUTS)}")
    weights, biases = (
        [_copy_tensor(weight) for weight, _ in layers],
        [_copy_tensor(bias) for _, bias in layers],
    )
    if log_std is not None:
        log_std_weight = torch.zeros_like(weights[-1]) if log_std[0] is None else _copy_tensor(log_std[0])
        weights[-1] = torch.cat([weights[-1], log_std_weight])
        biases[-1] = torch.cat([biases[-1], _copy_tensor(log_std[1]).flatten()])
    if (
        not weights
        or any(
            w.ndim != 2 or not w.numel() or b.shape != w.shape[:1]
            for w, b in zip(weights, biases, strict=True)
        )
        or any(first.shape[0] != second.shape[1] for first, second in pairwise(weights))
        or (output in GAUSSIAN_OUTPUTS and len(weights[-1]) % 2)
    ):
        raise InputError(
            f"its layers have incompatible shapes: {[tuple(weight.shape) for weight in weights]}"
        )
    if not all(tensor.isfinite().all() for tensor in weights + biases):
        raise InputError("its weights hold NaN or infinity")
    stack = NetworkStack(
        tuple(weight.T.contiguous()[None] for weight in weights),
        tuple(bias[None, None] for bias in biases),
        {},
        activation,
        output,
    )
    policy = NetworkPolicy(stack)
    for key, value in scalers.items():
        size = policy.observation_size if key.startswith("observation") else policy.action_size
        vector = _copy_tensor(value).flatten().expand(size).clone()
        if vector.isnan().any() or (key.endswith("scale") and (vector <= 0).any()):
            raise InputError(f"its {key} is invalid: {vector.tolist()}")
        if (vector != SCALER_DEFAULTS[key]).any():
            stack.scalers[key] = vector[None, None]
    return policy
