"""A log, the policies to rank, and the return to rank them by."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opecast.data.ranking.batches import Backups, Transitions
from opecast.data.ranking.history import History
from opecast.data.sequential.spec import build_spec
from opecast.data.sequential.trajectories import Trajectories
from opecast.functional.returns import MAX_BOOTSTRAPPED_STEPS, Objective
from opecast.functional.stepwise_weights import compute_episode_times
from opecast.functional.whitening import compute_whitening_matrix
from opecast.nn.scaling import Scaler
from opecast.policies.pool import PolicyMixture, PolicyPool, clone_behaviour, sample_mixtures
from opecast.policies.protocol import Policy
from opecast.utilities.errors import InputError
from opecast.utilities.fingerprint import compute_digest, derive_seed
from opecast.utilities.hardware import use_fast_matmul

DEFAULT_TIME_LIMIT = 1000
# Policies act once on this many logged states, so the cost of training does not grow with the log.
MIN_BACKUPS, MAX_BACKUPS = 8192, 65_536
MAX_CACHED_ACTIONS = 2**26
CACHED_START_COUNT, ACTION_SAMPLE_COUNT = 2048, 64
# The share of the backups for an episode's early steps, and the limit on how much that oversamples any one of them.
EARLY_STEP_SHARE, MAX_OVERSAMPLING = 1 / 3, 25
MAX_EPISODE_ROWS = 100_000
CHUNK_ROW_COUNT = 2048
HELD_OUT_PERIOD, MAX_HELD_OUT_ROWS = 16, 1500
# An action above this multiple of the largest logged magnitude is invalid: it would overflow the networks.
MAX_ACTION_RATIO = 1000


def choose_objective(log: Trajectories, discount: float | None, horizon: int | None) -> Objective:
    """With no horizon, a discounted return has no end, and an undiscounted one the log's time limit."""
    discount = 1.0 if discount is None else float(discount)
    if horizon is not None or discount < 1:
        return Objective(discount, horizon and int(horizon))
    lengths = log.episode_lengths
    is_truncated = ~log.terminals[np.cumsum(lengths) - 1]
    # The last episode may have been truncated by the end of the file, which says nothing of a time limit.
    is_truncated[-1] &= not log.terminals.any()
    longest = int(lengths.max())
    return Objective(
        1.0, longest if is_truncated[lengths == longest].any() else max(longest, DEFAULT_TIME_LIMIT)
    )


def ends_before_horizon(log: Trajectories, objective: Objective) -> bool:
    """Whether the horizon is only the default limit, set because the log's episodes terminate before it."""
    is_default = objective == Objective(1.0, DEFAULT_TIME_LIMIT) == choose_objective(log, None, None)
    return is_default and int(log.episode_lengths.max()) < DEFAULT_TIME_LIMIT


