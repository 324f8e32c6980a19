"""One task's stored worker outputs, and the quality of each worker and each way to combine them."""

import math
from pathlib import Path
from typing import NamedTuple

import torch
from scipy.optimize import nnls
from torch import Tensor

import opecast
from benchmarks.ranking.families import load_task
from benchmarks.ranking.transformer import WorkerTransformer
from opecast.data.ranking.batches import Estimates
from opecast.data.ranking.task import RankingTask
from opecast.estimation.ranking.aggregation import Evidence, prepare_inputs
from opecast.estimation.ranking.checks import check_convergence
from opecast.estimation.ranking.consensus import build_evidence, build_outputs, describe_task
from opecast.estimation.ranking.logger import clone_logger
from opecast.estimation.ranking.summary import summarise_ranking
from opecast.functional.ranking import compute_average_ranks
from opecast.functional.returns import Objective
from opecast.metrics.ranking import compute_ranking_quality
from opecast.runs.options import RunOptions
from opecast.runs.run import Run
from opecast.workflows.rank import workers


class Measurement(NamedTuple):
    task: RankingTask
    evidence: Evidence
    estimates: Estimates
    truth: Tensor


def run_workers(family: str, index: int, out: Path) -> Measurement:
    """Run the workers as `rank` does. A repeat reads their outputs from the run directory."""
    source = load_task(family, index, out / "tasks")
    log = opecast.read_trajectories(source.log)
    policies = log.load_policies(source.policies)
    task = RankingTask(log, policies, Objective(1.0, source.horizon), logger=clone_logger(log, 0))
    with Run("benchmark", RunOptions(out / "runs" / f"{family}-{index}"), {}, {}) as run:
        markov = workers.run_markov_test(run, task)
        model = workers.train_dynamics(run, task, markov, 1.0)
        estimates = workers.estimate_by_dynamics(run, task, model)
        results = workers.convert_dynamics_estimates(task, model, estimates)
        results |= workers.estimate_in_closed_form(run, task, markov.history, 1.0)
    return Measurement(
        task, build_evidence(task, results)[0], estimates, task.align_to_pool(source.returns)[:-1]
    )


def combine_by_opera(evidence: Evidence) -> Tensor:
    """OPERA (Nie et al. 2024): for each policy, the weights that minimise the estimated mean squared error.

    The paper estimates that error by bootstrapping each worker. Here it is each worker's sampling variance, plus the
    products of the workers' deviations from their median, and the weights are kept non-negative.
    """
    values = torch.stack([result.values[:-1] for result in evidence.results.values()])
    errors = torch.stack([result.deviations[:, :-1].norm(dim=0) for result in evidence.results.values()])
    combined = []
    for column, error in zip(values.T, errors.T, strict=True):
        design = torch.cat([error.diag(), (column - column.quantile(0.5))[None]]) / (error.median() + 1e-12)
        design = torch.cat([design, torch.ones_like(design[:1])])
        weights = torch.from_numpy(nnls(design, torch.eye(len(design))[-1])[0])
        combined.append(weights @ column / weights.sum())
    return torch.stack(combined)


def list_method_rows(measurement: Measurement, transformer: WorkerTransformer | None) -> list[dict]:
    task, evidence, estimates, truth = measurement
    outputs = build_outputs(task, evidence, estimates)
    outputs.findings.append(check_convergence(estimates))
    summary = summarise_ranking(describe_task(task, True), outputs)
    values, lows, highs = torch.tensor([(each.value, *each.interval) for each in outputs.values]).T
    scores = {kind: result.values[:-1] for kind, result in evidence.results.items()}
    scores = {
        "rank": outputs.comparisons.scores,
        **scores,
        "mean rank": compute_average_ranks(torch.stack(list(scores.values()))).mean(0),
        "OPERA": combine_by_opera(evidence),
    }
    if transformer:
        scores["transformer"] = transformer.score_policies(prepare_inputs(evidence))
    rows = [
        {
            "method": name,
            **{key: float(value.nan_to_num()) for key, value in compute_ranking_quality(row, truth).items()},
        }
        for name, row in scores.items()
    ]
    best = max((row for row in rows if row["method"] in evidence.results), key=lambda row: row["spearman"])
    rows[0] |= {
        "verdict": str(summary.verdict),
        "probability": summary.probability_of_order,
        "coverage": float(((lows <= truth) & (truth <= highs)).double().mean()),
        "width": float((highs - lows).median() / (truth.max() - truth.min())),
        "error": float((values - truth).abs().median() / (truth.max() - truth.min())),
        "shortlist holds": any(
            math.isclose(truth[task.names.index(name)], truth.max()) for name in summary.shortlist
        ),
        "shortlist share": len(summary.shortlist) / len(truth),
    }
    return [*rows, best | {"method": "best worker in hindsight"}]
