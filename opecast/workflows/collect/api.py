"""`opecast collect`: log policies' steps in a simulator."""

import os
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from opecast.data.sequential.trajectories import FORMAT, FORMAT_KEY, MAX_STEPS
from opecast.data.simulation.simulator import BATCH_SIZE, Environment
from opecast.policies.sources import READERS
from opecast.utilities.errors import InputError
from opecast.utilities.files import check_output_file, write_atomically
from opecast.utilities.validation import check_integer
from opecast.workflows.simulation import simulate


def collect(
    env: Environment,
    policies: Any,
    steps: int,
    *,
    out: str | os.PathLike | None = None,
    seed: int = 0,
    horizon: int | None = None,
    deterministic: bool = False,
    jobs: int | None = None,
) -> dict[str, Any]:
    """Log `steps` steps, in equal shares from the policies, and return them in D4RL's layout.

    Args:
        env: A Gymnasium id, or a function that makes an environment.
        policies: Files, directories, torch modules or callables: one, a list, or a mapping from names.
        steps: The number of steps in all.
        out: An HDF5 file to write.
        seed: The same seed gives the same log, on any number of cores.
        horizon: The maximum number of steps in an episode. By default, the environment's own time limit.
        deterministic: Take each policy's central action instead of sampling.
        jobs: The number of processes. By default, one for each core.
    """
    check_integer("steps", steps, maximum=MAX_STEPS)
    if out is not None:
        check_output_file(Path(out), _is_collected_log)
        if (suffix := Path(out).suffix.lower()) in READERS.keys() - {".hdf5", ".h5"}:
            raise InputError(f"{out}: collect writes HDF5, but {suffix} names a policy file. Use .hdf5.")
    plan = partial(_plan_tasks, steps, seed)
    simulator, _, blocks = simulate(
        env,
        policies,
        "steps",
        plan,
        seed=seed,
        horizon=horizon,
        deterministic=deterministic,
        jobs=jobs,
    )
    keys = [key for key in blocks[0] if all(key in each for each in blocks)]
    log: dict[str, Any] = {key: np.concatenate([each.pop(key) for each in blocks]) for key in keys}
    if simulator.discrete:
        labels = simulator.action_labels
        log["metadata/action_count"] = simulator.action_size if labels is None else labels[-1] + 1
    if out is not None:
        metadata = {FORMAT_KEY: FORMAT, "metadata/environment": simulator.name}
        with (
            write_atomically(Path(out)) as temporary_path,
            temporary_path.open("wb+") as stream,
            h5py.File(stream, "w") as file,
        ):
            for key, values in (log | metadata).items():
                file[key] = values
    return log


def _is_collected_log(path: Path) -> bool:
    with suppress(OSError, RuntimeError), h5py.File(path, "r") as file:
        return FORMAT_KEY in file
    return False


def _plan_tasks(steps: int, seed: int, names: list[str], horizon: int) -> list[tuple]:
    if steps < len(names):
        raise InputError(f"{steps} steps are too few to share among {len(names)} policies.")
    # A multiple of the horizon, so that no fixed-length episode is truncated.
    block = horizon * BATCH_SIZE * max(1, 1000 // horizon)
    tasks: list[tuple] = []
    for index, name in enumerate(names):
        share = len(range(index, steps, len(names)))
        for start in range(0, share, block):
            tasks.append((name, (seed, 1 + len(tasks)), min(block, share - start)))
    return tasks
