"""opecast's networks and batches are float32, whatever default dtype the calling process has set."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def use_default_float32() -> Iterator[None]:
    """Set torch's default dtype to float32 within a block or, as a decorator, a function."""
    # If torch is not imported yet its default is float32, and importing it would delay input errors.
    torch = sys.modules.get("torch")
    if torch is None:
        yield
        return
    previous_dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        yield
    finally:
        torch.set_default_dtype(previous_dtype)
