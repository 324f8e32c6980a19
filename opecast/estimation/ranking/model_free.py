"""Workers that need no simulation: least-squares FQE, its tabular form, and weighted importance sampling."""

import torch
from torch import Tensor

from opecast.data.ranking.history import History
from opecast.data.ranking.task import RankingTask, compute_action_probabilities
from opecast.estimation.ranking.regression import EXCLUDED
from opecast.estimation.ranking.sample import StepSample
from opecast.estimation.ranking.worker_result import WorkerResult, sum_by_group
from opecast.functional.returns import compute_expected_return, compute_step_weights
from opecast.functional.stepwise_weights import (
    compute_effective_episodes,
    compute_episode_times,
    compute_normalised_weights,
    sum_by_time,
)

# Later steps are extrapolated from these.
MAX_BACKUP_COUNT = 200
START_COUNT, CHUNK_ROW_COUNT = 2048, 2048
MAX_STATE_COUNT, MIN_VISITS_PER_STATE, MAX_TABULAR_ROW_COUNT = 4096, 5, 200_000
# An action's outcomes in a state are shrunk towards the state's by this many visits.
PRIOR_VISIT_COUNT = 2.0
BANDWIDTH, LOG_RATIO_RANGE = 0.3, (-6.0, 2.0)


def estimate_by_least_squares(sample: StepSample) -> WorkerResult:
    """Fitted Q evaluation on linear features (LSTD-Q, Lagoudakis and Parr 2003), solved exactly for each step.

    It runs forwards: the mean features at step t + 1 are E[φ' φᵀ] (ΦᵀΦ + Λ)⁻¹ times those at step t. Their sum gives
    the marginal ratios that DualDICE approximates (Uehara et al. 2020), and with them a standard error.
    """
    task, generator = sample.task, sample.task.create_generator("least squares")
    known = sample.steps.has_next | sample.steps.terminals
    ridge, steps = sample.select_ridge(known), sample.steps.take(known.nonzero()[:, 0])
    penalty = ridge.fit(_sum_next_rewards(task)[sample.rows[known], None]).penalties[0]
    used = penalty < EXCLUDED
    features, step_count = ridge.features[:, used], min(task.objective.effective_horizon, MAX_BACKUP_COUNT)
    inverse = torch.linalg.inv(ridge.gram[used][:, used] + penalty[used].diag())
    targets = features.double().T @ torch.stack([steps.rewards, steps.terminals.float()], 1).double()
    next_states = sample.history.advance_states(steps.observations, steps.actions, steps.next_observations)
    starts, (low, high) = sample.draw_starts(START_COUNT, generator), sample.inputs.aminmax(dim=0)
    states = torch.cat([starts, next_states])
    discount, values, scores, sizes = task.objective.discount, [], [], []
    for actions in task.act(states[:, : task.log.observation_size], generator):
        inputs = torch.cat([states, actions], 1).clamp(low, high)
        policy_features = torch.cat(
            [sample.features(chunk)[:, used] for chunk in inputs.split(CHUNK_ROW_COUNT)]
        )
        next_features = policy_features[START_COUNT:].mul_(~steps.terminals[:, None])
        transition = (next_features.T @ features).double()
        ratios = [inverse @ policy_features[:START_COUNT].mean(0).double()]
        for _ in range(step_count - 1):
            ratios.append(inverse @ (transition @ ratios[-1]))
        visits = torch.stack(ratios)
        masses = (visits @ ridge.gram[0, used]).clamp_min(1e-12)
        rewards, hazards = (visits @ targets / masses[:, None]).nan_to_num().T
        value = compute_expected_return(
            rewards.clamp(*task.spec["reward_range"]), hazards.clamp(0, 1), task.objective
        )
        weights = features @ (discount ** torch.arange(step_count).double() @ visits).float()
        # The backup errors of Q at half the horizon stand for those of every step.
        previous = current = inverse @ targets[:, 0]
        for _ in range(step_count // 2):
            previous, current = current, inverse @ (targets[:, 0] + discount * current @ transition)
        residuals = steps.rewards + discount * next_features @ previous.float() - features @ current.float()
        values.append(value)
        scores.append(weights * residuals)
        sizes.append(weights.sum().square() / weights.square().sum())
    deviations = sum_by_group(
        torch.stack(scores).nan_to_num(1e15).clamp(-1e15, 1e15), torch.arange(len(features))
    )
    return WorkerResult(
        torch.stack(values), deviations, 1 / (1 + torch.stack(sizes).nan_to_num().double() / 100)
    )


def _sum_next_rewards(task: RankingTask, step_count: int = 8) -> Tensor:
    """Return each row's reward plus those of its episode's next steps. The penalty that fits this best suits Q."""
    episodes = torch.from_numpy(task.log.episode_starts).cumsum(0)
    lagged = [task.steps.rewards.roll(-lag) * (episodes.roll(-lag) == episodes) for lag in range(step_count)]
    return torch.stack(lagged).sum(0)


def estimate_by_table(task: RankingTask, history: History) -> WorkerResult | None:
    """Dynamic programming on the empirical MDP. It returns None unless actions are discrete and states recur."""
    if not task.log.discrete:
        return None
    generator = task.create_generator("table")
    sample = StepSample.draw(task, history, MAX_TABULAR_ROW_COUNT)
    rows = (sample.steps.has_next | sample.steps.terminals).nonzero()[:, 0]
    steps, starts = sample.steps.take(rows), sample.draw_starts(len(task.start_rows), generator)
    advanced = history.advance_states(steps.observations, steps.actions, steps.next_observations)
    observations = torch.cat([steps.observations, advanced, starts])
    keys = (observations * torch.rand(observations.shape[1], generator=generator, dtype=torch.float64)).sum(1)
    distinct, indices = keys.unique(return_inverse=True)
    state_count, action_count = len(distinct), task.log.action_size
    if state_count > min(MAX_STATE_COUNT, len(rows) / MIN_VISITS_PER_STATE):
        return None
    states, next_states, start_states = indices.tensor_split([len(rows), 2 * len(rows)])
    table = observations.new_zeros(state_count, observations.shape[1]).index_copy_(0, indices, observations)
    table = table[:, : task.log.observation_size]
    probabilities = torch.stack(
        [compute_action_probabilities(each, table, generator) for each in task.pool.sources]
    )
    actions = steps.actions.argmax(1)
    counts = torch.zeros(state_count, action_count).index_add_(0, states, steps.actions).double()
    shrunk = (probabilities * PRIOR_VISIT_COUNT / (counts + PRIOR_VISIT_COUNT)).sum(-1)
    # The probability that a policy in a row's state has that row's outcome.
    shares = probabilities[:, states, actions] / (counts[states, actions] + PRIOR_VISIT_COUNT)
    shares += (shrunk / counts.sum(1))[:, states]
    continuing, discount = shares * ~steps.terminals, task.objective.discount

    def sum_by_state(values: Tensor, index: Tensor = states) -> Tensor:
        return values.new_zeros(len(values), state_count).index_add_(1, index, values)

    outcomes = torch.stack([sum_by_state(shares * column) for column in (steps.rewards, steps.terminals)])
    is_visited = counts.sum(1) > 0
    occupancy = start_states.bincount(minlength=state_count).double().expand(len(shares), -1) / len(starts)
    visits, state_values, rates, survival = 0 * occupancy, 0 * occupancy, [], torch.ones(len(shares), 1)
    for _ in range(min(task.objective.effective_horizon, MAX_BACKUP_COUNT)):
        occupancy = occupancy * is_visited
        occupancy = occupancy / occupancy.sum(1, keepdim=True).clamp_min(1e-30)
        rates.append((occupancy * outcomes).sum(-1))
        visits, survival = visits + survival * occupancy, discount * survival * (1 - rates[-1][1, :, None])
        occupancy = sum_by_state(occupancy[:, states] * continuing, next_states)
        if len(rates) % 2:
            state_values = outcomes[0] + discount * sum_by_state(continuing * state_values[:, next_states])
        if survival.max() < 1e-4:
            break
    rewards, hazards = torch.stack(rates, -1)
    returns = steps.rewards + discount * ~steps.terminals * state_values[:, next_states]
    scores = visits[:, states] * shares * (returns - sum_by_state(shares * returns)[:, states])
    return WorkerResult(
        compute_expected_return(rewards, hazards, task.objective),
        sum_by_group(scores, torch.arange(len(rows))),
        (visits * shrunk).sum(1) / visits.sum(1),
    )


def estimate_by_importance(task: RankingTask) -> WorkerResult:
    """Per-decision weighted importance sampling (Precup et al. 2000), with each step's ratio clipped."""
    rows, objective, generator = (
        task.sample_episode_rows(),
        task.objective,
        task.create_generator("smoothing"),
    )
    starts = torch.from_numpy(task.log.episode_starts)[rows]
    inside = (times := compute_episode_times(starts)) < objective.effective_horizon
    rows, times, episodes = rows[inside], times[inside], starts.cumsum(0)[inside]
    steps, logged = task.steps.take(rows), task.log.action_log_probs
    chunks = zip(steps.observations.split(CHUNK_ROW_COUNT), steps.actions.split(CHUNK_ROW_COUNT), strict=True)
    log_probs = torch.cat([task.pool.log_prob(*chunk) for chunk in chunks], 1)
    if log_probs.isnan().any():
        sampled, scale = (
            task.act(steps.observations, generator),
            BANDWIDTH * steps.actions.std(0, correction=0),
        )
        if task.log.discrete:
            smoothed = (sampled * steps.actions).sum(-1).log()
        else:
            smoothed = (
                torch.distributions.Normal(sampled, scale.clamp_min(1e-6)).log_prob(steps.actions).sum(-1)
            )
        log_probs = smoothed.where(log_probs.isnan(), log_probs)
    behaviour = log_probs[-1] if logged is None else torch.from_numpy(logged)[rows]
    log_ratios = (log_probs - behaviour).nan_to_num()
    weights = compute_normalised_weights(log_ratios.clamp(*LOG_RATIO_RANGE), times)
    rewards, hazards = (sum_by_time(weights * column, times) for column in (steps.rewards, steps.terminals))
    step_weights = compute_step_weights(hazards, objective.discount)
    scores = step_weights[:, times] * weights * (steps.rewards - rewards[:, times])
    degeneracy = (step_weights / compute_effective_episodes(weights, times)).sum(1) / step_weights.sum(1)
    return WorkerResult(
        compute_expected_return(rewards, hazards, objective), sum_by_group(scores, episodes), degeneracy
    )
