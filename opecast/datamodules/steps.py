"""Batches that depend only on the seed and their index, which makes a resumed run exact."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning.pytorch import LightningDataModule

from opecast.utilities.cuda_graphs import CudaGraphRunner, is_built_in
from opecast.utilities.fingerprint import derive_seed


class Batches:
    """A sized, lazy sequence of batches that are built on the device that uses them."""

    def __init__(self, batch_count: int, build_batch: Callable[[int], Any]) -> None:
        self.batch_count, self.build_batch = batch_count, build_batch

    def __len__(self) -> int:
        return self.batch_count

    def __iter__(self) -> Iterator[Any]:
        return map(self.build_batch, range(self.batch_count))

    # Lightning warns on a mid-epoch resume unless a loader has these. The Trainer's progress is all the state.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        return


class StepDataModule(LightningDataModule):
    """Samples each training batch, for all members, on the training device.

    An epoch is `steps_per_epoch` batches: the interval between validations, metric rows and checkpoints.
    """

    def __init__(self, seed: int = 0, steps_per_epoch: int = 100) -> None:
        super().__init__()
        self.seed, self.steps_per_epoch = seed, steps_per_epoch

    def __str__(self) -> str:
        # Lightning's version builds every loader, which needs a Trainer.
        return f"{type(self).__name__}(seed={self.seed}, steps_per_epoch={self.steps_per_epoch})"

    def training_batch(self, generator: torch.Generator) -> Any:
        """One batch, with all of its randomness sampled from `generator`."""
        raise NotImplementedError

    @property
    def replayable(self) -> bool:
        """Whether `training_batch` may be captured as a CUDA graph. Each batch then overwrites the previous."""
        return is_built_in(self)

    def digest(self) -> str:
        """A fingerprint of the data, so that `train.py` can refuse to resume on other data."""
        return ""

    @property
    def module(self) -> Any:
        return self.trainer and self.trainer.lightning_module

    @property
    def device(self) -> torch.device:
        return self.trainer.strategy.root_device if self.trainer else torch.device("cpu")

    def train_dataloader(self) -> Batches:
        generator = torch.Generator(self.device)
        runner = CudaGraphRunner(self.device, self.replayable, generator)

        def build_batch(index: int) -> Any:
            # `global_step` would repeat a batch under gradient accumulation.
            if (trainer := self.trainer) and not trainer.overfit_batches:  # type: ignore[attr-defined]
                index = trainer.fit_loop.total_batch_idx + 1
            return runner.run(self.training_batch, generator.manual_seed(derive_seed(self.seed, index)))

        return Batches(self.steps_per_epoch, build_batch)

    def shard_chunks(
        self, chunks: list[tuple[torch.Tensor, slice]], build_batch: Callable[[torch.Tensor, slice], Any]
    ) -> Batches:
        """This process's share of the (rows, members) chunks. Empty chunks pad it, so no row is repeated."""
        rank, world_size = (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)
        rows, members = chunks[0]
        local = [*chunks, *[(rows[:0], members)] * (-len(chunks) % world_size)][rank::world_size]
        return Batches(len(local), lambda index: build_batch(*local[index]))

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        return batch
