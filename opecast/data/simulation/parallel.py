"""Running simulation tasks in this process or in joblib workers, each with one torch thread."""

import gc
import os
import pickle
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import cloudpickle
from joblib import Parallel, delayed

# A worker needs seconds to import torch, so a job that is shorter than this gains nothing from workers.
SHORT_JOB_SECONDS = 4.0
MIN_DEADLINE_SECONDS = 0.3


class DeadlineExceeded(Exception):
    """A task was abandoned because it ran past its `deadline`, a value of `time.monotonic()`."""


class _TransferError(Exception):
    """The task function cannot be pickled, or a worker cannot unpickle it."""


def run_tasks(
    create_function: Callable[[], Callable], tasks: Sequence[tuple], jobs: int, try_serial: bool
) -> Iterator[Any]:
    """Yield `function(*task)` for each task in order, where each process calls `create_function` once.

    With `try_serial`, tasks run in this process as long as they are on schedule to finish within
    `SHORT_JOB_SECONDS`. They also run here if the function cannot be transferred to a worker.
    """
    completed_count = 0
    if jobs > 1 and try_serial:
        function, start = create_function(), time.monotonic()
        with suppress(DeadlineExceeded):
            for task in tasks:
                timeout = max(SHORT_JOB_SECONDS * (completed_count + 1) / len(tasks), MIN_DEADLINE_SECONDS)
                yield _call_single_threaded(function, task, deadline=start + timeout)
                completed_count += 1
    if jobs > 1 and completed_count < len(tasks):
        with suppress(_TransferError):
            for result in _run_in_workers(create_function, tasks[completed_count:], jobs):
                yield result
                completed_count += 1
    if completed_count < len(tasks):
        function = create_function()
        yield from (_call_single_threaded(function, task) for task in tasks[completed_count:])


def _call_single_threaded(function: Callable, task: tuple, **options: Any) -> Any:
    import torch

    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return function(*task, **options)
    finally:
        torch.set_num_threads(thread_count)


def _run_in_workers(create_function: Callable, tasks: Sequence[tuple], jobs: int) -> Iterator[Any]:
    with TemporaryDirectory() as directory:
        # A file, so that the policies are not pickled again for each task.
        path = Path(directory, "function.pkl")
        try:
            path.write_bytes(cloudpickle.dumps(create_function))
        except (TypeError, RuntimeError, ValueError, pickle.PicklingError) as error:
            raise _TransferError from error
        parallel = Parallel(jobs, backend="loky", return_as="generator", batch_size=1)
        yield from parallel(delayed(_run_worker_task)(path, Path.cwd(), task) for task in tasks)


def _run_worker_task(path: Path, working_directory: Path, task: tuple) -> Any:
    if "torch" not in sys.modules:
        # Collections over torch's objects, during the import, between tasks and at exit, cost a worker a second.
        gc.disable()
        import torch  # noqa: F401

        gc.freeze()
        gc.enable()
    os.chdir(working_directory)  # joblib reuses workers across calls
    return _call_single_threaded(_load_function(path), task)


@lru_cache(maxsize=1)
def _load_function(path: Path) -> Callable:
    """Cached, so that a worker creates its environments and policies once."""
    try:
        create_function = pickle.loads(path.read_bytes())
    except Exception as error:
        raise _TransferError from error
    return create_function()
