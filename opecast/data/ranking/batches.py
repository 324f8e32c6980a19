"""The batches and step outputs that the ranking DataModules, modules and callbacks share."""

from typing import NamedTuple

import torch
from torch import Tensor

from opecast.policies.pool import PolicyPool
from opecast.utilities.fingerprint import derive_seed


class Transitions(NamedTuple):
    """Logged steps, in their own units. Every field has a leading batch axis."""

    observations: Tensor
    actions: Tensor
    rewards: Tensor
    next_observations: Tensor
    has_next: Tensor
    terminals: Tensor

    def take(self, rows: Tensor) -> "Transitions":
        return Transitions(*(column.index_select(0, rows) for column in self))


class Backups(NamedTuple):
    """Logged steps and start states, with what each policy would do next."""

    steps: Transitions
    next_actions: Tensor  # (policies, batch, action)
    start_observations: Tensor  # (starts, observation)
    start_actions: Tensor  # (policies, starts, action)
    phases: Tensor  # (batch,) uniform on [0, 1): each step's relative position in a finite horizon

    def take(self, rows: Tensor, starts: Tensor, phases: Tensor) -> "Backups":
        return Backups(
            self.steps.take(rows),
            self.next_actions.index_select(1, rows),
            self.start_observations.index_select(0, starts),
            self.start_actions.index_select(1, starts),
            phases,
        )


class Evaluation(NamedTuple):
    """All that a trained worker needs to estimate every policy's return."""

    pool: PolicyPool
    episodes: Transitions  # whole episodes, concatenated
    times: Tensor  # each row's step index within its episode
    action_log_probs: Tensor | None
    start_observations: Tensor
    backups: Backups | None
    seed: int
    truth: Tensor | None  # (policies,), NaN where unknown. Only callbacks read it
    held_out: Transitions | None = None  # steps that training left out

    def create_generator(self, purpose: str) -> torch.Generator:
        return torch.Generator(self.times.device).manual_seed(derive_seed(self.seed, purpose))


class WorkerId(NamedTuple):
    """An estimator and one of its seeds. Its string form, such as "model/0", is the stored name."""

    kind: str
    seed: int

    def __str__(self) -> str:
        return f"{self.kind}/{self.seed}"

    @staticmethod
    def parse(name: str) -> "WorkerId":
        kind, _, seed = name.rpartition("/")
        return WorkerId(kind, int(seed))


class Estimates(NamedTuple):
    """Workers' estimated returns. Tensors are (workers, policies) unless marked."""

    workers: list[str]  # `str(WorkerId)`, since cached estimates hold plain values only
    values: Tensor  # NaN where a worker gives no estimate
    errors: Tensor  # the standard error of sampling, or 0 where it is unknown
    reach: Tensor  # the share of the return that was observed and not extrapolated
    converged: Tensor  # (workers,)
    diverged: Tensor  # (workers,)
    diagnostics: dict[str, Tensor]  # each (policies,)

    @property
    def worker_ids(self) -> list[WorkerId]:
        return [WorkerId.parse(name) for name in self.workers]

    def get_rows(self, kind: str) -> list[int]:
        return [row for row, worker in enumerate(self.worker_ids) if worker.kind == kind]

    @property
    def scores(self) -> Tensor:
        """The mean over the seeds of the last kind of worker, which is the module's own."""
        rows = self.get_rows(self.worker_ids[-1].kind)
        return torch.where(self.diverged[rows, None], torch.nan, self.values[rows]).nanmean(0)

    @staticmethod
    def join(*parts: "Estimates") -> "Estimates":
        workers, values, errors, reach, converged, diverged, diagnostics = zip(*parts, strict=True)
        return Estimates(
            [name for names in workers for name in names],
            torch.cat(values),
            torch.cat(errors),
            torch.cat(reach),
            torch.cat(converged),
            torch.cat(diverged),
            {name: value for each in diagnostics for name, value in each.items()},
        )


class PolicyViews(NamedTuple):
    """A ranker's input: each policy's actions at the same states."""

    observations: Tensor  # (states, observation), or (sets, states, observation) when predicting
    actions: Tensor  # (policies, *those leading axes, action)
    rollout_features: Tensor  # (policies, features): the rollout features, of which there may be none
    truth: Tensor | None = None  # only callbacks read it


class PolicyPairs(NamedTuple):
    """A few policies, with each worker's label for every ordered pair of them."""

    views: PolicyViews
    labels: Tensor  # (workers, policies, policies): the probability that the row beats the column
    weights: Tensor  # the same shape; 0 where a worker gives no label


class Comparisons(NamedTuple):
    """A ranker's output."""

    scores: Tensor  # (policies,)
    wins: Tensor  # (policies, policies): the probability that the row beats the column
