"""What the stages of a ranking run share, and the training of the ranker."""

import math
from functools import partial
from typing import Any

from opecast.data.ranking.batches import Estimates
from opecast.data.ranking.crowd import DEPLOYED, Crowd
from opecast.data.ranking.policy_tables import UserWorkers, create_pseudonyms
from opecast.data.ranking.task import RankingTask
from opecast.datamodules.policy_pairs import PolicyPairDataModule
from opecast.datamodules.trajectories import TrajectoryDataModule
from opecast.estimation.ranking.aggregation import KINDS
from opecast.lightning_modules.ranker import PolicyRanker
from opecast.lightning_modules.worker import Worker
from opecast.runs.run import Run
from opecast.utilities.fingerprint import derive_seed

RANKER_STEPS = 600


def scale_steps(step_count: float, effort: float) -> int:
    return max(10, round(step_count * effort))


def count_dynamics_steps(task: RankingTask, effort: float) -> int:
    return scale_steps(min(max(12 * math.sqrt(len(task.log)), 400), 7000), effort)


def create_step_data(task: RankingTask, stage: str, **settings: Any) -> TrajectoryDataModule:
    return TrajectoryDataModule(task, seed=derive_seed(task.seed, stage), **settings)


def create_pair_data(task: RankingTask, **settings: Any) -> PolicyPairDataModule:
    return PolicyPairDataModule(task, seed=derive_seed(task.seed, "ranker"), **settings)


def predict_estimates(run: Run, worker: Worker, data: TrajectoryDataModule) -> Estimates:
    stage = f"{worker.kind}-estimates"
    return Estimates(**run.load_or_compute(stage, lambda: run.predict(worker, data)[0]._asdict()))


def train_ranker(
    run: Run, pairs: PolicyPairDataModule, model_workers: set[str], effort: float
) -> PolicyRanker:
    # The rollout features already explain the labels of `model_workers`. In proportion to their weight, what the
    # network memorises of the pool's actions is noise on a new policy, so its output is penalised.
    crowd = pairs.crowd
    model_share = crowd.weights[[name in model_workers for name in crowd.workers]].sum() / crowd.weights.sum()
    penalty = 0.0 if DEPLOYED in crowd.workers else round(float(model_share) ** 4, 2)
    # A voter may be a person, and checkpoints and logged slopes go to W&B.
    pseudonyms = create_pseudonyms(crowd.voters)
    spec = pairs.spec | {"workers": [pseudonyms.get(name, name) for name in crowd.workers]}
    build_ranker = partial(PolicyRanker, spec, restraint=penalty)
    return run.fit("ranker", build_ranker, pairs, scale_steps(RANKER_STEPS, effort), validate=False)


def add_user_workers(crowd: Crowd, user: UserWorkers, task: RankingTask) -> tuple[Crowd, dict[str, str]]:
    """Return the crowd with the user's workers, and the reason for each of them that was dropped."""
    complete, dropped = {}, {}
    for worker, values in user.estimates.items():
        name = f"user/{worker}" if worker in (*crowd.workers, *KINDS, DEPLOYED) else worker
        if missing := [policy for policy in task.names if math.isnan(values.get(policy, 0))]:
            dropped[name] = f"it diverged, or has no finite estimate for {missing[0]}"
        else:
            complete[name] = values
    return crowd.add_user_workers(user._replace(estimates=complete), task), dropped
