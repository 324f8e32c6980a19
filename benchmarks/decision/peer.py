"""Robustness values beside DoubleML's, on its own simulated example of hidden confounding.

python -m benchmarks.decision.peer [--repeats N]

It needs the doubleml and lightgbm packages.
"""

import argparse

import numpy as np
import pandas as pd
from doubleml import DoubleMLData, DoubleMLIRM
from doubleml.irm.datasets import make_confounded_irm_data
from lightgbm import LGBMClassifier, LGBMRegressor

import opecast
from opecast.estimation.bandit.sensitivity import compute_robustness_value

LIGHTGBM = {"n_estimators": 150, "learning_rate": 0.05, "num_leaves": 8, "verbose": -1, "n_jobs": 1}


def compare_robustness_values(effect: float, repeat: int) -> dict:
    np.random.seed(repeat)
    data = make_confounded_irm_data(n_obs=5000, theta=effect)
    frame = pd.DataFrame(data["x"]).add_prefix("x").assign(y=data["y"], d=data["d"].astype(int))
    targets = {"treat": opecast.Always(1), "control": opecast.Always(0)}
    result = opecast.assess(
        frame, context=["x*"], action="d", reward="y", targets=targets, baseline="control"
    )
    decision = result.record.decision

    learners = LGBMRegressor(**LIGHTGBM), LGBMClassifier(**LIGHTGBM)
    model = DoubleMLIRM(DoubleMLData(frame, "y", "d"), *learners).fit()
    # Its bounds are one-sided, so 97.5% corresponds to an end of a 95% interval.
    peer = model.sensitivity_analysis(level=0.975).sensitivity_params
    gains = model.sensitivity_benchmark([decision.sensitivity.strongest_column]).iloc[0]
    return {
        "effect": decision.lift.value,
        "DoubleML effect": model.coef[0],
        "robustness": decision.sensitivity.robustness_value,
        "DoubleML robustness": peer["rv"][0],
        "interval robustness": decision.sensitivity.interval_robustness_value,
        "DoubleML interval robustness": peer["rva"][0],
        "strongest column": decision.sensitivity.strongest_strength,
        "DoubleML strongest column": compute_robustness_value((gains["cf_y"] * gains["cf_d"]) ** 0.5, 1.0),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    for effect in (5.0, 0.5):
        table = pd.DataFrame(
            compare_robustness_values(effect, each) for each in range(parser.parse_args().repeats)
        )
        print(table.T.assign(mean=table.mean()).round(3).to_string())
