"""The value of a learned policy: each row is scored under its fold's policy, which never saw its reward.

Two things separate that mean from the value of the policy that is returned, and each widens the interval.

The folds' scores are correlated, since each fold chose the others' policies. The sum of those covariances is at most
the variance that the randomness of the policy adds to the scores (Efron and Stein 1981). It vanishes if the folds'
policies agree, and nearly doubles the variance if there is no effect.

The returned policy has seen every fold. The final effect model estimates what that gains or loses.
"""

import math
from dataclasses import replace

import numpy as np
import torch

from opecast.data.bandit.folds import FoldSplit
from opecast.data.bandit.log import BanditLog, Target
from opecast.estimation.bandit.assessment import Assessor
from opecast.estimation.bandit.checks.findings import Finding
from opecast.estimation.bandit.evidence import Evidence
from opecast.estimation.bandit.predictions import Predictions, get_target_slots
from opecast.estimation.bandit.screening import Screening
from opecast.estimation.bandit.values import estimate_difference, estimate_value
from opecast.estimation.bandit.weights import EvidenceBuilder
from opecast.estimation.learning.learner import Learner, LearningData, Policies
from opecast.estimation.learning.records import TARGET_NAME, GainPoint
from opecast.estimation.results import Verdict
from opecast.functional.unit_scores import UnitScores

CURVE_BUDGETS = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0)
# The folds agree most when chance makes a strong pattern. On simulated logs with no effect, 4.5% claim a gain with a
# factor of 1, and 3% with this one.
INSTABILITY_FACTOR = 3
HELD_OUT_FINDING = Finding(Verdict.RELIABLE, "Each row was valued by a policy that had not seen its reward.")


def build_candidate_target(log: BanditLog, candidates: np.ndarray, mass: np.ndarray) -> Target:
    """Return the policy with the probabilities `mass`, which broadcast to (rows, candidates)."""
    actions, mass = (np.broadcast_to(each, (len(log), len(candidates))) for each in (candidates, mass))
    return Target(actions, mass, (mass * (actions == log.actions[:, None])).sum(1))


def build_learning_data(
    log: BanditLog, predictions: Predictions, folds: FoldSplit, columns: list[str], contexts: np.ndarray
) -> LearningData:
    """The log's target `TARGET_NAME` has a slot for each candidate action. The policy may read `columns`."""
    builder, slots = EvidenceBuilder(log, predictions), get_target_slots(log.targets)[TARGET_NAME]
    candidates, sign = log.targets[TARGET_NAME].actions[0], log.objective.sign
    fold_ids = np.empty(len(log), np.int64)
    fold_ids[folds.order] = np.repeat(np.arange(len(folds.edges) - 1), np.diff(folds.edges))
    weights = (
        np.ones(len(log)) if log.sample_weights is None else log.sample_weights / log.sample_weights.mean()
    )
    return LearningData(
        features=log.features[columns],
        contexts=contexts,
        indicators=log.actions[:, None] == candidates,
        propensities=builder.propensities.numpy(),
        errors=sign * (log.rewards - builder.predicted.numpy()),
        means=sign * builder.predictions.means[:, slots].numpy(),
        variances=predictions.uncertainty.aleatoric[:, slots].mean(1).numpy(),
        reward_weights=weights * builder.observation_weights.numpy().clip(max=len(log) ** 0.5),
        sample_weights=weights,
        costs=-sign * log.compute_cost_offsets(candidates),
        fold_ids=fold_ids,
    )


class LearnedPolicyAssessor:
    """Assesses the folds' policies as the target `TARGET_NAME`, beside the log's other targets."""

    def __init__(self, screening: Screening, predictions: Predictions, learner: Learner, seed: int) -> None:
        self.log, self.learner = screening.log, learner
        targets = {**self.log.targets, TARGET_NAME: self._build_target(learner.policies.held_out_mass)}
        findings = {**screening.target_findings, TARGET_NAME: HELD_OUT_FINDING}

        def adjust_evidence(name: str, evidence: Evidence) -> Evidence:
            return self._add_allowances(evidence, learner.policies) if name == TARGET_NAME else evidence

        screening = replace(screening, log=replace(self.log, targets=targets), target_findings=findings)
        self.assessor = Assessor(screening, predictions, seed, adjust_evidence=adjust_evidence)

    def _build_target(self, mass: np.ndarray) -> Target:
        return build_candidate_target(self.log, self.log.targets[TARGET_NAME].actions[0], mass)

    def _add_allowances(self, evidence: Evidence, policies: Policies) -> Evidence:
        learner, data, sample = self.learner, self.learner.data, self.learner.sample
        final, masses, held_out = policies.mass, policies.fold_masses, policies.held_out_mass[sample]
        refit_gain = float(np.average(((final - held_out) * learner.gains).sum(1), weights=learner.weights))

        # Two folds' policies share three quarters of their rows, so they disagree on half as many decisions as
        # independent policies would. A policy and its expectation also differ by half of that.
        row_count = len(data.errors)
        max_weight = max(row_count**0.5, 2 * len(data.costs))
        corrections = data.reward_weights * data.errors / data.propensities.clip(1 / max_weight)
        changes = ((masses - held_out) * data.indicators[sample]).sum(2) * corrections[sample]
        variance = np.square(changes).sum() / ((len(masses) - 1) * len(sample) * row_count)
        terms = evidence.weights.clamp_max(max_weight) * evidence.residuals
        independent = UnitScores(terms, evidence.sample_weights).standard_error
        variance *= max(evidence.build_scores(terms).standard_error / (independent or 1.0), 1.0) ** 2
        logged = evidence.predicted + torch.from_numpy(data.reward_weights > 0) * evidence.residuals
        gain, sign = evidence.build_scores(evidence.direct + terms - logged), self.log.objective.sign
        variance = evidence.bias_std**2 + min(INSTABILITY_FACTOR * variance, gain.standard_error**2)
        cost = np.average((held_out - data.indicators[sample]) @ data.costs, weights=learner.weights)
        if refit_gain < 0 or sign * gain.mean - cost < gain.standard_error:
            # Without a gain to improve on, the direction of the refit's effect is in doubt too.
            return evidence._replace(bias_std=math.sqrt(variance + refit_gain**2))
        return evidence._replace(
            bias_std=math.sqrt(variance),
            below=evidence.below + refit_gain * (sign < 0),
            above=evidence.above + refit_gain * (sign > 0),
        )

    def estimate_gain_curve(self) -> list[GainPoint] | None:
        """Return the gain over the control action at each budget, with pointwise intervals."""
        learner, (_, budget, control) = self.learner, self.learner.constraints
        if budget is None:
            return None

        def build_evidence(mass: np.ndarray) -> Evidence:
            slots = self.assessor.slots[TARGET_NAME]
            return self.assessor.builder.build_target_evidence(self._build_target(mass), slots)[0]

        untreated = estimate_value(build_evidence(np.eye(learner.gains.shape[1])[control]), self.log)
        points = []
        for each in sorted({*CURVE_BUDGETS, budget}):
            policies = learner.policies if each == budget else learner.fit_policies(each)
            estimate = estimate_value(
                self._add_allowances(build_evidence(policies.held_out_mass), policies), self.log
            )
            treated_fraction = float(np.average(1 - policies.mass[:, control], weights=learner.weights))
            points.append(
                GainPoint(each, treated_fraction, estimate_difference(estimate, untreated, self.log))
            )
        return points
