"""The test of whether observations are Markov states, which selects the history that the workers read."""

from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from opecast.data.ranking.history import History
from opecast.data.ranking.task import RankingTask
from opecast.estimation.ranking.regression import COSINE_COUNT, EXCLUDED, CrossValidatedRidge, RandomFeatures
from opecast.estimation.ranking.sample import MAX_TEST_ROW_COUNT, StepSample

ACTION_LAGS, CHANGE_LAGS, MAX_BLOCK_SIZE = (0, 1, 2, 4, 8), (0, 1, 2, 4), 48
# The gain in log error, summed over the outputs, that each block of history and each lag in it must bring.
BLOCK_COST, LAG_COST = 0.02, 0.005
# An error below this fraction of an output's variance is negligible.
ERROR_FLOOR = 1e-3
# A gain counts as far as it exceeds this multiple of the gain from more features of the present.
CONTROL_FACTOR, MIN_CONTROL_GAIN = 4.0, 0.01


class MarkovTest(NamedTuple):
    history: History
    error_ratio: (
        float  # for the output that gains most: its held-out squared error with the history over without
    )
    is_smooth: bool  # whether the random features suffice, so that what they leave unexplained is noise


def select_history(task: RankingTask) -> MarkovTest:
    """Return the shortest history that predicts a step better than the observation and action alone.

    The past also helps a regression that is merely too coarse for a Markov system. So each output's gain from the
    past is compared with a control: its gain from further random features of the present.
    """
    log, sample = task.log, StepSample.draw(task, History(), MAX_TEST_ROW_COUNT)
    action_lags, change_lags = (
        [lags for lags in choices if lags <= 1 or lags * size <= MAX_BLOCK_SIZE]
        for choices, size in ((ACTION_LAGS, log.action_size), (CHANGE_LAGS, log.observation_size))
    )
    clocks = (0, int(log.episode_lengths.max()))
    candidates = [History(*sizes) for sizes in product(action_lags, change_lags, clocks)]
    past = task.build_steps(candidates[-1], sample.rows).observations[:, log.observation_size :]
    generator = task.create_generator("history")
    base, extra = (RandomFeatures.sample(sample.inputs, generator) for _ in range(2))
    control = extra(sample.inputs)[:, -2 * COSINE_COUNT : -COSINE_COUNT]
    regressors = torch.cat([past, control], 1)
    regressors = ((regressors - regressors.mean(0)) / regressors.std(0, correction=0)).nan_to_num(0, 0, 0)
    # What the present explains is removed from both sides (Frisch and Waugh 1933).
    ridge = CrossValidatedRidge(base(sample.inputs), sample.folds, base.list_penalties()[[7]])
    residuals = ridge.fit(torch.cat([regressors, sample.outcomes], 1)).residuals
    regressors, outcomes = residuals.tensor_split([regressors.shape[1]], 1)
    outcomes[:, :-2] *= sample.steps.has_next[:, None]
    masks = torch.block_diag(
        torch.stack([_mask_columns(each, candidates[-1], task) for each in candidates]),
        torch.ones(1, COSINE_COUNT),
    )
    penalties = torch.where(masks > 0, 1.0, EXCLUDED).double()
    errors = CrossValidatedRidge(regressors, sample.folds, penalties).solve(outcomes)[1] + ERROR_FLOOR
    gains = (errors[0] / errors).log()
    excess = (gains[:-1] - CONTROL_FACTOR * gains[-1].clamp_min(0)).clamp_min(0).sum(1)
    costs = torch.tensor(
        [BLOCK_COST * sum(map(bool, each)) + LAG_COST * sum(each[:2]) for each in candidates]
    )
    # Gains on a small log are noisy, and a large gain is not worth a few percent more.
    best = int((excess * (1 - costs) - costs * max(1, 5000 / len(outcomes))).argmax())
    return MarkovTest(
        candidates[best], float((-gains[best].max()).exp()), bool(gains[-1, :-2].mean() < MIN_CONTROL_GAIN)
    )


def _mask_columns(history: History, longest: History, task: RankingTask) -> Tensor:
    """Return 1 for each column of the history `longest` that `history` has too."""
    own, sizes = (
        each.get_block_sizes(task.log.observation_size, task.log.action_size) for each in (history, longest)
    )
    return torch.cat(
        [torch.arange(size) < used for used, size in zip(own[1:], sizes[1:], strict=True)]
    ).float()
