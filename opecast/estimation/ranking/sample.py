"""The logged steps that the closed-form workers fit."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from opecast.data.ranking.batches import Transitions
from opecast.data.ranking.history import History
from opecast.data.ranking.task import RankingTask, sample_rows_evenly
from opecast.estimation.ranking.regression import FOLD_COUNT, CrossValidatedRidge, RandomFeatures
from opecast.functional.stepwise_weights import compute_episode_times

MAX_ROW_COUNT, MAX_TEST_ROW_COUNT = 32_768, 12_288
# A fold holds whole episodes, or runs of this many steps where episodes are longer.
MAX_BLOCK_LENGTH = 100


@dataclass(frozen=True, eq=False)
class StepSample:
    """At most `MAX_ROW_COUNT` logged steps. Their `observations` are states, which include the history."""

    task: RankingTask
    history: History
    rows: Tensor
    steps: Transitions
    folds: Tensor

    @staticmethod
    def draw(task: RankingTask, history: History, max_row_count: int = MAX_ROW_COUNT) -> "StepSample":
        rows = (
            task.sample_rows(
                min(len(task.log), task.limit_cached_states(max_row_count)), task.create_generator("sample")
            )
            .sort()
            .values
        )
        times = compute_episode_times(torch.from_numpy(task.log.episode_starts))
        block_length = max(1, min(MAX_BLOCK_LENGTH, len(times) // (2 * FOLD_COUNT)))
        folds = (times % block_length == 0).cumsum(0) % FOLD_COUNT
        return StepSample(task, history, rows, task.build_steps(history, rows), folds[rows])

    @cached_property
    def inputs(self) -> Tensor:
        return torch.cat([self.steps.observations, self.steps.actions], 1)

    @cached_property
    def changes(self) -> Tensor:
        return self.steps.next_observations - self.task.steps.observations[self.rows]

    @cached_property
    def outcomes(self) -> Tensor:
        """The standardised change of the observation, reward and terminal flag."""
        columns = torch.column_stack([self.changes, self.steps.rewards, self.steps.terminals.float()])
        return ((columns - columns.mean(0)) / columns.std(0, correction=0)).nan_to_num(0, 0, 0)

    @cached_property
    def features(self) -> RandomFeatures:
        """Random features, drawn again along the directions in which a first fit is nonlinear."""
        generator, stride = (
            self.task.create_generator("features"),
            math.ceil(len(self.rows) / MAX_TEST_ROW_COUNT),
        )
        inputs = self.inputs[::stride]
        first = RandomFeatures.sample(self.inputs, generator)
        ridge = CrossValidatedRidge(first(inputs), self.folds[::stride], first.list_penalties()[[4, 7]])
        coefficients = ridge.fit(self.outcomes[::stride]).coefficients
        # The reward counts as much as the whole observation.
        coefficients[:, -2] *= self.changes.shape[1] ** 0.5
        return RandomFeatures.sample(self.inputs, generator, first.compute_metric(inputs[::4], coefficients))

    @cached_property
    def ridge(self) -> CrossValidatedRidge:
        return CrossValidatedRidge(self.features(self.inputs), self.folds, self.features.list_penalties())

    def select_ridge(self, mask: Tensor) -> CrossValidatedRidge:
        """Return the regression on the rows in `mask`."""
        ridge = self.ridge
        return (
            ridge
            if mask.all()
            else CrossValidatedRidge(ridge.features[mask], self.folds[mask], ridge.penalties)
        )

    def draw_starts(self, count: int, generator: torch.Generator) -> Tensor:
        """Return `count` of the states in which logged episodes start."""
        starts = self.task.steps.take(sample_rows_evenly(self.task.start_rows, count, generator))
        return self.history.build_states(starts.observations, starts.actions, torch.zeros(count))
