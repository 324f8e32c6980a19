"""Many small perceptrons held as one, with a leading members axis on every parameter."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.func import vmap

ALL = slice(None)


class Activation(NamedTuple):
    """`backward` takes the gradient and the input as `forward` left it, and writes to `grad_input`."""

    forward: Callable[[Tensor], Tensor]
    backward: Callable[..., Tensor]


ACTIVATIONS = {
    "relu": Activation(torch.relu_, partial(torch.ops.aten.threshold_backward.grad_input, threshold=0)),
    "silu": Activation(nn.functional.silu, torch.ops.aten.silu_backward.grad_input),
    "tanh": Activation(torch.tanh_, torch.ops.aten.tanh_backward.grad_input),
}


def select_members(stacked: Tensor, members: slice) -> Tensor:
    return stacked if members.indices(len(stacked)) == (0, len(stacked), 1) else stacked[members]


class StackedMLP(nn.Module):
    """`members` independent perceptrons with layer widths `sizes`, initialised as `nn.Linear` is."""

    def __init__(self, members: int, sizes: Sequence[int], activation: str = "relu") -> None:
        super().__init__()
        self.activation = activation
        self.weights = nn.ParameterList()
        self.biases = nn.ParameterList()
        for input_size, output_size in pairwise(sizes):
            bound = max(input_size, 1) ** -0.5
            self.weights.append(torch.empty(members, output_size, input_size).uniform_(-bound, bound))
            self.biases.append(torch.empty(members, output_size, 1).uniform_(-bound, bound))

    def forward(self, inputs: Tensor, members: slice = ALL) -> Tensor:
        """Map (members or 1, batch, inputs) to (members, batch, outputs)."""
        layers = [select_members(parameter, members) for parameter in (*self.weights, *self.biases)]
        if torch.is_autocast_enabled(device := inputs.device.type):
            # Autocast leaves biases in float32, and adding them to bf16 products costs a quarter of a CPU step.
            inputs, *layers = (tensor.to(torch.get_autocast_dtype(device)) for tensor in (inputs, *layers))
        inputs = inputs.expand(len(layers[0]), -1, -1)
        if torch.is_grad_enabled():
            return _Perceptrons.apply(ACTIVATIONS[self.activation], inputs, *layers).mT
        return _run_layers(ACTIVATIONS[self.activation], inputs, layers)[-1].mT


def _run_layers(
    activation: Activation, inputs: Tensor, layers: Sequence[Tensor], save_hidden: bool = False
) -> tuple[Tensor, ...]:
    """The (members, outputs, batch) outputs, from the weights followed by the biases.

    With `save_hidden`, the hidden activations come first, then the pre-activations that were not overwritten.
    """
    *weights, last_weight = layers[: len(layers) // 2]
    *biases, last_bias = layers[len(layers) // 2 :]

    def run_member(
        rows: Tensor, last_weight: Tensor, last_bias: Tensor, *hidden: Tensor
    ) -> tuple[Tensor, ...]:
        activations, preactivations = [], []
        for weight, bias in zip(hidden, hidden[len(weights) :], strict=False):
            preactivation = rows.mm(weight).add_(bias)
            rows = activation.forward(preactivation)
            if save_hidden:
                activations.append(rows)
                if preactivation is not rows:
                    preactivations.append(preactivation)
        # Outputs are few, so they vectorise only if the batch is the contiguous axis.
        return *activations, *preactivations, last_weight.mm(rows.T).add_(last_bias)

    return vmap(run_member)(inputs, last_weight, last_bias, *(tensor.mT for tensor in (*weights, *biases)))


class _Perceptrons(torch.autograd.Function):
    """An explicit in-place backward pass. With autograd's, a CPU training step takes about 30% longer."""

    @staticmethod
    def forward(ctx: Any, activation: Activation, inputs: Tensor, *layers: Tensor) -> Tensor:
        *hidden, outputs = _run_layers(activation, inputs, layers, save_hidden=True)
        ctx.activation, ctx.depth = activation, len(layers) // 2
        ctx.save_for_backward(*layers[: ctx.depth], inputs, *hidden)
        return outputs

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        saved, depth, upstream = ctx.saved_tensors, ctx.depth, upstream.mT
        weights, inputs = saved[:depth], saved[depth : 2 * depth]
        preactivations = saved[2 * depth :] or inputs[1:]
        weight_gradients, bias_gradients = [], []
        for index in reversed(range(depth)):
            weight_gradients.append(upstream.mT.bmm(inputs[index]))
            bias_gradients.append(upstream.sum(1).unsqueeze(-1))
            if index or ctx.needs_input_grad[1]:
                upstream = upstream.bmm(weights[index])
            if index:
                ctx.activation.backward(upstream, preactivations[index - 1], grad_input=upstream)
        input_gradient = upstream if ctx.needs_input_grad[1] else None
        return None, input_gradient, *weight_gradients[::-1], *bias_gradients[::-1]
