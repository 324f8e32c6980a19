"""A log of any length as sums over a fixed number of buckets of rows.

Every estimate is a mean of per-row scores, and its variance is that of the scores' sums over independent units. Rows
are hashed into buckets that keep each cluster whole, so the buckets are independent units too. A bucket with n rows
then acts as one row, with the sampling weight n, the importance weight Σw / n and the residual Σw·e / Σw. Those rows
go through the same formulas as a log in memory, and give the same doubly robust mean.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from opecast.estimation.bandit.evidence import Evidence

# The standard error from this many units is accurate to 2%. Each has several buckets, in case there are few clusters.
UNIT_COUNT, BUCKETS_PER_UNIT = 1024, 4


class Sums(NamedTuple):
    """One policy's sums of these values, each times the sampling weight s. w is the importance weight."""

    size: Tensor
    weight: Tensor
    weighted_reward: Tensor
    weighted_prediction: Tensor
    # s·w²·σ² and s·w², so that their sums have s².
    weighted_noise: Tensor
    squared_weight: Tensor
    direct: Tensor
    unlogged: Tensor
    direct_unlogged: Tensor
    cost: Tensor
    change: Tensor


def hash_units(cells: pd.Series | None, row_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return each row's bucket. Equal `cells` share a unit in every batch, and a missing one gets a random unit."""
    buckets = rng.integers(UNIT_COUNT * BUCKETS_PER_UNIT, size=row_count)
    if cells is None:
        return buckets
    codes, values = pd.factorize(cells)
    values = np.asarray(values)
    hashes = pd.util.hash_array(
        values.astype(np.int64) if values.dtype.kind in "iu" else values, categorize=False
    )
    units = np.append(hashes % UNIT_COUNT, 0).astype(np.int64)[codes]
    return np.where(codes < 0, buckets, units * BUCKETS_PER_UNIT + buckets % BUCKETS_PER_UNIT)


def sum_by_bucket(evidence: Evidence, buckets: Tensor) -> Tensor:
    """Return the (groupings, fields of `Sums`, buckets) sums of per-row `evidence`, for (groupings, rows) `buckets`."""
    assert evidence.sample_weights is not None
    count = evidence.sample_weights
    weight = count * evidence.weights
    values = Sums(
        count,
        weight,
        weight * evidence.rewards,
        weight * evidence.predicted,
        weight.square() * evidence.noise,
        weight.square(),
        count * evidence.direct,
        count * evidence.unlogged,
        count * evidence.direct_unlogged,
        count * evidence.add_costs(torch.zeros_like(count)),
        count * (1 - evidence.weights.clamp_max(1)),
    )
    size = UNIT_COUNT * BUCKETS_PER_UNIT
    return torch.stack([torch.stack([torch.bincount(ids, each, size) for each in values]) for ids in buckets])


def build_bucket_evidence(totals: Tensor, sampled: Evidence) -> tuple[Evidence, Tensor]:
    """Return the evidence in (fields of `Sums`, buckets) `totals`, and each bucket's share of changed decisions.

    `sampled` is the same policy's evidence on a sample of the rows. It gives what is not a mean of scores.
    """
    is_used = totals[0] > 0
    sums = Sums(*totals[:, is_used])
    weight = sums.weight.clamp_min(1e-150)
    evidence = sampled._replace(
        rewards=sums.weighted_reward / weight,
        weights=sums.weight / sums.size,
        predicted=sums.weighted_prediction / weight,
        noise=sums.weighted_noise / weight.square(),
        direct=sums.direct / sums.size,
        unlogged=sums.unlogged / sums.size,
        direct_unlogged=sums.direct_unlogged / sums.size,
        cluster_ids=is_used.nonzero()[:, 0] // BUCKETS_PER_UNIT,
        score_adjustment=None,
        sample_weights=sums.size / sums.size.mean(),
        cost_offsets=None if sampled.cost_offsets is None else sums.cost / sums.size,
        reward_scale=sampled.reward_std or None,
    )
    return evidence, sums.change / sums.size


@dataclass
class Totals:
    """What a pass accumulates. Totals of disjoint rows combine with `add`.

    Attributes:
        sums: (policies, groupings, fields of `Sums`, buckets). The last policy is the logger.
        maxima: Each policy's largest weight, then the largest reward and minus the smallest.
    """

    sums: Tensor
    maxima: Tensor

    def add(self, other: "Totals") -> "Totals":
        return Totals(self.sums + other.sums, self.maxima.maximum(other.maxima))

    @classmethod
    def summarize_rows(cls, evidence: Mapping[str | None, Evidence], buckets: Tensor) -> "Totals":
        rewards = evidence[None].rewards
        maxima = [*(each.weights.max() for each in evidence.values()), rewards.max(), -rewards.min()]
        return cls(
            torch.stack([sum_by_bucket(each, buckets) for each in evidence.values()]), torch.stack(maxima)
        )
