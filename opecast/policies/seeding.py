"""Seeding the global random generators around a call to a user's function."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def _list_initialized_gpus() -> range:
    return range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)


def draw_from_global_generators() -> list[float]:
    gpus = _list_initialized_gpus()
    return [
        random.random(),
        np.random.random(),
        *(torch.rand(1, device=device).item() for device in ("cpu", *gpus)),
    ]


@contextmanager
def seed_global_generators(seed: int) -> Iterator[None]:
    """Seed the global generators that a function may draw from, and restore their states afterwards."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    gpus = _list_initialized_gpus()
    with torch.random.fork_rng(devices=gpus):
        random.seed(seed)
        np.random.seed(seed)
        for generator in (torch.default_generator, *(torch.cuda.default_generators[gpu] for gpu in gpus)):
            generator.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
