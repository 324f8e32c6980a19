"""Reading layers out of a torch state dict."""

import re
from collections.abc import Mapping

from torch import Tensor

from opecast.policies.network import Layer
from opecast.utilities.errors import InputError

EXPORT_HINT = "Pass the loaded model in Python, or export it to ONNX"
# The names of (scale, mean, variance) in torch's batch norm and in sb3-contrib's batch renormalisation.
_NORM_KEYS = (("weight", "running_mean", "running_var"), ("scale", "ra_mean", "ra_var"))
_STEP_COUNTERS = {"num_batches_tracked", "steps"}


def extract_linear_layers(weights: Mapping[str, Tensor], *names: str, epsilon: float = 1e-5) -> list[Layer]:
    """Return the linear layers in each named `Linear` or `Sequential`, with batch norm folded into the next.

    Any other tensor under these names is refused. `epsilon` is the batch norm's.
    """
    layers, normalization = [], None
    for name in names:
        modules: dict[int, dict[str, Tensor]] = {}
        for key, tensor in weights.items():
            if match := re.fullmatch(rf"{re.escape(name)}\.(?:(\d+)\.)?(.+)", key):
                modules.setdefault(int(match[1] or 0), {})[match[2]] = tensor
        for index, tensors in sorted(modules.items()):
            keys = tensors.keys() - _STEP_COUNTERS
            norm_keys = next((option for option in _NORM_KEYS if keys == {*option, "bias"}), None)
            if norm_keys and normalization is None:
                gain, mean, variance = (tensors[key] for key in norm_keys)
                scale = gain / (variance + epsilon).sqrt()
                normalization = scale, tensors["bias"] - scale * mean
            elif keys - {"bias"} == {"weight"} and (weight := tensors["weight"]).ndim == 2:
                bias = tensors["bias"] if "bias" in keys else weight.new_zeros(len(weight))
                if normalization:
                    weight, bias = weight * normalization[0], bias + weight @ normalization[1]
                layers.append((weight, bias))
                normalization = None
            else:
                raise InputError(f"its layer {name}.{index} is not a linear layer. {EXPORT_HINT}")
    return layers


def check_all_used(weights: Mapping[str, Tensor], *prefixes: str) -> None:
    """Refuse a tensor whose name starts with none of `prefixes`, since ignoring it could change the actions."""
    if unknown := [key for key in weights if not key.startswith(prefixes)]:
        raise InputError(f"its tensor {unknown[0]} is not part of a plain MLP. {EXPORT_HINT}")
