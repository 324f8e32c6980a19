"""opecast's own policy file: a network's weights and scalers in safetensors."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch

from opecast.policies.network import SCALER_DEFAULTS, NetworkPolicy, network_policy
from opecast.policies.sequential import convert_sequential
from opecast.utilities.errors import InputError
from opecast.utilities.files import check_output_file, write_atomically

FORMAT = 1
_HEADER = "opecast_policy"


def save_policy(policy: Any, path: str | os.PathLike, discrete: bool = False) -> None:
    """Write a loaded network policy, or a plain `nn.Sequential`, to a `.safetensors` file.

    `discrete` says that a `Sequential` scores discrete actions.
    """
    path = Path(path)
    if path.suffix != ".safetensors":
        raise InputError(f"{path}: the file's name must end in .safetensors.")
    check_output_file(path, _is_policy_file)
    network = policy if isinstance(policy, NetworkPolicy) else convert_sequential(policy, discrete)
    if network is None:
        raise InputError(
            f"{path}: only a loaded network, or an nn.Sequential of Linear layers and one kind of "
            "activation, can be saved. Export other modules to ONNX."
        )
    tensors = {key: vector.flatten() for key, vector in network.stack.scalers.items()}
    for depth, (weight, bias) in enumerate(network.layers):
        tensors |= {f"layers.{depth}.weight": weight.contiguous(), f"layers.{depth}.bias": bias}
    header = {"format": FORMAT, "activation": network.stack.activation, "output": network.stack.output}
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(safetensors.torch.save(tensors, {_HEADER: json.dumps(header)}))


def _is_policy_file(path: Path) -> bool:
    with suppress(safetensors.SafetensorError, OSError), safetensors.safe_open(path, "pt") as file:
        return _HEADER in (file.metadata() or {})
    return False


def read_native(path: Path) -> NetworkPolicy:
    with safetensors.safe_open(path, "pt") as file:
        metadata, names = file.metadata() or {}, file.keys()
        if _HEADER not in metadata:
            raise InputError(f"it holds weights with no {_HEADER} header; write it with save_policy")
        header = json.loads(metadata[_HEADER])
        if header["format"] > FORMAT:
            raise InputError(
                f"it has format {header['format']}, and this opecast reads formats up to {FORMAT}"
            )
        tensors = {name: file.get_tensor(name) for name in names}
    scalers = {key: tensors.pop(key) for key in SCALER_DEFAULTS if key in tensors}
    depths = range((len(tensors) + 1) // 2)
    layers = [(tensors[f"layers.{depth}.weight"], tensors[f"layers.{depth}.bias"]) for depth in depths]
    return network_policy(layers, header["activation"], header["output"], **scalers)
