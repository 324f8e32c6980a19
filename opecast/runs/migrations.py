"""Migrations of the settings and run directories that earlier releases stored."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow.parquet

# Constructor arguments added since the first release, with the values that reproduce the earlier behaviour.
# An argument whose default does so needs no entry.
ADDED_SETTINGS: dict[str, dict[str, Any]] = {
    "opecast.lightning_modules.reward_ensemble.RewardEnsemble": {"plain": True},
    "opecast.lightning_modules.behaviour_ensemble.BehaviourEnsemble": {"plain": True},
    "opecast.lightning_modules.preference_ensemble.PreferenceEnsemble": {"plain": True},
    "opecast.lightning_modules.model_based.ModelBased": {
        "teams": 1,
        "caution": 0.0,
        "batch_parts": 1,
        "decay_linear": True,
        "fading": 0.0,
    },
}


def get_missing_settings(class_path: Any, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `ADDED_SETTINGS` of `class_path` that `stored` lacks."""
    added = ADDED_SETTINGS.get(str(class_path), {})
    return {name: value for name, value in added.items() if name not in stored}


def complete_settings(cls: type, stored: Mapping[str, Any], requested: Mapping[str, Any]) -> dict[str, Any]:
    """Return the constructor arguments `stored` in a form that can be compared with `requested`.

    An argument that `stored` lacks takes its `ADDED_SETTINGS` value, or else the constructor's default.
    """
    defaults = {
        name: parameter.default
        for base in reversed(cls.__mro__[:-1])
        for name, parameter in inspect.signature(base.__init__).parameters.items()  # type: ignore[misc]
        if name in requested and parameter.default is not parameter.empty
    }
    return {**defaults, **get_missing_settings(f"{cls.__module__}.{cls.__name__}", stored), **stored}


def is_format_1_output(path: Path) -> bool:
    """Whether opecast wrote `path`, in a format 1 run directory, which has no checksums of its outputs."""
    if path.name in ("pool.parquet", "estimates.csv"):
        # These were written only at the end of a run.
        return any(path.with_name(name).exists() for name in ("summary.json", "report.html"))
    if path.name == "predictions.parquet":
        try:
            columns = pyarrow.parquet.read_schema(path).names
        except pyarrow.ArrowInvalid:
            return False
        return columns == ["policy", "score"] or {"mean", "epistemic", "aleatoric"} <= set(columns)
    return True
