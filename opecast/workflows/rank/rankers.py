"""Rankings that a ranker decides alone: one that the user trained, or one from release 0.1.0.

That release trained five kinds of neural worker and then a ranker on their votes. Its run directories resume, and its
saved rankers score, as they did.
"""

import math
import os
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from opecast.data.ranking.batches import Estimates
from opecast.data.ranking.crowd import DEPLOYED, Crowd
from opecast.data.ranking.task import RankingTask
from opecast.estimation.ranking import checks
from opecast.estimation.ranking.consensus import build_columns, find_representatives
from opecast.estimation.ranking.results import RankingOutputs
from opecast.estimation.ranking.summary import DRAW_COUNT
from opecast.estimation.results import Check, Verdict
from opecast.functional.rank_uncertainty import draw_returns, draw_win_counts
from opecast.lightning_modules.doubly_robust import DoublyRobust
from opecast.lightning_modules.dual_dice import DualDice
from opecast.lightning_modules.model_based import ModelBased
from opecast.runs.run import Run
from opecast.workflows.rank import stages
from opecast.workflows.rank.request import RankingRequest

DERIVED_POLICY_COUNT, ROLLOUT_COUNT = 12, 30
# The dynamics model's diagnostics that the ranker reads. The first has the shortcut to the logit.
ROLLOUT_FEATURE_KEYS = ("return", "trusting_return", "written_off")
# In standard deviations of the candidates' returns, at out-of-distribution rates of 1 and 0.
OOD_BIAS_ALLOWANCE, MIN_BIAS_ALLOWANCE = 0.5, 0.05
ACTIONS_ALONE = (
    "The saved ranker reads actions alone and has no dynamics model, so nothing checks its order on these "
    "policies. It is least accurate on policies unlike those it was trained on."
)
EARLIER_METHOD = (
    "This ranking uses the workers and ranker of release 0.1.0, which give no values and can be confidently wrong. "
    "Run `rank` in a new directory for today's method."
)


def is_earlier_run(out: str | os.PathLike | None) -> bool:
    return out is not None and Path(out, "checkpoints", "model").is_dir()


def rank_by_ranker(run: Run, task: RankingTask, request: RankingRequest) -> RankingOutputs:
    saved, estimates = request.saved, None
    dropped: dict[str, str] = {}
    ranker = saved.ranker if saved else None
    if saved and ranker and saved.model is None:
        pairs = stages.create_pair_data(task, states=saved.state_count, clusters=ranker.spec["clusters"])
        crowd, slopes = pairs.crowd, {}
    else:
        estimates = _run_neural_workers(run, task, request)
        crowd = Crowd.from_estimates(estimates, task.objective.truncate_for_bootstrap().mass)
        crowd, dropped = stages.add_user_workers(crowd, request.user_workers, task)
        dropped |= {
            name: "it diverged" for row, name in enumerate(estimates.workers) if estimates.diverged[row]
        }
        features = torch.stack([estimates.diagnostics[key] for key in ROLLOUT_FEATURE_KEYS], dim=-1)
        pairs = stages.create_pair_data(task, estimates=crowd, deployed=request.deployed, outlooks=features)
        model_workers = {estimates.workers[row] for row in estimates.get_rows("model")}
        ranker = ranker or stages.train_ranker(run, pairs, model_workers, request.effort)
        crowd, slopes = pairs.crowd, dict(zip(pairs.crowd.workers, ranker.slopes().values(), strict=False))
    assert ranker is not None
    ranker.scoring = request.scoring
    comparisons = run.predict(ranker, pairs)[0]
    if estimates is None:
        draws = draw_win_counts(comparisons.wins, DRAW_COUNT, task.create_generator("draws"))
        check = Check("coverage", False, ACTIONS_ALONE)
    else:
        draws, check = _draw_outcomes(task, crowd, slopes, estimates), Check("method", False, EARLIER_METHOD)
    return RankingOutputs(
        comparisons,
        draws,
        find_representatives(task, estimates),
        crowd,
        slopes,
        dropped,
        build_columns(task, estimates),
        [(check, Verdict.UNCERTAIN), *checks.check_log(task)],
        [],
    )


def _run_neural_workers(run: Run, task: RankingTask, request: RankingRequest) -> Estimates:
    effort, data = request.effort, partial(stages.create_step_data, task, "model", policy_actions=False)
    if request.saved and request.saved.model:
        return stages.predict_estimates(run, request.saved.model, data())
    training_data = data(favour_rare=True)
    build_model = partial(ModelBased, training_data.spec, rollouts=2 * max(3, round(ROLLOUT_COUNT * effort)))
    model = run.fit(
        "model", build_model, training_data, stages.count_dynamics_steps(task, effort), validate=False
    )
    parts, mass = [stages.predict_estimates(run, model, data())], task.objective.truncate_for_bootstrap().mass
    steps = stages.scale_steps(500 + 15 * mass if mass > 0.99 * task.objective.mass else 800, effort)
    for worker_class in (DoublyRobust, DualDice):
        backups = stages.create_step_data(task, worker_class.kind)
        worker = run.fit(
            worker_class.kind, partial(worker_class, backups.spec), backups, steps, validate=False
        )
        parts.append(stages.predict_estimates(run, worker, backups))
    return Estimates.join(*parts)


def _draw_outcomes(task: RankingTask, crowd: Crowd, slopes: dict[str, float], estimates: Estimates) -> Tensor:
    """Each draw picks a worker by its weight, and adds its sampling error and an allowance for bias."""
    count = len(task.names)
    values, errors = crowd.values[:, :count], crowd.errors[:, :count].clone()
    allowances = (
        MIN_BIAS_ALLOWANCE**2 + OOD_BIAS_ALLOWANCE**2 * estimates.diagnostics["strayed"][:count]
    ).sqrt()
    biases = allowances * values.std(1, correction=0, keepdim=True)
    # Drawing among the seeds reproduces their spread, so it is left out of each one's error.
    built_in = estimates.errors[~estimates.diverged, :count]
    errors[: len(built_in)] = built_in.hypot(biases[: len(built_in)])
    signs = torch.tensor([math.copysign(1, slopes.get(worker, 1)) for worker in crowd.workers])
    is_usable = values.isfinite().all(1) & torch.tensor([name != DEPLOYED for name in crowd.workers])
    if not (weights := crowd.weights[:, :count].mean(1) * is_usable).any():
        return torch.zeros(1, count)
    return draw_returns(signs[:, None] * values, errors, weights, DRAW_COUNT, task.create_generator("draws"))
