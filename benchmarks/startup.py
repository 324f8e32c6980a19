"""How soon each command answers `--help`, a wrong path and a wrong column: `python -m benchmarks.startup`."""

import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd

from opecast.cli import COMMANDS
from opecast.data import demo_task

COLUMN_FLAGS = "--context x --action action --reward reward --always 1 --out out"
# What follows each command, with {} for its input.
ARGUMENTS = {
    "assess": f"{{}} {COLUMN_FLAGS}",
    "compare": f"{{}} other.csv {COLUMN_FLAGS}",
    "monitor": f"{{}} {COLUMN_FLAGS} --time day --at 2020-01-01",
    "preferences": "other.csv --target {} --out out",
    "transplant": "{} --out out",
    "rank": "{} policy.safetensors --out out",
    "collect": "Pendulum-v1 {} --steps 10 --out out.hdf5",
    "rollout": "Pendulum-v1 {} --episodes 2 --out out.csv",
}
TABLE_COMMANDS = ("assess", "compare", "monitor", "preferences", "transplant")


def measure_seconds(line: str, directory: str, status: int = 0, expected_text: str = "") -> float:
    start = time.perf_counter()
    process = subprocess.run([sys.executable, *line.split()], cwd=directory, capture_output=True, text=True)
    if process.returncode != status or expected_text not in process.stderr:
        raise SystemExit(f"{line} ended with status {process.returncode}: {process.stderr}")
    return time.perf_counter() - start


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        for name in ("log.csv", "other.csv"):
            pd.DataFrame({"a": range(1000), "b": 1}).to_csv(Path(directory, name), index=False)
        shutil.copy(next(demo_task.POLICIES.iterdir()), Path(directory, "policy.safetensors"))
        Path(directory, "peer.py").write_text("import lightning")
        times = {
            "--help": {name: measure_seconds(f"-m opecast {name} --help", directory) for name in COMMANDS}
        }
        for column, file, commands in (
            ("wrong path", "absent.csv", ARGUMENTS),
            ("wrong column", "log.csv", TABLE_COMMANDS),
        ):
            lines = {name: f"-m opecast {name} {ARGUMENTS[name].format(file)}" for name in commands}
            times[column] = {
                name: measure_seconds(line, directory, 2, Path(file).stem) for name, line in lines.items()
            }
        print(pd.DataFrame(times).round(2).to_string(na_rep=""))
        print(f"import lightning: {measure_seconds('peer.py', directory):.2f}")


if __name__ == "__main__":
    main()
