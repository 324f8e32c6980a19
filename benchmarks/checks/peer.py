"""Interval widths with a named cluster column, beside DoubleML's. It needs the doubleml and lightgbm packages.

python -m benchmarks.checks.peer [--repeats N]
"""

import argparse

import numpy as np
import pandas as pd
from doubleml import DoubleMLData, DoubleMLIRM
from lightgbm import LGBMClassifier, LGBMRegressor

import opecast
from benchmarks.checks.worlds import draw_problem

WORLDS = ("clusters: numeric ids", "clusters: 30 schools")
LIGHTGBM = {"n_estimators": 60, "learning_rate": 0.05, "num_leaves": 8, "verbose": -1, "n_jobs": 1}


def compare_intervals(world: str, repeat: int) -> dict:
    """Estimate the effect of action 1 over action 0, which is 0, with both libraries."""
    problem = draw_problem("report", world, repeat)
    frame, contexts = problem.frame.assign(unit=pd.factorize(problem.frame["unit"])[0]), ["x0", "x1", "x2"]
    targets = {"treated": opecast.Always(1), "control": opecast.Always(0)}
    options = {"context": contexts, "cluster": "unit", "targets": targets}
    low, high = opecast.assess(frame, **problem.build_arguments() | options).summary["differences"][0][
        "interval"
    ]

    np.random.seed(repeat)
    data = DoubleMLData(frame, y_col="y", d_cols="a", x_cols=contexts, cluster_cols="unit")
    model = DoubleMLIRM(data, LGBMRegressor(**LIGHTGBM), LGBMClassifier(**LIGHTGBM))
    known = {"a": {"ml_m": frame[["p"]].to_numpy()}} if "p" in frame else None
    peer_low, peer_high = model.fit(external_predictions=known).confint().to_numpy()[0]
    return {
        "world": world,
        "width ratio": (high - low) / (peer_high - peer_low),
        "covers": low <= 0 <= high,
        "DoubleML covers": peer_low <= 0 <= peer_high,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=10)
    repeats = range(parser.parse_args().repeats)
    table = pd.DataFrame(compare_intervals(world, repeat) for repeat in repeats for world in WORLDS)
    print(table.groupby("world").agg(["mean", "median"]).round(3).to_string())
