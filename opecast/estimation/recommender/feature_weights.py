"""Importance weights from the actions' features, for logs with too few rows of each action to weight by identity.

If an action affects the reward only through its features e, the weight w(x, a) can be replaced by its much less
variable mean given (x, e) (MIPS; Saito and Joachims 2022). With a reward model, only the model's error has to meet
that condition (OffCEM; Saito, Ren and Joachims 2023). That mean needs the logger's probability of every action, which
logs rarely have. It is also the function whose weighted means match the target's (Chernozhukov et al. 2022), so it
is found by balancing, in a Bayesian linear model of the reward model's error with these columns:

    the context, the features and their products;
    the model's prediction, and the action's similarity to the target's at three scales, on which a target selects;
    the target's share of the action overall, and its probability of the action in that row: direct effects.

The last two have priors as wide as the direct effects that the log cannot exclude. Imbalance that remains, times the
prior's standard deviation, widens the interval. For 0/1 rewards the model is linear in the logit.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_array
from scipy.special import ndtr
from torch import Tensor

from opecast.data.bandit.folds import FOLD_COUNT, FoldSplit
from opecast.data.bandit.log import BanditLog, Target
from opecast.estimation.bandit.checks.findings import SIGNIFICANCE
from opecast.estimation.bandit.evidence import Evidence
from opecast.estimation.bandit.intervals import MIN_CHECKING_ROWS
from opecast.estimation.recommender.embeddings import (
    compute_components,
    compute_kernel_features,
    compute_proximity,
    encode_features,
    mark_novel_actions,
)
from opecast.estimation.recommender.regression import Link, ResidualRegression, fit_correction

MAX_CONTEXT_COMPONENTS, MAX_ACTION_COMPONENTS = 16, 64
MAX_PRODUCT_COLUMNS, MAX_PRODUCT_CELLS = 300, 20_000_000
# Prior standard deviations of the bias, in units of the reward model's error: from the features and their products,
# from the linear similarity, the kernel similarity and the proximity, and from what no column fits.
FEATURE_ERROR, SIMILARITY_ERRORS, UNFITTED_ERROR = 2.0, (2.0, 0.5, 0.8), 0.15
# The prior standard deviation of the error in the model's scale.
SLOPE_ERROR = 0.5
# A target that selects on a direct effect gains about this many of its standard deviations.
SELECTION_GAIN = 1.5


class DirectEffect(NamedTuple):
    """The variance that an action's identity explains beyond its features, and its standard error."""

    variance: float
    error: float

    @property
    def z_score(self) -> float:
        return self.variance / self.error

    @property
    def is_significant(self) -> bool:
        return ndtr(-self.z_score) < SIGNIFICANCE / 4


class Balanced(NamedTuple):
    """`evidence` has a clipped part of the signed balancing `weights`, and the rest in its scores."""

    evidence: Evidence
    weights: Tensor


