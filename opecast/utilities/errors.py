"""Errors whose messages are written for users."""

import importlib
from types import ModuleType


class InputError(ValueError):
    """The user's data or settings cannot be used. The message names the location and the cause."""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or raise an error that names the extra to install."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"This needs the {module} package, which comes with opecast's [{extra}] extra. "
            f'In the opecast checkout, run: pip install ".[{extra}]"'
        ) from error
