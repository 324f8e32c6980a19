"""The experiments of the DataCOPE paper, on simulated logs, beside the figures that it prints.

    python -m benchmarks.datacope_paper tables|released|noise|collection|sensitivity [--seeds 8] [--out DIR]

tables: Tables 1 and 5 and Figure 2. released: Diabetes as in the authors' code.
noise: appendix B. collection: appendix C. sensitivity: appendix D.5.
As in the paper, the behaviour policy is fitted and the reward model is the ensemble. Boston needs OPECAST_DATA.
"""

import argparse
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from opecast.data.bandit.folds import FOLD_COUNT
from opecast.data.bandit.tables import read_bandit_log
from opecast.data.supervised import SimulatedLog, supervised_to_bandit
from opecast.estimation.bandit.classical import compute_classical_estimates
from opecast.estimation.bandit.screening import Screening
from opecast.estimation.bandit.weights import EvidenceBuilder
from opecast.functional.uncertainty import Decomposition, decompose_variance, predict_hardness
from opecast.report.page import create_figure
from opecast.runs.options import RunOptions
from opecast.runs.run import Run
from opecast.workflows.assess.models import Models, fit_models
from opecast.workflows.settings import ModelSettings

ESTIMATORS = ["dm", "dr", "replay", "snipw", "shrunk_ipw", "sndr"]
PAPER = {
    "breast_cancer": [0.708, 0.899, 0.936, 0.936, 0.936, 0.901],
    "diabetes": [0.743, 0.743, 0.745, 0.745, 0.744, 0.744],
    "wine": [0.801, 0.873, 0.915, 0.918, 0.829, 0.895],
    "digits": [0.912, 0.907, 0.963, 0.996, 0.899, 0.957],
    "boston": [0.805, 0.787, 0.786, 0.779, 0.776, 0.787],
}
ABLATIONS = {
    "DataCOPE": ["epistemic", "aleatoric"],
    "without aleatoric": ["epistemic"],
    "without epistemic": ["aleatoric"],
    "without decomposition": ["total"],
}
BIAS_FEATURES = {"breast_cancer": "worst concave points", "diabetes": "s5"}


def simulate_log(name: str, seed: int, **settings) -> SimulatedLog:
    if name == "boston":
        path = Path(os.environ["OPECAST_DATA"], "supervised", "BostonHousing.csv")
        return supervised_to_bandit(path, "medv", seed=seed, **settings)
    return supervised_to_bandit(name, seed=seed, **settings)


@torch.no_grad()
def predict_training_rows(models: Models) -> Decomposition:
    """Each row's decomposition by the members of the other folds, which trained on it."""
    data, ensemble = models.data, models.ensemble
    slots = data.encode_slot_actions(data.log.targets)
    inputs = slots[..., None] if data.log.labels is None else data.encoding.build_action_table()[slots]
    means, variances = ensemble(torch.from_numpy(data.contexts), torch.from_numpy(inputs))
    parts = torch.empty(3, *slots.shape, dtype=torch.float64)
    for fold in range(FOLD_COUNT):
        others, rows = (
            torch.arange(ensemble.members) * FOLD_COUNT // ensemble.members != fold,
            data.folds.get_rows(fold),
        )
        parts[:, rows] = torch.stack(decompose_variance(means[others][:, rows], variances[others][:, rows]))
    return Decomposition(*parts)


def compute_residuals(simulated: SimulatedLog, seed: int, **settings) -> dict[str, pd.DataFrame]:
    """Per-row uncertainty and each estimator's squared gap to the true reward, for both kinds of row."""
    log = read_bandit_log(simulated.frame, simulated.columns(with_propensity=False))
    with Run("paper", RunOptions(seed=seed), {}, {}) as run:
        models = fit_models(run, Screening(log), ModelSettings(**settings))
    evidence = EvidenceBuilder(log, models).build_target_evidence(log.targets["target"], slice(1, 2))[0]
    tables = {}
    for kind, (mean, epistemic, aleatoric) in {
        "training": predict_training_rows(models),
        "held-out": models.uncertainty,
    }.items():
        estimates = compute_classical_estimates(
            evidence._replace(predicted=mean[:, 0], direct=mean[:, 1]), seed
        )
        gaps = {name: (estimates[name][0].terms.numpy() - simulated.true_rewards) ** 2 for name in ESTIMATORS}
        parts = {"epistemic": epistemic, "aleatoric": aleatoric, "total": epistemic + aleatoric}
        parts["forecast"] = predict_hardness(models.hardness, epistemic, aleatoric)
        tables[kind] = pd.DataFrame(gaps | {name: part[:, 1].numpy() for name, part in parts.items()})
    # The authors test on a fifth of the rows. A fit to fewer rows correlates more, by chance alone.
    fifths = np.argsort(models.data.folds.order) * FOLD_COUNT // len(log)
    return tables | {"held-out fifths": tables["held-out"].assign(part=fifths)}


def compute_correlations(table: pd.DataFrame, features: list[str]) -> pd.Series:
    """Pearson's r between each estimator's residual and its linear fit on `features` (Eq. 9)."""
    if "part" in table:
        return table.groupby("part").apply(compute_correlations, features).mean()
    design = np.column_stack([np.ones(len(table)), table[features] / table[features].std()])
    fitted = design @ np.linalg.lstsq(design, table[ESTIMATORS])[0]
    return table[ESTIMATORS].corrwith(pd.DataFrame(fitted, table.index, ESTIMATORS))


