"""Short, stable fingerprints of data and settings."""

import hashlib
from typing import Any

import numpy as np


def compute_digest(*parts: Any) -> str:
    """A fingerprint of arrays, CPU tensors and plain values."""
    state = hashlib.sha256()
    for part in parts:
        if hasattr(part, "__array__") and not (array := np.asarray(part)).dtype.hasobject:
            state.update(f"{array.dtype}{array.shape}".encode())
            state.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        else:
            state.update(repr(list(part) if hasattr(part, "__array__") else part).encode())
    return state.hexdigest()[:16]


def derive_seed(*parts: int | str) -> int:
    """An independent 32-bit seed for each combination, such as a run's seed and a step."""
    return int.from_bytes(hashlib.sha256(":".join(map(str, parts)).encode()).digest()[:4])
