"""The flags that `assess`, `compare` and `monitor` share: a log's columns, the targets and the ensemble."""

from collections.abc import Collection, Iterable
from dataclasses import Field, fields
from fractions import Fraction
from typing import Any

from jsonargparse import ArgumentParser, Namespace

from opecast.cli.flags import add_run_flags, get_run_options
from opecast.data.bandit.columns import DECISION_FIELDS, Columns, build_named_targets
from opecast.utilities.errors import InputError
from opecast.workflows.settings import ModelSettings

LOG_HELP = "a table of past decisions: files, globs, directories, or - for standard input"
_TARGET_FLAGS = {
    "target": ("COL", "a column of the policy's actions"),
    "target_probs": ("PREFIX", "columns PREFIX<action> of its probabilities"),
    "always": ("ACTION", "the policy that always takes ACTION"),
}


def add_log_flags(parser: ArgumentParser, required: Collection[str] = ("action", "reward")) -> None:
    column_fields = [field for field in fields(Columns) if field.name not in DECISION_FIELDS]
    add_field_flags(parser.add_argument_group("the log's columns"), column_fields, required)
    add_target_flags(parser)
    decision_fields = [field for field in fields(Columns) if field.name in DECISION_FIELDS]
    add_field_flags(parser.add_argument_group("the decision"), decision_fields)
    add_field_flags(parser.add_argument_group("the ensemble"), fields(ModelSettings))
    add_run_flags(parser)


def add_target_flags(parser: ArgumentParser) -> None:
    targets = parser.add_argument_group("policies to evaluate (each flag can be repeated)")
    for name, (metavar, description) in _TARGET_FLAGS.items():
        targets.add_argument(
            f"--{name.replace('_', '-')}", action="append", metavar=metavar, help=description
        )


def add_field_flags(group: Any, options: Iterable[Field], required: Collection[str] = ()) -> None:
    for field in (field for field in options if field.metadata):
        keywords = {"metavar": field.metadata["metavar"], "required": field.name in required}
        keywords |= {"type": field.type, "default": field.default} if field.type in (int, float) else {}
        keywords |= {"action": "append"} if field.name == "cost" else {}
        keywords = {"action": "store_true"} if field.type is bool else keywords
        group.add_argument(f"--{field.name.replace('_', '-')}", help=field.metadata["help"], **keywords)


def get_log_options(args: Namespace) -> dict[str, Any]:
    """Return the flags as keyword arguments of `opecast.assess`."""
    names = [field.name for field in (*fields(Columns), *fields(ModelSettings)) if field.metadata]
    return get_column_options(args, names) | get_run_options(args)


def get_column_options(args: Namespace, names: Iterable[str]) -> dict[str, Any]:
    """Return the targets and the flags `names`, which include those that are parsed here."""
    targets = (_split_list(args[name], separator=None) for name in _TARGET_FLAGS)
    return {name: args[name] for name in names} | {
        "context": _split_list(args.context),
        "categorical": _split_list(args.categorical),
        "propensity": _parse_propensity(args.propensity),
        "reward_range": _parse_reward_range(args.reward_range),
        "targets": build_named_targets(*targets),
    }


def _split_list(value: Any, separator: str | None = ",") -> list[str]:
    """A config file may have a list where the command line has one string."""
    if value is None or not separator:
        return [] if value is None else list(map(str, value if isinstance(value, list) else [value]))
    parts = map(str, value) if isinstance(value, list) else str(value).split(separator)
    return [part.strip() for part in parts if part.strip()]


def _parse_propensity(value: Any) -> float | str | None:
    try:
        return None if value is None else float(Fraction(str(value)))
    except (ValueError, ZeroDivisionError):
        return value


def _parse_reward_range(value: Any) -> tuple[float, float] | None:
    if value is None:
        return None
    try:
        low, high = map(float, _split_list(value))
    except ValueError:
        raise InputError(f"--reward-range is {value!r}; give two numbers, as in 0,10.") from None
    return low, high
