"""The effect on the treated in ACIC 2016, beside DoubleML with LightGBM and the competition's entrants.

    OPECAST_DATA=... python -m benchmarks.acic [--half report|tuning] [--out DIR]

The odd settings are for tuning and the even ones for reporting. DoubleML must be installed.
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import gmean

import opecast
from benchmarks.cache import load_or_measure
from benchmarks.intervals.worlds import get_public_path
from benchmarks.reward_error import measure_ensemble, measure_lightgbm


def estimate_with_opecast(covariates: pd.DataFrame, rows: pd.DataFrame) -> dict:
    log = covariates.assign(z=rows["z"], y=rows["y"])
    result = opecast.assess(log, context=["x*"], action="z", reward="y", targets={"never": opecast.Always(0)})
    target = result.summary["targets"]["never"]
    change = target["per_changed_decision"]
    return {
        "estimate": -change["value"],
        "low": -change["interval"][1],
        "high": -change["interval"][0],
        "verdict": target["verdict"],
    } | measure_ensemble(result.models, 1, get_true_means(rows), 2 * (1 - rows["propensity"].to_numpy()))


def estimate_with_doubleml(covariates: pd.DataFrame, rows: pd.DataFrame) -> dict:
    import doubleml
    from lightgbm import LGBMClassifier, LGBMRegressor

    np.random.seed(0)
    inputs = pd.get_dummies(covariates).to_numpy(float)
    model = doubleml.DoubleMLIRM(
        doubleml.DoubleMLData.from_arrays(inputs, rows["y"].to_numpy(), rows["z"].to_numpy()),
        LGBMRegressor(n_estimators=500, num_leaves=8, learning_rate=0.05, min_child_samples=10, verbose=-1),
        LGBMClassifier(n_estimators=100, num_leaves=8, learning_rate=0.05, verbose=-1),
        score="ATTE",
    ).fit()
    low, high = model.confint().to_numpy()[0]
    return {"estimate": float(model.coef[0]), "low": low, "high": high}


def fit_lightgbm(covariates: pd.DataFrame, rows: pd.DataFrame) -> dict:
    actions = np.column_stack([rows["z"], np.zeros(len(rows), int)])
    inputs = pd.get_dummies(covariates)
    return {"model_error": measure_lightgbm(inputs, actions, rows["y"].to_numpy(), get_true_means(rows))}


def get_true_means(rows: pd.DataFrame) -> np.ndarray:
    return np.column_stack([rows["mu1"].where(rows["z"] == 1, rows["mu0"]), rows["mu0"]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--half", choices=("report", "tuning"), default="report")
    parser.add_argument("--out", type=Path, default=Path("runs/acic"))
    parser.add_argument("--peers-only", action="store_true")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", module="doubleml|sklearn")
    directory = get_public_path("treatment", "acic2016")
    covariates, outcomes = (
        pd.read_parquet(directory / f"{name}.parquet") for name in ("covariates", "outcomes")
    )
    outcomes["y"] = outcomes["y1"].where(outcomes["z"] == 1, outcomes["y0"])
    methods = {"DoubleML": estimate_with_doubleml, "LightGBM": fit_lightgbm}
    methods |= {} if args.peers_only else {"opecast": estimate_with_opecast}
    results, truths = [], {}
    for setting, rows in outcomes[outcomes["setting"] % 2 == (args.half == "tuning")].groupby("setting"):
        rows = rows.reset_index(drop=True)
        truths[setting] = {
            "truth": (rows["y1"] - rows["y0"])[rows["z"] == 1].mean(),
            "spread": rows["y"].std(),
        }
        results += [
            {"method": name, "setting": setting}
            | load_or_measure(args.out, (setting,), method, covariates, rows)
            for name, method in methods.items()
        ]
    table = pd.concat([pd.DataFrame(results), pd.read_csv(directory / "entrants.csv")])
    table = table.join(pd.DataFrame(truths).T, on="setting", how="inner")
    table["RMSE"] = ((table["estimate"] - table["truth"]) / table["spread"]) ** 2
    table["coverage"] = table["truth"].between(table["low"], table["high"])
    table["length"] = (table["high"] - table["low"]) / table["spread"]
    table["model_error"] /= table["spread"]
    means = table.groupby("method")[["RMSE", "coverage", "length", "model_error", "seconds"]].mean()
    print(means.assign(RMSE=means["RMSE"] ** 0.5).sort_values("RMSE").round(4).to_string())
    if not args.peers_only:
        errors = table.pivot_table("model_error", "setting", "method")
        ratios = errors["opecast"] / errors["LightGBM"]
        print(
            f"Model error over LightGBM's: {gmean(ratios):.2f}, below 1 in {(ratios < 1).sum()} of {len(ratios)}"
        )
        print(table.filter(like="calibration").describe(percentiles=[0.25, 0.5, 0.75]).round(2).to_string())


if __name__ == "__main__":
    main()
