"""The typed results of `rank`. Field metadata gives the keys that summary.json stores."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from opecast.data.ranking.batches import Comparisons
from opecast.data.ranking.crowd import Crowd
from opecast.estimation.results import Check, Interval, ValueEstimate, Verdict

OPTIONAL = {"omit_none": True}


@dataclass(frozen=True)
class Quality:
    """Metrics against the true returns, which are NaN without them."""

    spearman: float = math.nan
    regret_at_1: float = field(default=math.nan, metadata={"key": "regret@1"})
    regret_at_3: float = field(default=math.nan, metadata={"key": "regret@3"})


@dataclass(frozen=True)
class RankedPolicy:
    """One row of the ranking. What a method does not estimate is NaN or None."""

    policy: str
    score: float
    rank_interval: tuple[int, int]
    value: float
    interval: Interval | None
    probability_of_best: float
    model_return: float = math.nan
    penalised_return: float = field(default=math.nan, metadata={"key": "cautious_return"})
    ood_rate: float = field(default=math.nan, metadata={"key": "strayed"})
    truncated_share: float = field(default=math.nan, metadata={"key": "written_off"})
    epistemic: float = math.nan
    aleatoric: float = math.nan
    action_gap: float = math.nan
    true_return: float | None = field(default=None, metadata=OPTIONAL)
    normalised_model_score: float | None = field(default=None, metadata=OPTIONAL)
    normalised_true_score: float | None = field(default=None, metadata=OPTIONAL)


@dataclass(frozen=True)
class WorkerReliability:
    weight: float
    slope: float | None
    agreement: float
    quality: Quality = field(metadata={"inline": True})


@dataclass(frozen=True)
class LogSize:
    name: str
    steps: int
    episodes: int


class TaskDescription(NamedTuple):
    """What a summary states of the log and the return."""

    names: list[str]
    log: LogSize
    discount: float | None
    horizon: int | None
    unit: str
    reference_scores: tuple[float, float] | None = None


class RankingOutputs(NamedTuple):
    """What a method of ranking produces. The policies' axis starts with the candidates."""

    comparisons: Comparisons
    draws: Tensor  # (draws, candidates): in each draw the order is a plausible true order
    representatives: Tensor  # for each candidate, the first one that it is tied with
    crowd: Crowd
    slopes: dict[str, float]  # of the crowd layer, if a ranker was trained
    dropped: dict[str, str]  # the reason for each dropped worker
    columns: dict[str, Tensor]  # further fields of `RankedPolicy`
    findings: list[tuple[Check, Verdict]]  # each check, and the best verdict that its failure allows
    notes: list[str]
    values: list[ValueEstimate] | None = None
    logging: ValueEstimate | None = None


@dataclass(frozen=True, kw_only=True)
class RankingSummary:
    """docs/rank.md describes each key."""

    format: int = 1
    log: LogSize
    discount: float | None
    horizon: int | None
    unit: str
    ranking: list[RankedPolicy]
    logging_policy: ValueEstimate | None
    tied: list[list[str]]
    excluded: dict[str, str]
    shortlist: list[str]
    verdict: Verdict
    checks: list[Check]
    assumptions: list[str]
    reasons: list[str]
    probability_of_order: float
    agreement: float
    quality: Quality = field(metadata={"inline": True})
    workers: dict[str, dict[str, float]]
    reliability: dict[str, WorkerReliability]
    dropped: dict[str, str]
    wins: list[list[float]]
