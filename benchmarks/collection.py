"""Guided against uniform collection: `python -m benchmarks.collection [--half report] [--repeats 3]`.

A log is extended with rows of a pool, on which every strategy takes the target's action. The target's value on the
pool is then estimated by the refitted ensemble, and by kernel ridge regression. The second is linear in the rewards,
so its mean squared error over their noise is computed exactly. Its kernel is not the one that selects the rows.
"""

import argparse
import itertools
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist
from scipy.special import softmax

from benchmarks.intervals.worlds import build_population, sample_surface
from opecast.data.bandit.tables import Columns, read_bandit_log, read_pool
from opecast.estimation.bandit.collection import plan_collection
from opecast.estimation.bandit.screening import Screening
from opecast.runs.options import RunOptions
from opecast.runs.run import Run
from opecast.utilities.fingerprint import derive_seed
from opecast.workflows.assess.models import fit_models
from opecast.workflows.settings import ModelSettings

LOG_ROW_COUNT, POOL_ROW_COUNT, ADDED_ROW_COUNT = 1000, 2000, 100
HALVES = {
    "tuning": ("linear, binary", "steps, lognormal", "linear, Student", "IHDP 1"),
    "report": ("smooth, binary", "steps, normal", "linear, lognormal", "smooth, Student", "IHDP 2"),
}
GAPS = ("poor overlap", "unlogged action", "unlogged contexts")
GAP_FRACTION = 0.35
COLUMNS = Columns(
    context=["x*"], action="action", reward="reward", propensity="p", targets={"target": "target"}
)
REFERENCE = "uniform, 2x"


class CollectionProblem(NamedTuple):
    """`pool` holds the reward that the target's action would get, with its true mean and variance."""

    log: pd.DataFrame
    pool: pd.DataFrame


def build_problem(world: str, gap: str, repeat: int) -> CollectionProblem:
    population, random = build_population(world), np.random.default_rng(derive_seed(world, gap, repeat))
    sample = random.integers(len(population.contexts), size=10 * POOL_ROW_COUNT)
    contexts, means = population.contexts[sample], population.means[sample]
    action_count = means.shape[1]
    design = np.column_stack([contexts, np.ones(len(contexts))])
    target = (design @ np.linalg.lstsq(design, means)[0]).argmax(1)
    side = sample_surface(random, contexts, "linear", 1)[:, 0]
    in_gap = side > np.quantile(side, 1 - GAP_FRACTION)
    sharpness = 2.5 if gap == "poor overlap" else 0.5
    logger = softmax(sharpness * sample_surface(random, contexts, "linear", action_count), 1)
    if gap == "unlogged action":
        logger[in_gap, target[in_gap]] = 0
    logged = random.choice(np.flatnonzero(~in_gap | (gap != "unlogged contexts")), LOG_ROW_COUNT)
    cumulative = logger[logged].cumsum(1)
    taken = (cumulative[:, :-1] < cumulative[:, -1:] * random.random((len(logged), 1))).sum(1)

    def build_table(rows: np.ndarray, actions: np.ndarray) -> pd.DataFrame:
        rewards = np.array([population.draw(random, sample[rows], actions) for _ in range(100)])
        table = pd.DataFrame(contexts[rows]).add_prefix("x")
        return table.assign(
            action=actions,
            reward=rewards[0],
            target=target[rows],
            mean=means[rows, actions],
            variance=rewards.var(0),
        )

    pooled = np.arange(POOL_ROW_COUNT)
    return CollectionProblem(build_table(logged, taken), build_table(pooled, target[pooled]))


def fit_ensemble(table: pd.DataFrame, pool_table: pd.DataFrame, seed: int) -> tuple:
    """Return the log, its encoding, the pool and the ensemble's predictions on the pool."""
    # An extended log has no propensities. Constant ones skip the behaviour model, which the prediction does not use.
    log = read_bandit_log(table.assign(p=0.5), COLUMNS)
    pool = read_pool(pool_table, COLUMNS, log)
    with Run("benchmark", RunOptions(seed=seed), {}, {}) as run:
        models = fit_models(run, Screening(log), ModelSettings())
        return (
            log,
            models.encoding,
            pool,
            models.predict_uncertainty(run, pool.features, pool.targets)["target"],
        )


