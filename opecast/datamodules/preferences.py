"""Preference pairs, split by prompt for cross-fitting."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from opecast.data.bandit.folds import split_members
from opecast.data.preferences.batches import PairBatch, PairQueries, Pairs
from opecast.data.preferences.inputs import DEFAULT_MODEL, PairInputs, build_pair_inputs
from opecast.data.preferences.pairs import read_pairs
from opecast.data.preferences.sets import read_sets
from opecast.data.preferences.simulated import simulate_pairs
from opecast.datamodules.steps import Batches, StepDataModule
from opecast.utilities.fingerprint import compute_digest, derive_seed

MAX_HELD_OUT_PAIRS = 2048
CHUNK_PAIR_COUNT = 2048


class PreferenceDataModule(StepDataModule):
    """Trains on `pairs`, and predicts `queries` (by default the same pairs) from members that never saw the prompt."""

    def __init__(
        self, pairs: PairInputs, queries: PairInputs | None = None, batch_size: int = 64, seed: int = 0
    ) -> None:
        self.pairs = pairs.select_labelled()
        self.queries = pairs if queries is None else queries
        self.batch_size = batch_size
        super().__init__(seed, int(np.clip(len(self.pairs) // (2 * batch_size), 10, 200)))

    @property
    def spec(self) -> dict[str, Any]:
        return {"scaler": self.pairs.compute_scaler(), "embedding_model": self.pairs.model}

    def digest(self) -> str:
        return compute_digest(self.pairs.features, self.pairs.first_wins, self.pairs.prompts, self.seed)

    def setup(self, stage: str) -> None:
        self._fold_members = split_members(self.module.members)
        if stage != "fit":
            return
        train, held_out = zip(*self.pairs.split_member_rows(self.module.members, self.seed), strict=True)
        self._train = self._move_pairs(self.pairs, [np.resize(rows, len(self.pairs)) for rows in train])
        self._train_sizes = torch.tensor([[len(rows)] for rows in train], device=self.device)
        size = min(MAX_HELD_OUT_PAIRS, max(map(len, held_out)))
        self._held_out = self._train._replace(
            rows=self._stack_rows([np.resize(rows, size) for rows in held_out])
        )

    def sample_rows(self, max_count: int) -> tuple[Pairs, np.ndarray]:
        """Return a sample of the training pairs, with (1, batch) rows, and each one's fold."""
        rows = np.random.default_rng(derive_seed(self.seed, "sample")).permutation(len(self.pairs))[
            :max_count
        ]
        return self._train._replace(rows=self._stack_rows([rows])), self.pairs.folds(self.seed)[rows]

    def _stack_rows(self, rows: list[np.ndarray]) -> Tensor:
        return torch.from_numpy(np.stack(rows)).to(self.device)

    def _move_pairs(self, pairs: PairInputs, rows: list[np.ndarray]) -> Pairs:
        first_wins = torch.tensor(pairs.first_wins, dtype=torch.float32, device=self.device)
        return Pairs(self._stack_rows(rows), self.module.scale_features(pairs).to(self.device), first_wins)

    def training_batch(self, generator: torch.Generator) -> PairBatch:
        shape = len(self._train_sizes), self.batch_size
        indices = torch.randint(2**31 - 1, shape, generator=generator, device=self.device) % self._train_sizes
        return PairBatch(self._train._replace(rows=self._train.rows.gather(1, indices)), self._held_out)

    def val_dataloader(self) -> Batches:
        return self._build_loader(~self._mark_test_pairs())

    def test_dataloader(self) -> Batches:
        return self._build_loader(self._mark_test_pairs())

    def predict_dataloader(self) -> Batches:
        return self._build_loader(np.ones(len(self.queries), bool))

    def _mark_test_pairs(self) -> np.ndarray:
        """A fifth of the prompts. Their codes are hashes."""
        return self.queries.prompts % 5 == 0

    def _build_loader(self, included: np.ndarray) -> Batches:
        folds, pairs = self.queries.folds(self.seed), self._move_pairs(self.queries, [np.arange(0)])
        labelled = not np.isnan(self.queries.first_wins).any()
        chunks = [
            (rows, members)
            for fold, members in enumerate(self._fold_members)
            for rows in self._stack_rows([np.flatnonzero(included & (folds == fold))])[0].split(
                CHUNK_PAIR_COUNT
            )
        ]
        return self.shard_chunks(
            chunks, lambda rows, members: PairQueries(pairs._replace(rows=rows[None]), members, labelled)
        )


class PreferenceFiles(PreferenceDataModule):
    """The pairs in some files, pooled.

    Args:
        embedding_model: A Hugging Face name or a directory, for files that hold no embeddings.
        cache: The directory of cached embeddings.
    """

    def __init__(
        self,
        files: list[str],
        embedding_model: str = DEFAULT_MODEL,
        cache: str | None = None,
        batch_size: int = 64,
        seed: int = 0,
    ) -> None:
        parts = [build_pair_inputs(pairs, embedding_model, cache) for pairs in read_sets(files).values()]
        super().__init__(PairInputs.join(parts), None, batch_size, seed)


class SimulatedPreferences(PreferenceDataModule):
    """Simulated pairs, which need no download. A fraction `noise` of the labels are random."""

    def __init__(self, count: int = 1000, noise: float = 0.0, batch_size: int = 64, seed: int = 0) -> None:
        pairs = read_pairs(simulate_pairs(count, noise=noise, seed=seed), "the simulated pairs")
        super().__init__(build_pair_inputs(pairs), None, batch_size, seed)
