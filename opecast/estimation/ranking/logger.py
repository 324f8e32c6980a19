"""The logging policy: a stochastic clone of it, and its return as the log shows it."""

import math

import torch

from opecast.data.ranking.task import RankingTask
from opecast.data.sequential.trajectories import Trajectories
from opecast.estimation.ranking.regression import FOLD_COUNT, CrossValidatedRidge, fit_softmax
from opecast.estimation.ranking.worker_result import sum_by_group
from opecast.functional.returns import compute_expected_return, compute_step_weights
from opecast.functional.stepwise_weights import compute_episode_times, sum_by_time
from opecast.policies.network import network_policy
from opecast.policies.protocol import Policy
from opecast.utilities.fingerprint import derive_seed

HIDDEN_SIZE, MAX_ROW_COUNT = 192, 16_384
PENALTIES = (0.03, 3.0, 300.0, 30_000.0)


def clone_logger(log: Trajectories, seed: int) -> Policy:
    """Fit a Gaussian or categorical policy to the logged actions, on one layer of random features."""
    generator = torch.Generator().manual_seed(derive_seed(seed, "logger"))
    rows = torch.randperm(len(log), generator=generator)[:MAX_ROW_COUNT]
    observations, actions = (torch.from_numpy(column)[rows] for column in (log.observations, log.actions))
    shift, std = observations.mean(0), observations.std(0, correction=0)
    scale = torch.where(std > 0, std, 1.0)
    weight = torch.randn(HIDDEN_SIZE, len(shift), generator=generator) / len(shift) ** 0.5
    bias = torch.randn(HIDDEN_SIZE, generator=generator)
    weight[0], bias[0] = 0, 1  # the intercept
    features = torch.addmm(bias, (observations - shift) / scale, weight.T).relu()
    penalties = torch.tensor(PENALTIES, dtype=torch.float64)[:, None].repeat(1, HIDDEN_SIZE)
    penalties[:, 0] = 1e-8
    fit = CrossValidatedRidge(features, rows % FOLD_COUNT, penalties).fit(actions)
    scalers = {"observation_shift": shift, "observation_scale": scale}
    readout = (
        fit_softmax(features, actions, fit.penalties.median(0).values) if log.discrete else fit.coefficients
    )
    layers = [(weight, bias), (readout.T, torch.zeros(log.action_size))]
    if log.discrete:
        return network_policy(layers, "relu", "categorical", None, **scalers)
    log_std = fit.residuals.square().mean(0).clamp_min(1e-12).log() / 2
    limits = {"action_low": actions.amin(0), "action_high": actions.amax(0), "log_std_high": 80.0}
    return network_policy(layers, "relu", "gaussian", (None, log_std), **scalers, **limits)


def estimate_logged_return(task: RankingTask) -> tuple[float, float]:
    """Return the logging policy's return and its standard error.

    Each step's mean reward and rate of termination are taken over the episodes that reach it, so an episode that was
    cut off does not count as one that ended (Kaplan and Meier 1958).
    """
    objective, starts = task.objective, torch.from_numpy(task.log.episode_starts)
    times = compute_episode_times(starts)
    inside = times < objective.effective_horizon
    times, episodes, episode_count = times[inside], starts.cumsum(0)[inside] - 1, len(task.start_rows)
    columns = torch.stack([task.steps.rewards[inside], task.steps.terminals[inside].float()]).double()
    counts = sum_by_time(torch.ones_like(columns[0]), times)
    rewards, hazards = means = sum_by_time(columns, times) / counts
    value, lifetime = (
        compute_expected_return(each, hazards, objective) for each in (rewards, 1 + 0 * rewards)
    )
    weights = compute_step_weights(hazards, objective.discount)
    # The return's derivatives by each step's mean reward and by its rate of termination.
    later_returns = (value - (weights * rewards).cumsum(0)) / (1 - hazards).clamp_min(1e-6)
    gradients = torch.stack([weights * lifetime / weights.sum(), -later_returns])
    influence = ((gradients / counts)[:, times] * (columns - means[:, times])).sum(0, keepdim=True)
    variance = float(sum_by_group(influence, episodes, episode_count).square().sum())
    error = (variance * episode_count / (episode_count - 1)) ** 0.5 if episode_count > 1 else math.inf
    return float(value), error
