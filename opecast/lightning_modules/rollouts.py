"""Simulated episodes: policies acting in a dynamics ensemble that is calibrated on the log."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from opecast.data.ranking.batches import Evaluation, Transitions
from opecast.data.ranking.history import History
from opecast.functional.whitening import compute_whitening_matrix
from opecast.lightning_modules.worker import Worker
from opecast.nn.dynamics import REFERENCE_ERROR, DynamicsEnsemble
from opecast.policies.pool import PolicyPool
from opecast.utilities.cuda_graphs import CudaGraphRunner

# Checking whether all rollouts have ended synchronises with the device, so it is done rarely.
TERMINATION_CHECK_INTERVAL = 50
CALIBRATION_ROW_COUNT, RESIDUAL_ROW_COUNT = 4096, 16_384
# In standard deviations of a step. A smaller disagreement is negligible however exactly the log was fitted.
MIN_DISAGREEMENT = 0.03


class RolloutTrace(NamedTuple):
    """Each field is (policies, sub-ensembles, rollouts, steps). A ratio is to the log's 99th percentile."""

    rewards: Tensor
    stops: Tensor
    epistemic: Tensor
    aleatoric: Tensor
    disagreement_ratio: Tensor
    distance_ratio: Tensor


class RolloutSimulator:
    """Divides the members of `net` into sub-ensembles of `ensemble_size`, and calibrates each on logged steps.

    Attributes:
        reference_disagreement: (sub-ensembles,), the 99th percentile.
        noise_fraction: (sub-ensembles, outputs - 1). 1 where errors are the task's noise, 0 where the model's.
        converged: (sub-ensembles,).
        residuals: (sub-ensembles, rows, outputs - 1), in predicted standard deviations. None for Gaussian noise.
        whitening: Maps a standardised state to a vector whose norm exceeds 1 for 1% of the log.
    """

    def __init__(
        self,
        worker: Worker,
        net: DynamicsEnsemble,
        ensemble_size: int,
        batch: Evaluation,
        resample_noise: bool,
    ) -> None:
        self.worker, self.net, self.ensemble_size, self.batch = worker, net, ensemble_size, batch
        self.history = History(*worker.spec.get("history", ()))
        generator = batch.create_generator("calibration")
        rows = torch.randperm(len(batch.episodes.rewards), generator=generator, device=worker.device)
        steps = batch.episodes.take(rows[: RESIDUAL_ROW_COUNT if resample_noise else CALIBRATION_ROW_COUNT])
        inputs = worker.inputs(steps.observations, steps.actions)
        errors, deviations, sigmas = self.compute_errors(steps)
        disagreement = _compute_epistemic_variance(deviations).sqrt().nan_to_num()
        self.reference_disagreement = disagreement.quantile(0.99, dim=-1).clamp_min(MIN_DISAGREEMENT)
        # A model's own errors are about twice its members' deviations. Noise in the task is many times them.
        ratios = errors.abs().mean(-1) / deviations.abs().mean((1, 3)).clamp_min(1e-12)
        self.noise_fraction = ((ratios[:, :-1] - 3) / 2).clamp(0, 1)
        self.converged = _compute_explainable_variance(inputs, errors) < 0.05
        has_residuals = resample_noise and net.states is None and steps.has_next.any()
        self.residuals = (-errors / sigmas)[:, :-1, steps.has_next].mT.contiguous() if has_residuals else None
        states = worker.observations(steps.observations)
        matrix = compute_whitening_matrix(states)
        self.whitening = (matrix / (states.double() @ matrix).norm(dim=1).quantile(0.99).clamp_min(1)).float()

    def compute_errors(self, steps: Transitions) -> tuple[Tensor, Tensor, Tensor]:
        """Return each sub-ensemble's errors, its members' deviations from it, and its predicted standard deviations.

        The last two axes are (outputs, rows).
        """
        worker, net = self.worker, self.net
        prediction = net(worker.inputs(steps.observations, steps.actions)[None])
        means, log_scales = (
            output.unflatten(0, (-1, self.ensemble_size))
            for output in (net.compute_expectations(prediction), prediction.log_scales)
        )
        state_errors = means.mean(1)[:, :-1] - net.compute_targets(
            steps.observations, steps.next_observations
        )
        reward_errors = means.mean(1)[:, -1:] - worker.rewards(steps.rewards)
        errors = torch.cat([state_errors * steps.has_next, reward_errors], 1)
        return errors, means - means.mean(1, keepdim=True), _convert_to_sigmas(log_scales)

    def measure_step_error(self, steps: Transitions) -> Tensor:
        """Return the mean absolute error of the next observation, in standard deviations of its change."""
        errors = self.compute_errors(steps)[0][:, :-1, steps.has_next & ~steps.terminals]
        return errors.mean(0).abs().mean()

    def simulate(self, pool: PolicyPool, rollout_count: int, step_count: int) -> RolloutTrace:
        """Each rollout follows the mean of all but one of a sub-ensemble's members."""
        worker, net, size, starts = self.worker, self.net, self.ensemble_size, self.batch.start_observations
        device, generator, shape = (
            worker.device,
            self.batch.create_generator("rollouts"),
            (worker.members // size, rollout_count),
        )
        order = torch.randperm(len(starts), generator=generator, device=device)
        starts = starts[order[torch.arange(math.prod(shape), device=device) % len(order)]]
        states = starts.view(*shape, -1).repeat(len(pool), 1, 1, 1)
        excluded = torch.arange(rollout_count, device=device).repeat(len(pool)) % size
        member_weights = ((torch.arange(size, device=device)[:, None] != excluded) / (size - 1))[:, None]

        def group_by_rollout(values: Tensor) -> Tensor:
            """(sub-ensembles, outputs, policies * rollouts) as (policies, sub-ensembles, rollouts, outputs)."""
            return values.unflatten(-1, (len(pool), rollout_count)).permute(2, 0, 3, 1)

        def advance_states() -> Tensor:
            noise = torch.randn(
                math.prod(shape), pool.noise_size + net.outputs - 1, generator=generator, device=device
            )
            observations = states[..., : net.observation_size]
            actions = pool.act(observations.flatten(1, 2), noise[:, : pool.noise_size]).unflatten(1, shape)
            inputs = worker.inputs(states, actions).permute(1, 3, 0, 2).flatten(2)
            prediction = net(inputs.repeat_interleave(size, 0).mT)
            means, log_scales, stop_logits = (
                output.unflatten(0, (-1, size))
                for output in (
                    net.compute_expectations(prediction),
                    prediction.log_scales,
                    prediction.stop_logits[:, None],
                )
            )
            expected = group_by_rollout((means * member_weights).sum(1))
            sigmas = group_by_rollout(_convert_to_sigmas(log_scales))
            state_sigmas = sigmas[..., :-1] * self.noise_fraction[:, None]
            state_noise = noise[:, pool.noise_size :].view(*shape, -1)
            if self.residuals is not None:
                rows = torch.randint(self.residuals.shape[1], shape, generator=generator, device=device)
                state_noise = self.residuals.take_along_dim(rows[..., None], 1)
            next_observations = net.sample_next_states(
                observations, expected[..., :-1], state_sigmas, state_noise
            )
            states.copy_(self.history.advance_states(states, actions, next_observations))
            epistemic = group_by_rollout(
                _compute_epistemic_variance(means - means.mean(1, keepdim=True))[:, None]
            )[..., 0]
            step = RolloutTrace(
                rewards=expected[..., -1],
                stops=net.compute_stop_probabilities(
                    group_by_rollout(stop_logits.mean(1))[..., 0], next_observations
                ),
                epistemic=epistemic,
                aleatoric=sigmas.square().mean(-1),
                disagreement_ratio=epistemic.sqrt() / self.reference_disagreement[:, None],
                distance_ratio=(worker.observations(states) @ self.whitening).float().norm(dim=-1),
            )
            return torch.stack(step)

        trace = torch.zeros(step_count, len(RolloutTrace._fields), len(pool), *shape, device=device)
        runner, survival = CudaGraphRunner(device, pool.replayable, generator), torch.ones_like(trace[0, 0])
        for time in range(step_count):
            trace[time] = runner.run(advance_states)
            survival *= 1 - RolloutTrace(*trace[time]).stops
            if (time + 1) % TERMINATION_CHECK_INTERVAL == 0 and survival.max() < 1e-6:
                break
        return RolloutTrace(*trace[: time + 1].movedim(0, -1).contiguous())


def _convert_to_sigmas(log_scales: Tensor) -> Tensor:
    """Turn the members' mean absolute errors into the standard deviation of Gaussian noise."""
    return log_scales.mean(1).clamp_max(3).exp() * (REFERENCE_ERROR * math.sqrt(math.pi / 2))


def _compute_epistemic_variance(deviations: Tensor) -> Tensor:
    """The variance of the members' means (DataCOPE, Eq. 8), from (sub-ensembles, members, outputs, rows)."""
    return deviations.square().mean(2).sum(1) / (deviations.shape[1] - 1)


def _compute_explainable_variance(inputs: Tensor, errors: Tensor) -> Tensor:
    """The fraction of the targets' variance that a linear fit to the errors would explain, beyond chance."""
    basis = torch.linalg.qr(torch.nn.functional.pad(inputs, (0, 1), value=1).double()).Q
    explained = (errors.double() @ basis).square().sum(-1) / len(inputs)
    return (explained - 2 * errors.square().mean(-1) * basis.shape[1] / len(inputs)).mean(-1)
