"""The typed results of `preferences`."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from opecast.estimation.results import Check, Verdict


class PairScores(NamedTuple):
    """For each pair, the mean over the heads of P(first wins), and its two variances."""

    first_wins: np.ndarray
    epistemic: np.ndarray
    aleatoric: np.ndarray


@dataclass(frozen=True)
class ModelMetrics:
    """Means over the target's pairs. `target_error` is NaN if the target has no labels."""

    epistemic: float
    aleatoric: float
    target_error: float


@dataclass(frozen=True)
class PairCounts:
    pairs: int
    ties: int
    unlabelled: int
    long: int


@dataclass(frozen=True)
class RankedSet:
    set: str
    expected_error: float
    gap_stderr: float
    metrics: ModelMetrics = field(metadata={"inline": True})
    counts: PairCounts = field(metadata={"inline": True})


@dataclass(frozen=True)
class LengthBaseline:
    """The errors of the rule that the longer response wins."""

    expected_error: float
    target_error: float


@dataclass(frozen=True, kw_only=True)
class PreferenceSummary:
    """docs/preferences.md describes each key."""

    format: int = 1
    ranking: list[RankedSet]
    too_close: list[str]
    better_on_labels: list[str]
    verdict: Verdict
    checks: list[Check]
    longer_wins: LengthBaseline | None
    pooled: ModelMetrics
    target: PairCounts
    embedding_model: str | None
    head: str
