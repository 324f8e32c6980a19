"""Whether fitted propensities remove the confounding by each context column, and a correction for many levels."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from scipy.special import ndtri

from opecast.data.bandit.log import BanditLog, Target
from opecast.data.tables.header import quote_value
from opecast.estimation.bandit.checks.clusters import MIN_ASSIGNMENT_CORRELATION, estimate_assignment_effect
from opecast.estimation.bandit.checks.dependence import compute_sum_variance, encode_column
from opecast.estimation.bandit.checks.findings import SIGNIFICANCE, Finding
from opecast.estimation.bandit.evidence import Evidence
from opecast.estimation.bandit.predictions import Predictions
from opecast.estimation.results import Verdict

# The customary limit on a standardised mean difference (Austin 2009).
MAX_IMBALANCE = 0.1
MIN_FIXED_EFFECT_LEVELS = 33
MAX_ACTION_EFFECTS = 10
MAX_SMALL_GROUP_ROWS = 20


def check_balance(log: BanditLog, evidence: dict[str, Evidence]) -> Iterator[tuple[str, Finding]]:
    """Yield a finding for each target whose weights leave a column's mean clearly off the population's."""
    worst: dict[str, tuple[float, str]] = {}
    shifts = {}
    for name, each in evidence.items():
        weights, supported = (
            (each.relative_weights * part).numpy()
            for part in (each.weights.clamp_max(len(log) ** 0.5), 1 - each.unlogged)
        )
        if weights.any():
            shifts[name] = weights / weights.sum() - supported / supported.sum()
    for column, cells in log.features.items():
        contrasts = encode_column(cells)
        contrasts /= contrasts.std(1, keepdims=True)
        for name, shift in shifts.items() if len(contrasts) else ():
            differences = np.abs(contrasts @ shift)
            error = compute_sum_variance(contrasts[differences.argmax()] * shift, log.cluster_codes) ** 0.5
            z = -ndtri(SIGNIFICANCE / (len(contrasts) * log.features.shape[1] * len(shifts)))
            if differences.max() - z * error > MAX_IMBALANCE:
                worst[name] = max(worst.get(name, (0.0, "")), (float(differences.max()), str(column)))
    for name, (difference, column) in worst.items():
        reason = (
            f"After weighting, column {quote_value(column)} is still {difference:.2f} standard deviations off its "
            "mean, so the fitted propensities do not remove its confounding. Only the reward model adjusts for it."
        )
        yield name, Finding(Verdict.UNCERTAIN, reason, "balance")


def find_confounding_groups(log: BanditLog) -> tuple[str, np.ndarray] | None:
    """Return the name and group ids of the many-level category, or the clusters, that the action depends on most."""
    candidates = {
        str(column): cells.cat.codes.to_numpy(np.int64) + 1
        for column, cells in log.features.select_dtypes("category").items()
        if cells.nunique() >= MIN_FIXED_EFFECT_LEVELS
    }
    if log.cluster and log.cluster_codes is not None:
        candidates[log.cluster] = log.cluster_codes
    effects = {column: estimate_assignment_effect(log, ids) for column, ids in candidates.items()}
    dependent = [
        column
        for column, effect in effects.items()
        if effect.p_value < (0.05 if column in log.features else SIGNIFICANCE)
        and effect.correlation < MIN_ASSIGNMENT_CORRELATION
    ]
    column = max(dependent, key=lambda name: effects[name].correlation, default=None)
    return None if column is None else (column, candidates[column])


class FixedEffects:
    """A least-squares fit of the reward model's residuals on each group and on the action.

    With few rows in each group, both fitted models shrink its effect, and the product of their errors biases the
    doubly robust estimate. The within-group regression has no such bias. It is equivalent to adding to the weights
    the smallest change that balances the groups and the actions exactly (Chattopadhyay and Zubizarreta 2023).
    """

    def __init__(self, log: BanditLog, column: str, groups: np.ndarray) -> None:
        self.log, self.column, self.groups = log, column, np.unique(groups, return_inverse=True)[1]
        self.fit_weights = np.ones(len(log)) if log.reward_weights is None else log.reward_weights
        self.design = self._encode_actions(log.actions)
        self.within = np.column_stack([column - self._average_by_group(column) for column in self.design.T])
        self.inverse = np.linalg.pinv(self.within.T * self.fit_weights @ self.within, 1e-10, hermitian=True)

    def adjust_predictions(self, predictions: Predictions) -> Predictions:
        residuals = self.log.rewards - predictions.means[:, 0].numpy()
        slopes = self.inverse @ (self.within.T @ (self.fit_weights * residuals))
        slots = [self.log.actions[:, None], *(target.actions for target in self.log.targets.values())]
        effects = np.hstack([self._encode_actions(actions) @ slopes for actions in slots])
        effects += self._average_by_group(residuals - effects[:, 0])[:, None]
        return replace(predictions, means=predictions.means + torch.from_numpy(effects))

    def adjust_evidence(self, evidence: Evidence, target: Target) -> Evidence:
        """Carry the regression's sampling error into the scores, and allow for groups that lack an action by chance."""
        weights = evidence.weights.clamp_max(len(self.log) ** 0.5).numpy()
        population = np.ones(len(weights)) if self.log.sample_weights is None else self.log.sample_weights
        # Only the rows with a known reward can take a change of weight.
        shares = self.fit_weights / np.maximum(population, 1e-300)
        balanced = weights + shares * self._divide_by_group(population * (1 - weights))
        expected = np.einsum("rs,rsk->rk", target.mass, self._encode_actions(target.actions))
        imbalance = population @ expected - (population * balanced) @ self.design
        balanced += shares * (self.within @ (self.inverse @ imbalance))
        if self.log.cluster_codes is None:
            # In-sample residuals are too small by the degrees of freedom that the groups use.
            balanced *= (len(weights) / max(len(weights) - self.groups.max() - 1, 1)) ** 0.5
        is_small = np.bincount(self.groups)[self.groups] <= MAX_SMALL_GROUP_ROWS
        is_absent = (self.design == 0) & (self.within == 0) & is_small[:, None]
        return evidence._replace(
            score_adjustment=torch.from_numpy(balanced - weights) * evidence.residuals,
            chance_shortfall=float(np.average((expected * is_absent).sum(1), weights=population)),
        )

    def _average_by_group(self, values: np.ndarray) -> np.ndarray:
        return self._divide_by_group(self.fit_weights * values)

    def _divide_by_group(self, values: np.ndarray) -> np.ndarray:
        """Return the sum of `values` in each row's group over the group's weight, or 0 if it has none."""
        totals = np.bincount(self.groups, self.fit_weights)
        return (np.bincount(self.groups, values) / np.where(totals > 0, totals, np.inf))[self.groups]

    def _encode_actions(self, actions: np.ndarray) -> np.ndarray:
        if self.log.labels is None:
            return ((actions[..., None] - self.log.actions.mean()) / self.log.actions.std()) ** np.array(
                [1, 2]
            )
        return (actions[..., None] == np.argsort(-self.log.action_counts)[:MAX_ACTION_EFFECTS]).astype(float)
