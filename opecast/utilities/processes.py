"""The rank and layout of a run's processes, read from the environment before Lightning starts, and signals."""

import os
import signal
import threading
from collections.abc import Callable
from typing import Literal, NoReturn

from opecast.utilities.errors import InputError


def detect_launcher() -> Literal["torchrun", "srun"] | None:
    """Return the program that started all of the run's processes, if one did."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return "torchrun"
    # `srun --pty bash` has several tasks, but a command typed in that shell runs in only one of them.
    if int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")) > 1 and "SLURM_PTY_PORT" not in os.environ:
        return "srun"
    return None


def is_rank_zero() -> bool:
    """Whether this is the one process that writes and prints."""
    # torchrun numbers its processes independently of the SLURM tasks that it runs in.
    names = {"torchrun": ["RANK"], "srun": ["SLURM_PROCID"], None: ["RANK", "LOCAL_RANK", "NODE_RANK"]}
    return all(os.environ.get(name, "0") == "0" for name in names[detect_launcher()])


def get_launcher_layout() -> dict[str, int]:
    """Return the Trainer's `devices` and `num_nodes` if a launcher has started the processes."""
    launcher = detect_launcher()
    if launcher == "torchrun":
        devices = int(os.environ["LOCAL_WORLD_SIZE"])
        return {"devices": devices, "num_nodes": int(os.environ["WORLD_SIZE"]) // devices}
    if launcher == "srun":
        if "," in (counts := os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")):
            raise InputError(
                f"The nodes run different numbers of tasks ({counts}). Use srun --ntasks-per-node."
            )
        node_count = int(os.environ.get("SLURM_STEP_NUM_NODES") or os.environ["SLURM_NNODES"])
        return {"devices": int(os.environ["SLURM_STEP_NUM_TASKS"]) // node_count, "num_nodes": node_count}
    return {}


def exit_on_signal(signal_number: int, frame: object = None) -> NoReturn:
    """Exit with the status that shells and schedulers expect: 143 for SIGTERM."""
    raise SystemExit(128 + signal_number)


def set_signal_handler(signal_number: int, handler: Callable[..., None]) -> None:
    """Install `handler` if this is the main thread. Python delivers signals to no other."""
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal_number, handler)
