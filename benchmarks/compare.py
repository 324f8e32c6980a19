"""How often `compare` picks the better of two equal-sized logs: `python -m benchmarks.compare [--half report]`.

In each world, five sources log the whole population and three log other populations. A log's error is its value
minus the target's true value on the whole population, of which `compare` gets a sample as the pool.
"""

import argparse
import itertools
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import softmax

import opecast
from benchmarks.intervals.worlds import build_population, sample_surface
from opecast.utilities.fingerprint import derive_seed

ROW_COUNT, POOL_ROW_COUNT = 1000, 3000
# Each world, and whether its logs have propensities.
HALVES = {
    "tuning": {"linear, binary": True, "steps, lognormal": True, "IHDP 1": False},
    "report": {
        "smooth, binary": True,
        "steps, normal": False,
        "linear, lognormal": True,
        "wine": True,
    },
}
# The score that each method minimises.
METHODS = {
    "compare": "expected_error",
    "effective sample size": "-ess",
    "the same, with density ratios": "-shifted_ess",
    "own error": "own_error",
    "epistemic variance": "epistemic",
}
BASELINE = "effective sample size"


class LogSource(NamedTuple):
    """A logger's action probabilities, and the density of its contexts relative to the whole population's."""

    probabilities: np.ndarray
    density: np.ndarray


def build_policies(world: str) -> tuple[dict[str, np.ndarray], dict[str, LogSource]]:
    """Return each target's action and each source, for every context of the world."""
    population, random = build_population(world), np.random.default_rng(derive_seed("compare", world))
    action_count = population.means.shape[1]

    def sample_scores() -> np.ndarray:
        return sample_surface(random, population.contexts, "linear", action_count)

    design = np.column_stack([population.contexts, np.ones(len(population.contexts))])
    learned = (design @ np.linalg.lstsq(design, population.means)[0]).argmax(1)
    targets = {"learned": learned, "arbitrary": sample_scores().argmax(1), "constant": np.zeros_like(learned)}
    supported = 1 - np.eye(action_count)[targets["arbitrary"]] * (sample_scores()[:, :1] > 0.3)
    uniform, ones = np.ones_like(population.means), np.ones(len(learned))
    near_learned = 0.9 * np.eye(action_count)[learned] + 0.1 / action_count
    sources = {
        "uniform": (uniform, ones),
        "softmax": (softmax(1.5 * sample_scores(), 1), ones),
        "sharp softmax": (softmax(4 * sample_scores(), 1), ones),
        "near the learned target": (near_learned, ones),
        "deficient": (supported, ones),
        "slightly tilted": (near_learned, np.exp(0.3 * sample_scores()[:, 0])),
        "tilted": (softmax(sample_scores(), 1), np.exp(sample_scores()[:, 0])),
        "truncated": (uniform, sample_scores()[:, 0] > 0),
    }
    return targets, {
        name: LogSource(scores / scores.sum(1, keepdims=True), density / density.mean())
        for name, (scores, density) in sources.items()
    }


def compute_ess(weights: pd.Series) -> float:
    return weights.sum() ** 2 / (weights**2).sum() if weights.any() else 0.0


