"""Trying native code on an untrusted file in a child process, where a hang or a crash does no harm."""

import faulthandler
import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from typing import Any


def finishes_within_limits(function: Callable, calls: list[tuple], timeout: float, max_bytes: int) -> bool:
    """Return whether each `function(*arguments)` returns within `timeout` seconds, in a child process.

    On Linux, the calls may also allocate at most `max_bytes`. `function` must be importable.
    """
    process = subprocess.run(
        [sys.executable, "-P", "-m", __name__],
        input=pickle.dumps((function, calls, timeout, max_bytes)),
        capture_output=True,
        # Each BLAS thread reserves memory, which would count towards `max_bytes`.
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"},
    )
    return process.returncode == 0


def _run_calls(function: Callable, calls: list[Any], timeout: float, max_bytes: int) -> None:
    if sys.platform == "linux":
        import resource

        _, hard_limit = resource.getrlimit(resource.RLIMIT_DATA)
        if hard_limit == resource.RLIM_INFINITY or max_bytes < hard_limit:
            resource.setrlimit(resource.RLIMIT_DATA, (max_bytes, hard_limit))
    for arguments in calls:
        # This watchdog is a native thread, so it also fires while a library holds the GIL.
        faulthandler.dump_traceback_later(timeout, exit=True)
        function(*arguments)


if __name__ == "__main__":
    _run_calls(*pickle.load(sys.stdin.buffer))
