"""A config file may name only opecast's and Lightning's classes, and those that the command line names."""

import importlib
import pkgutil
import re
import sys
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import yaml

from opecast.runs.migrations import get_missing_settings
from opecast.utilities.errors import InputError

TRUSTED_PACKAGES = ("opecast", "lightning")
DOTTED_NAME = re.compile(r"[^\W\d]\w*(\.\w+)+")
# A string under one of these keys may be the path of another config file.
NESTED_CONFIG_KEYS = (
    "config",
    "model",
    "data",
    "trainer",
    "callbacks",
    "logger",
    "plugins",
    "strategy",
    "profiler",
)
# A string under one of these keys may be a class or inline YAML.
CLASS_KEYS = ("class_path", "init_args", "dict_kwargs", "backbone", *NESTED_CONFIG_KEYS)
# Under `trainer`, the parser may import any dotted string as a function, unless its key is one of these.
TEXT_KEYS = re.compile(
    r".*(dir|dirpath|name|project|monitor|version)|group|tags|notes|entity|id|job_type|prefix"
)
MAX_DEPTH, MAX_VALUE_COUNT = 20, 100_000


class ConfigGuard:
    """Checks the files that a command line names, before the parser imports the classes in them."""

    def __init__(self, argv: Sequence[str]) -> None:
        self.argv = argv
        self.value_count = 0
        words = [part for word in argv for part in (word.split("=", 1) if word.startswith("-") else [word])]
        flags = [
            (tuple(flag.strip("-+").split(".")), value) for flag, value in pairwise(words) if flag[:1] == "-"
        ]
        # The parser accepts any unambiguous prefix of a flag.
        self.class_flags = [
            (keys, value)
            for keys, value in flags
            if keys[-1] and any(key.startswith(keys[-1]) for key in (*CLASS_KEYS, "allow-class"))
        ]

    def check(self) -> Iterator[str]:
        """Yield the arguments to parse: each saved config.yaml is followed by the settings that it predates."""
        migrations = {}
        for keys, value in self.class_flags:
            if _is_file(Path(value)):
                migrations[value] = _list_missing_flags(self._check_file(Path(value), keys))
            else:
                _import_subclasses(value)
        for word in self.argv:
            yield word
            yield from migrations.get(word.partition("=")[2] if word.startswith("-") else word, ())

    def _check_file(self, path: Path, keys: tuple[str, ...]) -> Any:
        try:
            config = yaml.safe_load(path.read_bytes())
        except (yaml.YAMLError, RecursionError) as error:
            raise InputError(f"{path} is not plain YAML: {error}") from error
        self._check_value(config, path, keys)
        return config

    def _check_value(self, value: Any, path: Path, keys: tuple[str, ...]) -> None:
        self.value_count += 1
        if len(keys) > MAX_DEPTH or self.value_count > MAX_VALUE_COUNT:
            raise InputError(f"{path} has more than {MAX_DEPTH} levels or {MAX_VALUE_COUNT:,} values.")
        if isinstance(value, dict):
            for name, item in value.items():
                self._check_value(item, path, (*keys, *str(name).rstrip("+").split(".")))
        elif isinstance(value, list):
            for item in value:
                self._check_value(item, path, (*keys, keys[-1]))
        elif isinstance(value, str) and (
            keys[-1] in CLASS_KEYS or ("trainer" in keys and not TEXT_KEYS.fullmatch(keys[-1]))
        ):
            self._check_string(value, path, keys)

    def _check_string(self, text: str, path: Path, keys: tuple[str, ...]) -> None:
        is_file = _is_file(path.parent / text)
        # A word, a duration or a number. A bare class name is looked up among the classes already imported.
        is_plain = re.fullmatch(r"[\w:,-]{0,200}|[\d.e-]{1,30}", text) and not is_file
        if is_file and keys[-1] in NESTED_CONFIG_KEYS and text.endswith((".yaml", ".yml", ".json")):
            self._check_file(path.parent / text, (*keys, keys[-1]))
        elif is_plain:
            _import_subclasses(text)
        elif not (_is_trusted(text) or self._is_named_by_user(text)):
            raise InputError(
                f"{path} names {text!r}, which is not an opecast or Lightning class, and a config file cannot "
                f"import other code. If the class is yours, add --allow-class {text}."
            )

    def _is_named_by_user(self, class_path: str) -> bool:
        """Whether the command line names this class, possibly by another import path."""
        names = [
            value
            for _, value in self.class_flags
            if DOTTED_NAME.fullmatch(value) and not _is_file(Path(value))
        ]
        if class_path in names:
            return True
        classes = [_import_class(name) for name in names]
        module_name, _, name = class_path.rpartition(".")
        found = getattr(sys.modules.get(module_name), "__dict__", {}).get(name)
        return found is not None and any(found is cls for cls in classes)


def _is_file(path: Path) -> bool:
    return len(path.name) < 250 and len(str(path)) < 1000 and path.is_file()


def _import_class(class_path: str) -> type | None:
    try:
        found = pkgutil.resolve_name(":".join(class_path.rsplit(".", 1)))
    except (ImportError, AttributeError, ValueError):
        return None
    return found if isinstance(found, type) else None


def _is_trusted(class_path: str) -> bool:
    if not DOTTED_NAME.fullmatch(class_path) or "__" in class_path:
        return False
    cls = _import_class(class_path) if class_path.partition(".")[0] in TRUSTED_PACKAGES else None
    # The names that a trusted module imports are its attributes too.
    return cls is not None and cls.__module__.partition(".")[0] in TRUSTED_PACKAGES


def _import_subclasses(value: str) -> None:
    """If `value` is a bare class name, import opecast's Lightning classes so that the parser can find it."""
    if re.fullmatch(r"[A-Z]\w+", value):
        for name in ("lightning_modules", "datamodules", "callbacks"):
            package = importlib.import_module(f"opecast.{name}")
            for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
                importlib.import_module(module.name)


def _list_missing_flags(config: Any) -> list[str]:
    """Return flags for the settings that a saved config.yaml predates. A hand-written config gets the defaults."""
    try:
        is_saved = "barebones" in config["trainer"]
        missing = get_missing_settings(config["model"]["class_path"], config["model"]["init_args"])
    except (KeyError, TypeError):
        return []
    return [f"--model.init_args.{name}={value}" for name, value in missing.items() if is_saved]
