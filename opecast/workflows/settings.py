"""The keyword arguments that `assess`, `compare` and `monitor` share. It imports neither pandas nor torch."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import partial
from types import CodeType, FunctionType
from typing import Any

from opecast.data.bandit.columns import Columns, define_option
from opecast.runs.options import RunOptions
from opecast.runs.policy_loading import load_saved_targets
from opecast.utilities.errors import InputError
from opecast.utilities.fingerprint import compute_digest
from opecast.utilities.validation import check_integer

MAX_MEMBERS = 1000
_ADDRESS = re.compile(r"\s+at\s+0x[0-9a-fA-F]+")


@dataclass(frozen=True)
class ModelSettings:
    """`reward_model` is a scikit-learn estimator for the mean reward, which replaces the default blend."""

    members: int = define_option(20, "N", "networks in the ensemble, a multiple of 5")
    components: int = define_option(3, "N", "Gaussians in each member's mixture")
    max_steps: int = define_option(3000, "N", "the maximum number of training steps")
    reward_model: Any = None

    def __post_init__(self) -> None:
        if self.members % 5 or not 10 <= self.members <= MAX_MEMBERS:
            raise InputError(f"members is {self.members}; give a multiple of 5 from 10 to {MAX_MEMBERS:,}.")
        check_integer("components", self.components, maximum=100)
        check_integer("max_steps", self.max_steps)
        model = self.reward_model
        if model is not None and not (hasattr(model, "fit") and hasattr(model, "get_params")):
            raise InputError(
                f"reward_model is of type {type(model).__name__}; give a scikit-learn estimator."
            )

    def settings(self) -> dict[str, Any]:
        """Return the entries of run.json."""
        model = self.reward_model
        name = None if model is None else repr(model)
        # A repr with a memory address differs in every process, which would prevent resuming.
        if name and _ADDRESS.search(repr(model.get_params())):
            name = f"{type(model).__name__} {compute_digest(_describe_value(model))}"
        return {
            "members": self.members,
            "components": self.components,
            "max_steps": self.max_steps,
            "reward_model": name,
        }


def _describe_value(value: Any, depth: int = 20) -> Any:
    """Describe an estimator's parameters without addresses. A function is described by its code and closure."""
    parts: Any
    if isinstance(value, FunctionType):
        parts = [value.__code__, value.__defaults__, [cell.cell_contents for cell in value.__closure__ or ()]]
        parts += [
            value.__globals__[name]
            for name in value.__code__.co_names
            if isinstance(value.__globals__.get(name), int | float | str | list)
        ]
    elif isinstance(value, CodeType):
        parts = [value.co_code, value.co_consts, value.co_names]
    elif isinstance(value, partial):
        parts = [value.func, value.args, value.keywords]
    elif hasattr(value, "get_params") and not isinstance(value, type):
        parts = [type(value).__name__, value.get_params(deep=False)]
    else:
        parts = sorted(value, key=repr) if isinstance(value, set | frozenset) else value
        parts = list(value.items()) if isinstance(value, dict) else parts
    if not isinstance(parts, list | tuple):
        return _ADDRESS.sub("", repr(value))
    return [_describe_value(part, depth - 1) for part in parts if depth]


def split_options(options: Mapping[str, Any]) -> tuple[Columns, ModelSettings, RunOptions]:
    rest = dict(options)
    columns, settings, run_options = (
        {field.name: rest.pop(field.name) for field in fields(kind) if field.name in rest}
        for kind in (Columns, ModelSettings, RunOptions)
    )
    if rest:
        raise TypeError(f"unexpected keyword argument {min(rest)!r}")
    if columns.get("targets") is None or not len(columns["targets"]):
        raise InputError(
            "Name a policy to evaluate, with --target, --target-probs or --always (targets= in Python)."
        )
    if isinstance(columns["targets"], Mapping):
        columns["targets"] = load_saved_targets(columns["targets"])
    return Columns(**columns), ModelSettings(**settings), RunOptions(**run_options)
