"""CPU time and peak memory of `opecast assess` on a simulated Parquet log with 12 columns and 50 actions.

    python -m benchmarks.recommender.streaming [--millions 20] [--out DIR]

The first call writes the log to DIR/log, and later ones measure. The run in DIR/run is deleted first.
"""

import argparse
import json
import shutil
import time
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

import opecast
from benchmarks.memory import read_peak_gigabytes

ACTION_COUNT, FILE_ROW_COUNT = 50, 1_000_000


def simulate_rows(seed: int) -> tuple[pd.DataFrame, float]:
    """Return a file's rows, and the target's value on them. The logger explores uniformly in half of the rows."""
    rng, weights = np.random.default_rng(seed), np.random.default_rng(0).normal(size=(ACTION_COUNT, 3)) / 2
    contexts = rng.standard_normal((FILE_ROW_COUNT, 8), np.float32)
    favourites, target = (
        np.digitize(contexts[:, index], np.linspace(-2, 2, ACTION_COUNT - 1)) for index in (0, 1)
    )
    actions = np.where(
        rng.random(FILE_ROW_COUNT) < 0.5, favourites, rng.integers(ACTION_COUNT, size=FILE_ROW_COUNT)
    )
    logged, expected = (expit(np.sum(weights[each] * contexts[:, 1:4], 1) - 2) for each in (actions, target))
    frame = pd.DataFrame(contexts).add_prefix("x")
    frame = frame.assign(item=actions, click=1 * (rng.random(FILE_ROW_COUNT) < logged), new=target)
    return frame.assign(propensity=0.5 / ACTION_COUNT + 0.5 * (actions == favourites)), float(expected.mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", type=int, default=20)
    parser.add_argument("--out", type=Path, default=Path("runs/streaming"))
    args = parser.parse_args()
    (args.out / "log").mkdir(parents=True, exist_ok=True)
    shutil.rmtree(args.out / "run", ignore_errors=True)
    paths = [args.out / "log" / f"{seed}.parquet" for seed in range(1, args.millions + 1)]
    missing = [path for path in paths if not path.with_suffix(".json").exists()]
    for path in missing:
        frame, truth = simulate_rows(int(path.stem))
        frame.to_parquet(path, use_dictionary=["item", "click", "new", "propensity"])
        path.with_suffix(".json").write_text(json.dumps(truth))
    if missing:
        print("The log was written. Repeat the command to measure.")
        return
    start, roles = time.process_time(), {"action": "item", "reward": "click", "propensity": "propensity"}
    print(
        opecast.assess(
            paths, context=["x*"], targets={"new": "new"}, out=args.out / "run", accelerator="cpu", **roles
        )
    )
    print(f"True value {np.mean([json.loads(path.with_suffix('.json').read_text()) for path in paths]):.5f}")
    print(
        f"{args.millions}M rows: {time.process_time() - start:.0f} core-seconds, {read_peak_gigabytes():.2f} GB"
    )


if __name__ == "__main__":
    main()
