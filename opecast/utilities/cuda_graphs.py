"""CUDA graphs. A small step costs more to launch than to run, so it is captured once and launched whole."""

import gc
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch

Output = TypeVar("Output")


class CudaGraphRunner:
    """Calls a function. On a GPU, a call with the same arguments as the previous one replays a graph of it.

    A replay reads the same tensors again and overwrites the same output. It runs no Python, so the function
    must not assign attributes, depend on other Python state, or synchronise with the device.

    Args:
        device: Where the function runs.
        enabled: False makes every call eager.
        generator: The one that the function samples from, if any. It may be seeded between calls.
    """

    def __init__(
        self, device: torch.device, enabled: bool = True, generator: torch.Generator | None = None
    ) -> None:
        self.device, self.generator = device, generator
        self.enabled = enabled and supports_graphs(device)
        self._arguments: tuple[Any, ...] | None = None
        self._graph: torch.cuda.CUDAGraph | None = None
        self._output: Any = None

    def run(self, function: Callable[..., Output], *arguments: Any) -> Output:
        """Always pass the same `function`. It is not stored, so its owner and this form no reference cycle."""
        if not self.enabled:
            return function(*arguments)
        if not _is_same(arguments, self._arguments):
            # The eager call also allocates the state and workspaces that a capture cannot.
            self._arguments, self._graph = arguments, None
            return function(*arguments)
        if self._graph is None:
            self._graph, self._output = self._capture(function, arguments)
        self._graph.replay()
        return self._output

    def _capture(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[Any, Any]:
        graph = torch.cuda.CUDAGraph()
        if self.generator is not None:
            graph.register_generator_state(self.generator)
        # Destroying an unreachable graph is a CUDA call, which would invalidate this capture.
        gc_was_enabled = gc.isenabled()
        gc.disable()
        try:
            with torch.cuda.graph(graph, stream=_get_stream(self.device), capture_error_mode="thread_local"):
                return graph, function(*arguments)
        finally:
            if gc_was_enabled:
                gc.enable()


def supports_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def is_built_in(component: object) -> bool:
    """Whether `component` is of an opecast class, and so safe to capture. A user's subclass may not be."""
    return type(component).__module__.startswith("opecast.")


def _is_same(new: Any, old: Any) -> bool:
    """Numbers compare by value, and other objects by identity. DDP rebuilds the tuples of a batch."""
    if new is old:
        return True
    if isinstance(new, tuple):
        return isinstance(old, tuple) and len(new) == len(old) and all(map(_is_same, new, old))
    return isinstance(new, int | float) and new == old


@cache
def _get_stream(device: torch.device) -> torch.cuda.Stream:
    # cuBLAS keeps a workspace for every stream that it has used, so all captures share one stream.
    return torch.cuda.Stream(device)
