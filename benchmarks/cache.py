"""Results on disk, so that a long benchmark resumes."""

import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from opecast.utilities.files import write_text


def load_or_compute(path: Path, compute: Callable[..., Any], *arguments) -> Any:
    """Return `compute(*arguments)`, from the JSON file at `path` if an earlier run wrote it."""
    if not path.exists():
        write_text(path, json.dumps(compute(*arguments)))
    return json.loads(path.read_text())


def load_or_measure(directory: Path, key: tuple, method: Callable[..., dict], *arguments) -> dict:
    """Return the result of `method(*arguments)` with its CPU `seconds`, from an earlier run if there was one."""

    def measure_method() -> dict:
        start = time.process_time()
        return method(*arguments) | {"seconds": time.process_time() - start}

    return load_or_compute(directory / method.__name__ / f"{'-'.join(map(str, key))}.json", measure_method)
