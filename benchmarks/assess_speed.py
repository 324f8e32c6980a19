"""Time and peak memory of the estimators and of `assess`, beside obp or DoubleML on the same simulated logs.

    python -m benchmarks.assess_speed [estimators] [assess] [--rows 100000 1000000] [--actions 10 80]
                                      [--tools opecast obp obp_linear doubleml] [--stochastic]

Each measurement is a fresh process. `estimators` times the call alone. `assess` times the whole process, imports
included, from a Parquet table to the answer, and opecast also writes its report.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet

from benchmarks.memory import read_peak_gigabytes

FEATURES = 10


def simulate_log(rows: int, count: int, is_stochastic: bool) -> tuple[pd.DataFrame, float]:
    """A softmax logger, 0/1 rewards and a greedy or softmax target, with the target's true value."""
    rng = np.random.default_rng(0)
    contexts = rng.normal(size=(rows, FEATURES))
    liking, taste = rng.normal(0, FEATURES**-0.5, (2, FEATURES, count))
    chances = np.exp(0.5 * contexts @ liking)
    chances /= chances.sum(1, keepdims=True)
    actions = (chances.cumsum(1)[:, :-1] < rng.random((rows, 1))).sum(1)
    target = (contexts @ (taste + liking)).argmax(1)

    def mean(taken: np.ndarray) -> np.ndarray:
        return 1 / (1 + np.exp(1 - (contexts * taste.T[taken]).sum(1) - np.sin(2 * contexts[:, 0])))

    roles = {"action": actions, "reward": 1 * (rng.random(rows) < mean(actions)), "target": target}
    table = (
        pd.DataFrame(contexts).add_prefix("x").assign(**roles, propensity=chances[np.arange(rows), actions])
    )
    if not is_stochastic:
        return table, float(mean(target).mean())
    policy = np.exp(2 * contexts @ (taste + liking))
    policy /= policy.sum(1, keepdims=True)
    value = sum(policy[:, action] @ mean(np.full(rows, action)) for action in range(count)) / rows
    return table.drop(columns="target").join(pd.DataFrame(policy).add_prefix("q")), float(value)


def opecast_assess(path: str, count: int) -> dict:
    from opecast.cli import main

    out = Path(path).with_suffix("")
    roles = "--context x* --action action --reward reward --propensity propensity"
    roles += (
        " --target target" if "target" in pyarrow.parquet.read_schema(path).names else " --target-probs q"
    )
    main(["assess", path, *roles.split(), "--out", str(out)])
    return {"value": json.loads((out / "summary.json").read_text())["best"]["value"]}


def obp_linear_assess(path: str, count: int) -> dict:
    from sklearn.linear_model import LogisticRegression

    return obp_assess(path, count, LogisticRegression())


def obp_assess(path: str, count: int, classifier=None) -> dict:
    from obp.ope import DoublyRobust, RegressionModel
    from sklearn.ensemble import HistGradientBoostingClassifier

    table = pd.read_parquet(path)
    logged = {"action": table["action"].to_numpy(), "reward": table["reward"].to_numpy()}
    model = RegressionModel(classifier or HistGradientBoostingClassifier(random_state=0), n_actions=count)
    policy = np.eye(count)[table["target"]] if "target" in table else table.filter(like="q").to_numpy()
    interval = DoublyRobust().estimate_interval(
        **logged,
        pscore=table["propensity"].to_numpy(),
        action_dist=policy[..., None],
        estimated_rewards_by_reg_model=model.fit_predict(
            table.filter(like="x").to_numpy(), **logged, n_folds=3
        ),
        n_bootstrap_samples=1000,
    )
    return {"value": interval["mean"]}


def doubleml_assess(path: str, count: int) -> dict:
    """Each action's average potential outcome, without the models that a policy's value does not need."""
    from doubleml import DoubleMLAPO, DoubleMLData
    from lightgbm import LGBMClassifier

    table = pd.read_parquet(path)
    data = DoubleMLData(table, "reward", "action", list(table.filter(like="x")))
    trees = LGBMClassifier(n_estimators=500, num_leaves=8, learning_rate=0.05, verbose=-1)
    known = {"ml_m": table[["propensity"]].to_numpy(), "ml_g_d_lvl0": np.full((len(table), 1), 0.5)}
    scores = np.zeros(len(table))
    for action in range(count):
        model = DoubleMLAPO(data, trees, trees, action).fit(external_predictions={"action": known})
        scores += (table["target"] == action) * model.psi_elements["psi_b"].ravel()
    return {"value": scores.mean()}