def run_tables(seeds: range, output_directory: Path) -> pd.DataFrame:
    lines = {}
    with create_figure(12, 4.6) as figure:
        for name, column in zip(PAPER, figure.subplots(2, len(PAPER)).T, strict=True):
            runs = [compute_residuals(simulate_log(name, seed), seed) for seed in seeds]
            lines[name, "the paper", "DataCOPE"] = pd.Series(PAPER[name], ESTIMATORS)
            for kind in runs[0]:
                for ablation, features in ABLATIONS.items():
                    lines[name, kind, ablation] = pd.DataFrame(
                        compute_correlations(run[kind], features) for run in runs
                    ).mean()
            rows = runs[0]["held-out"]
            for axes, part in zip(column, ("epistemic", "aleatoric"), strict=True):
                axes.scatter(rows[part], rows[ESTIMATORS].mean(axis=1), s=5, alpha=0.5)
                axes.set(title=name, xlabel=part, ylabel="mean residual")
        figure.savefig(output_directory / "figure2.png", dpi=80)
    table = pd.DataFrame(lines).T
    return table.assign(mean=table.mean(axis=1))


def run_released(seeds: range, output_directory: Path) -> pd.DataFrame:
    """Diabetes as the authors' released code sets it up: a greedy logger, clean labels and minus the squared error."""
    runs = []
    for seed in seeds:
        plain = simulate_log("diabetes", seed, noise=0.0, target_noise=0.0, greedy=True)
        frame = plain.frame.assign(reward=plain.frame["reward"] - 1)
        runs.append(compute_residuals(replace(plain, frame=frame, true_rewards=plain.true_rewards - 1), seed))
    lines = {"the paper": pd.Series(PAPER["diabetes"], ESTIMATORS)}
    for kind in runs[0]:
        lines[kind] = pd.DataFrame(
            compute_correlations(run[kind], ABLATIONS["DataCOPE"]) for run in runs
        ).mean()
    table = pd.DataFrame(lines).T
    return table.assign(mean=table.mean(axis=1))


def run_noise(seeds: range, output_directory: Path) -> pd.DataFrame:
    lines = {}
    for name in BIAS_FEATURES:
        for level in (0.1, 0.3, 0.5, 0.7, 0.9, 1.1):
            runs = pd.concat(
                compute_residuals(simulate_log(name, seed, noise=level), seed)["held-out"] for seed in seeds
            )
            lines[name, level] = runs[["forecast", *ESTIMATORS]].mean()
    return pd.DataFrame(lines).T


def run_collection(seeds: range, output_directory: Path) -> pd.DataFrame:
    """The logger learns from 40% of the rows, and then from more: the most uncertain ones, or random ones."""
    lines = []
    for name, feature in BIAS_FEATURES.items():
        for seed in seeds:
            simulated = simulate_log(name, seed, bias_feature=feature)
            first = compute_residuals(simulated, seed)["held-out"]
            unseen = first[simulated.frame[feature] > simulated.frame[feature].quantile(0.4)]
            orders = {
                "guided": unseen["epistemic"].sort_values(ascending=False).index,
                "uniform": np.random.default_rng(seed).permutation(unseen.index),
            }
            runs = {(0, "neither"): first}
            for added in (10, 30, 90):
                for strategy, order in orders.items():
                    grown = simulate_log(
                        name, seed, bias_feature=feature, also_seen=np.asarray(order[:added])
                    )
                    runs[added, strategy] = compute_residuals(grown, seed)["held-out"]
            for key, rows in runs.items():
                lines.append(
                    (name, *key, rows["dm"].mean(), rows[ESTIMATORS].mean().mean(), rows["epistemic"].mean())
                )
    table = pd.DataFrame(
        lines, columns=["data", "added", "strategy", "dm residual", "mean residual", "epistemic"]
    )
    return table.groupby(["data", "added", "strategy"]).agg(["mean", "sem"])


def run_sensitivity(seeds: range, output_directory: Path) -> pd.DataFrame:
    lines = {}
    for members in (10, 100):
        for components in (3, 5, 10):
            runs = [
                compute_residuals(
                    simulate_log("diabetes", seed), seed, members=members, components=components
                )
                for seed in seeds
            ]
            lines[members, components] = pd.DataFrame(
                {kind: compute_correlations(rows, ABLATIONS["DataCOPE"]).mean() for kind, rows in run.items()}
                for run in runs
            ).mean()
    return (
        pd.DataFrame(lines).T.rename_axis(["members", "Gaussians"]).assign(paper=np.mean(PAPER["diabetes"]))
    )


def main() -> None:
    experiments = {
        experiment.__name__.removeprefix("run_"): experiment
        for experiment in (run_tables, run_released, run_noise, run_collection, run_sensitivity)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", choices=experiments)
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--out", type=Path, default=Path("runs/datacope-paper"))
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    table = experiments[args.experiment](range(args.seeds), args.out)
    table.to_csv(args.out / f"{args.experiment}.csv")
    print(table.round(3).to_string())


if __name__ == "__main__":
    main()
