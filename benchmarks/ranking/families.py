"""The families of tasks, split into a half for tuning and training, and a half that is only reported on."""

import zlib
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch

from benchmarks.ranking import public, sepsis, simulated
from benchmarks.ranking.simulated import Task
from benchmarks.ranking.systems import CartPole, Grid, Inventory, Pendulum, Queues, RandomSystem, System

TUNING_SYSTEMS: dict[str, Callable[[], System]] = {
    "smooth": partial(RandomSystem, 6, 2),
    "hidden_state": partial(RandomSystem, 3, 2, hidden_size=3),
    "delay": partial(RandomSystem, 2, 1, 80, delay=2),
    "jumps": partial(RandomSystem, 3, 2, jump_rate=0.04, reward="bump"),
    "bounded": partial(RandomSystem, 5, 2, 80, reward="bump", termination="bounds"),
    "discrete": partial(RandomSystem, 8, 5, 30, discrete=True),
    "sparse": partial(RandomSystem, 4, 2, reward="sparse"),
    "final_reward": partial(RandomSystem, 3, 3, 8, discrete=True, reward="final"),
    "pendulum": Pendulum,
    "grid": Grid,
}
REPORT_SYSTEMS: dict[str, Callable[[], System]] = {
    "noisy_sensor": partial(RandomSystem, 4, 2, hidden_size=1, sensor_noise=0.2, reward="bump"),
    "wide": partial(RandomSystem, 16, 4, 40),
    "discrete_delay": partial(RandomSystem, 3, 4, discrete=True, delay=1, reward="sparse"),
    "hazard": partial(RandomSystem, 5, 2, 60, jump_rate=0.02, reward="bump", termination="hazard"),
    "unknown_gain": partial(RandomSystem, 3, 1, gain_spread=0.8),
    "cart_pole": CartPole,
    "queues": Queues,
    "inventory": Inventory,
}
SYSTEMS = TUNING_SYSTEMS | REPORT_SYSTEMS
TUNING = (*TUNING_SYSTEMS, "icu_sepsis", "demo", "halfcheetah", "door", "umaze")
REPORT = (*REPORT_SYSTEMS, "walker2d", "pen", "large_maze", "lunar_lander")


def is_available(family: str, index: int) -> bool:
    if family in public.FAMILIES:
        return index < 3 and public.is_available(family)
    if family == "icu_sepsis":
        return index < 3 and find_spec("icu_sepsis") is not None
    return family != "demo" or index == 0


def load_task(family: str, index: int, directory: Path) -> Task:
    """Return the family's task number `index`, which is built once and kept in `directory`."""
    path = directory / f"{family}-{index}.pt"
    if not path.exists():
        if family in SYSTEMS:
            task = simulated.build_task(SYSTEMS[family], zlib.crc32(family.encode()) + index, index)
        elif family in public.FAMILIES:
            task = public.build_task(family, index)
        else:
            task = {"demo": public.build_demo_task, "icu_sepsis": sepsis.build_task}[family](index)
        directory.mkdir(parents=True, exist_ok=True)
        torch.save(task, path)
    return torch.load(path, weights_only=False)
