"""What `learn` adds to the summary of `assess`. docs/learn.md describes the serialised keys."""

from dataclasses import dataclass, field
from typing import NamedTuple

from opecast.estimation.bandit.records import AssessSummary
from opecast.estimation.results import ValueEstimate

TARGET_NAME = "learned"


class Constraints(NamedTuple):
    """`budget` is the largest fraction of the rows that may get another action than the one of index `control`."""

    depth: int | None = None
    budget: float | None = None
    control: int = 0


@dataclass(frozen=True)
class RuleSummary:
    """A tree's leaf. `probability` is below 1 if a budget covers only some of its rows."""

    rule: str
    action: str
    probability: float
    share: float


@dataclass(frozen=True)
class PolicySummary:
    """`rules` are the policy if it has a `depth`. Otherwise they approximate it, on `agreement` of the rows."""

    depth: int | None
    budget: float | None
    control: str | None
    logging_treated_fraction: float | None
    actions: dict[str, float]
    rules: list[RuleSummary]
    agreement: float
    fallback_fraction: float
    columns: list[str]
    effect_model: dict[str, float]


@dataclass(frozen=True)
class GainPoint:
    """The value at one budget minus that of giving every row the control action."""

    budget: float
    treated_fraction: float
    gain: ValueEstimate = field(metadata={"inline": True})


@dataclass(frozen=True, kw_only=True)
class LearnSummary(AssessSummary):
    policy: PolicySummary
    gain_curve: list[GainPoint] | None = field(metadata={"omit_none": True})
