"""Subgroups across the snapshots of a log, for `monitor` and `transplant`."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
import pandas as pd

from opecast.estimation.bandit.subgroups import Subgroup

MAX_FOUND_SUBGROUPS = 3
Entry = TypeVar("Entry")


@dataclass(frozen=True)
class SubgroupSeries(Generic[Entry]):
    """A subgroup at each date. `found` is False if its rule was named in advance."""

    rule: str
    found: bool
    share: float
    snapshots: list[Entry]


def select_distinct_subgroups(features: pd.DataFrame, found: Iterable[Subgroup]) -> dict[str, np.ndarray]:
    """Return masks by rule for the strongest subgroups that overlap little."""
    masks: dict[str, np.ndarray] = {}
    covered = np.zeros(len(features), bool)
    for group in sorted(found, key=lambda group: -(group.ratio - 1) * group.share**0.5):
        mask = group.mask(features)
        if len(masks) < MAX_FOUND_SUBGROUPS and covered[mask].mean() < 0.5:
            masks[group.rule] = mask
            covered |= mask
    return masks


def average_scores(scores: pd.DataFrame, weights: np.ndarray) -> pd.Series:
    return scores.mul(weights, axis=0).sum() / (weights.sum() or np.nan)


def measure_subgroup(scores: pd.DataFrame, inside: np.ndarray, among: np.ndarray) -> dict[str, float | None]:
    """Return each score's mean in a subgroup, and its ratio to the mean of all rows. `among` weights the rows."""
    within, overall = average_scores(scores, inside * among), average_scores(scores, among)
    measures = pd.concat([within, (within / overall).add_suffix("_ratio")])
    return {name: float(value) if np.isfinite(value) else None for name, value in measures.items()}
