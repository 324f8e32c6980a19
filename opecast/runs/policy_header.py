"""Recognising the file of a learned policy, without importing torch."""

from contextlib import suppress
from pathlib import Path

import safetensors

HEADER_KEY = "opecast_learned_policy"


def read_header(path: Path) -> str | None:
    """Return the JSON header of a learned policy's file, or None for any other file."""
    with suppress(safetensors.SafetensorError, OSError), safetensors.safe_open(path, "np") as file:
        return (file.metadata() or {}).get(HEADER_KEY)
    return None
