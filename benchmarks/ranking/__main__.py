"""How well `opecast rank` orders and values policies, on tasks with true returns. Repeat the command to resume it.

python -m benchmarks.ranking --out DIR --half tuning --fit
python -m benchmarks.ranking --out DIR --half report

The report half also needs the tuning half, on which the transformer trains.
OPECAST_DATA names the directory of public policies. A family whose simulator is not installed is skipped.
"""

import argparse
import json
from pathlib import Path

import pandas as pd

from benchmarks.ranking.families import REPORT, SYSTEMS, TUNING, is_available
from benchmarks.ranking.fitting import fit_coefficients
from benchmarks.ranking.measure import Measurement, list_method_rows, run_workers
from benchmarks.ranking.transformer import train_transformer
from opecast.estimation.ranking.aggregation import COEFFICIENTS_PATH, prepare_inputs
from opecast.estimation.ranking.checks import MAX_REGRET, MIN_SPEARMAN


def print_tables(rows: pd.DataFrame) -> None:
    by_family = rows.groupby(["method", "simulated", "family"])[["spearman", "regret@1"]].mean()
    print(by_family.groupby(["method", "simulated"]).mean().unstack().round(3).to_string())
    print(by_family.groupby("method").mean().round(3).to_string())
    own = rows[rows["method"] == "rank"].astype({"shortlist holds": float})
    columns = ["spearman", "regret@1", "coverage", "width", "error", "shortlist holds", "shortlist share"]
    by_family = own.groupby("family")[columns].mean()
    print(pd.concat([by_family, by_family.mean().to_frame("mean").T]).round(3).to_string())
    is_reliable, is_good = own["verdict"] == "reliable", own["spearman"] > 0.9
    is_wrong = (own["spearman"] < MIN_SPEARMAN) | (own["regret@1"] > MAX_REGRET)
    print(f"{len(own)} runs: {is_wrong.sum()} wrong, {(is_reliable & is_wrong).sum()} of them reliable.")
    print(f"{is_good.sum()} above a Spearman of 0.9, {(is_reliable & is_good).sum()} of them reliable.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, help="directory for the tasks, runs and results")
    parser.add_argument("--half", choices=("tuning", "report"), default="report")
    parser.add_argument("--logs", type=int, default=3, help="logs for each family")
    parser.add_argument("--tasks", nargs="+", metavar="FAMILY-INDEX", help="only these tasks")
    parser.add_argument("--fit", action="store_true", help="rewrite the aggregator's coefficients")
    args = parser.parse_args()
    if args.fit and args.half == "report":
        parser.error("--fit needs --half tuning: the report half is never trained on")

    def measure_families(families: tuple[str, ...]) -> dict[tuple[str, int], Measurement]:
        return {
            (family, index): run_workers(family, index, args.out)
            for index in range(args.logs)
            for family in families
            if is_available(family, index) and (not args.tasks or f"{family}-{index}" in args.tasks)
        }

    measurements = measure_families(TUNING)
    training = [(prepare_inputs(each.evidence), each.truth) for each in measurements.values()]
    if args.fit:
        fitted = fit_coefficients(training)
        stored = {name: part.round(decimals=3).tolist() for name, part in fitted._asdict().items()}
        Path(str(COEFFICIENTS_PATH)).write_text(json.dumps(stored) + "\n")
    transformer = train_transformer(training) if training else None
    if args.half == "report":
        measurements = measure_families(REPORT)
    rows = pd.DataFrame(
        {"family": family, "log": index, "simulated": family in SYSTEMS, **row}
        for (family, index), measurement in measurements.items()
        for row in list_method_rows(measurement, transformer)
    )
    rows.to_csv(args.out / f"{args.half}.csv", index=False)
    print_tables(rows)


if __name__ == "__main__":
    main()