def compute_ridge_errors(problem: CollectionProblem, selections: dict[str, np.ndarray]) -> dict[str, float]:
    """Return the squared bias plus the variance of kernel ridge regression's value, for each selection of pool rows."""
    table = pd.concat(problem)
    contexts, actions = table.filter(regex="^x").to_numpy(), table["action"].to_numpy()
    contexts = contexts / contexts.shape[1] ** 0.5
    means, variances = table["mean"].to_numpy() - problem.log["mean"].mean(), table["variance"].to_numpy()
    kernel = np.exp(-cdist(contexts, contexts)) + (contexts @ contexts.T + 1) / 2
    kernel *= 0.4 + 0.6 * (actions[:, None] == actions)
    covariances, errors = kernel[:, LOG_ROW_COUNT:].mean(1), {}
    for strategy, selected in selections.items():
        rows = np.r_[:LOG_ROW_COUNT, LOG_ROW_COUNT + selected]
        penalty = variances.mean() / means.var() * np.eye(len(rows))
        weights = np.linalg.solve(kernel[np.ix_(rows, rows)] + penalty, covariances[rows])
        errors[strategy] = (
            weights @ means[rows] - means[LOG_ROW_COUNT:].mean()
        ) ** 2 + weights**2 @ variances[rows]
    return errors


def run_trial(world: str, gap: str, repeat: int) -> list[dict]:
    """Return each strategy's squared errors, over the variance of the rewards on the pool."""
    problem = build_problem(world, gap, repeat)
    log, encoding, pool, (_, epistemic, aleatoric) = fit_ensemble(*problem, repeat)
    variances = (epistemic + aleatoric).numpy()
    plan = plan_collection(
        log, encoding, pool.features, pool.targets["target"], variances, repeat, ADDED_ROW_COUNT
    )
    # The pool is in random order, so its first rows are a uniform sample.
    selections = {
        "guided": plan.order[:ADDED_ROW_COUNT],
        "most epistemic": np.argsort(-epistemic.numpy())[:ADDED_ROW_COUNT],
        "uniform": np.arange(ADDED_ROW_COUNT),
        REFERENCE: np.arange(2 * ADDED_ROW_COUNT),
    }
    records, scale = [], problem.pool["variance"].mean() + problem.pool["mean"].var()
    for strategy, ridge_error in compute_ridge_errors(problem, selections).items():
        extended = pd.concat([problem.log, problem.pool.iloc[selections[strategy]]], ignore_index=True)
        value = float(fit_ensemble(extended, problem.pool, repeat)[-1].mean.mean())
        errors = {
            "ensemble": (value - problem.pool["mean"].mean()) ** 2 / scale,
            "ridge": ridge_error / scale,
        }
        records.append({"world": world, "gap": gap, "repeat": repeat, "strategy": strategy, **errors})
    return records


def print_ratios(table: pd.DataFrame) -> None:
    """Print each strategy's RMSE over that of REFERENCE, with a 90% bootstrap interval over the problems."""
    for estimator in ("ensemble", "ridge"):
        errors = table.pivot(index=["world", "gap", "repeat"], columns="strategy", values=estimator)
        resampled = [errors.sample(frac=1, replace=True, random_state=seed).mean() for seed in range(1000)]
        means = pd.concat(
            [errors.groupby("gap").mean(), errors.mean().to_frame("all").T, pd.DataFrame(resampled)]
        )
        ratios = means.div(means[REFERENCE], axis=0) ** 0.5
        summary = pd.concat([ratios.iloc[:-1000], ratios.iloc[-1000:].quantile([0.05, 0.95])])
        print(f"\n{estimator}, {len(errors)} problems\n{summary.round(2).to_string()}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--half", choices=HALVES, default="report")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    trials = itertools.product(HALVES[args.half], GAPS, range(args.repeats))
    print_ratios(pd.DataFrame([record for trial in trials for record in run_trial(*trial)]))


if __name__ == "__main__":
    main()
