"""Error, coverage and width of `opecast.assess(episode=...)`, beside weighted importance sampling and FQE.

    python -m benchmarks.episodes [--half report|tuning] [--repeats N] [--icu-sepsis dynamics.npz] [--out DIR]

Finished logs are kept in DIR, so the command resumes. Delete the directory after changing the code.
"""

import argparse
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import gmean

import opecast
from benchmarks.cache import load_or_compute
from benchmarks.episodes.peers import estimate_with_fqe
from benchmarks.episodes.world import World
from benchmarks.episodes.worlds import REPORT, TUNING, build_icu_sepsis
from opecast.estimation.sequential.importance_sampling import compute_per_decision_scores
from opecast.estimation.sequential.step_ratios import compute_step_ratios


def measure_log(world: World, seed: int, with_fqe: bool) -> list[dict]:
    table, arguments = world.simulate_log(seed)
    start = time.process_time()
    result = opecast.assess(table, **arguments, seed=seed)
    seconds, log = time.process_time() - start, result.models.inputs.log
    # Importance sampling gets the true propensities even where opecast has to fit them.
    propensities = table["propensity"].to_numpy()[log.decisions.row_names]
    records = []
    for name, target in result.summary["targets"].items():
        ratios = compute_step_ratios(log.decisions, log.decisions.targets[name], propensities, []).raw
        records.append(
            {key: target[key] for key in ("value", "interval", "verdict", "reasons")}
            | {"target": name, "seconds": seconds, "direct": target["estimators"]["dm"]["value"]}
            | {"wis": compute_per_decision_scores(log, ratios)[1].mean()}
            | {"fqe": estimate_with_fqe(table, arguments, arguments["targets"][name]) if with_fqe else np.nan}
        )
    return records


def summarize_world(records: pd.DataFrame) -> pd.Series:
    """Ratios are geometric means over the targets. FQE's is over the logs on which it ran."""

    def compute_rmse(column: str, rows: pd.DataFrame = records) -> pd.Series:
        return ((rows[column] - rows["truth"]) ** 2).groupby(rows["target"]).mean() ** 0.5

    low, high = np.array(records["interval"].tolist()).T
    is_covered, is_reliable = records["truth"].between(low, high), records["verdict"] == "reliable"
    widths = pd.Series(high - low, records.index).groupby(records["target"]).median()
    return pd.Series(
        {
            "intervals": len(records),
            "rmse": gmean(compute_rmse("value")),
            "over wis": gmean(compute_rmse("value") / compute_rmse("wis")),
            "over fqe": gmean(compute_rmse("value", records.dropna()) / compute_rmse("fqe")),
            "over direct": gmean(compute_rmse("value") / compute_rmse("direct")),
            "coverage": is_covered.mean(),
            "reliable": is_reliable.mean(),
            "coverage if reliable": is_covered[is_reliable].mean(),
            "width": gmean(widths),
            "width over 3.92 rmse": gmean(widths / 3.92 / compute_rmse("value")),
            "cpu seconds": records["seconds"].median(),
        }
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--half", choices=["report", "tuning"], default="report")
    parser.add_argument("--worlds", nargs="*")
    parser.add_argument("--repeats", type=int, default=12)
    parser.add_argument("--fqe-repeats", type=int, default=6)
    parser.add_argument("--icu-sepsis", help="dynamics.npz of the icu-sepsis package")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark-episodes"))
    args = parser.parse_args()
    builders = dict(REPORT if args.half == "report" else TUNING)
    builders |= {"icu_sepsis": partial(build_icu_sepsis, args.icu_sepsis)} if args.icu_sepsis else {}

    def summarize(name: str) -> pd.Series:
        world = builders[name]()
        truth = world.exact_values or load_or_compute(
            args.out / f"{name}.json",
            lambda: {key: world.compute_value(each) for key, each in world.targets.items()},
        )
        records = pd.DataFrame(
            record | {"truth": truth[record["target"]]}
            for seed in range(args.repeats)
            for record in load_or_compute(
                args.out / f"{name}-{seed}.json", partial(measure_log, world, seed, seed < args.fqe_repeats)
            )
        )
        return summarize_world(records)

    table = pd.DataFrame({name: summarize(name) for name in args.worlds or builders})
    table["all"] = [
        np.average(row.fillna(0), weights=row.notna() * table.loc["intervals"] + 1e-9)
        if "reliable" in key or key == "coverage"
        else gmean(row)
        for key, row in table.iterrows()
    ]
    print(table.round(3).to_string())


if __name__ == "__main__":
    main()
