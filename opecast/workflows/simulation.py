"""What `collect` and `rollout` share: validating their input, and running blocks of episodes in parallel."""

import sys
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any, Literal, NamedTuple

import joblib
import numpy as np
from rich.console import Console
from rich.progress import track

from opecast.data.simulation.parallel import run_tasks
from opecast.data.simulation.simulator import Environment, Simulator
from opecast.policies.sources import find_policies
from opecast.utilities.dtypes import use_default_float32
from opecast.utilities.errors import InputError
from opecast.utilities.validation import check_integer

PROBE_START_COUNT = 8


class SimulationResult(NamedTuple):
    simulator: Simulator
    policy_names: list[str]
    task_results: list[Any]


@use_default_float32()
def simulate(
    environment: Environment,
    policies: Any,
    method: Literal["steps", "compute_returns"],
    plan_tasks: Callable[[list[str], int], list[tuple]],
    *,
    seed: int,
    horizon: int | None,
    deterministic: bool,
    jobs: int | None,
) -> SimulationResult:
    """Call `method` of an `EpisodeRunner` with each argument tuple of `plan_tasks(policy_names, horizon)`."""
    check_integer("seed", seed, minimum=0)
    for name, count in {"horizon": horizon, "jobs": jobs}.items():
        if count is not None:
            check_integer(name, count)
    sources = find_policies(policies)
    with closing(Simulator(environment, horizon)) as simulator:
        tasks = plan_tasks(list(sources), simulator.horizon)
        process_count = min(jobs or joblib.cpu_count(), len(tasks))
        # Workers load policy files themselves, which saves this process from importing torch first.
        load_here = "torch" in sys.modules or not all(isinstance(source, Path) for source in sources.values())
        if load_here:
            sources = _load_policies(simulator, sources, deterministic)
            # A copy of a policy's own generator would produce the same numbers in every process.
            if any(getattr(policy, "has_own_generator", False) for policy in sources.values()):
                process_count = 1

        def create_function() -> Callable:
            from opecast.data.simulation.episodes import EpisodeRunner

            loaded = sources if load_here else _load_policies(simulator, sources, deterministic)
            return getattr(EpisodeRunner(simulator, loaded, deterministic), method)

        results = run_tasks(create_function, tasks, process_count, try_serial=load_here and jobs is None)
        progress = track(
            results,
            "Simulating",
            len(tasks),
            console=Console(stderr=True),
            transient=True,
            disable=not sys.stderr.isatty(),
        )
        return SimulationResult(simulator, list(sources), list(progress))


def _load_policies(simulator: Simulator, sources: dict[str, Any], deterministic: bool) -> dict[str, Any]:
    from opecast.policies.loading import load_policies

    environment = simulator.get_instance(0)
    start_states = [
        np.array(simulator.flatten(environment.reset(seed=seed)[0])) for seed in range(PROBE_START_COUNT)
    ]
    policies = load_policies(
        sources,
        simulator.observation_size,
        simulator.action_size,
        simulator.discrete,
        np.array(start_states),
        observation_layout=simulator.observation_layout,
        action_labels=simulator.action_labels,
    )
    for name, policy in policies.items():
        if deterministic and not getattr(policy, "has_central_action", True):
            raise InputError(
                f"Policy {name!r} draws its own random numbers, so it has no central action for "
                "deterministic=True. Return a torch distribution or probabilities instead of a sample."
            )
    return policies
