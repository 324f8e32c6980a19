"""`opecast rollout`: measure policies' true returns in a simulator."""

import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from opecast.data.simulation.simulator import BATCH_SIZE, Environment
from opecast.policies.sources import READERS
from opecast.utilities.errors import InputError
from opecast.utilities.files import check_output_file
from opecast.utilities.validation import check_integer, check_number
from opecast.workflows.simulation import simulate

if TYPE_CHECKING:
    import pandas as pd

MAX_EPISODES = 1_000_000
_OTHER_FORMAT_SUFFIXES = {*READERS, ".npz", ".parquet", ".feather", ".xlsx", ".json", ".jsonl", ".gz"}


def rollout(
    env: Environment,
    policies: Any,
    episodes: int = 10,
    *,
    out: str | os.PathLike | None = None,
    seed: int = 0,
    discount: float = 1.0,
    horizon: int | None = None,
    deterministic: bool = False,
    jobs: int | None = None,
) -> "pd.DataFrame":
    """Each policy's mean return and its standard error, as the columns policy, return and stderr.

    All policies share the same start states and the same action noise.

    Args:
        env: A Gymnasium id, or a function that makes an environment.
        policies: Files, directories, torch modules or callables: one, a list, or a mapping from names.
        episodes: The number of episodes for each policy.
        out: A CSV file to write, which `rank` takes as its truth.
        seed: The same seed gives the same returns, on any number of cores.
        discount: The discount of the return.
        horizon: The maximum number of steps in an episode. By default, the environment's own time limit.
        deterministic: Take each policy's central action instead of sampling.
        jobs: The number of processes. By default, one for each core.
    """
    check_integer("episodes", episodes, maximum=MAX_EPISODES)
    check_number("discount", discount, 0, 1)
    if out is not None:
        check_output_file(Path(out), _is_returns_table)
        if (suffix := Path(out).suffix.lower()) in _OTHER_FORMAT_SUFFIXES:
            raise InputError(f"{out}: rollout writes CSV text, but {suffix} names another format. Use .csv.")

    def plan_tasks(names: list[str], _: int) -> list[tuple]:
        seeds = [(seed, 0, episode) for episode in range(episodes)]
        blocks = [seeds[first : first + BATCH_SIZE] for first in range(0, episodes, BATCH_SIZE)]
        return [(name, block, discount) for name in names for block in blocks]

    _, names, returns = simulate(
        env,
        policies,
        "compute_returns",
        plan_tasks,
        seed=seed,
        horizon=horizon,
        deterministic=deterministic,
        jobs=jobs,
    )

    import pandas as pd

    from opecast.data.tables.writing import write_csv

    by_policy = pd.DataFrame(np.concatenate(returns).reshape(-1, episodes).T)
    table = pd.DataFrame({"policy": names, "return": by_policy.mean(), "stderr": by_policy.sem()})
    if out is not None:
        write_csv(table, Path(out), overwrite=_is_returns_table(Path(out)))
    return table


def _is_returns_table(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.readline(100).rstrip() == b"policy,return,stderr"
    return False