def sample_rows_evenly(rows: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """`count` of `rows` at random, repeating none until all have been taken."""
    return rows[torch.randperm(len(rows), generator=generator)[torch.arange(count) % len(rows)]]


def _compute_action_limit(log: Trajectories) -> float:
    return MAX_ACTION_RATIO * (max(float(log.actions.max()), -float(log.actions.min())) or 1.0)


def _describe_invalid_actions(actions: Tensor, limit: float) -> str | None:
    largest = float(actions.abs().max())
    if not math.isfinite(largest):
        return "it returns NaN or infinity on logged states"
    if largest > limit:
        return f"it returns an action of size {largest:.3g}, over {MAX_ACTION_RATIO:,} times the largest logged one"
    return None


@torch.no_grad()
def find_invalid_policies(log: Trajectories, policies: Mapping[str, Policy]) -> dict[str, str]:
    """Return the cause for each policy whose actions on a sample of the log are not finite, or are extreme."""
    generator, limit = torch.Generator().manual_seed(0), _compute_action_limit(log)
    rows = torch.randperm(len(log), generator=generator)[:MIN_BACKUPS]
    observations = torch.from_numpy(log.observations)[rows]
    noise = torch.randn(len(rows), log.action_size, generator=generator)
    return {
        name: cause
        for name, policy in policies.items()
        if (cause := _describe_invalid_actions(policy.act(observations, noise), limit))
    }


def compute_action_probabilities(policy: Policy, observations: Tensor, generator: torch.Generator) -> Tensor:
    """Return a discrete policy's (states, actions) probabilities: exact if it gives them, else from its samples."""
    shape = len(observations), policy.action_size
    log_probs = [policy.log_prob(observations, row.expand(shape)) for row in torch.eye(policy.action_size)]
    if exact := [column for column in log_probs if column is not None]:
        return torch.stack(exact, 1).double().softmax(1)
    noises = (torch.randn(shape, generator=generator) for _ in range(ACTION_SAMPLE_COUNT))
    return (
        sum((policy.act(observations, noise).double() for noise in noises), torch.zeros(shape))
        / ACTION_SAMPLE_COUNT
    )


class RankingTask:
    """Holds the log as tensors, and the pool: the candidates first, then `derived` policies made from them.

    With `logger`, a clone of the logging policy, the pool ends with that instead.
    """

    def __init__(
        self,
        log: Trajectories,
        candidates: Mapping[str, Policy],
        objective: Objective,
        derived: int = 0,
        seed: int = 0,
        logger: Policy | None = None,
    ) -> None:
        self.log, self.objective, self.seed, self.names = log, objective, seed, list(candidates)
        self.steps = Transitions(*(torch.from_numpy(getattr(log, name)) for name in Transitions._fields))
        self.start_rows = torch.from_numpy(np.flatnonzero(log.episode_starts))
        self.backup_rows = torch.from_numpy(np.flatnonzero(log.has_next | log.terminals))
        if not len(self.backup_rows):
            raise InputError(f"{log.name}: no step has a next state or is terminal; at least one is needed.")
        generator = self.create_generator("pool")
        sample = self.steps.take(self.sample_rows(min(len(log), 16_384), generator))
        sources = [*candidates.values(), *([] if logger is None else [logger])]
        if derived:
            sources.append(clone_behaviour(sample.observations, sample.actions, log.discrete, generator))
        mixtures = [PolicyMixture(index, index) for index in range(len(sources))]
        mixtures += sample_mixtures(len(sources), max(derived - 1, 0), generator)
        self.pool = PolicyPool(sources, mixtures, sample.actions)
        self.action_limit = _compute_action_limit(log)
        probe = self.steps.take(self.sample_rows(2048, self.create_generator("gaps")))
        actions = self.act(probe.observations, self.create_generator("gap noise"))
        variance = float(probe.actions.var(0, correction=0).sum()) or 1.0
        # The root mean square distance from the logged actions, in their standard deviations.
        self.action_gaps = ((actions - probe.actions).square().sum(-1).mean(-1) / variance).sqrt()
        # For each candidate, the index of the first one that takes the same actions on the probe.
        own = actions[: len(self.names)].flatten(1)
        self.first_equal = (torch.cdist(own, own, p=math.inf) <= 1e-5 * variance**0.5).int().argmax(1)
        # The same distance as `action_gaps`, between each two candidates.
        self.action_distances = (
            torch.cdist(own.double(), own.double()) / (len(probe.actions) * variance) ** 0.5
        )

    def create_generator(self, purpose: str) -> torch.Generator:
        return torch.Generator().manual_seed(derive_seed(self.seed, purpose))

    def sample_rows(self, count: int, generator: torch.Generator) -> Tensor:
        return sample_rows_evenly(torch.arange(len(self.log)), count, generator)

    def build_steps(self, history: History, rows: Tensor | None = None) -> Transitions:
        """Return the logged steps or their `rows`, with `history` appended to all but the next observations."""
        times = compute_episode_times(torch.from_numpy(self.log.episode_starts))
        states = history.build_states(self.steps.observations, self.steps.actions, times, rows)
        steps = (self.steps if rows is None else self.steps.take(rows))._replace(observations=states)
        if history.clock_length < self.objective.steps:
            return steps
        # The clock's last step ends the return, so its reward counts even where no next state was logged.
        return steps._replace(terminals=steps.terminals | ((states[:, -1] > 0) & ~steps.has_next))

    def find_held_out_rows(self, rows: Tensor) -> Tensor:
        """Return which of `rows` the neural model is tested on: runs of 16 rows, up to a sixteenth of the log."""
        period = max(HELD_OUT_PERIOD, len(self.log) // MAX_HELD_OUT_ROWS)
        return rows // HELD_OUT_PERIOD % period == HELD_OUT_PERIOD // 2

    def align_to_pool(self, values: Mapping[str, float]) -> Tensor:
        """Values for the whole pool, NaN where none is given."""
        known = [values.get(name, math.nan) for name in self.names]
        return torch.tensor(known + [math.nan] * (len(self.pool) - len(known)), dtype=torch.float64)

    def compute_digests(self) -> dict[str, str]:
        policies = zip(self.names, self.pool.sources, strict=False)
        return {
            "the trajectories": self.log.digest(),
            "the order of the policies": compute_digest(self.names),
            **{f"the policy {name}": policy.digest() for name, policy in policies},
        }

    @cached_property
    def spec(self) -> dict[str, Any]:
        return {**build_spec(self.log), **self.objective._asdict(), "policies": len(self.pool)}

    @cached_property
    def return_range(self) -> tuple[float, float]:
        """The least and greatest return that rewards within their plausible range allow."""
        (low, high), terminals = self.spec["reward_range"], self.log.terminals
        if not terminals.any():
            return low * self.objective.mass, high * self.objective.mass
        mass = self.objective.mass if self.log.rewards[~terminals].any() else 1.0
        return min(low, 0.0) * mass, max(high, 0.0) * mass

    @torch.no_grad()
    def act(self, observations: Tensor, generator: torch.Generator) -> Tensor:
        """Every policy's action at the same states: (policies, states, action)."""
        noise = torch.randn(len(observations), self.pool.noise_size, generator=generator)
        chunks = zip(observations.split(CHUNK_ROW_COUNT), noise.split(CHUNK_ROW_COUNT), strict=True)
        with torch.autocast("cpu", enabled=False), use_fast_matmul(observations.device):
            actions = torch.cat([self.pool.act(states[None], draws) for states, draws in chunks], dim=1)
        for name, own_actions in zip(self.names, actions, strict=False):
            if cause := _describe_invalid_actions(own_actions, self.action_limit):
                raise InputError(f"Policy {name!r}: {cause}.")
        return actions

    def limit_cached_states(self, state_count: int) -> int:
        """Return `state_count`, reduced so that the pool's actions at that many states fit in memory."""
        return max(256, min(state_count, MAX_CACHED_ACTIONS // (len(self.pool) * self.log.action_size)))

    @cached_property
    def backups(self) -> Backups:
        generator = self.create_generator("backups")
        count = self.limit_cached_states(min(max(4 * len(self.backup_rows), MIN_BACKUPS), MAX_BACKUPS))
        steps = self.steps.take(
            self._oversample_early_steps(sample_rows_evenly(self.backup_rows, count, generator))
        )
        start_rows = sample_rows_evenly(
            self.start_rows, self.limit_cached_states(CACHED_START_COUNT), generator
        )
        starts = self.steps.observations[start_rows]
        next_actions = self.act(steps.next_observations, generator)
        phases = torch.rand(count, generator=generator)
        return Backups(steps, next_actions, starts, self.act(starts, generator), phases)

    def _oversample_early_steps(self, rows: Tensor) -> Tensor:
        """Replace some of `rows` by steps drawn in proportion to their weight in a short return.

        Such a return depends on an episode's early steps, which are too small a part of a long log to be fitted well.
        """
        if self.objective.mass > MAX_BOOTSTRAPPED_STEPS:
            return rows
        times = compute_episode_times(torch.from_numpy(self.log.episode_starts))[self.backup_rows].double()
        cumulative = (self.objective.discount**times * (times < self.objective.steps)).cumsum(0)
        share = min(EARLY_STEP_SHARE, MAX_OVERSAMPLING * float(cumulative[-1]) / len(cumulative))
        choices, draws = torch.rand(
            2, len(rows), generator=self.create_generator("opening"), dtype=torch.float64
        )
        early_rows = self.backup_rows[torch.searchsorted(cumulative, draws * cumulative[-1])]
        return early_rows.where(choices < share, rows)

    def compute_rarity_weights(self) -> Tensor:
        """Return sampling weights that are higher for rare states and actions, and for an episode's early steps.

        Candidates visit states that are rare in the log, and every rollout includes the early steps.
        The weights depend on a step's inputs alone, so what a model learns of its outcome is not biased.
        """
        scalers = Scaler(self.spec["observations"]), Scaler(self.spec["actions"])

        def standardize_rows(rows: Tensor) -> Tensor:
            return torch.cat(
                [scale(part[rows]) for scale, part in zip(scalers, self.steps, strict=False)], 1
            ).double()

        matrix = compute_whitening_matrix(
            standardize_rows(self.sample_rows(16_384, self.create_generator("rarity")))
        )
        chunks = map(standardize_rows, torch.arange(len(self.log)).split(CHUNK_ROW_COUNT))
        distances = torch.cat([(chunk @ matrix).square().sum(1) for chunk in chunks])
        rarity = (distances / distances.mean()).nan_to_num(1.0).clamp(0.3, 10)
        early = 1 / (10 + compute_episode_times(torch.from_numpy(self.log.episode_starts)).double())
        return 0.75 * rarity / rarity.sum() + 0.25 * early / early.sum()

    def sample_episode_rows(self) -> Tensor:
        """The rows of whole episodes, taken at random from a log that has more than `MAX_EPISODE_ROWS`."""
        lengths = torch.from_numpy(self.log.episode_lengths)
        order = torch.randperm(len(lengths), generator=self.create_generator("episodes"))
        selected = torch.zeros(len(lengths), dtype=torch.bool)
        selected[order[lengths[order].cumsum(0) - lengths[order] < MAX_EPISODE_ROWS]] = True
        return selected.repeat_interleave(lengths).nonzero()[:MAX_EPISODE_ROWS, 0]
