"""A slate's reward from one prediction for each slot, with the interactions between slots that the log shows.

Let q_l be the mean reward given the context and slot l's action, and z_l = q_l - E[q_l | context] that action's effect.
The corrections are linear in each z_l, so their expectation under a target is their value at its expected effects.
"""

import math
from collections.abc import Iterator
from itertools import permutations
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import csr_array
from scipy.special import ndtr
from sklearn.ensemble import HistGradientBoostingRegressor

from opecast.data.bandit.log import BanditLog
from opecast.estimation.bandit.checks.dependence import compute_sum_variance, estimate_group_effect
from opecast.estimation.bandit.checks.findings import SIGNIFICANCE
from opecast.estimation.recommender.regression import ResidualRegression

MAX_TREE_ROWS, MAX_TESTED_SLATES = 50_000, 100_000
# Pairs of actions are tested in slots up to this far apart.
MAX_SLOT_DISTANCE = 3


class Term(NamedTuple):
    """An interaction's (slates, rewards) `values`. `is_later` is whether they depend on a later slot."""

    values: np.ndarray
    is_later: bool


class SlateModel:
    """Fits the interactions on a log with a row for each slot, whose reward model gives `predicted` at the logged ones.

    Attributes:
        repeats: The logged slates' `count_repeats`.
        directions: `is_later` of each interaction that was detected.
        unexplained_std: The standard deviation that pairs of actions add to a slate's reward beyond the fitted terms.
    """

    def __init__(
        self,
        log: BanditLog,
        predicted: np.ndarray,
        propensities: np.ndarray,
        slot_count: int,
        has_slot_rewards: bool,
    ) -> None:
        self.log, self.slot_count, self.has_slot_rewards = log, slot_count, has_slot_rewards
        self.baseline = _estimate_baseline(log, predicted, slot_count).reshape(-1, slot_count)
        self.repeats = self.count_repeats(log.actions[:, None], np.ones((len(log), 1)))
        rewards = self.select_rewarded(log.rewards)
        additive, controls, terms = self._build_terms(predicted, self.repeats)
        self.control_count, detected = len(controls), list[int]()

        def fit_terms(columns: list[np.ndarray], *indices: int) -> None:
            # The first term is the commonest interaction. It is always fitted, so that the interval allows for it.
            self.kept = sorted({0, *indices})
            row_weights = None if log.sample_weights is None else self.select_rewarded(log.sample_weights)
            self.regression = ResidualRegression(
                self._build_design(columns, terms), rewards - additive, row_weights
            )

        # The logger's favourite actions are repeated most, so without their propensities in the tests, an effect of
        # theirs that the reward model missed would pass for an effect of repeating.
        propensity_sums = propensities if has_slot_rewards else propensities.reshape(-1, slot_count).sum(1)
        # The terms are correlated, so each is tested beside those that were already detected.
        for index in range(len(terms)):
            fit_terms([*controls, propensity_sums], *detected, index)
            detected += [index] * (self._test_last_term() < SIGNIFICANCE / (2 * len(terms)))
        fit_terms([*controls, propensity_sums], *detected)
        pairs = list(self._test_pairs())
        fit_terms(controls, *detected)
        self.directions = {terms[index].is_later for index in detected} | {is_later for is_later, _ in pairs}
        variance = sum(variance for _, variance in pairs)
        self.unexplained_std = math.sqrt(variance) / (slot_count if has_slot_rewards else 1)

    def select_rewarded(self, values: np.ndarray) -> np.ndarray:
        """Reduce values for each slot to one for each reward."""
        return values if self.has_slot_rewards else values[:: self.slot_count]

    def predict_rewards(self, means: np.ndarray, repeats: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each reward's prediction and row of the design, from each slot's mean under a target."""
        additive, controls, terms = self._build_terms(means, repeats)
        design = self._build_design(controls, terms)
        return additive + design @ self.regression.coefficients, design

    def count_repeats(self, actions: np.ndarray, mass: np.ndarray) -> np.ndarray:
        """Return (2, slates, slots): the expected numbers of earlier and of later slots with each slot's action."""
        rows = np.arange(len(mass)).repeat(mass.shape[1])
        table = csr_array((mass.ravel(), (rows, actions.ravel())))
        slots = [table[index :: self.slot_count] for index in range(self.slot_count)]
        counts = np.zeros((2, len(mass) // self.slot_count, self.slot_count))
        for side, order in enumerate((range(self.slot_count), range(self.slot_count)[::-1])):
            seen = slots[order[0]]
            for index in order[1:]:
                counts[side, :, index], seen = (seen * slots[index]).sum(1), seen + slots[index]
        return counts

    def _build_terms(
        self, means: np.ndarray, repeats: np.ndarray
    ) -> tuple[np.ndarray, list[np.ndarray], list[Term]]:
        """Return the prediction without interactions, the columns that calibrate it, and the interactions."""
        means = means.reshape(self.baseline.shape)
        effects = means - self.baseline
        total, earlier = effects.sum(1, keepdims=True), effects.cumsum(1) - effects
        if not self.has_slot_rewards:
            level = self.baseline.mean(1, keepdims=True)
            controls = [np.ones_like(level), level, (level - level.mean()) * total, *effects.T[..., None]]
            # The sum of the products of pairs is Tukey's (1949) term for non-additivity.
            sums = (values.sum(1, keepdims=True) for values in (effects * earlier, repeats[0]))
            return (level + total).ravel(), controls, [Term(values, True) for values in sums]
        controls = [
            *(np.broadcast_to(row, means.shape) for row in np.eye(self.slot_count)),
            means,
            self.baseline,
        ]
        # In a cascade the other slots scale a slot's reward.
        size, previous = means - self.log.reward_range[0], np.pad(effects[:, :-1], ((0, 0), (1, 0)))
        terms = [Term(size * earlier, False), Term(repeats[0], False)]
        terms += [Term(size * (total - earlier - effects), True), Term(repeats[1], True)]
        return means.ravel(), controls, terms + [Term(size * previous, False)] * (self.slot_count > 2)

    def _build_design(self, controls: list[np.ndarray], terms: list[Term]) -> np.ndarray:
        columns = [*controls, *(terms[index].values for index in self.kept)]
        return np.column_stack([column.ravel() for column in columns])

    def _test_last_term(self) -> float:
        regression = self.regression
        loadings = regression.compute_weights(np.eye(len(regression.gram))[-1])
        if self.log.sample_weights is not None:
            loadings *= self.select_rewarded(self.log.sample_weights)
        clusters = self.select_rewarded(np.asarray(self.log.cluster_codes))
        variance = max(
            compute_sum_variance(loadings * regression.residuals, clusters),
            loadings @ loadings * max(regression.residuals.var(), 1e-12 * self.log.rewards.var()),
            1e-300,
        )
        return 2 * float(ndtr(-abs(regression.coefficients[-1]) * len(loadings) / variance**0.5))

    def _test_pairs(self) -> Iterator[tuple[bool, float]]:
        """Yield the direction and variance of each pair of slots whose pairs of actions explain the residuals."""
        actions = self.log.actions.reshape(-1, self.slot_count)[:MAX_TESTED_SLATES]
        residuals = self.regression.residuals.reshape(len(self.baseline), -1)[:MAX_TESTED_SLATES]
        pairs = [
            (own, other)
            for own, other in permutations(range(self.slot_count), 2)
            if abs(own - other) <= MAX_SLOT_DISTANCE and (self.has_slot_rewards or own < other)
        ]
        for own, other in pairs:
            values = residuals[:, own % residuals.shape[1]]
            for codes in (actions[:, own], *([] if self.has_slot_rewards else [actions[:, other]])):
                values = values - (np.bincount(codes, values) / np.bincount(codes).clip(1))[codes]
            cells = pd.factorize(actions[:, own] * (actions.max() + 1) + actions[:, other])[0]
            p_value, correlation = estimate_group_effect(values, cells)
            if p_value < SIGNIFICANCE / (2 * len(pairs)):
                yield other > own, correlation * float(values.var())


def _estimate_baseline(log: BanditLog, predicted: np.ndarray, slot_count: int) -> np.ndarray:
    """Return E[`predicted` | context, slot], each half of the slates from trees fitted on the other."""
    inputs = np.column_stack(
        [cells.cat.codes if cells.dtype == "category" else cells for _, cells in log.features.items()]
    )
    halves, baseline = np.arange(len(log)) // slot_count % 2, np.empty(len(log))
    centre, scale = predicted.mean(), predicted.std() or 1.0
    for half in (0, 1):
        rows = np.flatnonzero(halves != half)
        rows = np.random.default_rng(0).permutation(rows)[:MAX_TREE_ROWS]
        known = inputs[:, ~np.isnan(inputs[rows]).all(0)]
        trees = HistGradientBoostingRegressor(
            learning_rate=0.2, max_iter=50, max_leaf_nodes=12, max_bins=31, early_stopping=False
        ).fit(known[rows], (predicted[rows] - centre) / scale)
        baseline[halves == half] = centre + scale * trees.predict(known[halves == half])
    return baseline
