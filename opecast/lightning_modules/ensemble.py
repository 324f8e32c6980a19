"""One training step for all the members of an ensemble."""

import math
from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any

import torch
from lightning.pytorch.strategies import ParallelStrategy
from torch import Tensor
from torch.optim import Optimizer

from opecast.lightning_modules.base import Module
from opecast.lightning_modules.gradients import GradientBuffer
from opecast.optim.adamw import GraphedAdamW
from opecast.utilities.cuda_graphs import is_built_in
from opecast.utilities.hardware import use_fast_matmul

# Hidden activations of this many floats per layer stay in a CPU's cache between forward and backward.
CPU_CHUNK_FLOAT_COUNT = 2_400_000
# A GPU runs this many in about a millisecond. A smaller chunk takes no less time to launch.
GPU_CHUNK_FLOAT_COUNT = 2**24


class EnsembleModule(Module):
    """Trains independent members on the sum of their losses. Every parameter has a leading members axis.

    Under DDP each process trains a shard of the members, and the shards are exchanged once per epoch instead
    of averaging gradients at every step. A buffer with a leading members axis is exchanged too.
    """

    def __init__(self, members: int, learning_rate: float, weight_decay: float = 0.0) -> None:
        super().__init__()
        self.members, self.learning_rate, self.weight_decay = members, learning_rate, weight_decay
        self._gradients: GradientBuffer | None = None
        self.local_chunks: list[slice] = []
        self._shard: slice | None = None
        self._synchronized_step: int | None = None

    def member_losses(self, batch: Any, members: slice) -> Tensor:
        """One loss for each of `members`. Pass the slice on to every stacked network."""
        raise NotImplementedError

    def count_activations(self, batch: Any) -> int:
        """Floats in one member's widest layer. It sets how many members run at a time."""
        return 1

    def update_members(self, step: int, is_epoch_end: bool) -> None:
        """Update the state that the optimiser does not, such as weight averages, after `step` steps."""

    @property
    def replayable(self) -> bool:
        """Whether `member_losses` may be captured as a CUDA graph, and differentiated inside `training_step`."""
        return is_built_in(self)

    def split_members(self, members: slice, activation_count: int) -> list[slice]:
        """`members` in chunks of the size that suits the device."""
        size = self._get_chunk_size(activation_count)
        return [
            slice(start, min(start + size, members.stop))
            for start in range(members.start, members.stop, size)
        ]

    def _get_chunk_size(self, activation_count: int) -> int:
        float_count = CPU_CHUNK_FLOAT_COUNT if self.device.type == "cpu" else GPU_CHUNK_FLOAT_COUNT
        # Threads divide a chunk by member, so its size is even.
        return 2 * max(1, round(float_count / activation_count / 2)) if self.replayable else self.members

    def _assign_shard(self, activation_count: int) -> slice:
        # A GPU selects kernels by tensor shape, and training amplifies their different rounding. So a shard
        # there is made of the same chunks that one process would run.
        is_gpu_chunked = self.device.type != "cpu" and self.replayable
        unit = self._get_chunk_size(activation_count) if is_gpu_chunked else 1
        unit_count = math.ceil(self.members / unit)
        rank, world_size = self.trainer.global_rank, self.trainer.world_size
        start, stop = (math.ceil(unit_count * index / world_size) * unit for index in (rank, rank + 1))
        return slice(min(start, self.members), min(stop, self.members))

    def configure_optimizers(self) -> Any:
        trainable = [parameter for parameter in self.parameters() if parameter.requires_grad]
        return GraphedAdamW(trainable, self.learning_rate, weight_decay=self.weight_decay)

    def on_train_start(self) -> None:
        super().on_train_start()
        self._gradients = self._synchronized_step = None

    def on_train_epoch_start(self) -> None:
        # A fine-tuning callback freezes and unfreezes parameters between epochs.
        trainable = [id(parameter) for parameter in self.parameters() if parameter.requires_grad]
        if self._gradients and trainable != list(map(id, self._gradients.parameters.values())):
            self._gradients = None

    def on_train_end(self) -> None:
        self._gradients = None

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        if self._gradients is None:
            scaler = getattr(self.trainer.precision_plugin, "scaler", None)
            self._gradients = GradientBuffer(self, scaler, self.replayable)
            activation_count = self.count_activations(batch)
            self._shard = self._assign_shard(activation_count)
            # In place, since an optimiser may hold the list.
            self.local_chunks[:] = self.split_members(self._shard, activation_count)
        if len(self.local_chunks) == 1 and not self._gradients.runner.enabled:
            return self.member_losses(batch, self.local_chunks[0]).sum()
        return self._gradients.compute(batch, self.local_chunks)

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        if self._gradients:
            self._gradients.accumulate(1 / self.trainer.accumulate_grad_batches)
        if loss.requires_grad:
            super().backward(loss, *args, **kwargs)

    def configure_gradient_clipping(
        self,
        optimizer: Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: Any = None,
    ) -> None:
        """Clip the norm of each member separately: a global norm would couple the members."""
        if not gradient_clip_val:
            return
        if gradient_clip_algorithm == "value":
            self.clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)
            return
        gradients = [parameter.grad for parameter in self.parameters() if parameter.grad is not None]
        norms = torch.cat([gradient.reshape(self.members, -1) for gradient in gradients], 1).norm(dim=1)
        factors = (gradient_clip_val / (norms + 1e-6)).clamp_max(1)
        for gradient in gradients:
            gradient.movedim(0, -1).mul_(factors)

    def optimizer_step(
        self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Any = None
    ) -> None:
        strategy = self.trainer.strategy
        no_sync = strategy.block_backward_sync() if isinstance(strategy, ParallelStrategy) else nullcontext()
        with no_sync, use_fast_matmul(self.device):
            optimizer.step(closure=optimizer_closure)
        # Callbacks save checkpoints before this module's `on_train_batch_end`.
        step = self.global_step + 1
        if self.is_epoch_end(step):
            self._synchronize(step)
        else:
            self.update_members(step, is_epoch_end=False)

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self.is_epoch_end(self.global_step):
            self._synchronize(self.global_step)
            total = self.trainer.strategy.reduce(outputs["loss"].clone(), reduce_op="sum")
            loss = total * self.trainer.accumulate_grad_batches / self.members
            self.log("loss", loss, on_step=False, on_epoch=True, batch_size=1)

    def on_validation_start(self) -> None:
        if self._gradients and self.trainer.state.fn == "fit":
            self._synchronize(self.global_step)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # The checkpoint holds the live tensors, so exchanging them in place completes it.
        if self.trainer.state.fn == "fit":
            states = [state for optimizer in self.trainer.optimizers for state in optimizer.state.values()]
            moments = [value for state in states for value in state.values() if torch.is_tensor(value)]
            self._exchange_shards([*self.parameters(), *self.buffers(), *moments])
        super().on_save_checkpoint(checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Format 1 used manual optimisation, for which Lightning stores the step count under another key."""
        if checkpoint.get("opecast", {}).get("format") == 1 and "loops" in checkpoint:
            loop = checkpoint["loops"]["fit_loop"]
            steps = loop["epoch_loop.manual_optimization.optim_step_progress"]
            loop["epoch_loop.automatic_optimization.optim_progress"]["optimizer"]["step"] = steps

    def _synchronize(self, step: int) -> None:
        """Make every member ready to predict, on every process."""
        if step != self._synchronized_step:
            self._synchronized_step = step
            with torch.no_grad(), use_fast_matmul(self.device):
                self.update_members(step, is_epoch_end=True)
            self._exchange_shards([*self.parameters(), *self.buffers()])

    @torch.no_grad()
    def _exchange_shards(self, tensors: Iterable[Tensor]) -> None:
        if self.trainer.world_size == 1 or (members := self._shard) is None:
            return
        for tensor in tensors:
            if tensor.ndim and len(tensor) == self.members:
                tensor[: members.start] = 0
                tensor[members.stop :] = 0
                torch.distributed.all_reduce(tensor)
