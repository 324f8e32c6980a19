"""Hardware capabilities, and CPU settings for small float32 networks."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache

import torch


def has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def use_fast_matmul(device: torch.device) -> AbstractContextManager[None]:
    """Select the fastest float32 kernels that keep full precision. On Zen 5, a step is otherwise 40% slower."""
    return _use_onednn() if device.type == "cpu" and _prepare_cpu() else nullcontext()


@contextmanager
def limit_threads(thread_count: int) -> Iterator[None]:
    previous = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        yield
    finally:
        torch.set_num_threads(previous)


@cache
def _prepare_cpu() -> bool:
    """Return whether oneDNN is exact here: it rounds float32 to bf16 only on CPUs with AMX."""
    # Freeing one block this large raises glibc's mmap threshold, so activations reuse pages instead of faulting.
    torch.empty(31 * 2**20, dtype=torch.uint8)
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16")) and not capabilities.get("amx_bf16")


@contextmanager
def _use_onednn() -> Iterator[None]:
    # Allowing bf16 selects oneDNN, which uses AVX-512 on AMD's CPUs where the default library does not.
    matmul = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    previous, matmul.fp32_precision = matmul.fp32_precision, "bf16"
    try:
        yield
    finally:
        matmul.fp32_precision = previous
