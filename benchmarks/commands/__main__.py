"""The wall time and peak memory of every command, on simulated inputs of many shapes.

    python -m benchmarks.commands [WORD...] [--interfaces cli python]

Each word picks the cases whose names hold it. Each measurement is a fresh process, imports included. Through the
command line it writes a run directory and a report; through Python it writes nothing. `train.py` has only the first.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.commands.cases import CASES, Call

PRINT_PEAK_MEMORY = "\nfrom benchmarks.memory import read_peak_gigabytes\nprint(read_peak_gigabytes())"
OUTPUTS = {"collect": "out.hdf5", "rollout": "out.csv"}


def build_cli_program(call: Call, directory: Path) -> str:
    line = [
        call.command,
        *(part for each in call.inputs for part in (each if isinstance(each, list) else [each])),
    ]
    for name, value in call.settings.items():
        text = ",".join(value) if isinstance(value, list) else str(value)
        line += [f"--{name}"] if value is True else [f"--{name}", text]
    flag = "--trainer.default_root_dir" if call.command == "fit" else "--out"
    line += [flag, str(directory / OUTPUTS.get(call.command, "out"))]
    return f"from opecast.cli import main\nmain({json.dumps(line)})"


def build_python_program(call: Call, directory: Path) -> str:
    settings = dict(call.settings)
    if "context" in settings:
        settings["targets"] = {"target": settings.pop("target")}
    return f"import opecast\nopecast.{call.command}(*{call.inputs!r}, **{settings!r})"


def measure_program(program: str) -> str:
    start = time.perf_counter()
    process = subprocess.run(
        [sys.executable, "-c", program + PRINT_PEAK_MEMORY], capture_output=True, text=True
    )
    if process.returncode:
        raise SystemExit(process.stderr)
    return f"{time.perf_counter() - start:.1f} s, {float(process.stdout.splitlines()[-1]):.2f} GB"


def main() -> None:
    interfaces = {"cli": build_cli_program, "python": build_python_program}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("words", nargs="*", default=[""])
    parser.add_argument("--interfaces", nargs="+", choices=list(interfaces), default=list(interfaces))
    args = parser.parse_args()
    for name, write in CASES.items():
        if any(word in name for word in args.words):
            with tempfile.TemporaryDirectory() as scratch:
                call = write(directory := Path(scratch))
                selected = ["cli"] if call.command == "fit" else args.interfaces
                results = [
                    f"{each} {measure_program(interfaces[each](call, directory))}" for each in selected
                ]
            print(f"{name}: {'; '.join(results)}", flush=True)


if __name__ == "__main__":
    main()
