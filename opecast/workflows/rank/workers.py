"""The workers of a ranking run. Each stage is skipped if the run directory already holds its result."""

from functools import partial
from typing import Any

import torch

from opecast.data.ranking.batches import Estimates
from opecast.data.ranking.history import History
from opecast.data.ranking.task import RankingTask
from opecast.estimation.ranking.kernel_model import estimate_by_kernel_model
from opecast.estimation.ranking.markov import MarkovTest, select_history
from opecast.estimation.ranking.model_free import (
    estimate_by_importance,
    estimate_by_least_squares,
    estimate_by_table,
)
from opecast.estimation.ranking.multi_step import measure_multi_step_error
from opecast.estimation.ranking.sample import StepSample
from opecast.estimation.ranking.worker_result import WorkerResult, convert_model_estimates
from opecast.lightning_modules.model_based import ModelBased
from opecast.runs.run import Run
from opecast.utilities.hardware import limit_threads
from opecast.workflows.rank import stages

DYNAMICS_STAGE = "dynamics"
SMALL_NETWORK, SMALL_NETWORK_EFFORT = {"width": 32, "depth": 3, "ensemble": 2, "batch_parts": 4}, 0.5
ROLLOUT_COUNT = 30  # for each sub-ensemble and policy, over 1,000 steps at an effort of 1


def run_markov_test(run: Run, task: RankingTask) -> MarkovTest:
    def compute_fields() -> list:
        with limit_threads(1):
            history, *findings = select_history(task)
        return [list(history), *findings]

    history, *findings = run.load_or_compute("markov", compute_fields)
    return MarkovTest(History(*history), *findings)


def train_dynamics(run: Run, task: RankingTask, markov: MarkovTest, effort: float) -> ModelBased:
    """A smooth system gets a small network, since the kernel model already fits it."""
    data = stages.create_step_data(
        task, "model", policy_actions=False, favour_rare=True, history=markov.history, hold_out=True
    )
    sizes: dict[str, Any] = SMALL_NETWORK if markov.is_smooth else {}
    effort *= SMALL_NETWORK_EFFORT if markov.is_smooth else 1
    rollouts = max(2, round(ROLLOUT_COUNT * effort))
    build_model = partial(
        ModelBased, data.spec, seeds=2, teams=1, rollouts=rollouts, resample_noise=True, bounded=True, **sizes
    )
    return run.fit(
        DYNAMICS_STAGE, build_model, data, stages.count_dynamics_steps(task, effort), validate=False
    )


def get_effort(model: ModelBased) -> float:
    """Return the effort at which `model` was trained, from its number of rollouts."""
    is_small = model.width == SMALL_NETWORK["width"]
    return model.hparams["rollouts"] / ROLLOUT_COUNT / (SMALL_NETWORK_EFFORT if is_small else 1)


def estimate_by_dynamics(run: Run, task: RankingTask, model: ModelBased) -> Estimates:
    history = model.spec.get("history", History())
    data = stages.create_step_data(task, "model", policy_actions=False, history=history, hold_out=True)
    return stages.predict_estimates(run, model, data)


def convert_dynamics_estimates(
    task: RankingTask, model: ModelBased, estimates: Estimates
) -> dict[str, WorkerResult]:
    history = History(*model.spec.get("history", ()))
    with limit_threads(1):
        error = measure_multi_step_error(task, history, model.predict_observations)
    return convert_model_estimates(estimates, error)


def estimate_in_closed_form(
    run: Run, task: RankingTask, history: History, effort: float
) -> dict[str, WorkerResult]:
    @torch.no_grad()
    @limit_threads(1)  # with one thread, no sum depends on the number of cores
    def compute_fields() -> dict[str, list]:
        sample = StepSample.draw(task, history)
        results = {
            "kernel": estimate_by_kernel_model(sample, effort),
            "lstd": estimate_by_least_squares(sample),
            "table": estimate_by_table(task, history),
            "iw": estimate_by_importance(task),
        }
        return {kind: list(result) for kind, result in results.items() if result is not None}

    stored = run.load_or_compute("closed-form-estimates", compute_fields)
    return {kind: WorkerResult(*fields) for kind, fields in stored.items()}
