"""A dynamics model's error when it follows its own predictions, on the held-out runs of logged steps."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from opecast.data.ranking.history import History
from opecast.data.ranking.task import HELD_OUT_PERIOD, RankingTask

MIN_RUN_COUNT = 4


@torch.no_grad()
def measure_multi_step_error(
    task: RankingTask, history: History, predict_observations: Callable[[Tensor, Tensor], Tensor]
) -> float:
    """Replay each run's logged actions in the model, whose function maps states and actions to next observations.

    Return the mean absolute error over that of predicting the mean change since the run's start, so 1 is no skill.
    It is NaN if there are too few runs.
    """
    starts = torch.arange(0, max(len(task.log) - HELD_OUT_PERIOD, 0), HELD_OUT_PERIOD)
    starts = starts[task.find_held_out_rows(starts)]
    if len(starts) < MIN_RUN_COUNT:
        return math.nan
    states, origins = task.build_steps(history, starts).observations, task.steps.observations[starts]
    is_first, is_running = (
        torch.from_numpy(task.log.episode_starts),
        torch.ones(len(starts), dtype=torch.bool),
    )
    errors, baselines = torch.zeros(2, origins.shape[1])
    for offset in range(HELD_OUT_PERIOD):
        steps = task.steps.take(starts + offset)
        is_running &= steps.has_next & ~steps.terminals & ~(is_first[starts + offset] & (offset > 0))
        predicted = predict_observations(states, steps.actions)
        changes = (steps.next_observations - origins)[is_running]
        errors += (predicted - steps.next_observations)[is_running].abs().sum(0)
        baselines += (changes - changes.mean(0)).abs().sum(0)
        states = history.advance_states(states, steps.actions, predicted)
    # A coordinate that hardly ever changes must not dominate.
    return float((errors / baselines)[baselines > 0].clamp_max(2).mean())