def run_trial(world: str, has_propensities: bool, repeat: int) -> list[dict]:
    population, (targets, sources) = build_population(world), build_policies(world)
    random, logs = np.random.default_rng(derive_seed("compare", world, repeat)), {}

    def build_table(rows: np.ndarray) -> pd.DataFrame:
        table = pd.DataFrame(population.contexts[rows]).add_prefix("x")
        return table.assign(**{name: actions[rows] for name, actions in targets.items()})

    for name, (probabilities, density) in sources.items():
        rows = random.choice(len(density), ROW_COUNT, p=density / density.sum())
        taken = (probabilities[rows].cumsum(1)[:, :-1] < random.random((ROW_COUNT, 1))).sum(1)
        logs[name] = build_table(rows).assign(
            action=taken,
            reward=population.draw(random, rows, taken),
            p=probabilities[rows, taken],
            density=density[rows],
        )
    result = opecast.compare(
        {name: log.drop(columns="density") for name, log in logs.items()},
        pool=build_table(random.integers(len(population.contexts), size=POOL_ROW_COUNT)),
        context=["x*"],
        action="action",
        reward="reward",
        propensity="p" if has_propensities else None,
        targets={name: name for name in targets},
        seed=repeat,
    )
    records = []
    for target, actions in targets.items():
        truth = np.take_along_axis(population.means, actions[:, None], 1).mean()
        for entry in result.summary["targets"][target]["ranking"]:
            log = logs[entry["log"]]
            # The baselines get the true propensities in every world, and the true density ratios.
            weights = (log["action"] == log[target]) / log["p"]
            records.append(
                entry
                | {"world": world, "target": target, "repeat": repeat, "error": entry["value"] - truth}
                | {"ess": compute_ess(weights), "shifted_ess": compute_ess(weights / log["density"])}
                | {"is_shifted": bool((log["density"] != 1).any())}
            )
    return records


def list_pairs(table: pd.DataFrame) -> pd.DataFrame:
    """Return the pairs of logs of each trial, with the squared error of the log that each method picks.

    The squared errors are relative to their mean in that world and target. `correct METHOD` says whether the picked
    log's source has the lower RMSE, and is NaN unless the two RMSEs differ twofold.
    """
    squares = table["error"] ** 2
    squares /= squares.groupby([table["world"], table["target"]]).transform("mean")
    rmse = squares.groupby([table["world"], table["target"], table["log"]]).transform("mean") ** 0.5
    table = table.assign(
        square=squares, rmse=rmse, **{method: table.eval(score) for method, score in METHODS.items()}
    )
    records = []
    for (world, _, repeat), group in table.groupby(["world", "target", "repeat"]):
        for better, worse in itertools.combinations(group.sort_values("rmse").to_dict("records"), 2):
            populations = "different" if better["is_shifted"] or worse["is_shifted"] else "same"
            record = {"populations": populations, "world": world, "repeat": repeat}
            for method in METHODS:
                share = (1 + np.sign(worse[method] - better[method])) / 2
                record[method] = share * better["square"] + (1 - share) * worse["square"]
                record[f"correct {method}"] = share if 2 * better["rmse"] <= worse["rmse"] else np.nan
            records.append(record)
    return pd.DataFrame(records)


def print_results(table: pd.DataFrame) -> None:
    for populations, pairs in list_pairs(table).groupby("populations"):
        trials = pairs.groupby(["world", "repeat"])[list(METHODS)].mean()
        means = pd.DataFrame(
            [trials.sample(frac=1, replace=True, random_state=seed).mean() for seed in range(1000)]
        )
        intervals = (means.div(means[BASELINE], axis=0) ** 0.5).quantile([0.05, 0.95])
        results = {
            "picks the better source": pairs.filter(like="correct").mean().set_axis(list(METHODS)),
            "RMSE over the baseline's": (trials.mean() / trials[BASELINE].mean()) ** 0.5,
        }
        print(
            f"{populations} populations: {len(pairs)} pairs, {pairs['correct compare'].count()} with twofold RMSEs"
        )
        print(pd.DataFrame(results).join(intervals.T).round(3).to_string(), end="\n\n")
    ratios = (table["error"] / table["expected_error"]).pow(2).groupby(table["is_shifted"]).mean() ** 0.5
    print(f"Root mean square of the error over the expected error\n{ratios.round(2).to_string()}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--half", choices=HALVES, default="report")
    parser.add_argument("--repeats", type=int, default=6)
    args = parser.parse_args()
    trials = itertools.product(HALVES[args.half].items(), range(args.repeats))
    print_results(pd.DataFrame([record for world, repeat in trials for record in run_trial(*world, repeat)]))


if __name__ == "__main__":
    main()
