"""Targets that were fitted on the rows that assess them, which makes their estimated value too high."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
from scipy.special import chdtr, ndtr

from opecast.data.bandit.log import BanditLog, Target
from opecast.estimation.bandit.checks.dependence import (
    compute_sum_variance,
    encode_actions,
    encode_column,
    remove_projection,
)
from opecast.estimation.bandit.checks.findings import SIGNIFICANCE, Finding
from opecast.estimation.bandit.evidence import Evidence
from opecast.estimation.results import Verdict

MAX_BASIS_COLUMNS, MAX_BASIS_CELLS = 100, 5_000_000
MAX_IMITATED_ACTIONS = 10
# The share of the target's unexplained gain that must be beyond a linear imitation of the target.
MIN_NONLINEAR_SHARE = 0.5
REMEDY = (
    "It seems to have been fitted on them, so its value is probably too high. Assess it on other rows, or give its "
    "out-of-fold actions as the target."
)


class OverfittingTest:
    """Two tests of a target's actions against the logged rewards. They need no access to the target's model."""

    def __init__(self, log: BanditLog) -> None:
        self.log = log

    def check_target(self, target: Target, evidence: Evidence) -> Iterator[Finding]:
        choices = self._encode_choices(target)
        if not np.ptp(choices, axis=1).any() or not evidence.reward_std:
            return
        threshold = SIGNIFICANCE / len(self.log.targets)
        if self._compute_residual_p_value(target, choices, evidence, threshold) < threshold:
            reason = f"The target predicts noise in these rows that the context does not explain. {REMEDY}"
            yield Finding(Verdict.UNCERTAIN, reason, "fitted_targets")
        elif self._compute_closeness_p_value(choices) < threshold:
            reason = (
                f"The target matches a regression on these rows more closely than chance allows. {REMEDY}"
            )
            yield Finding(Verdict.UNCERTAIN, reason, "fitted_targets")

    @cached_property
    def basis(self) -> np.ndarray:
        """An orthonormal (columns, rows) basis of the centred context."""
        parts = [np.zeros((0, len(self.log)))]
        for _, cells in self.log.features.items():
            if sum(map(len, parts)) >= min(MAX_BASIS_COLUMNS, max(MAX_BASIS_CELLS // len(self.log), 10)):
                break
            if cells.dtype == "category":
                parts.append(encode_column(cells))
            else:
                parts.append(((cells - cells.mean()) / (cells.std() or 1)).fillna(0).to_numpy()[None])
        design = np.vstack(parts)
        variances, axes = np.linalg.eigh(design @ design.T)
        kept = variances > 1e-8 * len(self.log)
        return (axes[:, kept] / np.sqrt(variances[kept])).T @ design

    @cached_property
    def common_actions(self) -> np.ndarray:
        return np.argsort(-self.log.action_counts, kind="stable")[:MAX_IMITATED_ACTIONS]

    def _encode_choices(self, target: Target) -> np.ndarray:
        """Return the target's (actions, rows) probabilities, or its continuous actions as one row."""
        if self.log.labels is None:
            return target.actions.T
        return np.stack([(target.mass * (target.actions == action)).sum(1) for action in self.common_actions])

    def _compute_residual_p_value(
        self, target: Target, choices: np.ndarray, evidence: Evidence, threshold: float
    ) -> float:
        """Test whether the cross-fitted residual is higher in the rows where the target agrees with the logger.

        A flexible target that saw a row's reward agrees with the logger where the noise was positive. A sound target
        can also know more than the reward model, but then a linear imitation of it shares most of that knowledge.
        """
        log = self.log
        row_weights = 1.0 if log.reward_weights is None else log.reward_weights
        residuals = row_weights * evidence.residuals.numpy()
        controls = np.vstack([np.ones(len(log)), encode_actions(log)])

        def compute_closeness(actions: np.ndarray) -> np.ndarray:
            return np.exp(-np.square(2 * (log.actions - actions) / (log.actions.std() or 1)))

        def compute_p_value(agreement: np.ndarray) -> float:
            forecast = (row_weights * agreement) ** 2 @ evidence.noise.numpy()
            variance = max(compute_sum_variance(agreement * residuals, log.cluster_codes), forecast, 1e-300)
            return float(ndtr(-(agreement @ residuals) / np.sqrt(variance)))

        agreement = remove_projection(
            compute_closeness(choices[0]) if target.at_logged is None else target.at_logged, controls
        )
        if compute_p_value(agreement) >= threshold:
            return 1.0
        imitation = choices.mean(1, keepdims=True) + choices @ self.basis.T @ self.basis
        if log.labels is None:
            imitated = [compute_closeness(imitation[0])]
        else:
            is_logged = log.actions == self.common_actions[:, None]
            imitated = [
                (imitation * is_logged).sum(0),
                self.common_actions[imitation.argmax(0)] == log.actions,
            ]
        predicted = (evidence.predicted - evidence.predicted.mean()).numpy() / evidence.reward_std
        remainder = remove_projection(agreement, np.vstack([controls, *imitated, predicted]))
        return (
            compute_p_value(remainder)
            if remainder @ residuals > MIN_NONLINEAR_SHARE * agreement @ residuals
            else 1.0
        )

    def _compute_closeness_p_value(self, choices: np.ndarray) -> float:
        """Test whether a linear target is closer to these rows' least-squares policy than an independent one can be.

        Let b be the difference between two actions' regression coefficients, with covariance Σ, and θ the direction
        of the target's boundary between them. If θ is independent of the noise, then min_c (b - cθ)ᵀ Σ⁻¹ (b - cθ)
        is at least χ² with d - 1 degrees of freedom. For a target fitted on these rows it is near 0.
        """
        if len(choices) < 2 or len(self.basis) < 3:
            return 1.0
        pair = np.argsort(-choices.sum(1))[:2]
        design = np.vstack([np.full(len(self.log), len(self.log) ** -0.5), self.basis])
        difference, covariance = np.zeros(len(design)), np.zeros((len(design), len(design)))
        for sign, action in zip((1, -1), self.common_actions[pair], strict=True):
            rows = self.log.actions == action
            if rows.sum() < 5 * len(design):
                return 1.0
            loadings = (
                np.linalg.pinv(design[:, rows] @ design[:, rows].T, 1e-10, hermitian=True) @ design[:, rows]
            )
            coefficients = loadings @ self.log.rewards[rows]
            influence = loadings * (self.log.rewards[rows] - coefficients @ design[:, rows])
            difference, covariance = difference + sign * coefficients, covariance + influence @ influence.T
        weighted = design * choices[pair].sum(0)
        direction = np.linalg.lstsq(weighted @ design.T, design @ (choices[pair[0]] - choices[pair[1]]))[0][
            1:
        ]
        precision, difference = np.linalg.pinv(covariance[1:, 1:], 1e-10, hermitian=True), difference[1:]
        alignment = direction @ precision @ difference
        if alignment <= 0 or (freedom := np.linalg.matrix_rank(precision, hermitian=True) - 1) < 2:
            return 1.0
        distance = difference @ precision @ difference - alignment**2 / (direction @ precision @ direction)
        return float(chdtr(freedom, max(distance, 0)))
