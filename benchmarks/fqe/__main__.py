"""FQE against d3rlpy's on one core: steps a second, and the error in the policies' values as time passes.

    python -m benchmarks.fqe ENVIRONMENT LOG.hdf5 POLICY... --d3rlpy-python ENV/bin/python

The policies are DOPE's, and take their central actions, since d3rlpy's FQE evaluates no others. The error is the mean
absolute one against the simulator. d3rlpy gets standardised states.
"""

import argparse
import json
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import opecast
from opecast.data.sequential.trajectories import Trajectories
from opecast.datamodules.trajectories import TrajectoryDataModule
from opecast.lightning_modules.fqe import FittedQ
from opecast.policies.network import NetworkPolicy, network_policy
from opecast.runs.options import RunOptions
from opecast.runs.run import Run

DISCOUNT, BATCH_SIZE, EPISODES = 0.95, 256, 100
EVALUATION_COUNT, EVALUATION_INTERVAL = 10, 250
# At d3rlpy's defaults, 1e-4 and 100, these steps would look only 25 steps ahead.
PEER_SETTINGS = {
    "gamma": DISCOUNT,
    "batch_size": BATCH_SIZE,
    "learning_rate": 1e-3,
    "target_update_interval": 25,
}
STEP_COUNTS = (200, 400, 800, 1600, 3200)


def make_deterministic(policy: NetworkPolicy) -> NetworkPolicy:
    *hidden, (weight, bias) = policy.layers
    return network_policy(
        [*hidden, (weight[: policy.action_size], bias[: policy.action_size])], "relu", "tanh"
    )


def measure_d3rlpy(
    log: Trajectories, policies: list[NetworkPolicy], python: str
) -> tuple[np.ndarray, np.ndarray]:
    """At each evaluation, the seconds spent on all policies, and their values."""
    states = torch.from_numpy(log.observations)
    mean, scale, flat = states.mean(0), states.std(0), []
    for policy in policies:
        (weight, bias), *later = policy.layers
        layers = [(weight * scale, bias + weight @ mean), *later]
        flat.append(torch.cat([part.flatten() for layer in layers for part in layer]))
    columns = {name: torch.from_numpy(getattr(log, name)) for name in ("actions", "rewards", "terminals")}
    timeouts = torch.from_numpy(np.roll(log.episode_starts, -1) & ~log.terminals)
    inputs = {
        "log": columns | {"observations": (states - mean) / scale, "timeouts": timeouts},
        "policies": flat,
    }
    inputs |= {
        "settings": PEER_SETTINGS,
        "evaluation_count": EVALUATION_COUNT,
        "evaluation_interval": EVALUATION_INTERVAL,
    }
    with tempfile.NamedTemporaryFile() as file:
        torch.save(inputs, file.name)
        script = Path(__file__).with_name("peer.py")
        printed = subprocess.run(
            [python, script, file.name], check=True, stdout=subprocess.PIPE, text=True
        ).stdout
    seconds, values = np.array(json.loads(printed.splitlines()[-1])).T
    return seconds.sum(1), values


def measure_opecast(log: Trajectories, policies: dict, steps: int, **shape) -> tuple[float, np.ndarray]:
    """The time includes the Trainer, and the policies' actions on the logged states."""
    start = time.process_time()
    data = TrajectoryDataModule(log, policies, discount=DISCOUNT, batch_size=BATCH_SIZE)
    with Run("benchmark", RunOptions(accelerator="cpu"), {}, {}) as run:
        module = run.fit("fqe", lambda: FittedQ(data.spec, seeds=1, **shape), data, steps, validate=False)
        return time.process_time() - start, run.predict(module, data)[0].scores.numpy()


def main(args: argparse.Namespace) -> None:
    log = opecast.read_trajectories(args.log)
    policies = {Path(file).stem: make_deterministic(opecast.load_policy(file)) for file in args.policies}
    truth = opecast.rollout(args.environment, policies, EPISODES, discount=DISCOUNT, horizon=150, jobs=1)
    truth = truth["return"].to_numpy()
    seconds, values = measure_d3rlpy(log, list(policies.values()), args.d3rlpy_python)
    errors = np.abs(values - truth).mean(1)
    print(f"True values run from {truth.min():.1f} to {truth.max():.1f}.")
    print("d3rlpy:", ", ".join(f"{at:.0f} s: {error:.2f}" for at, error in zip(seconds, errors, strict=True)))
    measure_opecast(log, policies, 10)  # Lightning's first fit imports more modules.
    rate = 400 / measure_opecast(log, policies, 400, hidden=(256, 256), shared=False)[0] * len(policies)
    peer_rate = EVALUATION_COUNT * EVALUATION_INTERVAL * len(policies) / seconds[-1]
    print(f"Policy-steps a second, 256x256 for each policy: {rate:.0f}, against {peer_rate:.0f}")
    curve = [measure_opecast(log, policies, steps) for steps in STEP_COUNTS]
    opecast_errors = np.array([np.abs(estimates - truth).mean() for _, estimates in curve])
    for steps, (spent, _), error in zip(STEP_COUNTS, curve, opecast_errors, strict=True):
        print(f"opecast's defaults, {steps} steps: {spent:.1f} s: {error:.2f}")
    # d3rlpy stops at its best evaluation, which takes the truth. A dip of ours counts only if all longer runs hold it.
    converged = np.maximum.accumulate(opecast_errors[::-1])[::-1] <= errors.min()
    if converged.any():
        print(
            f"d3rlpy's least error, {seconds[errors.argmin()] / curve[converged.argmax()][0]:.1f} times sooner."
        )
    else:
        print("opecast does not settle at d3rlpy's least error.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("environment")
    parser.add_argument("log")
    parser.add_argument("policies", nargs="+")
    parser.add_argument("--d3rlpy-python", required=True, help="Python of an environment with d3rlpy")
    torch.set_num_threads(1)
    main(parser.parse_args())
