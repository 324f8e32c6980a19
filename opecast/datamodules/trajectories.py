"""Batches of logged steps, for the workers."""

from functools import cached_property
from typing import Any

import torch
from lightning.fabric.utilities import move_data_to_device
from torch import Tensor

from opecast.data.point_mass import point_mass
from opecast.data.ranking.batches import Backups, Evaluation, Transitions
from opecast.data.ranking.history import History
from opecast.data.ranking.policy_tables import read_returns
from opecast.data.ranking.task import RankingTask, choose_objective
from opecast.data.sequential.return_settings import check_return_settings
from opecast.data.sequential.sources import read_trajectories
from opecast.data.sequential.spec import compute_statistics
from opecast.datamodules.steps import Batches, StepDataModule
from opecast.functional.stepwise_weights import compute_episode_times
from opecast.utilities.errors import InputError
from opecast.utilities.fingerprint import compute_digest, derive_seed

DEFAULT_BATCH_SIZE = 128


class TaskDataModule(StepDataModule):
    """Loads a log and policies. Validation, test and prediction are one batch that holds every policy."""

    def __init__(
        self,
        trajectories: Any,
        policies: Any,
        discount: float | None,
        horizon: int | None,
        truth: Any,
        seed: int,
        steps_per_epoch: int,
    ) -> None:
        super().__init__(seed, steps_per_epoch)
        check_return_settings(discount, horizon)
        self.example = None
        if trajectories is None:
            if policies is not None:
                raise InputError("Policies were given without the trajectories to evaluate them on.")
            self.example = point_mass()
            trajectories, policies, truth = self.example
        if isinstance(trajectories, RankingTask):
            self.task = trajectories
        else:
            log = read_trajectories(trajectories)
            loaded = log.load_policies(policies or [])
            self.task = RankingTask(log, loaded, choose_objective(log, discount, horizon), seed=seed)
        self.truth: Tensor | None = None
        if truth is not None:
            self.truth = self.task.align_to_pool(read_returns(truth, self.task.names, "truth"))

    def digest(self) -> str:
        return compute_digest(self.task.compute_digests())

    def evaluation_batch(self) -> Any:
        raise NotImplementedError

    def val_dataloader(self) -> Batches:
        return Batches(1, lambda _: self.evaluation_batch())

    def test_dataloader(self) -> Batches:
        return self.val_dataloader()

    def predict_dataloader(self) -> Batches:
        return self.val_dataloader()

    def sample_indices(self, upper_bound: int, count: int, generator: torch.Generator) -> Tensor:
        return torch.randint(upper_bound, (count,), generator=generator, device=self.device)


class TrajectoryDataModule(TaskDataModule):
    """Logged steps, and what each policy would do after them.

    Args:
        trajectories: An HDF5 file, a D4RL or Minari id, or a dict of arrays. By default, a simulated example.
        policies: Policy files and directories, or a mapping from names to files, modules or callables.
        discount: The discount of the return. By default, 1.
        horizon: The steps in the return. By default, the log's time limit, or no limit if discounted.
        truth: A table of true returns, with the columns policy and return. Only metrics read it.
        batch_size: Steps in a batch. All members and policies share it. By default the module chooses, or 128.
        policy_actions: Whether batches hold the policies' actions. The dynamics model needs none.
        favour_rare: Sample unusual steps more often, in batches with no policy actions. It helps a model extrapolate.
        seed: Seed of the batches.
        steps_per_epoch: Steps between metric rows, validations and checkpoints.
        history: For the dynamics model: the numbers of past actions and of past changes of the observation that it
            reads, and the length of its clock, or 0 for none.
        hold_out: With `favour_rare`, leave up to a sixteenth of the steps out of training, to test the model on.
    """

    def __init__(
        self,
        trajectories: Any = None,
        policies: Any = None,
        discount: float | None = None,
        horizon: int | None = None,
        truth: Any = None,
        batch_size: int | None = None,
        policy_actions: bool = True,
        favour_rare: bool = False,
        seed: int = 0,
        steps_per_epoch: int = 100,
        history: tuple[int, int, int] = (0, 0, 0),
        hold_out: bool = False,
    ) -> None:
        super().__init__(trajectories, policies, discount, horizon, truth, seed, steps_per_epoch)
        if any(history) and policy_actions:
            raise InputError(
                f"history={tuple(history)} is for the dynamics model, and needs policy_actions=False."
            )
        self.history, self.hold_out = History(*history), hold_out
        self.batch_size, self._has_default_size = batch_size or DEFAULT_BATCH_SIZE, batch_size is None
        self.policy_actions, self.favour_rare = policy_actions, favour_rare

    @property
    def spec(self) -> dict[str, Any]:
        spec = {**self.task.spec, "step_count": len(self.task.log)}
        if any(self.history):
            statistics = compute_statistics(self.host_steps.observations.numpy())
            spec |= {"observations": statistics, "history": list(self.history)}
        return spec

    def setup(self, stage: str) -> None:
        if self._has_default_size:
            self.batch_size = getattr(self.module, "default_batch_size", DEFAULT_BATCH_SIZE)

    @cached_property
    def host_steps(self) -> Transitions:
        return self.task.build_steps(self.history)

    @cached_property
    def steps(self) -> Transitions:
        return move_data_to_device(self.host_steps, self.device)

    @cached_property
    def is_held_out(self) -> Tensor:
        return self.task.find_held_out_rows(torch.arange(len(self.task.log))) & self.hold_out

    @cached_property
    def backups(self) -> Backups:
        return move_data_to_device(self.task.backups, self.device)

    @cached_property
    def cumulative_rarity(self) -> Tensor:
        weights = self.task.compute_rarity_weights()
        if self.hold_out:
            weights = weights * ~self.is_held_out / weights[~self.is_held_out].sum()
        return weights.cumsum(0)[:-1].to(self.device)

    def training_batch(self, generator: torch.Generator) -> Transitions | Backups:
        if self.favour_rare and not self.policy_actions:
            uniforms = torch.rand(
                self.batch_size, generator=generator, device=self.device, dtype=torch.float64
            )
            return self.steps.take(torch.searchsorted(self.cumulative_rarity, uniforms))
        if not self.policy_actions:
            return self.steps.take(self.sample_indices(len(self.task.log), self.batch_size, generator))
        rows = self.sample_indices(len(self.backups.phases), self.batch_size, generator)
        starts = self.sample_indices(
            len(self.backups.start_observations), max(1, self.batch_size // 4), generator
        )
        phases = torch.rand(self.batch_size, generator=generator, device=self.device)
        return self.backups.take(rows, starts, phases)

    def evaluation_batch(self) -> Evaluation:
        task, rows = self.task, self.task.sample_episode_rows()
        log_probs = task.log.action_log_probs
        evaluation = Evaluation(
            pool=task.pool,
            episodes=self.host_steps.take(rows),
            times=compute_episode_times(torch.from_numpy(task.log.episode_starts)[rows]),
            action_log_probs=None if log_probs is None else torch.from_numpy(log_probs)[rows],
            start_observations=self.host_steps.observations[task.start_rows],
            backups=self.backups if self.policy_actions else None,
            seed=derive_seed(self.seed, "evaluation"),
            truth=self.truth,
            held_out=self.host_steps.take(self.is_held_out.nonzero()[:, 0])
            if self.is_held_out.any()
            else None,
        )
        return move_data_to_device(evaluation, self.device)
