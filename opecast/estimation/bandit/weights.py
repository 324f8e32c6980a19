"""From predictions to the evidence about each target: importance weights, expected rewards and support."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from opecast.data.bandit.log import BanditLog, Target
from opecast.estimation.bandit.checks.balance import FixedEffects, find_confounding_groups
from opecast.estimation.bandit.checks.findings import Finding
from opecast.estimation.bandit.checks.kernel_bias import correct_kernel_bias
from opecast.estimation.bandit.checks.support import find_support_gaps, mark_unlogged_actions
from opecast.estimation.bandit.checks.tails import add_tail_allowance, estimate_tail, neutralize_placeholders
from opecast.estimation.bandit.evidence import Evidence
from opecast.estimation.bandit.missing import compute_observation_weights
from opecast.estimation.bandit.predictions import Predictions
from opecast.functional.estimators import kernel_mass
from opecast.functional.unit_scores import UnitScores

# The kernel's bandwidth is this times the width of the logger's distribution times rows^(-1/5).
BANDWIDTH_FACTOR = 0.3
# Keeps sums of squared weights finite.
MAX_WEIGHT = 1e30


class Kernel(NamedTuple):
    """The default bandwidth, the narrowest one that the actions' grid permits, and the actions' range."""

    bandwidth: float
    min_bandwidth: float
    low: float
    high: float


class EvidenceBuilder:
    """Builds each target's evidence, with the corrections for support gaps, kernel bias, tails and fixed effects."""

    def __init__(self, log: BanditLog, predictions: Predictions) -> None:
        self.log = log
        self.rewards = torch.tensor(log.rewards, dtype=torch.float64)
        self.cluster_ids = None if log.cluster_codes is None else torch.tensor(log.cluster_codes)
        self.sample_weights = None if log.sample_weights is None else torch.tensor(log.sample_weights)
        self.observation_weights = torch.from_numpy(compute_observation_weights(log))
        self.gaps, self.tail = find_support_gaps(log), estimate_tail(neutralize_placeholders(log))
        self.fixed_effects = None
        if predictions.behaviour is None:
            self.propensities = torch.tensor(log.propensities, dtype=torch.float64)
        else:
            self.propensities = predictions.behaviour.mean[:, 0].clamp_min(1e-300)
            if groups := find_confounding_groups(log):
                self.fixed_effects = FixedEffects(log, *groups)
                predictions = self.fixed_effects.adjust_predictions(predictions)
        self.predictions = predictions
        self.kernel = self._select_kernel() if log.labels is None else None
        self.bandwidth = self.kernel.bandwidth if self.kernel else 0.0
        self.predicted = predictions.means[:, 0]
        forecast = predictions.uncertainty.aleatoric[:, 0] + predictions.uncertainty.epistemic[:, 0]
        squared_error, mean_forecast = (
            float(np.average(each, weights=log.reward_weights))
            for each in ((self.rewards - self.predicted).square(), forecast)
        )
        self.noise = forecast * squared_error / max(mean_forecast, 1e-300)

    def build_target_evidence(self, target: Target, slots: slice) -> tuple[Evidence, list[Finding]]:
        predictions, mass = self.predictions, torch.tensor(target.mass)
        means = predictions.means[:, slots]
        unlogged = mass * torch.from_numpy(self._mark_unlogged(target.actions))
        weights = self._compute_residual_weights(target, self.bandwidth)
        model_variance = predictions.uncertainty.epistemic[:, slots] + predictions.disagreement[:, slots]
        evidence = Evidence(
            rewards=self.rewards,
            weights=weights,
            predicted=self.predicted,
            noise=self.noise,
            direct=(means * mass).sum(1),
            unlogged=unlogged.sum(1),
            direct_unlogged=(means * unlogged).sum(1),
            reward_model_std=UnitScores((model_variance * mass).sum(1), self.sample_weights).mean ** 0.5,
            weight_relative_error=self._compute_weight_relative_error(weights),
            cluster_ids=self.cluster_ids,
            sample_weights=self.sample_weights,
            cost_offsets=self._compute_cost_offsets(target.actions, target.mass),
        )
        findings: list[Finding] = []
        if self.kernel:
            offsets = torch.tensor(self.log.actions - target.actions[:, 0])
            evidence, findings = correct_kernel_bias(
                evidence, partial(self._compute_residual_weights, target), offsets, *self.kernel[:2]
            )
        if self.fixed_effects:
            evidence = self.fixed_effects.adjust_evidence(evidence, target)
        return add_tail_allowance(evidence, self.tail), findings

    def build_logging_evidence(self) -> Evidence:
        """Treat the logger as a target whose importance weights are all 1."""
        zeros, predictions = torch.zeros_like(self.rewards), self.predictions
        model_variance = predictions.uncertainty.epistemic[:, 0] + predictions.disagreement[:, 0]
        evidence = Evidence(
            self.rewards,
            self.observation_weights,
            self.predicted,
            self.noise,
            self.predicted,
            zeros,
            zeros,
            reward_model_std=UnitScores(model_variance, self.sample_weights).mean ** 0.5,
            cluster_ids=self.cluster_ids,
            sample_weights=self.sample_weights,
            cost_offsets=self._compute_cost_offsets(self.log.actions[:, None], np.ones(1)),
        )
        return add_tail_allowance(evidence, self.tail)

    def _compute_cost_offsets(self, actions: np.ndarray, mass: np.ndarray) -> Tensor | None:
        if not self.log.objective.costs:
            return None
        return torch.from_numpy((self.log.compute_cost_offsets(actions) * mass).sum(1))

    def _compute_residual_weights(self, target: Target, bandwidth: float) -> Tensor:
        return self.compute_weights(target, bandwidth) * self.observation_weights

    def _mark_unlogged(self, actions: np.ndarray) -> np.ndarray:
        if self.kernel is None:
            return mark_unlogged_actions(actions, self.log, self.gaps)
        bandwidth, _, low, high = self.kernel
        return (actions < low - bandwidth) | (actions > high + bandwidth)

    def compute_weights(self, target: Target, bandwidth: float) -> Tensor:
        if self.kernel is None:
            mass = torch.tensor(target.at_logged)
        else:
            logged, actions = torch.tensor(self.log.actions), target.actions[:, 0]
            mass = kernel_mass(logged, torch.tensor(actions), bandwidth, self.kernel.low, self.kernel.high)
            mass *= torch.from_numpy(~self._mark_unlogged(actions))
        return (mass / self.propensities).clamp_max(MAX_WEIGHT)

    def _select_kernel(self) -> Kernel:
        values = np.unique(self.log.actions)
        # An action on a grid represents half a step on each side. A narrower kernel would fall between grid points.
        step = float(np.median(np.diff(values))) if len(values) > 1 else 1e-9 * max(1.0, abs(values[0]))
        width = min(1 / float(self.propensities.median()), 4 * float(self.log.actions.std()))
        bandwidth = max(BANDWIDTH_FACTOR * width * len(self.log) ** -0.2, step / 2)
        return Kernel(bandwidth, step / 2, float(values[0]) - step / 2, float(values[-1]) + step / 2)

    def _compute_weight_relative_error(self, weights: Tensor) -> float:
        if self.predictions.behaviour is None or not weights.any():
            return 0.0
        relative_variance = (self.predictions.behaviour.epistemic[:, 0].sqrt() / self.propensities).square()
        clipped = (
            weights.clamp_max(len(weights) ** 0.5) * UnitScores(weights, self.sample_weights).relative_weights
        )
        return float(((relative_variance * clipped).sum() / clipped.sum().clamp_min(1e-300)).sqrt())
