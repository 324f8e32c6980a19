"""The command line, reached as `opecast`, `python -m opecast` and `python train.py`."""

import atexit
import gc
import importlib
import re
import signal
import sys
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any, NoReturn

from jsonargparse import ArgumentParser

from opecast.utilities.errors import InputError
from opecast.utilities.processes import exit_on_signal
from opecast.utilities.terminal import escape_control_characters

COMMANDS = {
    "demo": "assess and rank on built-in data, with no download",
    "assess": "estimate what target policies are worth from a table of past decisions",
    "learn": "find the best policy that a table of past decisions supports, and its value",
    "compare": "rank logs by how well they can evaluate a target policy",
    "monitor": "assess snapshots of a log over time",
    "preferences": "choose the preference set that suits a language model",
    "transplant": "run the MELD case study on the OPTN liver file",
    "rank": "order policies from logged trajectories",
    "collect": "log trajectories in a Gymnasium environment",
    "rollout": "measure true returns in a Gymnasium environment",
}
LIGHTNING_COMMANDS = {
    "fit": "train one module from a config, with LightningCLI",
    "validate": "score a trained module on its validation data",
    "test": "score a trained module on its test data",
    "predict": "write a trained module's predictions",
}


class Parser(ArgumentParser):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Otherwise the value in `--reward-range -1,1` is taken for a flag.
        self._negative_number_matcher = re.compile(r"-\.?\d")

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise InputError(f"{message}\nSee `{self.prog} --help`.")


def main(argv: Sequence[str] | None = None) -> None:
    """Run one command. The exit status is 2 for bad input, 130 for Ctrl-C and 143 for SIGTERM."""
    # Python would otherwise spend a second at exit collecting the objects that torch and Lightning import.
    atexit.register(gc.freeze)
    # Full collections during those imports would cost 0.6 s.
    gc.set_threshold(*gc.get_threshold()[:2], 200)
    previous_handler = signal.signal(signal.SIGTERM, exit_on_signal)
    try:
        _run_command(list(sys.argv[1:] if argv is None else argv))
    except InputError as error:
        _exit_with_error(str(error), 2)
    except OSError as error:
        _exit_with_error(
            f"{error}. What was already saved is intact: fix the cause and repeat the command.", 1
        )
    except KeyboardInterrupt:
        _exit_with_error("interrupted. Repeat the command to resume.", 130)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def _exit_with_error(message: str, status: int) -> NoReturn:
    print(f"opecast: error: {escape_control_characters(message)}", file=sys.stderr)
    raise SystemExit(status)


def _run_command(argv: list[str]) -> None:
    command = argv[0] if argv else "--help"
    descriptions = COMMANDS | LIGHTNING_COMMANDS
    if command in ("-h", "--help"):
        lines = [f"  {name:<13}{text}" for name, text in descriptions.items()]
        print("usage: opecast COMMAND [--help] ...", "", "commands:", *lines, sep="\n")
    elif command == "--version":
        print(version("opecast"))
    elif command in LIGHTNING_COMMANDS:
        from opecast.cli.lightning import run_lightning

        run_lightning(command, argv[1:])
    elif command in COMMANDS:
        module = importlib.import_module(f"opecast.cli.{command}")
        parser = Parser(prog=f"opecast {command}", description=COMMANDS[command])
        module.add_arguments(parser)
        module.run(parser.parse_args(argv[1:]))
    else:
        raise InputError(f"{command!r} is not a command. Choose from {', '.join(descriptions)}.")
