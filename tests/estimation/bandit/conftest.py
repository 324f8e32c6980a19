import numpy as np
import pytest
import torch

from opecast.data.bandit.encoding import BanditEncoding
from opecast.data.bandit.folds import FOLD_COUNT, split_rows
from opecast.data.bandit.tables import Columns, read_bandit_log
from opecast.estimation.bandit.assessment import Assessor
from opecast.estimation.bandit.predictions import Predictions
from opecast.estimation.bandit.screening import screen_log
from opecast.estimation.results import serialize
from opecast.functional.uncertainty import Decomposition


def predict_linearly(screening):
    """Cross-fitted ridge regressions for the reward and the propensity, which replace the ensembles in these tests."""
    log, folds = screening.log, screening.split_folds(0) or split_rows(len(screening.log), 0)
    encoding = BanditEncoding.fit([log])
    contexts = np.column_stack([np.ones(len(log)), encoding.encode_training_contexts(log, folds)])
    slots = np.hstack([log.actions[:, None], *(target.actions for target in log.targets.values())])
    if log.labels is None:
        actions = ((slots - log.actions.mean()) / log.actions.std())[..., None] ** np.arange(3)
    else:
        actions = np.eye(len(log.labels))[slots]
    design = (actions[..., None] * contexts[:, None, None]).reshape(*slots.shape, -1)

    def cross_fit(inputs, outputs):
        predicted = np.empty(inputs.shape[:2] + outputs.shape[1:])
        for rows in map(folds.get_rows, range(FOLD_COUNT)):
            training = np.delete(inputs[:, 0], rows, 0)
            gram = training.T @ training + np.eye(training.shape[1])
            predicted[rows] = inputs[rows] @ np.linalg.solve(gram, training.T @ np.delete(outputs, rows, 0))
        return torch.from_numpy(predicted)

    means = cross_fit(design, log.rewards - log.rewards.mean()) + log.rewards.mean()
    ones, behaviour = torch.ones_like(means), None
    if log.propensities is None:
        chances = cross_fit(contexts[:, None], actions[:, 0]) * torch.from_numpy(actions[:, :1])
        behaviour = Decomposition(chances.sum(2).clamp(0.02, 1), 1e-4 * ones[:, :1], ones[:, :1])
    uncertainty = Decomposition(means, 0.005 * log.rewards.var() * ones, log.rewards.var() * ones)
    return Predictions(encoding, uncertainty, torch.ones(3), behaviour, means, 0 * ones, {"linear": 1.0})


def summarize_problem(problem, **options):
    columns = Columns(**problem.build_arguments() | options)
    screening = screen_log(read_bandit_log(problem.frame, columns), columns.context)
    return serialize(Assessor(screening, predict_linearly(screening), seed=0).summary)


@pytest.fixture
def summarize():
    """The summary of `assess` for a benchmark problem, with linear models in place of training."""
    return summarize_problem
