"""The regret, coverage and time of `opecast.learn`, beside a LightGBM T-learner and EconML's policy forest.

    OPECAST_DATA=... python -m benchmarks.learn [--half report|tuning|null] [--repeats N] [--peer-repeats N]
        [--worlds PATTERN] [--depth D] [--budget FRACTION] [--out DIR]

Finished runs are kept in DIR, so the command resumes. Delete its `opecast` files after changing the code.
"""

import argparse
import re
import time
from pathlib import Path

import numpy as np
import pandas as pd

import opecast
import opecast.workflows.learn.pipeline  # Its import is not timed, as the peers' is not.
from benchmarks.cache import load_or_compute
from benchmarks.learn.worlds import WORLDS, Problem, draw_problem


def measure_learner(problem: Problem, **options) -> dict:
    start = time.process_time()
    propensity = "propensity" if problem.has_propensities else None
    result = opecast.learn(
        problem.log,
        context=list(problem.population),
        action="action",
        reward="reward",
        propensity=propensity,
        **options,
    )
    seconds, actions = time.process_time() - start, result.policy(problem.population)
    target, value = result.summary["targets"]["learned"], problem.compute_value(actions)
    (low, high), (gain_low, gain_high) = target["interval"], target["versus_logging"]["interval"]
    return {
        "regret": problem.compute_regret(actions),
        "seconds": seconds,
        "covers": low <= value <= high,
        "covers gain": gain_low <= value - problem.logging_value <= gain_high,
        "claims gain": gain_low > 0,
        "error": target["value"] - value,
        "width": high - low,
    }


def measure_peer(problem: Problem, name: str) -> dict:
    from benchmarks.learn.peers import PEERS

    start = time.process_time()
    return {"regret": problem.compute_regret(PEERS[name](problem)), "seconds": time.process_time() - start}


def measure_method(world: str, seed: int, method: str, options: dict) -> dict:
    problem = draw_problem(world, seed)
    return measure_learner(problem, **options) if method == "opecast" else measure_peer(problem, method)


def print_results(table: pd.DataFrame) -> None:
    own = table[table["method"] == "opecast"].drop(columns=["method", "seed"]).groupby("world").mean()
    print(
        own.round(4).to_string(), f"{sum(table['method'] == 'opecast')} runs:", own.mean().round(3), sep="\n"
    )
    for measure in ("regret", "seconds"):
        # Only the logs on which every method ran are compared.
        means = (
            table.pivot(index=["world", "seed"], columns="method", values=measure)
            .dropna()
            .groupby("world")
            .mean()
        )
        if means.shape[1] > 1:
            ratios = means.drop(columns="opecast").assign(best=means.drop(columns="opecast").min(axis=1))
            ratios = ratios.rdiv(means["opecast"], axis=0)
            print(means.assign(ratio=ratios["best"]).round(4).to_string())
            print(
                f"Geometric mean of opecast's {measure} over",
                np.exp(np.log(ratios).mean()).round(2).to_dict(),
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--half", choices=list(WORLDS), default="report")
    parser.add_argument("--repeats", type=int, default=10)
    parser.add_argument("--peer-repeats", type=int, default=0)
    parser.add_argument("--peers", default="T-learner,forest,LightGBM forest")
    parser.add_argument("--worlds", default="")
    parser.add_argument("--depth", type=int)
    parser.add_argument("--budget", type=float)
    parser.add_argument("--out", type=Path, default=Path("runs/learn-benchmark"))
    args, rows = parser.parse_args(), []
    options = {name: getattr(args, name) for name in ("depth", "budget") if getattr(args, name)}
    for seed in range(args.repeats):
        for world in filter(re.compile(args.worlds).search, WORLDS[args.half]):
            for method in ["opecast", *args.peers.split(",") * (seed < args.peer_repeats)]:
                suffix = "".join(f"-{name}-{value}" for name, value in options.items()) * (
                    method == "opecast"
                )
                path = args.out / f"{world}.{seed}.{method}{suffix}.json"
                row = load_or_compute(path, measure_method, world, seed, method, options)
                rows.append({"world": world, "seed": seed, "method": method, **row})
    print_results(pd.DataFrame(rows))


if __name__ == "__main__":
    main()