def build_estimator_inputs(rows: int, count: int) -> dict:
    rng = np.random.default_rng(0)
    dist = rng.random((rows, count, 1))
    dist /= dist.sum(1, keepdims=True)
    return {
        "reward": rng.integers(2, size=rows),
        "action": rng.integers(count, size=rows),
        "pscore": np.full(rows, 1 / count),
        "action_dist": dist,
        "estimated_rewards_by_reg_model": rng.random((rows, count, 1)),
    }


def opecast_estimators(rows: str, count: int) -> dict:
    import torch

    from opecast.functional import estimators as e

    inputs = build_estimator_inputs(int(rows), count)
    start = time.perf_counter()
    rewards, actions, propensities, dist, model = map(torch.from_numpy, inputs.values())
    weights, predicted, direct = e.discrete_inputs(actions, propensities, dist[..., 0], model[..., 0])
    logged = rewards.double(), weights
    modelled = *logged, predicted, direct
    estimates = [e.dr(*modelled), e.dm(direct), e.ipw(*logged), e.snipw(*logged), e.sndr(*modelled)]
    estimates += [
        e.switch_dr(*modelled, 1.5),
        e.dros(*modelled, 10.0),
        e.replay(*logged, torch.rand(len(weights))),
    ]
    intervals = [(float(estimate.value), float(estimate.standard_error)) for estimate in estimates]
    return {"seconds": time.perf_counter() - start, "value": intervals[0][0]}


def obp_estimators(rows: str, count: int) -> dict:
    from obp import ope

    inputs = build_estimator_inputs(int(rows), count)
    start = time.perf_counter()
    estimators = [
        ope.DoublyRobust(),
        ope.DirectMethod(),
        ope.InverseProbabilityWeighting(),
        ope.ReplayMethod(),
    ]
    estimators += [ope.SelfNormalizedInverseProbabilityWeighting(), ope.SelfNormalizedDoublyRobust()]
    estimators += [ope.SwitchDoublyRobust(tau=1.5), ope.DoublyRobustWithShrinkage(lambda_=10.0)]
    intervals = [estimator.estimate_interval(**inputs, n_bootstrap_samples=100) for estimator in estimators]
    return {"seconds": time.perf_counter() - start, "value": intervals[0]["mean"]}


def measure_job(job: str, source: object, count: int) -> dict:
    start = time.perf_counter()
    line = [
        sys.executable,
        "-W",
        "ignore",
        "-m",
        "benchmarks.assess_speed",
        "--job",
        job,
        str(source),
        str(count),
    ]
    printed = subprocess.run(line, check=True, stdout=subprocess.PIPE, text=True).stdout
    return {"seconds": time.perf_counter() - start} | json.loads(printed.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["estimators", "assess"])
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--actions", type=int, nargs="+", default=[10, 80])
    parser.add_argument("--tools", nargs="+", default=["opecast", "obp"])
    parser.add_argument("--stochastic", action="store_true", help="a softmax target, for opecast and obp")
    parser.add_argument("--job", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job:
        print(
            json.dumps({**globals()[args.job[0]](args.job[1], int(args.job[2])), "GB": read_peak_gigabytes()})
        )
        return
    if "estimators" in args.parts:
        for tool in args.tools:
            print(
                "8 estimators",
                tool,
                measure_job(f"{tool}_estimators", max(args.rows), max(args.actions)),
                flush=True,
            )
    if "assess" not in args.parts:
        return
    seconds = {tool: [] for tool in args.tools}
    for rows in args.rows:
        for count in args.actions:
            with tempfile.TemporaryDirectory() as directory:
                table, truth = simulate_log(rows, count, args.stochastic)
                table.to_parquet(path := Path(directory, "log.parquet"))
                for tool in args.tools:
                    result = measure_job(f"{tool}_assess", path, count)
                    seconds[tool].append(result["seconds"])
                    figures = f"{result['seconds']:.1f} s, {result['GB']:.2f} GB, error {result['value'] - truth:+.4f}"
                    print(f"{rows:,} rows, {count} actions, {tool}: {figures}", flush=True)
    print(
        "Geometric mean, seconds:",
        {tool: round(statistics.geometric_mean(each), 1) for tool, each in seconds.items()},
    )


if __name__ == "__main__":
    main()
