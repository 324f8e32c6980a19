"""Simulated inputs of many shapes. Each case writes its files and says how to call the command on them."""

import json
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

import opecast
from opecast.data.liver.simulator import simulate_liver_file
from opecast.policies.network import network_policy

CONFIGS = Path(__file__).parents[2] / "configs"
COLUMN_OPTIONS = {"context": ["x*"], "action": "action", "reward": "reward", "target": "target"}


class Call(NamedTuple):
    command: str
    inputs: list[Any]
    settings: dict[str, Any]


def write_log(
    path: Path, rows: int, features: int, actions: int | None, levels: int = 0, seed: int = 0
) -> str:
    """Uniformly logged actions, or continuous ones where `actions` is None. `levels` makes x0 a text column."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(rows, features)).round(4)).add_prefix("x")
    logged_actions = rng.integers(actions, size=rows) if actions else rng.normal(size=rows)
    table = table.assign(
        action=logged_actions,
        reward=rng.normal(np.sin(table["x1"] + logged_actions)),
        target=(table["x1"] > 0).astype(int),
        day=pd.Timestamp("2020-01-01") + pd.to_timedelta(np.arange(rows) * 700 // rows, "D"),
    )
    if levels:
        table["x0"] = "shop " + pd.Series(rng.integers(levels, size=rows)).astype(str)
    (table.to_csv if path.suffix == ".csv" else table.to_parquet)(path, index=False)
    return str(path)


def prepare_assess(
    directory: Path, rows: int, features=20, actions=5, levels=0, known=True, suffix="parquet"
) -> Call:
    log = write_log(directory / f"log.{suffix}", rows, features, actions, levels)
    kind = {"continuous": True} if actions is None else {"propensity": 1 / actions} if known else {}
    return Call("assess", [log], COLUMN_OPTIONS | kind)


def prepare_learn(directory: Path, rows: int) -> Call:
    return prepare_assess(directory, rows)._replace(command="learn")


def prepare_compare(directory: Path, rows: int) -> Call:
    logs = [write_log(directory / f"log{seed}.parquet", rows, 20, 5, seed=seed) for seed in range(3)]
    return Call("compare", [logs], COLUMN_OPTIONS | {"propensity": 0.2})


def prepare_monitor(directory: Path, rows: int) -> Call:
    dates = {"time": "day", "at": ["2020-07-01", "2021-01-01", "2021-07-01", "2022-01-01"], "propensity": 0.2}
    return Call("monitor", [write_log(directory / "log.parquet", rows, 20, 5)], COLUMN_OPTIONS | dates)


def prepare_preferences(directory: Path, pairs: int, size: int = 384) -> Call:
    rng = np.random.default_rng(0)
    coefficients, files = (
        rng.normal(size=size) / 8,
        [str(directory / f"pairs{number}.parquet") for number in range(3)],
    )
    for file in files:
        first, second = rng.normal(size=(2, pairs, size)).astype(np.float32)
        columns = {"output_1_embedding": list(first), "output_2_embedding": list(second)}
        winner = np.where((first - second) @ coefficients > rng.logistic(size=pairs), 1, 2)
        prompts = [f"{file} {row}" for row in range(pairs)]
        pd.DataFrame({"prompt": prompts, **columns, "preference": winner}).to_parquet(file)
    return Call("preferences", [files[:2]], {"target": files[2]})


def prepare_transplant(directory: Path) -> Call:
    simulate_liver_file().to_csv(directory / "liver.csv", index=False)
    return Call("transplant", [str(directory / "liver.csv")], {})


def write_policies(directory: Path, count: int, observations: int, actions: int) -> str:
    """Untrained networks of the shape of DOPE's."""
    torch.manual_seed(0)
    for number in range(count):
        layers = [torch.nn.Linear(*sizes) for sizes in pairwise([observations, 256, 256, 2 * actions])]
        policy = network_policy([(layer.weight, layer.bias) for layer in layers], "relu", "tanh_gaussian")
        opecast.save_policy(policy, directory / "policies" / f"{number}.safetensors")
    return str(directory / "policies")


