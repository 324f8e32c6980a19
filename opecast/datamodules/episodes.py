"""The steps of logged episodes, split for cross-fitting."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from opecast.data.bandit.folds import FOLD_COUNT, split_members
from opecast.data.episodes.batches import TransitionBatch, TransitionQueries, Transitions
from opecast.data.episodes.inputs import EpisodeInputs
from opecast.datamodules.steps import Batches, StepDataModule
from opecast.utilities.fingerprint import compute_digest, derive_seed

# Each member selects its best weights on this fraction of the episodes outside its fold.
HELD_OUT_FRACTION, HELD_OUT_ROW_COUNT = 0.15, 4096
QUERY_COUNT = 8192


class EpisodeDataModule(StepDataModule):
    """Each fold of the episodes is hidden from a fifth of the members, and only those members evaluate it."""

    def __init__(
        self, inputs: EpisodeInputs, batch_size: int = 256, steps_per_epoch: int | None = None
    ) -> None:
        super().__init__(inputs.seed, steps_per_epoch or int(np.clip(len(inputs.log.steps) // 400, 20, 100)))
        self.inputs, self.batch_size = inputs, batch_size
        self._arrays = inputs.states, inputs.codes, inputs.responses

    @property
    def spec(self) -> dict[str, Any]:
        return {
            f"{name}_size": array.shape[1]
            for name, array in zip(("state", "code", "response"), self._arrays, strict=True)
        }

    def digest(self) -> str:
        return compute_digest(self.inputs.log.compute_digests(), self.seed)

    def setup(self, stage: str) -> None:
        self._tensors = [torch.from_numpy(array).to(self.device) for array in self._arrays]
        log, member_count = self.inputs.log, self.module.members
        self._fold_members = split_members(member_count)
        training_rows, held_out_rows = [], []
        for member in range(member_count):
            rng = np.random.default_rng(derive_seed(self.seed, "held out", member))
            is_available = self.inputs.fold_ids != member * FOLD_COUNT // member_count
            episodes = rng.permutation(np.flatnonzero(is_available[log.first_rows]))
            is_held_out = np.isin(log.episode_indices, episodes[: int(HELD_OUT_FRACTION * len(episodes)) + 1])
            training_rows.append(np.flatnonzero(is_available & ~is_held_out))
            held_out_rows.append(rng.permutation(np.flatnonzero(is_held_out)))
        sizes = [len(rows) for rows in training_rows]
        self._training_rows = torch.from_numpy(np.concatenate(training_rows)).to(self.device)
        self._sizes = torch.tensor(sizes, device=self.device)[:, None]
        self._starts = self._sizes.cumsum(0) - self._sizes
        count = min(max(map(len, held_out_rows)), HELD_OUT_ROW_COUNT)
        self._held_out = self._gather_rows(
            torch.from_numpy(np.stack([np.resize(rows, count) for rows in held_out_rows]))
        )

    def _gather_rows(self, rows: Tensor) -> Transitions:
        indices = rows.flatten().to(self.device)
        return Transitions._make(
            tensor.index_select(0, indices).unflatten(0, rows.shape) for tensor in self._tensors
        )

    def training_batch(self, generator: torch.Generator) -> TransitionBatch:
        draws = torch.randint(
            2**62, (len(self._sizes), self.batch_size), generator=generator, device=self.device
        )
        return TransitionBatch(
            self._gather_rows(self._training_rows[self._starts + draws % self._sizes]), self._held_out
        )

    def val_dataloader(self) -> Batches:
        chunks = [
            (rows, members)
            for fold, members in enumerate(self._fold_members)
            for rows in torch.from_numpy(np.flatnonzero(self.inputs.fold_ids == fold)).split(QUERY_COUNT)
        ]
        return self.shard_chunks(
            chunks, lambda rows, members: TransitionQueries(self._gather_rows(rows[None]), members)
        )

    def predict_dataloader(self) -> Batches:
        return self.val_dataloader()
