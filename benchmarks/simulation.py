"""`collect` and `rollout` against a plain Gymnasium loop, on the same policies and the same work.

OPECAST_DATA=... python -m benchmarks.simulation

The loop runs one environment, with its policy in torch or in NumPy. Our times include starting the workers.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import torch

import opecast
from opecast.data.simulation.simulator import Simulator
from opecast.policies.loading import load_policy

TASKS = {"HalfCheetah-v5": "halfcheetah", "Walker2d-v5": "walker"}
LOG_KEYS = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")


def create_torch_actor(file: Path) -> Callable:
    first, second, last = [(weight.contiguous(), bias) for weight, bias in load_policy(file).layers]
    linear = torch.nn.functional.linear

    def act(observation: np.ndarray) -> np.ndarray:
        hidden = linear(linear(torch.from_numpy(observation).float(), *first).relu(), *second).relu()
        mean, log_std = linear(hidden, *last).chunk(2)
        return torch.tanh(mean + log_std.clamp(-20, 2).exp() * torch.randn(len(mean))).numpy()

    return act


def create_numpy_actor(file: Path) -> Callable:
    layers = [(weight.contiguous().numpy(), bias.numpy()) for weight, bias in load_policy(file).layers]
    random = np.random.default_rng(0)

    def act(observation: np.ndarray) -> np.ndarray:
        hidden = observation.astype(np.float32)
        for weight, bias in layers[:-1]:
            hidden = np.maximum(weight @ hidden + bias, 0)
        mean, log_std = (layers[-1][0] @ hidden + layers[-1][1]).reshape(2, -1)
        return np.tanh(mean + np.exp(log_std.clip(-20, 2)) * random.standard_normal(len(mean)))

    return act


def run_plain_episode(env, act: Callable, seed: int) -> list[tuple]:
    observation, rows, ended = env.reset(seed=seed)[0], [], False
    while not ended:
        action = act(observation)
        next_observation, reward, terminated, truncated, _ = env.step(action)
        rows.append((observation, action, reward, next_observation, terminated, truncated))
        observation, ended = next_observation, terminated or truncated
    return rows


def collect_with_loop(env, act: Callable, steps: int, out: Path) -> float:
    rows: list[tuple] = []
    while len(rows) < steps:
        rows += run_plain_episode(env, act, seed=len(rows))
    with h5py.File(out, "w") as file:
        file.update(
            {
                key: np.array(column)
                for key, column in zip(LOG_KEYS, zip(*rows[:steps], strict=True), strict=True)
            }
        )
        return file["rewards"][()].mean()


def rollout_with_loop(env, actors: list[Callable], episodes: int) -> float:
    return np.mean(
        [
            sum(row[2] for row in run_plain_episode(env, act, seed))
            for act in actors
            for seed in range(episodes)
        ]
    )


def measure_task(task: str, files: list[Path], steps: int, episodes: int, out: Path) -> list[dict]:
    env = Simulator(task).get_instance(0)
    runs: dict[tuple[str, str], Callable] = {
        ("collect", "opecast"): lambda: opecast.collect(task, files[-1], steps, out=out)["rewards"].mean(),
        ("rollout", "opecast"): lambda: opecast.rollout(task, files, episodes)["return"].mean(),
    }
    for name, actor in {"loop, torch": create_torch_actor, "loop, NumPy": create_numpy_actor}.items():
        runs["collect", name] = lambda actor=actor: collect_with_loop(env, actor(files[-1]), steps, out)
        runs["rollout", name] = lambda actor=actor: rollout_with_loop(env, list(map(actor, files)), episodes)
    rows = []
    for (work, name), run in runs.items():
        start = time.perf_counter()
        result = run()
        rows.append(
            {"task": task, "work": work, "by": name, "seconds": time.perf_counter() - start, "result": result}
        )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200_000)
    parser.add_argument("--episodes", type=int, default=20)
    args = parser.parse_args()
    torch.set_num_threads(1)  # the fastest setting for one row at a time
    rows = []
    with tempfile.TemporaryDirectory() as temporary_directory:
        for task, name in TASKS.items():
            directory = Path(os.environ["OPECAST_DATA"]) / "policies/dope" / name
            files = [directory / f"{name}_online_{number}.pkl" for number in range(11)]
            rows += measure_task(
                task, files, args.steps, args.episodes, Path(temporary_directory) / "log.hdf5"
            )
    table = pd.DataFrame(rows).sort_values(["task", "work"], kind="stable")
    table["times ours"] = table["seconds"] / table.groupby(["task", "work"])["seconds"].transform("first")
    print(table.round(2).to_string(index=False))
    print("The result is the mean reward per step for collect, and the mean return for rollout.")


if __name__ == "__main__":
    main()
