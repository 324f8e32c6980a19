"""Coverage, width, error and verdicts of `opecast.assess` at its defaults, beside obp's doubly robust estimate.

    OPECAST_DATA=... python -m benchmarks.intervals [--half report|tuning] [--repeats N] [--out DIR]

Finished problems are kept in DIR, so the command resumes. Delete the directory after changing the code.
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import gmean, spearmanr

import opecast
from benchmarks.cache import load_or_measure
from benchmarks.intervals.peer import estimate_with_doubleml, estimate_with_obp
from benchmarks.intervals.worlds import HALVES, REGIMES, Problem, build_problem
from benchmarks.reward_error import measure_ensemble, measure_lightgbm

# DoubleML and LightGBM take longer than the rest, so they run on the first repeats alone.
PEER_REPEAT_COUNT = 2


def estimate_with_opecast(drawn: Problem) -> dict:
    log = pd.DataFrame(drawn.contexts).add_prefix("x").assign(action=drawn.actions, reward=drawn.rewards)
    given, continuous = drawn.propensities is not None, drawn.target.ndim == 1
    result = opecast.assess(
        log.assign(propensity=drawn.propensities) if given else log,
        context=["x*"],
        action="action",
        reward="reward",
        propensity="propensity" if given else None,
        targets={"new": drawn.target if continuous else pd.DataFrame(drawn.target)},
        continuous=continuous,
    )
    target, measured = result.summary["targets"]["new"], {}
    if drawn.true_means is not None:
        slots = 1 + result.models.screening.log.targets["new"].mass.argmax(1)
        measured = measure_ensemble(result.models, slots, drawn.true_means, drawn.target_overlap)
    low, high = target["interval"]
    return {
        "low": low,
        "high": high,
        **{key: target[key] for key in ("value", "verdict", "expected_error")},
    } | measured


def fit_lightgbm(drawn: Problem) -> dict:
    actions = np.column_stack(
        [drawn.actions, drawn.target if drawn.target.ndim == 1 else drawn.target.argmax(1)]
    )
    contexts = pd.DataFrame(drawn.contexts).add_prefix("x")
    return {"model_error": measure_lightgbm(contexts, actions, drawn.rewards, drawn.true_means)}


def solve_problem(key: tuple[str, str, int], directory: Path) -> dict:
    drawn = build_problem(*key)
    row = dict(
        zip(("world", "regime", "repeat"), key, strict=True), truth=drawn.truth, spread=drawn.rewards.std()
    )
    methods = {"": estimate_with_opecast, "obp_": estimate_with_obp}
    if key[1] == "good" and drawn.target.ndim == 2 and key[2] < PEER_REPEAT_COUNT:
        methods["doubleml_"] = estimate_with_doubleml
    if drawn.true_means is not None and key[2] == 0:
        methods["lightgbm_"] = fit_lightgbm
    for prefix, method in methods.items():
        row |= {
            prefix + name: value for name, value in load_or_measure(directory, key, method, drawn).items()
        }
    return row


def print_results(table: pd.DataFrame) -> None:
    for prefix in ("", "obp_"):
        table[prefix + "covers"] = table["truth"].between(table[prefix + "low"], table[prefix + "high"])
        table[prefix + "width"] = (table[prefix + "high"] - table[prefix + "low"]) / table["spread"]
        table[prefix + "error"] = (table[prefix + "value"] - table["truth"]) / table["spread"]
    table["forecast"], table["reliable"] = (
        table["expected_error"] / table["spread"],
        table["verdict"] == "reliable",
    )
    errors = table.groupby(["world", "regime"])[["error", "obp_error", "forecast"]]
    cells = errors.agg(lambda values: np.sqrt(np.mean(values**2)))
    ratios = cells["error"] / cells["obp_error"]

    def summarize_rows(rows: pd.DataFrame, ratio: pd.Series) -> dict:
        return {
            "problems": len(rows),
            "coverage": rows["covers"].mean(),
            "obp coverage": rows["obp_covers"].mean(),
            "median width / obp": (rows["width"] / rows["obp_width"]).median(),
            "RMSE / obp": gmean(ratio),
            "called reliable": rows["reliable"].mean(),
        }

    lines = {
        regime: summarize_rows(table[table["regime"] == regime], ratios.xs(regime, level=1))
        for regime in REGIMES
    }
    print(pd.DataFrame({**lines, "all": summarize_rows(table, ratios)}).T.round(3).to_string())
    print(ratios.groupby("world").agg(gmean).round(2).rename("RMSE / obp").to_frame().to_string())
    print(
        f"Coverage among the {table['reliable'].sum()} called reliable: {table['covers'][table['reliable']].mean():.3f}"
    )
    print(
        f"Spearman of expected_error with the cells' RMSE: {spearmanr(cells['forecast'], cells['error'])[0]:.2f}"
    )
    peer = table.dropna(subset="doubleml_low")
    widths = (peer["high"] - peer["low"]) / (peer["doubleml_high"] - peer["doubleml_low"])
    covered = peer["truth"].between(peer["doubleml_low"], peer["doubleml_high"]).sum()
    print(
        f"Good overlap: median width over DoubleML's {widths.median():.2f}, which covers {covered} of {len(peer)}"
    )
    models = (
        (table["model_error"] / table["lightgbm_model_error"]).dropna().groupby(table["world"]).agg(gmean)
    )
    calibration = table.groupby("world")[["calibration_frequent", "calibration_rare"]].median()
    by_world = calibration.assign(error_over_lightgbm=models).dropna()
    print(pd.concat([by_world, by_world.agg(gmean).to_frame("all").T]).round(2).to_string())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--half", choices=HALVES, default="report")
    parser.add_argument("--repeats", type=int, default=10)
    parser.add_argument("--out", type=Path, default=Path("runs/intervals"))
    args = parser.parse_args()
    warnings.filterwarnings("ignore", module="obp|sklearn|doubleml")
    keys = [
        (world, regime, repeat)
        for repeat in range(args.repeats)
        for world in HALVES[args.half]
        for regime in REGIMES
    ]
    print_results(pd.DataFrame(solve_problem(key, args.out) for key in keys))


if __name__ == "__main__":
    main()
