"""One policy for new rows, and for each fold a policy that was learned without that fold's rewards."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd

from opecast.estimation.learning.allocation import Allocation, compute_mass, fit_allocation
from opecast.estimation.learning.effects import EffectModel, fit_effects
from opecast.estimation.learning.logger_model import LoggerModel, fit_logger_model
from opecast.estimation.learning.records import Constraints
from opecast.estimation.learning.residuals import build_residuals
from opecast.estimation.learning.tree import Leaf, TreeSearch, predict_tree_scores

# Trees and allowances are computed on this many rows' contexts. A budget's threshold needs more.
MAX_SAMPLE_ROWS, MAX_BUDGET_ROWS = 6000, 100_000
# With more actions than this, the sample shrinks in proportion.
MAX_SAMPLE_ACTIONS = 10
# To replace an action that the logger always takes, another must gain this many standard errors of an effect.
FALLBACK_MARGIN = 3.0


class LearningData(NamedTuple):
    """A log, restricted to the candidate actions and signed so that more is better.

    Attributes:
        features, contexts: The columns that the policy may read, as they are and encoded.
        indicators: (rows, actions) Whether each action is the logged one.
        propensities: The logger's probability of the logged action.
        errors, means, variances: The cross-fitted reward model's residuals, (rows, actions) means and noise.
        reward_weights, sample_weights: Each row's weight in the loss, and in the population.
        costs: Each action's cost.
    """

    features: pd.DataFrame
    contexts: np.ndarray
    indicators: np.ndarray
    propensities: np.ndarray
    errors: np.ndarray
    means: np.ndarray
    variances: np.ndarray
    reward_weights: np.ndarray
    sample_weights: np.ndarray
    costs: np.ndarray
    fold_ids: np.ndarray


class FlexibleRule(NamedTuple):
    """Scores each action by its effect net of cost, in favour of the logger's action where they are close."""

    effects: EffectModel
    logger: LoggerModel
    costs: np.ndarray
    margin: float
    penalty: float

    def predict_gains(self, contexts: np.ndarray, ensemble_means: np.ndarray) -> np.ndarray:
        return self.effects.predict_scores(contexts, ensemble_means) - self.costs

    def apply_fallback(self, gains: np.ndarray, contexts: np.ndarray) -> np.ndarray:
        return self.logger.adjust_scores(gains, contexts, self.margin, self.penalty)

    def predict_scores(self, contexts: np.ndarray, ensemble_means: np.ndarray) -> np.ndarray:
        return self.apply_fallback(self.predict_gains(contexts, ensemble_means), contexts)


class Policies(NamedTuple):
    """The policy for new rows and the folds' policies, at one budget.

    Attributes:
        leaves, allocation: The first one's tree and budget, if it has them.
        mass: Its (rows, actions) probabilities on the sampled rows.
        fold_masses: (folds, rows, actions) The others' probabilities there.
        held_out_mass: The probabilities of every row of the log under the policy of its fold.
    """

    leaves: list[Leaf] | None
    allocation: Allocation | None
    mass: np.ndarray
    fold_masses: np.ndarray
    held_out_mass: np.ndarray


