"""An estimate as a mean of per-row scores. Clusters, weights, contrasts and joint intervals are defined here once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from scipy.special import stdtrit
from torch import Tensor

SIMULATION_COUNT = 20_000


@dataclass(frozen=True)
class UnitScores:
    """Scores whose weighted mean is an estimate, and whose variation between independent units gives its error.

    With u_g = Σ_{i in g} w_i (s_i - mean) / Σ w for each of G units, the variance is G / (G - 1) · Σ u_g²
    (Liang and Zeger 1986). Without clusters and weights this is the sample variance over the row count.

    Attributes:
        scores: One float64 score for each row.
        weights: Non-negative sampling weights, or None for equal weights.
        cluster_ids: Each row's unit as a non-negative integer, or None if the rows are independent.

    >>> scores = torch.tensor([1.0, 1.0, 3.0, 3.0])
    >>> round(UnitScores(scores).standard_error, 4)
    0.5774
    >>> UnitScores(scores, cluster_ids=torch.tensor([0, 0, 1, 1])).standard_error
    1.0
    """

    scores: Tensor
    weights: Tensor | None = None
    cluster_ids: Tensor | None = None

    @cached_property
    def mean(self) -> float:
        if self.weights is None:
            return float(self.scores.mean())
        return float((self.scores * self.weights).sum() / self.weights.sum())

    @cached_property
    def influence(self) -> Tensor:
        """u_g: each independent unit's first-order contribution to the error of `mean`."""
        return self.sum_by_unit(self._normalize(self.scores - self.mean))

    @cached_property
    def relative_weights(self) -> Tensor:
        """The sampling weights, scaled to a mean of 1."""
        return torch.ones_like(self.scores) if self.weights is None else self.weights / self.weights.mean()

    @property
    def unit_count(self) -> int:
        return len(self.influence)

    @property
    def standard_error(self) -> float:
        """Infinite with a single unit."""
        count = self.unit_count
        return (
            math.sqrt(count / (count - 1) * float(self.influence.square().sum())) if count > 1 else math.inf
        )

    def sum_by_unit(self, values: Tensor) -> Tensor:
        """Sum per-row `values` within each unit that has rows."""
        if self.cluster_ids is None:
            return values
        return torch.bincount(self.cluster_ids, values)[torch.bincount(self.cluster_ids) > 0]

    def compute_interval(self, level: float = 0.95) -> tuple[float, float]:
        """Return Student's interval with G - 1 degrees of freedom."""
        half_width = float(stdtrit(self.unit_count - 1, (1 + level) / 2)) * self.standard_error
        return self.mean - half_width, self.mean + half_width

    def subtract(self, other: "UnitScores") -> "UnitScores":
        """Return the paired contrast with `other`, which scores the same rows, so that shared noise cancels."""
        return replace(self, scores=self.scores - other.scores)

    def select_rows(self, rows: Tensor) -> "UnitScores":
        """Return the scores of `rows`, a mask or indices."""
        weights, cluster_ids = (
            None if part is None else part[rows] for part in (self.weights, self.cluster_ids)
        )
        return UnitScores(self.scores[rows], weights, cluster_ids)

    def _normalize(self, values: Tensor) -> Tensor:
        return values / len(values) if self.weights is None else values * self.weights / self.weights.sum()


def simulate_errors(estimates: Sequence[UnitScores], seed: int = 0) -> Tensor:
    """Draw (simulations, estimates) errors of the means from their joint normal distribution.

    This is the Gaussian multiplier bootstrap (Chernozhukov, Chetverikov and Kato 2013), drawn from the covariance
    of the influences so that its cost does not grow with rows times simulations. The estimates share their units.
    A quantile of the largest standardised error gives simultaneous intervals:

    >>> scores = torch.randn(2, 1000, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    >>> errors = simulate_errors([UnitScores(row) for row in scores])
    >>> round(float((errors / errors.std(0)).abs().amax(1).quantile(0.95)), 1)
    2.2
    """
    influence = torch.stack([estimate.influence for estimate in estimates])
    variances, axes = torch.linalg.eigh(influence @ influence.T)
    generator = torch.Generator().manual_seed(seed)
    normals = torch.randn(SIMULATION_COUNT, len(estimates), generator=generator, dtype=influence.dtype)
    # The symmetric square root is continuous in the covariance, whatever signs `eigh` gives the axes.
    return normals @ (axes * variances.clamp_min(0).sqrt()) @ axes.T
