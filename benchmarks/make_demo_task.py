"""Train the demo's HalfCheetah policies, and write them with a simulated log and their returns.

python -m benchmarks.make_demo_task
"""

import argparse
from pathlib import Path

import numpy as np

import opecast
from benchmarks.ppo import select_snapshots
from opecast.data import demo_task
from opecast.policies.formats.native import save_policy

# For each training run's seed, the returns near which a snapshot is kept.
CANDIDATES = {0: [600, 2600, 4600], 1: [0, 1900, 3900], 2: [1200, 3200]}
LOGGERS = {3: [100, 1000, 2000, 3000, 4000]}
LOG_STEPS = 30_000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=demo_task.DIRECTORY)
    directory = parser.parse_args().out
    for name, policy in select_snapshots(demo_task.ENVIRONMENT, CANDIDATES, rounds=100, steps=10_000).items():
        save_policy(policy, directory / demo_task.POLICIES.name / f"{name}.safetensors")
    returns = opecast.rollout(
        demo_task.ENVIRONMENT,
        directory / demo_task.POLICIES.name,
        100,
        out=directory / demo_task.RETURNS.name,
    )
    print(returns)

    loggers = select_snapshots(demo_task.ENVIRONMENT, LOGGERS, rounds=100, steps=10_000)
    log = opecast.collect(demo_task.ENVIRONMENT, loggers, LOG_STEPS)
    # Half precision, and each state stored once, keep the package small.
    del log["next_observations"]
    small = {
        key: values.astype(np.float16) if values.dtype.kind == "f" else values for key, values in log.items()
    }
    np.savez_compressed(directory / demo_task.LOG.name, **small)


if __name__ == "__main__":
    main()
