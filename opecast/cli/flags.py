"""Flags that every command that trains has."""

import os
from collections.abc import Iterable
from dataclasses import fields
from pathlib import Path
from typing import Any

from jsonargparse import ArgumentParser, Namespace

from opecast.runs.options import RunOptions
from opecast.utilities.terminal import print_text

RUN_FIELDS = {field.name: field for field in fields(RunOptions) if field.metadata}


def add_option_flags(parser: Any, names: Iterable[str]) -> None:
    """Add the flag of each `RunOptions` field in `names`."""
    for name in names:
        field = RUN_FIELDS[name]
        parser.add_argument(f"--{name.replace('_', '-')}", default=field.default, **field.metadata)


def add_run_flags(parser: ArgumentParser, out_required: bool = True) -> None:
    group = parser.add_argument_group("running")
    group.add_argument("--out", required=out_required, **RUN_FIELDS["out"].metadata)
    add_option_flags(group, (name for name in RUN_FIELDS if name != "out"))
    group.add_argument("--config", action="config", help="YAML file of flags, such as a run's config.yaml")


def get_trial_directory(directory: str) -> str:
    """Return a subdirectory for the current trial under a W&B sweep, whose trials share one command line."""
    if "WANDB_SWEEP_ID" in os.environ and "WANDB_RUN_ID" in os.environ:
        return str(Path(directory, os.environ["WANDB_RUN_ID"]))
    return directory


def get_run_options(args: Namespace) -> dict[str, Any]:
    args.out = get_trial_directory(args.out)
    flags = {
        name: value for name, value in args.as_dict().items() if value is not None and "config" not in name
    }
    return {name: args[name] for name in RUN_FIELDS} | {"flags": flags}


def print_result(result: Any, args: Namespace) -> None:
    """Print a command's result and the path of its report."""
    result.show()
    print_text(f"Report: {Path(args.out, 'report.html')}")
