import multiprocessing

import numpy as np
import pandas as pd
import pytest

import opecast
from opecast.cli import main
from opecast.data.liver.simulator import simulate_liver_file
from opecast.data.point_mass import point_mass
from opecast.data.preferences.simulated import simulate_pairs
from tests.runs import helpers
from tests.runs.helpers import CONFIGS


@pytest.fixture(scope="session")
def commands(tmp_path_factory):
    """`commands(name, out)` is the command line of a small run."""
    directory = tmp_path_factory.mktemp("inputs")
    for seed in range(2):
        rng = np.random.default_rng(seed)
        x, arm = rng.normal(size=601), rng.integers(3, size=601)
        days = pd.date_range("2020-01-01", periods=601)
        log = pd.DataFrame({"x": x, "arm": arm, "y": rng.normal(np.sin(2 * x) * arm, 0.3), "day": days})
        log.to_csv(directory / f"log{seed}.csv", index=False)
        simulate_pairs(101, seed=seed).to_json(directory / f"pairs{seed}.jsonl", orient="records", lines=True)
    simulate_liver_file().iloc[::12].to_csv(directory / "liver.csv", index=False)
    example = point_mass(episodes=21)
    np.savez(directory / "trajectories.npz", **example.trajectories)
    for name, policy in list(example.policies.items())[:5]:
        opecast.save_policy(policy, directory / "policies" / f"{name}.safetensors")
    columns = "--context x --action arm --reward y --always 1 --members 15 --max-steps 75"
    snapshots = "--time day --at 2020-10-01,2021-12-01"
    pairs = [f"{directory}/pairs{seed}.jsonl" for seed in range(2)]
    command_lines = {
        "assess": f"assess {directory}/log0.csv {columns} --out",
        "learn": f"learn {directory}/log0.csv {columns} --out",
        "compare": f"compare {directory}/log0.csv {directory}/log1.csv {columns} --propensity 0.3333 --out",
        "monitor": f"monitor {directory}/log0.csv {snapshots} {columns} --propensity 0.3333 --out",
        "preferences": f"preferences {pairs[0]} {pairs[1]} --target {pairs[1]} --out",
        "rank": f"rank {directory}/trajectories.npz {directory}/policies --effort 0.03 --precision 32-true --out",
        "transplant": f"transplant {directory}/liver.csv --members 10 --out",
        "fit": f"fit --config {CONFIGS}/datacope/breast_cancer.yaml --model.members 15 --trainer.max_steps 75 "
        "--trainer.default_root_dir",
    }
    return lambda name, out: [*command_lines[name].split(), str(out)]


@pytest.fixture(scope="session")
def reference(commands, tmp_path_factory):
    """`reference(name)` is the output directory of a command that ran on one process with no interruption."""
    directories = {}

    def get_directory(name):
        if name not in directories:
            directories[name] = tmp_path_factory.mktemp(name)
            main(commands(name, directories[name]))
        return directories[name]

    return get_directory


@pytest.fixture(scope="session")
def start_process():
    """Start a command in a process of its own, forked from one that has already imported Lightning."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.runs.child_process"])

    def start(argv, **settings):
        from tests.runs.child_process import run_command

        process = context.Process(target=run_command, args=(argv,), kwargs=settings)
        process.start()
        return process

    return start


@pytest.fixture(scope="session")
def assert_same_run():
    return helpers.assert_same_run