class FeatureWeights:
    """What the targets of one log share. `evidence` is the logging policy's.

    Attributes:
        is_novel: A mask of the actions whose features are unlike every logged action's.
        item_effect, context_effect: The direct effects that are constant, and that vary with the context.
    """

    def __init__(self, log: BanditLog, evidence: Evidence, folds: FoldSplit) -> None:
        assert log.action_features is not None
        # A column such as the title names an action instead of describing it.
        names = [
            column
            for column, cells in log.action_features.select_dtypes("category").items()
            if cells.nunique() > len(cells) / 2
        ]
        self.log, encoded = log, encode_features(log.action_features.drop(columns=names))
        is_logged, self.link = log.action_counts > 0, Link(log.is_binary)
        self.is_novel = mark_novel_actions(encoded, is_logged) & ~is_logged
        self.contexts = compute_components(encode_features(log.features), MAX_CONTEXT_COMPONENTS)
        self.actions = compute_components(encoded, min(MAX_ACTION_COMPONENTS, int(is_logged.sum()) // 3))
        scaled = self.actions.values * np.sqrt(self.actions.shares)
        self.embeddings = scaled, compute_kernel_features(scaled)
        products = np.outer(self.contexts.shares, self.actions.shares)
        order = np.argsort(-products, axis=None)[: min(MAX_PRODUCT_COLUMNS, MAX_PRODUCT_CELLS // len(log))]
        self.pairs = np.unravel_index(order, products.shape)
        self.shares = np.concatenate(
            [self.contexts.shares / 4, self.actions.shares / 4, products[self.pairs] / 2]
        )
        features = self.actions.values[log.actions]
        products = self.contexts.values[:, self.pairs[0]] * features[:, self.pairs[1]]
        self.design = np.hstack([self.contexts.values, features, products])
        self.observed = np.ones(len(log)) if log.observed is None else log.observed.astype(float)
        self.row_weights = evidence.relative_weights.numpy() * self.observed
        self.residuals = evidence.residuals.numpy() * self.observed
        self.noise = max(float(self.residuals @ self.residuals / self.observed.sum()), 1e-30)

        main = self.design[:, : self.design.shape[1] - len(order)]
        regression = ResidualRegression(
            np.column_stack([np.ones(len(log)), main]), self.residuals, self.observed
        )
        remainder = regression.residuals * self.observed
        # A model that learned part of one fold's noise hides effects from the pairs of rows that span two folds.
        within_folds = log.actions * FOLD_COUNT
        within_folds[folds.order] += np.arange(FOLD_COUNT).repeat(np.diff(folds.edges))
        self.item_effect, self.context_effect = (
            max(
                (estimate_direct_effect(remainder, groups, basis) for groups in (log.actions, within_folds)),
                key=lambda effect: effect.z_score,
            )
            for basis in (self.observed[:, None], self.contexts.values * self.observed[:, None])
        )

    def balance_evidence(
        self, evidence: Evidence, target: Target, unlogged: np.ndarray, means: Tensor
    ) -> Balanced:
        """Reweight a target's `evidence`. `unlogged` marks the (rows, slots) actions that stay unsupported."""
        log, row_count = self.log, len(self.log)
        rows = np.arange(row_count).repeat(target.mass.shape[1])
        mass = target.mass * ~unlogged
        policy = csr_array((mass.ravel(), (rows, target.actions.ravel())), (row_count, len(self.is_novel)))
        population, supported = evidence.relative_weights.numpy() / row_count, mass.sum(1)
        direct = (means.numpy() * mass).sum(1)

        # Each column's value at the logged action, and its expectation under the target.
        shares = population @ policy
        usage = shares / np.maximum(shares + log.action_counts / row_count, 1e-300)
        link = self.link
        predictor, slot_predictors = link.apply(evidence.predicted.numpy()), link.apply(means.numpy())
        columns = [
            (np.ones(row_count), supported),
            (predictor - predictor.mean(), ((slot_predictors - predictor.mean()) * mass).sum(1)),
        ]
        columns.append((usage[log.actions], policy @ usage))
        for embedding in self.embeddings:
            centres = policy @ embedding
            columns.append((np.sum(embedding[log.actions] * centres, 1), np.sum(centres**2, 1)))
        # The loop ends on the kernel embedding.
        columns.append(compute_proximity(embedding, centres, log.actions, target.actions, mass))
        columns.append(((mass * (target.actions == log.actions[:, None])).sum(1), policy.power(2).sum(1)))
        logged, expected = (np.column_stack(part) for part in zip(*columns, strict=True))

        # Dividing by the link's slope puts an error in the reward's unit on the predictor's scale.
        slope = float(population @ link.compute_slopes(predictor))
        target_slope = float(population @ (link.compute_slopes(slot_predictors) * target.mass).sum(1))
        model_error = max(evidence.reward_model_std / target_slope, 0.02 * self.noise**0.5 / slope)
        item_variance = max(self.item_effect.variance, 0) + self.item_effect.error / 3
        context_variance = self.context_effect.variance * self.context_effect.is_significant
        distance = evidence.average(1 - evidence.weights.clamp_max(1))
        errors = [
            *(model_error * error for error in SIMILARITY_ERRORS),
            distance
            * math.hypot(UNFITTED_ERROR * model_error, SELECTION_GAIN * context_variance**0.5 / slope),
        ]
        # These priors are on the bias, so they are divided by the column's size.
        sizes = np.maximum(np.abs(population @ expected), logged.std(0))[-len(errors) :].clip(1e-30)
        priors = np.array(
            [
                100 * self.noise**0.5 / slope,
                SLOPE_ERROR,
                SELECTION_GAIN * item_variance**0.5 / slope,
                *(errors / sizes),
            ]
        )
        variances = np.concatenate([priors**2, (FEATURE_ERROR * model_error) ** 2 * self.shares]).clip(
            1e-30 * self.noise
        )
        penalties = (1.0 if link.is_logit else self.noise) / row_count / variances
        rewards, design = evidence.rewards.numpy(), np.hstack([logged, self.design])
        regression = fit_correction(design, rewards, predictor, link, self.row_weights, penalties)

        features = policy @ self.actions.values
        products = self.contexts.values[:, self.pairs[0]] * features[:, self.pairs[1]]
        expected = np.hstack([expected, self.contexts.values * supported[:, None], features, products])
        slot_predictors = (
            slot_predictors + (expected @ regression.coefficients / supported.clip(1e-12))[:, None]
        )
        corrected = (link.invert(slot_predictors) * mass).sum(1)
        # The gradient of the value in the coefficients.
        slopes = (link.compute_slopes(slot_predictors) * mass).sum(1) / supported.clip(1e-12)
        imbalance = (population * slopes) @ expected
        weights = regression.compute_weights(imbalance) * self.observed
        remaining = penalties * (regression.inverse @ imbalance)
        item_imbalance = shares - np.bincount(log.actions, population * weights, len(shares))
        bias_std = math.sqrt(variances @ remaining**2 + item_variance * item_imbalance @ item_imbalance)

        # The regression has already traded variance for bias. With the largest weights equal, none is clipped again.
        positive = weights.clip(0, max(np.sort(weights)[-min(MIN_CHECKING_ROWS, row_count)], 1))
        positive *= (population @ supported) / max(population @ positive, 1e-300)
        # Centred residuals leave the value at the regression's, and give the scores its sampling error.
        residuals = (rewards - link.invert(predictor + regression.fitted)) * self.observed
        residuals -= (population * positive) @ residuals / max(population @ positive, 1e-300)
        balanced = evidence._replace(
            weights=torch.from_numpy(positive),
            predicted=evidence.rewards - torch.from_numpy(residuals),
            noise=evidence.noise * max(weights @ weights / max(positive @ positive, 1e-300), 1),
            direct=evidence.direct + torch.from_numpy(corrected - direct),
            unlogged=torch.from_numpy((target.mass * unlogged).sum(1)),
            direct_unlogged=evidence.direct - torch.from_numpy(direct),
            # With a vague prior, the expected error is the sampling error and `bias_std`.
            reward_model_std=evidence.reward_std,
            weight_relative_error=0.0,
            score_adjustment=torch.from_numpy((regression.inflation * weights - positive) * residuals),
            chance_shortfall=0.0,
            bias_std=bias_std,
        )
        return Balanced(balanced, torch.from_numpy(weights))


def estimate_direct_effect(residuals: np.ndarray, actions: np.ndarray, basis: np.ndarray) -> DirectEffect:
    """Estimate the variance of effects u_aᵀ·b(x) whose coefficients are independent between actions.

    Two rows i and j with the same action have E[e_i·e_j] = τ²·b_iᵀb_j. The estimate of τ² is the mean of
    e_i·e_j·b_iᵀb_j over those pairs (Haseman and Elston 1972), for a (rows, columns) `basis` with unit variances.

    >>> actions = np.arange(4000) % 200
    >>> generator = np.random.default_rng(0)
    >>> residuals = generator.normal(size=4000) + 1.0 * (-1.0) ** actions
    >>> round(estimate_direct_effect(residuals, actions, np.ones((4000, 1))).variance, 1)
    1.0
    """

    def sum_pairs(values: np.ndarray) -> float:
        return float(np.square(np.bincount(actions, values)).sum() - values @ values)

    total = sum(sum_pairs(residuals * column) for column in basis.T)
    pair_count = sum(sum_pairs(column**2) for column in basis.T) / max(basis.shape[1], 1)
    if pair_count < 1:
        return DirectEffect(0.0, max(float(residuals.var()), 1e-30))
    variance = 2 * sum(sum_pairs((residuals * column) ** 2) for column in basis.T)
    variance = max(variance, 2 * basis.shape[1] * pair_count * float(residuals.var()) ** 2, 1e-60)
    return DirectEffect(total / pair_count, variance**0.5 / pair_count)
