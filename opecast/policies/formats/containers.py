"""Opening pickles and archives without running their code or trusting their sizes."""

import io
import pickle
import pickletools
from pathlib import Path
from typing import Any

import numpy as np
import torch

from opecast.policies.sources import check_archive, check_unpacked_size
from opecast.utilities.errors import InputError

_MAX_PICKLE_OPCODES = 20_000


class _PickledDtype:
    """Replaces `numpy.dtype`, whose own state can mark raw bytes as pointers to objects."""

    def __init__(self, code: str, *_: Any) -> None:
        self.dtype = np.dtype(code)
        if self.dtype.kind not in "fiub":
            raise InputError(f"it holds an array of {self.dtype}, not of numbers")

    def __setstate__(self, state: tuple) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _PickledArray:
    """Replaces `numpy.ndarray`, which would allocate any shape that the file names."""

    def __init__(self, *_: Any) -> None:
        self.values = np.empty(0)

    def __setstate__(self, state: tuple) -> None:
        _, shape, dtype, fortran, data = state
        self.values = _decode_buffer(data, dtype, shape, "F" if fortran else "C")


def _decode_buffer(data: bytes, dtype: _PickledDtype, shape: tuple, order: Any) -> np.ndarray:
    return np.frombuffer(data, dtype.dtype).reshape(shape, order=order)


class _PickledObject(dict):
    """Replaces an object of any class, as the dict of its attributes."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.update(_unwrap_arrays(state) if isinstance(state, dict) else {})


_SUBSTITUTES: dict[tuple[str, str], Any] = {
    ("numpy", "ndarray"): _PickledArray,
    ("numpy", "dtype"): _PickledDtype,
    ("numpy.core.multiarray", "_reconstruct"): _PickledArray,
    ("numpy.core.numeric", "_frombuffer"): _decode_buffer,
    ("numpy.core.multiarray", "scalar"): lambda dtype, data: _decode_buffer(data, dtype, (), "C").item(),
    ("_codecs", "encode"): lambda text, _: text.encode("latin-1"),
}


class _DataUnpickler(pickle.Unpickler):
    keep_objects = False

    def find_class(self, module: str, name: str) -> Any:
        # Each result is a new object, because a pickle can set attributes on whatever it is given.
        if substitute := _SUBSTITUTES.get((module.replace("numpy._core", "numpy.core"), name)):
            return lambda *parts: substitute(*parts)
        if self.keep_objects:
            return type("PickledObject", (_PickledObject,), {})
        raise InputError(f"it refers to {module}.{name}; only arrays and plain values are loaded, never code")


def _unwrap_arrays(stored: dict) -> dict:
    return {key: value.values if isinstance(value, _PickledArray) else value for key, value in stored.items()}


def read_plain_pickle(path: Path, keep_objects: bool = False) -> dict[str, Any]:
    """A pickled dict of arrays and plain values. Objects are refused, or kept as dicts of attributes."""
    check_unpacked_size(path.stat().st_size)
    if not isinstance(stored := decode_data_pickle(path.read_bytes(), keep_objects), dict):
        raise InputError(f"it holds a {type(stored).__name__}, not a dict of weights")
    return stored


def decode_data_pickle(data: bytes, keep_objects: bool) -> Any:
    # The unpickler allocates whatever length or memo index it reads, so check those first.
    for opcode_index, (opcode, argument, _) in enumerate(pickletools.genops(data)):
        if max(opcode_index, int(argument or 0) if opcode.name.endswith("PUT") else 0) > _MAX_PICKLE_OPCODES:
            raise InputError(f"it holds more than {_MAX_PICKLE_OPCODES:,} objects")
    unpickler = _DataUnpickler(io.BytesIO(data))
    unpickler.keep_objects = keep_objects
    stored = unpickler.load()
    return _unwrap_arrays(stored) if isinstance(stored, dict) else _unwrap_arrays({None: stored})[None]


def read_torch_weights(data: bytes) -> dict[str, Any]:
    if data.startswith(b"PK"):  # torch.load tells its zip format from its legacy format in the same way
        check_archive(io.BytesIO(data))
    try:
        return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise InputError("its weights are damaged or hold more than tensors; code is never loaded") from error
