"""A dynamics model that is solved in closed form, and the worker that simulates policies in it."""

import math

import torch
from torch import Tensor

from opecast.estimation.ranking.multi_step import measure_multi_step_error
from opecast.estimation.ranking.regression import FOLD_COUNT, fit_softmax
from opecast.estimation.ranking.sample import StepSample
from opecast.estimation.ranking.worker_result import WorkerResult
from opecast.functional.returns import compute_expected_return, compute_step_weights
from opecast.nn.dynamics import StateLimits

# Rollouts end after this many steps, or once this share of them survives. The rest is extrapolated.
MAX_ROLLOUT_STEPS, MIN_SURVIVAL = 1000, 0.01
# Rollout steps for each policy and each draw of the coefficients, at an effort of 1.
STEP_BUDGET, MIN_ROLLOUT_COUNT, MAX_ROLLOUT_COUNT = 4000, 2, 200
CHUNK_ROW_COUNT = 2048
# Terminal steps get a reward model of their own where the log has this many.
MIN_TERMINAL_COUNT = 16
# The least predicted size of a residual, as a fraction of its mean size.
MIN_RELATIVE_SCALE = 0.25


class KernelModel:
    """Predicts a step by ridge regression on random features, with one draw of the coefficients for each fold.

    The noise is a logged out-of-fold residual, rescaled to the size that the state and action predict. That keeps
    jumps, skew and the correlation between coordinates.
    """

    def __init__(self, sample: StepSample) -> None:
        self.sample, steps = sample, sample.steps
        self.limits = StateLimits(sample.task.spec, round_integers=True)
        at_bound = self.limits.is_terminal(steps.next_observations) & steps.has_next
        moves = steps.has_next & (at_bound | ~steps.terminals)
        ridge = sample.select_ridge(moves)
        changes = ridge.fit(sample.changes[moves])
        sizes = changes.residuals.abs()
        scales = ridge.fit(sizes).coefficients
        self.min_scales = (MIN_RELATIVE_SCALE * sizes.mean(0)).nan_to_num().clamp_min(1e-30)
        residuals = changes.residuals / (ridge.features @ scales).maximum(self.min_scales)
        self.residuals = residuals - residuals.mean(0) if len(residuals) else sample.changes[:1] * 0
        errors = sizes[sample.task.find_held_out_rows(sample.rows[moves])].mean(0)
        self.step_error = float(
            (errors / torch.tensor(sample.task.spec["changes"]["scale"])).nan_to_num(0, 0).mean()
        )

        is_split = min(steps.terminals.sum(), (~steps.terminals).sum()) >= MIN_TERMINAL_COUNT
        masks = [~steps.terminals, steps.terminals] if is_split else [torch.ones_like(moves)]
        rewards = [
            sample.select_ridge(mask).fit(steps.rewards[mask, None]).draw_coefficients() for mask in masks
        ]
        stops = torch.zeros_like(rewards[0][0])
        if self.limits.classifies_stops:
            ridge, labels = sample.select_ridge(~at_bound), torch.eye(2)[steps.terminals[~at_bound].long()]
            stops = fit_softmax(ridge.features, labels, ridge.fit(labels[:, 1:]).penalties[0]).diff()
        shared = torch.cat([scales, stops], 1).expand(FOLD_COUNT, -1, -1)
        self.coefficients = torch.cat([changes.draw_coefficients(), shared, rewards[0], rewards[-1]], -1)
        self.low, self.high = sample.inputs.aminmax(dim=0)

    def predict_observations(self, states: Tensor, actions: Tensor) -> Tensor:
        size = self.residuals.shape[-1]
        changes = self.sample.features(torch.cat([states, actions], -1)) @ self.coefficients.mean(0)[:, :size]
        return self.limits(states[:, :size] + changes)

    def simulate(self, states: Tensor, actions: Tensor, residuals: Tensor) -> tuple[Tensor, Tensor]:
        """Map (policies, draws, rollouts, size) inputs to the next states, and to each step's reward, probability of
        termination and whether it leaves the logged range."""
        size, inputs = residuals.shape[-1], torch.cat([states, actions], -1)
        chunks = inputs.transpose(0, 1).flatten(1, 2).split(CHUNK_ROW_COUNT // FOLD_COUNT, 1)
        outputs = torch.cat([self.sample.features(chunk) @ self.coefficients for chunk in chunks], 1)
        changes, scales, rest = (
            outputs.unflatten(1, (len(states), -1)).transpose(0, 1).split([size, size, 3], -1)
        )
        stop_logits, rewards, final_rewards = rest.unbind(-1)
        observations = self.limits(states[..., :size] + changes + scales.maximum(self.min_scales) * residuals)
        stops = (stop_logits.sigmoid() * self.limits.classifies_stops).maximum(
            self.limits.is_terminal(observations)
        )
        is_outside = ((inputs < self.low) | (inputs > self.high)).any(-1)
        statistics = torch.stack([rewards.lerp(final_rewards, stops), stops, is_outside]).nan_to_num()
        return self.sample.history.advance_states(states, actions, observations), statistics


def estimate_by_kernel_model(sample: StepSample, effort: float = 1.0) -> WorkerResult:
    """All policies share the start states and the noise, so their differences are more precise than their returns."""
    task, model, generator = sample.task, KernelModel(sample), sample.task.create_generator("kernel rollouts")
    pool, objective, size = task.pool, task.objective, task.log.observation_size
    step_count = min(objective.effective_horizon, MAX_ROLLOUT_STEPS)
    expected_length = min(step_count, -math.log(MIN_SURVIVAL) / max(task.spec["stop_rate"], 1e-9))
    count = max(MIN_ROLLOUT_COUNT, round(effort * min(STEP_BUDGET / expected_length, MAX_ROLLOUT_COUNT)))
    starts = sample.draw_starts(FOLD_COUNT * count, generator)
    states = starts.view(FOLD_COUNT, count, -1).expand(len(pool), -1, -1, -1)
    trace: list[Tensor] = []
    survival = torch.ones(states.shape[:-1])
    while len(trace) < step_count and survival.mean((1, 2)).max() > MIN_SURVIVAL:
        noise = torch.randn(len(starts), pool.noise_size, generator=generator)
        actions = pool.act(states[..., :size].flatten(1, 2), noise).unflatten(1, (FOLD_COUNT, count))
        rows = torch.randint(len(model.residuals), (FOLD_COUNT, count), generator=generator)
        states, statistics = model.simulate(states, actions, model.residuals[rows])
        trace.append(statistics)
        survival *= 1 - statistics[1]
    rewards, stops, is_outside = torch.stack(trace, -1)
    returns = compute_expected_return(rewards.clamp(*task.spec["reward_range"]), stops, objective)
    weights = compute_step_weights(stops, objective.discount)
    values = returns.mean((1, 2))
    return WorkerResult(
        values,
        (returns.mean(2).T - values) / (FOLD_COUNT - 1) ** 0.5,
        (weights * is_outside).sum((1, 2, 3)) / weights.sum((1, 2, 3)),
        model.step_error,
        measure_multi_step_error(task, sample.history, model.predict_observations),
    )
