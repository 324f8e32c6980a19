"""Does `monitor` find a planted weak subgroup, and none where there is none? `python -m benchmarks.monitor`."""

import itertools

import numpy as np
import pandas as pd

import opecast
from opecast.data.bandit.subgroup_rules import Rule
from opecast.data.tables import read_table

PLANTED_RULES = {
    "none": None,
    "threshold": "age > 60",
    "label": "region = north",
    "both": "age > 50 and region = south",
}


def simulate_log(rows: int, rule: str | None, binary: bool, seed: int) -> pd.DataFrame:
    """A year of three actions given at random, except that the planted group gets "call" once in 100 times."""
    random = np.random.default_rng(seed)
    log = pd.DataFrame(
        {
            "day": np.datetime64("2024-01-01") + random.integers(366, size=rows),
            "age": random.normal(50, 12, rows).round(),
            "income": random.lognormal(3, 1.5, rows).round(1),
            "score": random.uniform(size=rows).round(2),
            "region": random.choice(["north", "south", "east", "west"], rows),
        }
    )
    inside = Rule.parse(rule).mask(read_table(log)) if rule else np.zeros(rows, bool)
    calls = np.where(inside, 0.01, 1 / 3)
    called = random.random(rows) < calls
    effects = dict(zip(["north", "south", "east", "west"], random.normal(0, 0.6, 4), strict=True))
    signal = np.sin(log.age / 10) + called * (log.region.map(effects) + log.score - 0.5 + np.cos(log.age / 8))
    reward = signal + random.logistic(0, 1 if binary else 0.5, rows)
    return log.assign(
        action=np.where(called, "call", random.choice(["mail", "wait"], rows)),
        p=np.where(called, calls, (1 - calls) / 2),
        reward=(reward > 0).astype(int) if binary else reward,
    )


def run_trial(rule: str | None, rows: int, binary: bool, seed: int) -> dict:
    log = simulate_log(rows, rule, binary, seed)
    result = opecast.monitor(
        log,
        time="day",
        at=["2024-06-30", "2024-12-31"],
        context=["*"],
        action="action",
        reward="reward",
        propensity="p",
        targets={"call": opecast.Always("call")},
        seed=seed,
    )
    found = [
        Rule.parse(group["rule"]).mask(read_table(log))
        for group in result.summary["targets"]["call"]["subgroups"]
    ]
    planted = Rule.parse(rule).mask(read_table(log)) if rule else np.zeros(rows, bool)
    overlaps = [(mask & planted).sum() / (mask | planted).sum() for mask in found]
    return {
        "false groups": sum((mask & planted).sum() < mask.sum() / 2 for mask in found),
        "recovered": max(overlaps, default=0) >= 0.5,
    }


if __name__ == "__main__":
    trials = itertools.product(
        ["none", "none", "none", *list(PLANTED_RULES)[1:]], (3000, 10_000), (True, False), range(2)
    )
    table = pd.DataFrame(
        {"planted": name, **run_trial(PLANTED_RULES[name], rows, binary, seed)}
        for seed, (name, rows, binary, _) in enumerate(trials)
    )
    print(table.groupby("planted").agg(["sum", "size"]).to_string())
