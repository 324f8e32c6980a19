"""A plain `nn.Sequential` as a network policy, so that it can be batched and saved."""

from typing import Any

from torch import nn

from opecast.policies.network import NetworkPolicy, network_policy

ACTIVATION_MODULES: dict[str, nn.Module] = {
    "relu": nn.ReLU(),
    "tanh": nn.Tanh(),
    "elu": nn.ELU(),
    "leaky_relu": nn.LeakyReLU(),
    "silu": nn.SiLU(),
    "gelu": nn.GELU(),
}


def convert_sequential(module: Any, discrete: bool) -> NetworkPolicy | None:
    """None unless `module` is linear layers around one kind of activation, and at most a final squash."""
    modules = list(module) if type(module) is nn.Sequential else [module]
    output_modules: dict[type, str] = {nn.Softmax: "categorical"} if discrete else {nn.Tanh: "tanh"}
    output = output_modules.get(type(modules[-1])) if modules else None
    if output and getattr(modules.pop(), "dim", -1) not in (-1, 1):
        return None
    linears, activations = modules[::2], {_get_activation_name(layer) for layer in modules[1::2]} or {"none"}
    if len(modules) % 2 == 0 or any(type(layer) is not nn.Linear or layer.bias is None for layer in linears):
        return None
    # A hook can change what a layer computes.
    if any(part._forward_hooks or part._forward_pre_hooks for part in module.modules()):
        return None
    if (activation := activations.pop()) is None or activations:
        return None
    layers = [(linear.weight, linear.bias) for linear in linears]
    return network_policy(layers, activation, output or ("argmax" if discrete else "linear"))


def _get_activation_name(module: Any) -> str | None:
    for name, reference in ACTIVATION_MODULES.items():
        settings = set(getattr(reference, "__constants__", ())) - {"inplace"}
        if type(module) is type(reference) and all(
            getattr(module, key) == getattr(reference, key) for key in settings
        ):
            return name
    return None
