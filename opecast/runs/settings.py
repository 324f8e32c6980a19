"""Comparison of the settings that a run stored with those that are requested now."""

import json
import pkgutil
from collections.abc import Collection, Mapping
from typing import Any

from opecast.runs.migrations import complete_settings


def convert_to_json(value: Any) -> Any:
    """Return `value` after a JSON round trip: lists for tuples and arrays, strings for paths and classes."""

    def convert_item(item: Any) -> Any:
        if isinstance(item, type):
            return f"{item.__module__}.{item.__qualname__}"
        return item.tolist() if hasattr(item, "tolist") else str(item)

    return json.loads(json.dumps(value, default=convert_item))


def list_differences(stored: Any, requested: Any, name: str = "") -> list[str]:
    """Describe each difference between two nested JSON values. A missing key equals None."""
    if not (isinstance(stored, dict) and isinstance(requested, dict)):
        return [] if stored == requested else [f"{name} was {stored!r:.120} and is now {requested!r:.120}"]
    if "init_args" in requested and stored.get("class_path") == requested.get("class_path"):
        # The requested class has passed `ConfigGuard` and is already imported.
        cls = pkgutil.resolve_name(requested["class_path"])
        init_args = complete_settings(cls, stored.get("init_args", {}), requested["init_args"])
        stored = stored | {"init_args": convert_to_json(init_args)}
    return [
        difference
        for key in stored | requested
        for difference in list_differences(
            stored.get(key), requested.get(key), f"{name}.{key}" if name else key
        )
    ]


def list_model_differences(
    module: Any, checkpoint: Mapping[str, Any], spec_keys: Collection[str] = ()
) -> list[str]:
    """Describe how the class, hyperparameters and `spec_keys` of `module` differ from those in `checkpoint`."""
    cls = type(module)
    stored = complete_settings(cls, checkpoint["hyper_parameters"], module.hparams)
    stored, requested = convert_to_json([stored, dict(module.hparams)])
    for settings in (stored, requested):
        settings["spec"] = {key: settings["spec"].get(key) for key in spec_keys}
    return list_differences(
        checkpoint["opecast"]["module"], f"{cls.__module__}.{cls.__name__}", "the model"
    ) or list_differences(stored, requested, "model")
