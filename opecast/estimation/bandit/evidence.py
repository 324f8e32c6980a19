"""The per-row inputs from which one target's value is estimated."""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from opecast.functional.unit_scores import UnitScores


class Evidence(NamedTuple):
    """Each tensor has one entry for each row, and all but `cluster_ids` are float64.

    Attributes:
        weights: Importance weights of the logged actions, over the probability that the reward is observed. They are
            0 where it is missing, and exclude `sample_weights`.
        predicted: The cross-fitted reward model at the logged action.
        noise: The model's forecast of its squared error there.
        direct: The model's expectation under the target.
        unlogged: The target's probability of actions for which the log has no rows.
        direct_unlogged: The part of `direct` that comes from those actions.
        reward_model_std: The root of the calibrated epistemic variance at the target's actions.
        weight_relative_error: The relative error of the weights if the propensities are fitted, else 0.
        cluster_ids: Each row's cluster, or None if the rows are independent.
        below, above: Allowances for bias that the checks add to the interval's ends.
        score_adjustment: Terms with mean 0 that carry a fitted correction's sampling error into the scores.
        chance_shortfall: The shortfall of the mean weight that small groups cause by lacking an action by chance.
        sample_weights: The rows' sampling weights, or None for equal weights.
        cost_offsets: What the policy's expected cost adds to each row's reward, or None without costs. It is known
            exactly, so every other field excludes it.
        reward_scale: The standard deviation of single rewards, where each entry is the mean of many rows.
        bias_std: The standard deviation of a bias that the scores do not show.
    """

    rewards: Tensor
    weights: Tensor
    predicted: Tensor
    noise: Tensor
    direct: Tensor
    unlogged: Tensor
    direct_unlogged: Tensor
    reward_model_std: float = 0.0
    weight_relative_error: float = 0.0
    cluster_ids: Tensor | None = None
    below: float = 0.0
    above: float = 0.0
    score_adjustment: Tensor | None = None
    chance_shortfall: float = 0.0
    sample_weights: Tensor | None = None
    cost_offsets: Tensor | None = None
    reward_scale: float | None = None
    bias_std: float = 0.0

    @property
    def residuals(self) -> Tensor:
        return self.rewards - self.predicted

    @property
    def relative_weights(self) -> Tensor:
        """The sampling weights scaled to a mean of 1, or ones."""
        return UnitScores(self.rewards, self.sample_weights).relative_weights

    @property
    def reward_std(self) -> float:
        """Exactly 0 for a constant reward, whose computed deviation can be a rounding error."""
        if self.reward_scale is not None:
            return self.reward_scale
        if self.rewards.min() == self.rewards.max():
            return 0.0
        return self.average((self.rewards - self.average(self.rewards)).square()) ** 0.5

    @property
    def residual_variances(self) -> Tensor:
        """`noise` times the factor by which clusters raise the variance of the weighted residuals' sum."""
        if self.cluster_ids is None:
            return self.noise
        terms = self.weights.clamp_max(len(self.weights) ** 0.5) * self.residuals
        independent = UnitScores(terms, self.sample_weights)
        ratio = self.build_scores(terms).standard_error / (independent.standard_error or 1.0)
        return self.noise * max(1.0, ratio**2)

    def build_scores(self, values: Tensor) -> UnitScores:
        """Within a single cluster, such as a subgroup of one store, the rows are the only units."""
        ids = self.cluster_ids
        return UnitScores(
            values, self.sample_weights, ids if ids is not None and ids.min() < ids.max() else None
        )

    def average(self, values: Tensor) -> float:
        """Return the mean of per-row `values` in the population, which differs from the rows' by `sample_weights`."""
        return UnitScores(values, self.sample_weights).mean

    def add_costs(self, values: Tensor) -> Tensor:
        return values if self.cost_offsets is None else values + self.cost_offsets

    def select_rows(self, rows: np.ndarray) -> "Evidence":
        fields: list[Any] = [field[rows] if isinstance(field, Tensor) else field for field in self]
        return Evidence(*fields)