def prepare_rank(
    directory: Path, steps: int, policies: int = 11, observations: int = 17, actions: int = 6
) -> Call:
    """A stable random system whose episodes never end early, so that no rollout is cut short."""
    rng = np.random.default_rng(0)
    mixing = rng.normal(size=(observations + actions, observations)).astype(np.float32) / observations**0.5
    logged_actions = rng.uniform(-1, 1, (steps // 1000, 1000, actions)).astype(np.float32)
    states = rng.normal(size=(steps // 1000, 1001, observations)).astype(np.float32)
    for time in range(1000):
        states[:, time + 1] = 0.8 * states[:, time] + 0.2 * np.tanh(
            np.hstack([states[:, time], logged_actions[:, time]]) @ mixing
        )
    log = {"observations": states[:, :-1], "next_observations": states[:, 1:], "actions": logged_actions}
    log = {key: values.reshape(steps, -1) for key, values in log.items()}
    ends = {"terminals": np.zeros(steps, bool), "timeouts": np.arange(steps) % 1000 == 999}
    np.savez(directory / "log.npz", **log, **ends, rewards=log["next_observations"][:, 0])
    return Call(
        "rank", [str(directory / "log.npz"), write_policies(directory, policies, observations, actions)], {}
    )


def prepare_simulation(directory: Path, command: str, policies: int, **amount: int) -> Call:
    return Call(command, ["Ant-v5", write_policies(directory, policies, 105, 8)], amount)


def prepare_table_fit(directory: Path, rows: int) -> Call:
    log = write_log(directory / "log.parquet", rows, 20, 5)
    data = {"path": log, **COLUMN_OPTIONS, "target": ["target"], "propensity": 0.2}
    settings = {"data": "opecast.datamodules.logged_sources.TableDataModule", "model.members": 20}
    settings |= {
        f"data.{name}": json.dumps(value) if isinstance(value, list) else value
        for name, value in data.items()
    }
    return Call("fit", ["--config", str(CONFIGS / "datacope/diabetes.yaml")], settings)


def prepare_trajectory_fit(directory: Path, config: str, **sizes: int) -> Call:
    log, policies = prepare_rank(directory, **sizes).inputs
    settings = {"data.trajectories": log, "data.policies": policies}
    return Call("fit", ["--config", str(CONFIGS / f"porank/{config}.yaml")], settings)


CASES: dict[str, Callable[[Path], Call]] = {
    "assess, 2,000 rows": partial(prepare_assess, rows=2000),
    "assess, 200,000 rows": partial(prepare_assess, rows=200_000),
    "assess, 2,000,000 rows": partial(prepare_assess, rows=2_000_000),
    "assess, 2,000,000 rows of CSV": partial(prepare_assess, rows=2_000_000, suffix="csv"),
    "assess, 50,000 rows x 1,000 columns": partial(prepare_assess, rows=50_000, features=1000),
    "assess, 200,000 rows, 1,000 actions": partial(prepare_assess, rows=200_000, actions=1000),
    "assess, the same without propensities": partial(prepare_assess, rows=200_000, actions=1000, known=False),
    "assess, 200,000 rows, continuous actions": partial(prepare_assess, rows=200_000, actions=None),
    "assess, 200,000 rows, 20,000 text levels": partial(prepare_assess, rows=200_000, levels=20_000),
    "learn, 200,000 rows": partial(prepare_learn, rows=200_000),
    "compare, 3 logs of 20,000 rows": partial(prepare_compare, rows=20_000),
    "compare, 3 logs of 200,000 rows": partial(prepare_compare, rows=200_000),
    "monitor, 50,000 rows, 4 dates": partial(prepare_monitor, rows=50_000),
    "monitor, 500,000 rows, 4 dates": partial(prepare_monitor, rows=500_000),
    "preferences, 3 sets of 3,000 pairs": partial(prepare_preferences, pairs=3000),
    "preferences, 3 sets of 30,000 pairs": partial(prepare_preferences, pairs=30_000),
    "transplant, the simulated registry": prepare_transplant,
    "collect, Ant, 50,000 steps": partial(prepare_simulation, command="collect", policies=1, steps=50_000),
    "collect, Ant, 500,000 steps": partial(prepare_simulation, command="collect", policies=1, steps=500_000),
    "rollout, Ant, 100 policies": partial(prepare_simulation, command="rollout", policies=100, episodes=10),
    "rank, 10,000 steps": partial(prepare_rank, steps=10_000),
    "rank, 100,000 steps": partial(prepare_rank, steps=100_000),
    "rank, 1,000,000 steps": partial(prepare_rank, steps=1_000_000),
    "rank, 100,000 steps, 100 policies": partial(prepare_rank, steps=100_000, policies=100),
    "rank, 100,000 steps, 111 observations": partial(
        prepare_rank, steps=100_000, observations=111, actions=8
    ),
    "train.py, reward ensemble, 200,000 rows": partial(prepare_table_fit, rows=200_000),
    "train.py, reward ensemble, 2,000,000 rows": partial(prepare_table_fit, rows=2_000_000),
    "train.py, dynamics, 100,000 steps": partial(prepare_trajectory_fit, config="model_based", steps=100_000),
    "train.py, dynamics, 1,000,000 steps": partial(
        prepare_trajectory_fit, config="model_based", steps=1_000_000
    ),
    "train.py, FQE, 11 policies": partial(prepare_trajectory_fit, config="fqe", steps=100_000),
    "train.py, FQE, 100 policies": partial(prepare_trajectory_fit, config="fqe", steps=100_000, policies=100),
}
