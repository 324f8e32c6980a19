"""Assessing a one-step log that has action features, several loggers or each row's available actions."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch

from opecast.data.bandit.folds import split_rows
from opecast.data.bandit.log import BanditLog, Target
from opecast.data.tables.header import quote_value
from opecast.estimation.bandit.assessment import Assessor
from opecast.estimation.bandit.checks.findings import SIGNIFICANCE, Finding
from opecast.estimation.bandit.checks.support import SupportGap, mark_unlogged_actions
from opecast.estimation.bandit.classical import summarize_classical_estimates
from opecast.estimation.bandit.evidence import Evidence
from opecast.estimation.bandit.predictions import Predictions
from opecast.estimation.bandit.records import ClassicalEstimate
from opecast.estimation.bandit.screening import Screening
from opecast.estimation.bandit.weights import EvidenceBuilder
from opecast.estimation.recommender.bias import (
    compute_contrast_p_value,
    compute_half_width,
)
from opecast.estimation.recommender.embeddings import mark_unlogged_groups
from opecast.estimation.recommender.feature_weights import FeatureWeights
from opecast.estimation.recommender.loggers import (
    compute_pooling_factors,
    find_loggers,
    find_pooling_fault,
    select_pooled_weights,
)
from opecast.estimation.recommender.summaries import build_check, summarize_estimates
from opecast.estimation.results import Check, Verdict
from opecast.functional.estimators import dr, ipw

# With fewer actions, features describe each one uniquely, and the assumption about them cannot be tested.
MIN_FEATURE_ACTIONS = 30
# Feature weights add an assumption, so they must narrow the interval by this factor.
MAX_WIDTH_RATIO = 0.8
FEATURE_ASSUMPTION = "An action affects the reward only through its features, as far as can be checked."


def create_assessor(screening: Screening, predictions: Predictions, seed: int) -> Assessor:
    """Assess a one-step log with the weights that its columns allow."""
    log = screening.log
    if not _has_many_actions(log) and log.available is None and find_loggers(log) is None:
        return Assessor(screening, predictions, seed)
    builder = RecommenderEvidenceBuilder(screening, predictions, seed)
    assessor = Assessor(screening, predictions, seed, builder)
    summary, checks = assessor.summary, builder.checks
    if builder.features:
        passed = "No action was found to affect the reward beyond its features."
        checks = [
            *checks,
            build_check("action_features", builder.describe_direct_effects(), assessor, passed),
        ]
    assessor.summary = replace(
        summary,
        targets={
            name: replace(target, estimators=builder.estimators.get(name, target.estimators))
            for name, target in summary.targets.items()
        },
        checks=[*summary.checks, *checks],
        assumptions=summary.assumptions + [FEATURE_ASSUMPTION] * bool(builder.estimators),
    )
    return assessor


def _has_many_actions(log: BanditLog) -> bool:
    return log.action_features is not None and int(np.count_nonzero(log.action_counts)) >= MIN_FEATURE_ACTIONS


class RecommenderEvidenceBuilder(EvidenceBuilder):
    """Pools the loggers, and then weights by the actions' features where that narrows the interval.

    Attributes:
        checks: The check on the loggers, if there are several.
        estimators: The classical estimates of each target that was weighted by features.
    """

    def __init__(self, screening: Screening, predictions: Predictions, seed: int) -> None:
        log, folds = screening.log, screening.split_folds(seed) or split_rows(len(screening.log), seed)
        self.seed, self.checks, self.factors = seed, list[Check](), None
        self.estimators: dict[str, dict[str, ClassicalEstimate]] = {}
        self.loggers = None if log.propensities is None else find_loggers(log)
        if self.loggers is not None:
            residuals = (log.rewards - predictions.means[:, 0].numpy()) * (
                1 if log.observed is None else log.observed
            )
            fault = find_pooling_fault(log, self.loggers, residuals)
            subject = f"The {self.loggers.nunique()} loggers in {quote_value(self.loggers.name)}"
            detail = f"{subject} {fault}, so each row keeps its own logger's propensity."
            self.checks.append(
                Check(
                    "loggers",
                    not fault,
                    detail if fault else f"{subject} look interchangeable, and were pooled.",
                )
            )
            self.factors = None if fault else compute_pooling_factors(log, self.loggers)
        if self.factors is None:
            super().__init__(log, predictions)
        else:
            # An action that one logger never takes is supported if the mixture takes it.
            mixture = np.asarray(log.propensities) / self.factors.clip(1e-12)
            limit = 1 - 1e-9 * (log.logger_propensities is None)
            super().__init__(replace(log, propensities=mixture.clip(max=limit)), predictions)
            self.propensities = torch.tensor(log.propensities)
        self.gaps = [*self.gaps, *_list_unavailable_actions(log)]
        self.features = (
            FeatureWeights(log, self.build_logging_evidence(), folds) if _has_many_actions(log) else None
        )
        self.unlogged_groups: Mapping[str, np.ndarray] = mark_unlogged_groups(log) if self.features else {}

    def build_target_evidence(self, target: Target, slots: slice) -> tuple[Evidence, list[Finding]]:
        evidence, findings = super().build_target_evidence(target, slots)
        if self.factors is not None and self.log.logger_propensities is not None:
            evidence = evidence._replace(weights=evidence.weights * torch.from_numpy(self.factors))
        elif self.factors is not None:
            evidence = evidence._replace(weights=select_pooled_weights(evidence, self.loggers, self.factors))
        if self.features is None:
            return evidence, findings

        log, name = self.log, next(name for name, each in self.log.targets.items() if each is target)
        unlogged = self.features.is_novel[target.actions] | self.unlogged_groups[name]
        is_logged = log.action_counts[target.actions] > 0
        unlogged |= is_logged & mark_unlogged_actions(target.actions, log, self.gaps)
        if log.available is not None:
            unlogged |= ~np.take_along_axis(log.available, target.actions, 1)
        if log.propensities is not None:
            unlogged |= (log.propensities >= 1)[:, None] & (target.actions != log.actions[:, None])
        balanced, weights = self.features.balance_evidence(
            evidence, target, unlogged, self.predictions.means[:, slots]
        )
        if not compute_half_width(balanced, log) < MAX_WIDTH_RATIO * compute_half_width(evidence, log):
            return evidence, findings
        # Identity weights omit the actions that the logger never took, so the contrast is tested on their residuals.
        contrast = evidence.weights.clamp_max(len(log) / 20)
        remainder = balanced._replace(noise=evidence.noise)
        if compute_contrast_p_value(remainder, contrast) < SIGNIFICANCE / (2 * len(log.targets)):
            reason = (
                "The rows in which the logger took the target's action contradict the estimate from the actions' "
                "features, so the actions were weighted by their identity."
            )
            return evidence, [*findings, Finding(Verdict.RELIABLE, reason, "action_features")]
        estimates = {
            "mips": ipw(evidence.rewards, weights),
            "offcem": dr(evidence.rewards, weights, evidence.predicted, evidence.direct),
        }
        self.estimators[name] = summarize_classical_estimates(evidence, log, self.seed)
        self.estimators[name] |= summarize_estimates(estimates, evidence, log)
        reason = "The actions were weighted by their features, since few rows have the target's own action."
        findings.append(Finding(Verdict.RELIABLE, reason))
        if self.features.context_effect.is_significant:
            reason = (
                "The actions' features omit part of their effect, which the interval allows for only roughly."
            )
            findings.append(Finding(Verdict.UNCERTAIN, reason))
        return balanced, findings

    def describe_direct_effects(self) -> list[str]:
        assert self.features
        effects = {"": self.features.item_effect, " that vary with the context": self.features.context_effect}
        return [
            f"Actions with the same features have different effects{kind}, with a standard deviation of "
            f"{effect.variance**0.5:.2g}. The intervals allow for that."
            for kind, effect in effects.items()
            if effect.is_significant
        ]


def _list_unavailable_actions(log: BanditLog) -> list[SupportGap]:
    """Return a gap for each action that a target takes in a row where it is not available."""
    if log.available is None:
        return []
    actions = [
        target.actions[(target.mass > 0) & ~np.take_along_axis(log.available, target.actions, 1)]
        for target in log.targets.values()
    ]
    return [
        SupportGap(int(action), ~log.available[:, action], "it is not available")
        for action in np.unique(np.concatenate(actions))
    ]