class Learner:
    """Learns the policies. `predict_ensemble(contexts, fold)` gives the means of the members that omit `fold`.

    Attributes:
        sample, weights, features: The rows on which policies are compared.
        rule: The flexible scores for new rows.
        gains, scores: Its estimates on the sampled rows, before and after the fallback to the logger.
        policies: The policies under `constraints`.
    """

    def __init__(
        self,
        data: LearningData,
        predict_ensemble: Callable[[np.ndarray, int], np.ndarray],
        constraints: Constraints,
        seed: int,
    ) -> None:
        self.data, self.constraints = data, constraints
        size = MAX_SAMPLE_ROWS if constraints.budget is None else MAX_BUDGET_ROWS
        size = size * MAX_SAMPLE_ACTIONS // max(len(data.costs), MAX_SAMPLE_ACTIONS)
        self.sample = sample = np.random.default_rng(seed).permutation(len(data.errors))[:size]
        self.weights, self.features = data.sample_weights[sample], data.features.iloc[sample]
        self._search = TreeSearch(self.features.iloc[:MAX_SAMPLE_ROWS], self.weights[:MAX_SAMPLE_ROWS])
        self._fold_rows = [np.flatnonzero(data.fold_ids == fold) for fold in range(data.fold_ids.max() + 1)]
        ensemble_means, sampled_means = np.empty(data.means.shape), []
        for fold, rows in enumerate(self._fold_rows):
            union = np.union1d(rows, sample)
            means = predict_ensemble(data.contexts[union], fold)
            ensemble_means[rows] = means[np.searchsorted(union, rows)]
            sampled_means.append(means[np.searchsorted(union, sample)])
        self.rule, fold_rules = _fit_rules(data, ensemble_means, constraints, seed)

        contexts = data.contexts[sample]
        self.gains = self.rule.predict_gains(contexts, np.mean(sampled_means, 0))
        self.scores = self.rule.apply_fallback(self.gains, contexts)
        self._fold_scores = [
            (
                rule.predict_scores(contexts, means),
                rule.predict_scores(data.contexts[rows], ensemble_means[rows]),
            )
            for rule, rows, means in zip(fold_rules, self._fold_rows, sampled_means, strict=True)
        ]
        self.policies = self.fit_policies(constraints.budget)

    def fit_policies(self, budget: float | None) -> Policies:
        held_out_mass, fold_masses = np.empty(self.data.means.shape), []
        for rows, (sampled_scores, scores) in zip(self._fold_rows, self._fold_scores, strict=True):
            leaves, allocation, mass = self._fit_policy(sampled_scores, budget)
            scores = predict_tree_scores(leaves, self.data.features.iloc[rows]) if leaves else scores
            held_out_mass[rows] = compute_mass(scores, allocation)
            fold_masses.append(mass)
        return Policies(*self._fit_policy(self.scores, budget), np.stack(fold_masses), held_out_mass)

    def _fit_policy(
        self, scores: np.ndarray, budget: float | None
    ) -> tuple[list[Leaf] | None, Allocation | None, np.ndarray]:
        leaves, allocation = None, self.allocate_budget(scores, budget)
        if self.constraints.depth:
            # Under a budget, the splits are chosen as if a treatment cost the gain of the last row that gets one.
            offsets = (
                (np.arange(scores.shape[1]) == allocation.control) * allocation.threshold
                if allocation
                else 0.0
            )
            leaves = self.fit_tree(scores, self.constraints.depth, offsets)
            scores = predict_tree_scores(leaves, self.features)
            allocation = self.allocate_budget(scores, budget)
        return leaves, allocation, compute_mass(scores, allocation)

    def fit_tree(self, scores: np.ndarray, depth: int, offsets: np.ndarray | float = 0.0) -> list[Leaf]:
        return self._search.fit(scores[:MAX_SAMPLE_ROWS], depth, offsets)

    def allocate_budget(self, scores: np.ndarray, budget: float | None) -> Allocation | None:
        return (
            None if budget is None else fit_allocation(scores, self.weights, self.constraints.control, budget)
        )


def _fit_rules(
    data: LearningData, ensemble_means: np.ndarray, constraints: Constraints, seed: int
) -> tuple[FlexibleRule, list[FlexibleRule]]:
    logger = fit_logger_model(data.contexts, data.indicators, data.sample_weights, seed)
    probabilities = logger.probabilities[logger.find_leaves(data.contexts)]
    if data.indicators.any(1).all():
        # The logged action's propensity is more exact than the small model, which divides the remainder.
        others, logged = probabilities * ~data.indicators, data.propensities[:, None].clip(max=1)
        probabilities = np.where(
            data.indicators, logged, (1 - logged) * others / others.sum(1, keepdims=True)
        )
    # Noisy rows count less. Adding the mean keeps an underestimated variance from dominating.
    weights = data.reward_weights * data.indicators.any(1) / (data.variances + data.variances.mean() + 1e-150)
    residuals = build_residuals(
        data.errors, data.indicators - probabilities, data.means, weights / weights.max()
    )
    effects, fold_effects = fit_effects(residuals, data.contexts, ensemble_means, data.fold_ids, seed)

    noise = float(np.linalg.norm(residuals.contrasts[0]))
    standard_error = noise * np.sqrt(2 / max(np.square(residuals.actions).sum(1).mean(), 2))
    # A budget has a default of its own, the control action.
    margin = float(FALLBACK_MARGIN * standard_error) if constraints.budget is None else 0.0
    rule = FlexibleRule(effects, logger, data.costs, margin, noise)
    return rule, [rule._replace(effects=each) for each in fold_effects]
