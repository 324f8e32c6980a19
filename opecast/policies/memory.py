"""Detecting a policy with memory, which cannot be evaluated on a batch of unrelated states."""

import inspect
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from opecast.utilities.errors import InputError

MEMORY_HINT = (
    "Recurrent and stateful policies are not supported, because one call serves steps of many episodes. "
    "Add the history that the policy needs to the observations"
)
_STATE_PARAMETER = re.compile(r"hidden|state|memory|carry|^hx?\d?$")


def check_not_recurrent(function: Callable, output: Any) -> None:
    """Refuse a function that returns a hidden state beside its action, for the caller to pass back."""
    if not (isinstance(output, tuple) and any(part is not None for part in output[1:])):
        return
    modules = function.modules() if isinstance(function, nn.Module) else []
    parameters = []
    with suppress(TypeError, ValueError):  # a built-in has no signature
        parameters = list(inspect.signature(getattr(function, "forward", function)).parameters)[1:]
    if any(isinstance(module, nn.RNNBase | nn.RNNCellBase) for module in modules) or any(
        map(_STATE_PARAMETER.search, parameters)
    ):
        raise InputError(f"the policy returns a recurrent state. {MEMORY_HINT}")


def measure_changed_fraction(first: Tensor, second: Tensor, tolerance: float) -> float:
    """Return the fraction of rows that differ by more than the relative `tolerance`."""
    scale = float(first.nan_to_num(0, 0, 0).abs().double().mean())
    is_close = torch.isclose(first, second, tolerance, tolerance * scale, equal_nan=True)
    return 1 - float(is_close.all(1).float().mean())


def check_independent_noise(first: Tensor, evaluate: Callable[[], Tensor]) -> None:
    """Refuse outputs that vary between equal calls, unless they vary as independent noise does.

    Successive differences of independent draws have a correlation of -1/2, which memory changes.
    """
    outputs = torch.stack([first, *(evaluate() for _ in range(6))]).double()
    if max(measure_changed_fraction(outputs[0], output, 1e-4) for output in outputs[1:]) < 0.05:
        return
    differences = outputs[1:].diff(dim=0)
    correlation = (differences[1:] * differences[:-1]).mean() / differences.square().mean()
    if not -0.7 < correlation < -0.3:
        raise InputError(f"the policy's action depends on its earlier calls. {MEMORY_HINT}")
