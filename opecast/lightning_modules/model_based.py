"""The model-based worker: rollouts in a dynamics ensemble, penalised where they leave the logged data."""

import math
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from opecast.data.ranking.batches import Backups, Estimates, Evaluation, Transitions
from opecast.functional.returns import compute_expected_return, compute_step_weights, sum_discounts
from opecast.lightning_modules.rollouts import RolloutSimulator, RolloutTrace
from opecast.lightning_modules.worker import Worker, get_transitions
from opecast.nn.dynamics import DynamicsEnsemble
from opecast.optim.muon import MuonAdamW
from opecast.utilities.errors import InputError
from opecast.utilities.hardware import use_fast_matmul

MAX_ROLLOUT_STEPS, MAX_ROLLOUT_COUNT = 1000, 510
CHUNK_ROW_COUNT = 3072
SMALL_LOG_STEP_COUNT = 20_000
# `fading` applies in full once the median policy is out of distribution on this fraction of its steps.
FULL_FADING_RATE = 0.3


class ModelBased(Worker):
    """Each seed averages rollouts in a few sub-ensembles.

    Let u be a sub-ensemble's disagreement (DataCOPE's epistemic uncertainty), and d the state's Mahalanobis
    distance from the log, each as a multiple of its 99th percentile on the log. At a step where they exceed 1,
    the rollout is truncated at the rate distrust * (u - 1) + caution * (min(u, d) - 1).

    Args:
        spec: From the DataModule.
        seeds: Independent estimates.
        ensemble: Members in each sub-ensemble, at least 2.
        width: Of the hidden layers. By default 128, or 64 for a log of under 20,000 steps.
        depth: The number of hidden layers.
        rollouts: For each seed and policy at 1,000 steps. Shorter horizons get more.
        distrust: The penalty on disagreement.
        learning_rate: AdamW's peak rate.
        muon_rate: The peak rate of Muon, which trains the square layers in a fraction of AdamW's steps.
        weight_decay: Decoupled, as in AdamW.
        teams: Sub-ensembles for each seed. They share its rollouts.
        caution: The penalty on disagreement at distant states.
        batch_parts: Each member trains on one of this many equal parts of a batch, to decorrelate their errors.
        decay_linear: Whether weight decay applies to the linear term, which is what extrapolates.
        fading: A further truncation rate for all policies, where the median one is out of distribution. The
            late steps of such rollouts hold more model error than differences between policies.
        resample_noise: Draw a step's noise from the logged residuals, which keeps jumps and skew, and not a Gaussian.
        bounded: Keep rewards within their possible range, and integer coordinates whole.
    """

    kind = "model"

    def __init__(
        self,
        spec: dict[str, Any],
        seeds: int = 3,
        ensemble: int = 3,
        width: int | None = None,
        depth: int = 4,
        rollouts: int = 60,
        distrust: float = 0.0005,
        learning_rate: float = 0.02,
        muon_rate: float = 0.08,
        weight_decay: float = 0.08,
        teams: int = 2,
        caution: float = 0.01,
        batch_parts: int = 6,
        decay_linear: bool = False,
        fading: float = 0.002,
        resample_noise: bool = False,
        bounded: bool = False,
    ) -> None:
        if ensemble < 2 or depth < 2:
            raise InputError(f"ensemble and depth must be at least 2; got {ensemble=}, {depth=}.")
        if min(seeds, teams, batch_parts) < 1:
            raise InputError(
                f"seeds, teams and batch_parts must be at least 1; got {seeds=}, {teams=}, {batch_parts=}."
            )
        super().__init__(spec, seeds * teams * ensemble, learning_rate, weight_decay)
        is_small_log = spec.get("step_count", math.inf) < SMALL_LOG_STEP_COUNT
        width = width or (64 if is_small_log else 128)
        self.save_hyperparameters()
        self.default_batch_size = batch_parts * (256 if is_small_log or width < 64 else 512)
        self.seeds, self.ensemble, self.width = seeds, ensemble, width
        self.distrust, self.caution, self.fading = distrust, caution, fading
        self.muon_rate, self.batch_parts, self.decay_linear = muon_rate, batch_parts, decay_linear
        self.rollout_steps = min(self.objective.effective_horizon, MAX_ROLLOUT_STEPS)
        per_seed = min(rollouts * MAX_ROLLOUT_STEPS // self.rollout_steps, max(rollouts, MAX_ROLLOUT_COUNT))
        self.rollout_count = max(2, per_seed // teams)
        self.net = DynamicsEnsemble(spec, self.members, width, depth, bounded)
        self.resample_noise, self.bounded = resample_noise, bounded

    def configure_optimizers(self) -> Any:
        undecayed = [] if self.decay_linear else [self.net.linear]
        separate = {*self.net.square_weights, *undecayed}
        groups = [
            {"params": [parameter for parameter in self.parameters() if parameter not in separate]},
            *({"params": [parameter], "weight_decay": 0.0} for parameter in undecayed),
            {"params": self.net.square_weights, "muon_scale": self.muon_rate / self.learning_rate},
        ]
        optimizer = MuonAdamW(groups, self.learning_rate, (0.9, 0.99), self.weight_decay)
        optimizer.chunks = self.local_chunks
        optimizer.dtype = torch.bfloat16 if self.trainer.precision == "bf16-mixed" else torch.float32
        return self.add_schedule(optimizer)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Format 1 kept Muon's momentum in a buffer, outside the optimiser."""
        super().on_load_checkpoint(checkpoint)
        if (momentum := checkpoint["state_dict"].pop("momentum", None)) is None:
            return
        for optimizer in checkpoint.get("optimizer_states", ()):
            groups = optimizer["param_groups"]
            first_index = sum(len(group["params"]) for group in groups)
            states = {
                index: {"momentum": layer.clone()}
                for index, layer in enumerate(momentum.unbind(1), first_index)
            }
            optimizer["state"].update(states)
            groups.append(
                {**groups[0], "params": list(states), "muon_scale": self.muon_rate / self.learning_rate}
            )

    def count_activations(self, batch: Any) -> int:
        return self.width * max(1, len(get_transitions(batch).rewards) // self.batch_parts)

    def member_losses(self, batch: Transitions | Backups, members: slice) -> Tensor:
        steps = get_transitions(batch)
        part_count = min(self.batch_parts, len(steps.rewards))
        part_size = len(steps.rewards) // part_count
        part_indices = torch.arange(self.members, device=self.device)[members] % part_count

        def assign_parts(values: Tensor) -> Tensor:
            """(..., rows) as (members or 1, ..., part_size)."""
            parts = values[..., : part_count * part_size].unflatten(-1, (part_count, -1)).movedim(-2, 0)
            return parts if part_count == 1 else parts.index_select(0, part_indices)

        prediction = self.net(assign_parts(self.inputs(steps.observations, steps.actions).T).mT, members)
        targets = self.net.compute_targets(steps.observations, steps.next_observations)
        outcomes = targets, steps.has_next[None], self.rewards(steps.rewards)[None], steps.terminals
        return self.net.compute_losses(prediction, *map(assign_parts, outcomes))

    def predict_observations(self, states: Tensor, actions: Tensor) -> Tensor:
        """The next observations, from all the members' mean and without noise."""
        net, inputs = self.net, self.inputs(states.to(self.device), actions.to(self.device))
        expected = net.compute_expectations(net(inputs[None])).mean(0).T[:, :-1]
        observations, zeros = states[:, : net.observation_size].to(self.device), torch.zeros_like(expected)
        return net.sample_next_states(observations, expected, zeros, zeros).to(states.device)

    def summarise_rollouts(self, trace: RolloutTrace) -> dict[str, Tensor]:
        """Statistics of each rollout, (policies, seeds, rollouts), by their stored names."""
        objective, stops = self.objective, trace.stops.nan_to_num()
        # A step with no finite prediction, which an extreme action can cause, ends the rollout.
        disagreement = trace.disagreement_ratio.nan_to_num(1e9, 1e9)
        reward_range = self.spec["reward_range"] if self.bounded else self.rewards.get_widened_range(1.0)
        rewards = self.rewards.restore(trace.rewards.nan_to_num()).clamp(*reward_range)
        # Members also disagree on new actions in familiar states, which they predict well enough.
        truncation_rate = self.caution * (disagreement.minimum(trace.distance_ratio) - 1).clamp_min(0)
        truncation_rate += self.distrust * (disagreement - 1).clamp_min(0)
        remaining = (
            objective.steps - 1 - torch.arange(stops.shape[-1], dtype=torch.float64, device=self.device)
        )
        # Truncated steps earn 0, or a low reward where 0 would exceed the log's mean.
        fallback_reward = min(0.0, self.spec["poor_reward"]) if self.spec["rewards"]["mean"] < 0 else 0.0
        fallback_returns = fallback_reward * objective.discount * sum_discounts(objective.discount, remaining)
        lifetime = compute_step_weights(stops, objective.discount).sum(-1)

        def compute_truncated_return(rate: Tensor) -> tuple[Tensor, Tensor]:
            """The return, and the weight of each step."""
            truncations = -(-rate).expm1() * (1 - stops)
            weights = compute_step_weights(stops + truncations, objective.discount)
            earned = compute_expected_return(rewards, stops + truncations, objective)
            return earned + (weights * truncations * fallback_returns).sum(-1), weights

        penalised_return, weights = compute_truncated_return(truncation_rate)
        faded_return, faded_weights = compute_truncated_return(truncation_rate + self.fading)
        fractions = weights / weights.sum(-1, keepdim=True)
        statistics = {
            "return": penalised_return,
            "trusting_return": compute_expected_return(rewards, stops, objective),
            "written_off": 1 - weights.sum(-1) / lifetime,
            "strayed": (fractions * (disagreement > 1)).sum(-1),
            "epistemic": (fractions * trace.epistemic.nan_to_num(1e3, 1e3).clamp_max(1e3)).sum(-1),
            "aleatoric": (fractions * trace.aleatoric.nan_to_num()).sum(-1),
            "faded_return": faded_return,
            "faded_written_off": 1 - faded_weights.sum(-1) / lifetime,
        }
        return {name: values.view(len(values), self.seeds, -1) for name, values in statistics.items()}

    def predict_step(self, batch: Evaluation, *_: Any) -> Estimates:
        with use_fast_matmul(self.device):
            return self.estimate(batch, self.trainer.global_rank, self.trainer.world_size)

    def estimate(self, batch: Evaluation, rank: int = 0, world_size: int = 1) -> Estimates:
        """Each of `world_size` processes simulates a shard of the policies, from the same random numbers."""
        simulator = RolloutSimulator(self, self.net, self.ensemble, batch, self.resample_noise)
        row_count = len(batch.pool) * self.rollout_count * self.members // self.ensemble
        chunk_size = CHUNK_ROW_COUNT * (1 if self.device.type == "cpu" else 16)
        # The pools do not depend on `world_size`, so neither does any rounding.
        pools = batch.pool.split(math.ceil(len(batch.pool) / math.ceil(row_count / chunk_size)))
        pools_per_process = math.ceil(len(pools) / world_size)
        parts = [
            self.summarise_rollouts(simulator.simulate(pool, self.rollout_count, self.rollout_steps))
            for pool in pools[rank * pools_per_process : (rank + 1) * pools_per_process]
        ]
        if world_size > 1:
            shards: list[Any] = [None] * world_size
            torch.distributed.all_gather_object(
                shards, [{k: v.cpu() for k, v in part.items()} for part in parts]
            )
            parts = list(chain(*shards))
        statistics = {
            name: torch.cat([part[name] for part in parts]).to(self.device).transpose(0, 1)
            for name in parts[0]
        }
        median_rate = statistics["strayed"].nanmean((0, 2)).median()
        fading_weight = (median_rate / FULL_FADING_RATE).nan_to_num().clamp_max(1) ** 2
        for name in ("return", "written_off"):
            statistics[name] = statistics[name].lerp(statistics.pop(f"faded_{name}"), fading_weight)
        is_finite = torch.stack([parameter.flatten(1).isfinite().all(1) for parameter in self.parameters()])
        diverged = ~is_finite.all(0).view(self.seeds, -1).all(1)
        returns = statistics["return"]
        # Policies share start states and noise, so only the noise in their differences can change the order.
        centred = returns - returns.mean(1, keepdim=True)
        errors = torch.minimum(centred.std(-1), returns.std(-1)) / returns.shape[-1] ** 0.5
        diagnostics = {
            name: values[~diverged].mean((0, 2)).nan_to_num() for name, values in statistics.items()
        }
        if batch.held_out is not None and self.net.states is None:
            diagnostics["step_error"] = simulator.measure_step_error(batch.held_out).expand(len(batch.pool))
        converged = simulator.converged.view(self.seeds, -1).all(1)
        return self.report(returns.mean(-1), errors, 1.0, converged, diverged, **diagnostics)
