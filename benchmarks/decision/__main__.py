"""How often the decision's intervals cover on simulated logs with missing rewards, weights, costs and segments.

python -m benchmarks.decision [--repeats N] [--worlds PATTERN]
"""

import argparse
import re
from collections.abc import Callable

import numpy as np
import pandas as pd
from scipy.special import expit

import opecast
from opecast.utilities.fingerprint import derive_seed

ROW_COUNT = 2000
COST = 0.02


def draw_population(rng: np.random.Generator, row_count: int, effect: float) -> pd.DataFrame:
    """A confounded log with a 0/1 reward. `gain` is each row's true lift from always taking action 1."""
    frame = pd.DataFrame(rng.normal(size=(row_count, 4))).add_prefix("x")
    propensities = expit(0.8 * frame.x0 - 0.5 * frame.x1.abs())
    untreated = expit(frame.x0 + frame.x1 * frame.x2 / 2 - 1.5)
    treated = expit(frame.x0 + frame.x1 * frame.x2 / 2 - 1.5 + effect * (1 + frame.x1))
    frame["a"] = (rng.random(row_count) < propensities) * 1
    frame["y"] = (rng.random(row_count) < treated.where(frame.a == 1, untreated)) * 1.0
    return frame.assign(gain=(1 - propensities) * (treated - untreated - COST * bool(effect)))


def remove_rewards(rng: np.random.Generator, frame: pd.DataFrame) -> tuple[pd.DataFrame, dict]:
    """About a third of the rewards are missing, depending on the context and the action."""
    is_observed = rng.random(len(frame)) < 0.15 + 0.85 * expit(0.7 - frame.x0 - frame.a * frame.x1)
    return frame.assign(y=frame.y.where(is_observed))[:ROW_COUNT], {}


def sample_by_reward(rng: np.random.Generator, frame: pd.DataFrame) -> tuple[pd.DataFrame, dict]:
    """A quarter of the rows with no reward are kept, and half as many of those with action 0."""
    weights = (4 - 3 * frame.y) * (2 - frame.a)
    return frame.assign(w=weights)[rng.random(len(frame)) < 1 / weights][:ROW_COUNT], {"weights": "w"}


def add_segments(rng: np.random.Generator, frame: pd.DataFrame) -> tuple[pd.DataFrame, dict]:
    return frame.assign(store=rng.choice(list("abcdefgh"), len(frame)))[:ROW_COUNT], {"by": "store"}


WORLDS = {
    "missing rewards": (remove_rewards, 0.6),
    "sampled by reward and action": (sample_by_reward, 0.6),
    "8 segments, no effect": (add_segments, 0.0),
}


def measure_world(world: str, repeat: int, assess: Callable[..., dict]) -> dict:
    rng, (transform, effect) = np.random.default_rng(derive_seed(repeat, world)), WORLDS[world]
    population = draw_population(rng, 200_000, effect)
    frame, options = transform(rng, population)
    options |= {"context": ["x*"], "action": "a", "reward": "y", "targets": {"new": opecast.Always(1)}}
    summary = assess(frame, **options, cost={1: COST * bool(effect)})
    gain, logging = population.gain.mean(), (population.y - COST * bool(effect) * population.a).mean()
    decision = summary["decision"]

    def covers(estimate: dict, value: float) -> bool:
        return bool(estimate["interval"][0] <= value <= estimate["interval"][1])

    segments = [segment["targets"]["new"]["lift"] for segment in summary.get("segments", ())]
    return {
        "world": world,
        "lift covers": covers(decision["lift"], gain),
        "relative covers": covers(decision["relative_lift"], gain / logging),
        "logging covers": covers(summary["logging_policy"], logging),
        "all segments cover": all(covers(lift, gain) for lift in segments) if segments else np.nan,
        "error": decision["lift"]["value"] - gain,
        "width": np.ptp(decision["lift"]["interval"]),
        "plain mean's error": (frame.y - COST * bool(effect) * frame.a).mean() - logging,
        "logging error": summary["logging_policy"]["value"] - logging,
    }


def print_results(table: pd.DataFrame) -> None:
    groups = table.groupby("world", sort=False)
    results = (
        groups.mean().astype(float).assign(rmse=groups["error"].agg(lambda errors: np.mean(errors**2) ** 0.5))
    )
    print(results.round(4).assign(logs=groups.size()).T.to_string())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=40)
    parser.add_argument("--worlds", default="", help="a regular expression that selects worlds by name")
    args = parser.parse_args()
    rows = [
        measure_world(world, repeat, lambda frame, **options: opecast.assess(frame, **options).summary)
        for world in WORLDS
        if re.search(args.worlds, world)
        for repeat in range(args.repeats)
    ]
    print_results(pd.DataFrame(rows))
