"""How often `opecast.assess` is both wrong and `reliable` in trap worlds, and what its checks cost on clean logs.

    python -m benchmarks.checks [--half report|tuning] [--repeats N] [--worlds PATTERN] [--out DIR]

Finished logs are kept in DIR, so the command resumes, and several processes can share it with different patterns.
Delete the directory after changing the code.
"""

import argparse
import re
import time
from dataclasses import replace
from pathlib import Path

import pandas as pd

import opecast
from benchmarks.cache import load_or_measure
from benchmarks.checks.worlds import CLEAN_WORLDS, TRAP_WORLDS, Problem, draw_problem
from opecast.data.bandit.tables import Columns, read_bandit_log
from opecast.estimation.bandit.assessment import Assessor
from opecast.estimation.bandit.predictions import get_target_slots
from opecast.estimation.bandit.screening import screen_log
from opecast.estimation.bandit.values import estimate_value
from opecast.estimation.bandit.weights import EvidenceBuilder


def compute_unchecked_width(models) -> float:
    """Return the interval's width from the same models, without clusters, support gaps or added allowances."""
    log = replace(models.screening.log, cluster_codes=None)
    builder, target = EvidenceBuilder(log, models), log.targets["new"]
    builder.gaps = []
    evidence, _ = builder.build_target_evidence(target, get_target_slots(log.targets)["new"])
    weights = builder.compute_weights(target, builder.kernel.bandwidth if builder.kernel else 0.0)
    low, high = estimate_value(evidence._replace(weights=weights, below=0.0, above=0.0), log).interval
    return high - low


def measure_problem(problem: Problem) -> dict:
    arguments, start = problem.build_arguments(), time.process_time()
    result = opecast.assess(problem.frame, **arguments)
    total_seconds = time.process_time() - start
    # This repeats the checks together with all estimation after training, so it bounds their cost from above.
    log, start = read_bandit_log(problem.frame, Columns(**arguments)), time.process_time()
    Assessor(screen_log(log), result.models, seed=0)
    check_seconds = time.process_time() - start
    target, best = result.summary["targets"]["new"], result.summary["best"]
    low, high = best["interval"] if len(arguments["targets"]) > 2 else target["interval"]
    return {
        "covers": bool(low <= problem.value <= high),
        "false winner": problem.is_null and best["beats_baseline"],
        "reliable": result.summary["targets"][best["target"] if problem.is_null else "new"]["verdict"]
        == "reliable",
        "failed": [check["name"] for check in result.summary["checks"] if not check["passed"]],
        "error": target["value"] - problem.value,
        "width ratio": (high - low) / (compute_unchecked_width(result.models) or 1.0),
        "time share": check_seconds / total_seconds,
    }


def print_results(table: pd.DataFrame) -> None:
    table["wrong and reliable"] = table["reliable"] & (~table["covers"] | table["false winner"])
    table["check failed"] = table["failed"].map(bool)
    means = [
        "wrong and reliable",
        "covers",
        "reliable",
        "check failed",
        "false winner",
        "width ratio",
        "time share",
    ]
    kinds = table["world"].str.startswith("clean").map({True: "all clean", False: "all traps"})
    for groups in (table.groupby("world", sort=False), table.groupby(kinds)):
        print(groups[means].mean().round(3).assign(logs=groups.size()).to_string())
    print("Failed on clean logs:", table["failed"][kinds == "all clean"].explode().value_counts().to_dict())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--half", choices=TRAP_WORLDS, default="report")
    parser.add_argument("--repeats", type=int, default=20)
    parser.add_argument("--worlds", default="", help="a regular expression that selects worlds by name")
    parser.add_argument("--out", type=Path, default=Path("runs/checks"))
    args = parser.parse_args()
    worlds = [
        name for name in TRAP_WORLDS[args.half] | CLEAN_WORLDS[args.half] if re.search(args.worlds, name)
    ]
    rows = []
    for repeat in range(args.repeats):
        for world in worlds:
            key, problem = (
                (args.half, re.sub("[^a-zA-Z0-9]+", "-", world), repeat),
                draw_problem(args.half, world, repeat),
            )
            rows.append({"world": world} | load_or_measure(args.out, key, measure_problem, problem))
    print_results(pd.DataFrame(rows))


if __name__ == "__main__":
    main()
