"""Range and choice checks for arguments. Each raises an `InputError` that names the argument and its value."""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

from opecast.utilities.errors import InputError


def check_integer(name: str, value: Any, minimum: int = 1, maximum: int | None = None) -> None:
    if not (isinstance(value, Integral) and minimum <= int(value) and (maximum is None or value <= maximum)):
        bounds = f"of at least {minimum:,}" if maximum is None else f"from {minimum:,} to {maximum:,}"
        raise InputError(f"{name} must be a whole number {bounds}, not {value!r}.")


def check_number(
    name: str, value: Any, minimum: float, maximum: float = math.inf, *, exclude_minimum: bool = False
) -> None:
    """Require a finite number in [minimum, maximum], or in (minimum, maximum] with `exclude_minimum`."""
    in_range = isinstance(value, Real) and math.isfinite(value) and minimum <= float(value) <= maximum
    if not in_range or (exclude_minimum and value == minimum):
        bounds = f"above {minimum:g}" if exclude_minimum else f"at least {minimum:g}"
        if maximum < math.inf:
            bounds = (
                f"{bounds} and at most {maximum:g}" if exclude_minimum else f"from {minimum:g} to {maximum:g}"
            )
        raise InputError(f"{name} must be {bounds}, not {value!r}.")


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} is {value!r}; choose from {', '.join(choices)}.")
