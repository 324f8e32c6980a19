"""Logged bandit rows, split for cross-fitting."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from opecast.data.bandit.batches import LoggedRows, Queries, TrainingBatch
from opecast.data.bandit.encoding import BanditEncoding
from opecast.data.bandit.folds import FOLD_COUNT, FoldSplit, split_members, split_rows
from opecast.data.bandit.log import BanditLog, Target
from opecast.datamodules.steps import Batches, StepDataModule
from opecast.nn.stacked import ALL
from opecast.utilities.fingerprint import compute_digest, derive_seed

# Each member selects its best weights on this fraction of the rows outside its fold, up to a limit.
HELD_OUT_FRACTION, MAX_HELD_OUT_ROWS, MAX_HELD_OUT_FLOATS = 0.15, 4096, 2**24
TEST_FRACTION, MAX_VALIDATION_ROWS = 0.2, 50_000
MAX_SAMPLE_FLOATS = 2**23
QUERY_COUNT = 4096


class LoggedDataModule(StepDataModule):
    """Each fold of the rows is hidden from a fifth of the members, and only those members predict it.

    Cross-fitting therefore costs one training. Validation uses the first 80% of each fold and test the rest,
    so no choice made on validation metrics has seen a test row. Prediction uses every row.

    Args:
        encoding: An encoding shared with other logs. By default it is fitted to this one.
        batch_size: Rows per member and step. By default it grows with the log, as does `steps_per_epoch`.
        folds: By default, the rows are split at random.
    """

    def __init__(
        self,
        log: BanditLog,
        encoding: BanditEncoding | None = None,
        batch_size: int | None = None,
        steps_per_epoch: int | None = None,
        seed: int = 0,
        folds: FoldSplit | None = None,
    ) -> None:
        super().__init__(seed, steps_per_epoch or int(np.clip(len(log) // 200, 15, 50)))
        self.log, self.labels = log, log.labels
        self.encoding = encoding or BanditEncoding.fit([log])
        self.batch_size = batch_size or (128 if len(log) < 4000 else 256 if len(log) < 200_000 else 512)
        self.folds = folds or split_rows(len(log), seed)
        self._digest = compute_digest(log.fingerprint, seed, *(folds or ()))
        self._is_training_log = True
        self._query: tuple[pd.DataFrame, Mapping[str, Target]] | None = None

    @property
    def spec(self) -> dict[str, Any]:
        return {"encoding": self.encoding.to_spec(), "rows": self.digest()}

    def digest(self) -> str:
        """It identifies the rows and their folds: only on these can a model's predictions be cross-fitted."""
        return self._digest

    @cached_property
    def contexts(self) -> np.ndarray:
        if self._is_training_log:
            return self.encoding.encode_training_contexts(self.log, self.folds)
        return self.encoding.contexts.transform(self.log.features)

    def encode_actions(self, actions: np.ndarray) -> np.ndarray:
        """Indices into `labels` as the encoding's action codes, or continuous actions standardised."""
        if self.labels is None:
            return self.encoding.scale_actions(actions[..., None])[..., 0]
        return self.encoding.get_action_codes(self.labels)[actions]

    def encode_slot_actions(self, targets: Mapping[str, Target], logged: bool = True) -> np.ndarray:
        """(rows, slots) encoded actions: the logged one, then each target's."""
        first = [self.log.actions[:, None]] if logged else []
        return self.encode_actions(np.hstack([*first, *(target.actions for target in targets.values())]))

    def query(self, features: pd.DataFrame | None, targets: Mapping[str, Target] | None = None) -> None:
        """Make prediction run on new contexts, with all members. None restores the log's rows."""
        self._query = None if features is None else (features, targets or {})

    def describe_queries(self) -> tuple[pd.Index | None, Mapping[str, Target], int]:
        """The ids of the rows that the loaders give, their targets, and the index of the first target's slot."""
        return (None, self._query[1], 0) if self._query else (self.log.row_names, self.log.targets, 1)

    def setup(self, stage: str) -> None:
        self._fold_members = split_members(self.module.members)
        is_training_log = stage == "fit" or self.module.hparams["spec"]["rows"] == self.digest()
        if (self.module.encoding, is_training_log) != (self.encoding, self._is_training_log):
            self.encoding, self._is_training_log = self.module.encoding, is_training_log
            self.__dict__.pop("contexts", None)
        self._contexts = self._to_tensor(self.contexts)
        self._actions = self._to_tensor(self.encode_actions(self.log.actions))
        self._rewards = self._to_tensor(self.encoding.scale_rewards(self.log.rewards))
        self._action_table = self._to_tensor(self.encoding.build_action_table())
        # Repeated, so that a ring of rows may run past the end.
        self._order = self._to_tensor(np.tile(self.folds.order, 2))
        candidates = self.log.candidates
        self._candidates = (
            None if candidates is None else self._to_tensor(self.encoding.scale_actions(candidates))
        )
        self._weights = [
            None if weights is None else self._to_tensor((weights / weights.mean()).astype(np.float32))
            for weights in (self.log.reward_weights, self.log.sample_weights)
        ]
        if stage == "fit":
            self._assign_member_rows(self.module.members)

    def _to_tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device)

    def _assign_member_rows(self, member_count: int) -> None:
        """Give each member a ring of the rows outside its fold. It begins with the member's held-out rows."""
        per_fold = member_count // FOLD_COUNT
        member = torch.arange(member_count, device=self.device)[:, None]
        edges = torch.tensor(self.folds.edges, device=self.device)
        self._ring_start = edges[member // per_fold + 1]
        self._ring_size = len(self.log) - (self._ring_start - edges[member // per_fold])
        self._ring_offset = self._ring_size * (member % per_fold) // per_fold
        self._min_ring_size = int(self._ring_size.min())
        width = self.contexts.shape[1] + self.encoding.action_size
        limit = int(np.clip(MAX_HELD_OUT_FLOATS // (member_count * width), 256, MAX_HELD_OUT_ROWS))
        expected = round(HELD_OUT_FRACTION * len(self.log) * (FOLD_COUNT - 1) / FOLD_COUNT)
        self._held_out_count = min(limit, expected, self._min_ring_size // 2)
        self._held_out = self._gather_ring_rows(torch.arange(self._held_out_count, device=self.device))

    def _gather_ring_rows(self, indices: Tensor) -> LoggedRows:
        return self._gather_rows(
            self._order.take(self._ring_start + (self._ring_offset + indices) % self._ring_size)
        )

    def _gather_action_inputs(self, rows: Tensor, actions: Tensor) -> Tensor:
        if self._candidates is not None:
            return self._candidates[rows, actions]
        return actions[..., None] if self.labels is None else _take_rows(self._action_table, actions)

    def _gather_rows(self, rows: Tensor) -> LoggedRows:
        actions = self._actions.take(rows)
        candidates = None if self._candidates is None else self._candidates[rows]
        inputs = self._gather_action_inputs(rows, actions)
        weights = (None if each is None else each.take(rows) for each in self._weights)
        return LoggedRows(
            _take_rows(self._contexts, rows), inputs, actions, self._rewards.take(rows), candidates, *weights
        )

    def sample_rows(self, max_count: int) -> tuple[LoggedRows, np.ndarray]:
        """Return a bounded sample of the rows in random order, with no members axis, and each row's fold."""
        indices = self._sample_indices(max_count)
        fold_ids = np.searchsorted(self.folds.edges, indices, "right") - 1
        return self._gather_rows(self._to_tensor(self.folds.order[indices])), fold_ids

    def sample_in_sample_contexts(self, max_count: int) -> Tensor:
        """Return the contexts of `sample_rows(max_count)`, with level means that include the row's own fold."""
        rows = self.folds.order[self._sample_indices(max_count)]
        return self._to_tensor(self.encoding.encode_in_sample_contexts(self.log)[rows])

    def _sample_indices(self, max_count: int) -> np.ndarray:
        width = self.contexts.shape[1] + self.encoding.action_size
        count = min(len(self.log), max_count, max(MAX_SAMPLE_FLOATS // width, MAX_HELD_OUT_ROWS))
        return np.random.default_rng(derive_seed(self.seed, "sample")).choice(len(self.log), count, False)

    def training_batch(self, generator: torch.Generator) -> TrainingBatch:
        bounds, shape = (self._held_out_count, self._min_ring_size), (len(self._ring_size), self.batch_size)
        indices = torch.randint(*bounds, shape, generator=generator, device=self.device)
        return TrainingBatch(self._gather_ring_rows(indices), self._held_out)

    def val_dataloader(self) -> Batches:
        return self._build_loader(0.0, min(1 - TEST_FRACTION, MAX_VALIDATION_ROWS / len(self.log)))

    def test_dataloader(self) -> Batches:
        return self._build_loader(1 - TEST_FRACTION, 1.0)

    def predict_dataloader(self) -> Batches:
        return self._build_loader(0.0, 1.0)

    def _build_loader(self, start: float, stop: float) -> Batches:
        """The rows between these fractions of each fold, or all rows if the model was not trained on them."""
        features, targets = self._query or (None, self.log.targets)
        slots = self._to_tensor(self.encode_slot_actions(targets, logged=features is None))
        contexts = (
            self._contexts
            if features is None
            else self._to_tensor(self.encoding.contexts.transform(features))
        )
        groups = [(torch.arange(len(slots), device=self.device), ALL)]
        if features is None and self._is_training_log:
            folds = self._order[: len(self.log)].tensor_split(self.folds.edges[1:-1])
            parts = [rows[round(start * len(rows)) : round(stop * len(rows))] for rows in folds]
            groups = list(zip(parts, self._fold_members, strict=True))
        size = max(1, QUERY_COUNT // max(slots.shape[1], 1))

        def build_batch(rows: Tensor, members: slice) -> Queries:
            inputs = self._gather_action_inputs(rows[:, None], slots[rows])
            logged = self._gather_rows(rows[None]) if features is None else None
            return Queries(rows, members, _take_rows(contexts, rows), inputs, logged)

        return self.shard_chunks(
            [(chunk, members) for rows, members in groups for chunk in rows.split(size)], build_batch
        )


def _take_rows(table: Tensor, rows: Tensor) -> Tensor:
    """`table[rows]`, by the faster whole-row copy."""
    return table.index_select(0, rows.flatten()).view(*rows.shape, table.shape[1])
