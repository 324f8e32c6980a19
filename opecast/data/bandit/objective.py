"""What counts as a better policy, and at what confidence. It imports no pandas, since `--help` needs it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import Any

from opecast.utilities.errors import InputError

DEFAULT_LEVEL = 0.95


@dataclass(frozen=True)
class Objective:
    """Every reported number stays in the reward's own unit and sign. Only comparisons use `sign`.

    Attributes:
        baseline: The target that the others must beat, or None for the logging policy.
        level: The confidence level of every interval.
        costs: The cost of each action that has one, by its label in the log and in the reward's unit.

    >>> objective = Objective(lower_is_better=True, level=0.9)
    >>> objective.sign, round(objective.z, 3)
    (-1, 1.645)
    """

    lower_is_better: bool = False
    baseline: str | None = None
    level: float = DEFAULT_LEVEL
    costs: Mapping[str, float] = field(default_factory=dict)

    @property
    def sign(self) -> int:
        """The factor that turns a value into a utility, of which more is better."""
        return -1 if self.lower_is_better else 1

    @property
    def z(self) -> float:
        """The normal quantile of a two-sided interval at `level`."""
        return NormalDist().inv_cdf((1 + self.level) / 2)


def parse_costs(cost: Any) -> dict[str, float]:
    """Return the costs by action, from a mapping or from texts of the form ACTION=C.

    >>> parse_costs(["10% off=1.5", "a=b=2"]), parse_costs({1: 2})
    ({'10% off': 1.5, 'a=b': 2.0}, {'1': 2.0})
    """
    if hasattr(cost, "items"):
        entries = [f"{action}={amount}" for action, amount in cost.items()]
    else:
        entries = list(cost) if isinstance(cost, list | tuple) else [] if cost is None else [cost]
    costs: dict[str, float] = {}
    for entry in entries:
        action, _, text = str(entry).rpartition("=")
        try:
            amount = float(text)
        except ValueError:
            amount = math.nan
        if not action.strip() or not math.isfinite(amount):
            raise InputError(f"cost is {entry!r}; give an action and a finite number, as in email=0.05.")
        if action in costs:
            raise InputError(f"cost is given twice for the action {action!r}.")
        costs[action] = amount
    return costs
