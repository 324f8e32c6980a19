"""From the estimates of multi-step targets to the summary and per-row table of `assess`."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from opecast.data.episodes.log import EpisodeLog
from opecast.estimation.bandit.changes import compute_logged_changes, compute_target_changes
from opecast.estimation.bandit.checks.findings import Finding, select_verdict
from opecast.estimation.bandit.contrasts import Contrasts
from opecast.estimation.bandit.records import (
    AssessSummary,
    ClassicalEstimate,
    Headline,
    SubgroupSummary,
    TargetSummary,
)
from opecast.estimation.bandit.row_tables import build_row_table
from opecast.estimation.bandit.subgroups import find_overlap_gaps, find_subgroups
from opecast.estimation.decision import build_decision
from opecast.estimation.results import Interval, ValueEstimate, Verdict, mark_private, round_up
from opecast.estimation.sequential.estimates import EpisodeEstimates
from opecast.estimation.sequential.importance_sampling import compute_per_decision_scores
from opecast.estimation.sequential.step_ratios import select_bandwidth
from opecast.estimation.sequential.verdict import list_assumptions

MAX_SUBGROUP_ROWS = 20_000


@dataclass(frozen=True, kw_only=True)
class EpisodeSummary(AssessSummary):
    """Values are expected returns. `rows` counts the steps within the horizon, and `reward_range` is of one step."""

    episodes: int
    horizon: int
    discount: float


class EpisodeAssessor:
    """`summary` and `rows` hold the results. `context` lists the user's own columns."""

    def __init__(self, estimates: EpisodeEstimates, context: list[str]) -> None:
        self.estimates, self.log, self.seed = estimates, estimates.inputs.log, estimates.inputs.seed
        self.context = [column for column in estimates.inputs.encoding.contexts.columns if column in context]
        self.contrasts = Contrasts(estimates.targets, estimates.logging, self.log.returns, self.seed)
        columns = {name: self._compute_row_columns(name) for name in estimates.targets}
        self.rows = build_row_table(self.log.decisions.row_names, columns)
        self.rows.insert(2, "step", np.tile(self.log.steps, len(columns)))
        self.summary = self._summarize(
            {name: self._summarize_target(name, columns[name]) for name in columns}
        )

    def _compute_row_columns(self, name: str) -> dict[str, torch.Tensor]:
        log, (nuisances, _, diagnostics) = self.log, self.estimates.fits[name]
        aleatoric = diagnostics.residual_stds[log.steps] ** 2
        terms = log.discounts * nuisances.weights * nuisances.residuals + (log.steps == 0) * nuisances.values
        columns = {
            "predicted": nuisances.values,
            "epistemic": nuisances.value_variances,
            "aleatoric": aleatoric,
            "hardness": nuisances.value_variances + aleatoric,
            "weight": nuisances.weights,
            "term": terms,
        }
        return {key: torch.from_numpy(values) for key, values in columns.items()}

    def _summarize(self, targets: dict[str, TargetSummary]) -> EpisodeSummary:
        log, decisions, contrasts, logging = (
            self.log,
            self.log.decisions,
            self.contrasts,
            self.estimates.logging,
        )
        headlines, baseline = (
            {name: target.headline for name, target in targets.items()},
            decisions.objective.baseline,
        )
        eligible = [
            name
            for name, findings in self.estimates.findings.items()
            if select_verdict(findings) != Verdict.UNSUPPORTED
            and all(each.check != "fitted_targets" for each in findings)
        ]
        challenger, unit = contrasts.select_challenger(eligible), describe_unit(log)
        changed_fraction = targets[challenger].changed_fraction
        if baseline is not None:
            pair = decisions.targets[challenger], decisions.targets[baseline]
            changed_fraction = float(compute_target_changes(*pair, decisions).mean())
        lift = contrasts.build_lift(
            challenger,
            headlines,
            eligible,
            changed_fraction=changed_fraction,
            unit=unit,
            sample_name="episodes",
        )
        return EpisodeSummary(
            decision=build_decision(lift, decisions.objective),
            log=Path(decisions.name).name,
            rows=len(decisions),
            episodes=log.episode_count,
            horizon=log.horizon,
            discount=log.discount,
            unit=unit,
            reward_range=decisions.reward_range,
            likelihood="gaussian",
            propensities="fitted" if decisions.propensities is None else "given",
            bandwidth=select_bandwidth(decisions, self.estimates.propensities)
            if decisions.labels is None
            else None,
            reward_model={"ensemble": 1.0},
            hardness={"constant": 0.0, "epistemic": 1.0, "aleatoric": 1.0},
            logging_policy=ValueEstimate(logging.value, logging.interval),
            targets=targets,
            differences=contrasts.list_differences(headlines, eligible),
            best=contrasts.select_best(eligible),
            recommendations={
                name: contrasts.recommend(name, eligible) for name in targets if name != baseline
            },
            checks=self.estimates.checks,
            context=self.context,
            cluster=None if decisions.cluster_codes is None else decisions.cluster,
            time=decisions.time,
            assumptions=list_assumptions(log),
            notes=[*log.notes, *self.estimates.inputs.encoding.contexts.notes],
        )

    def _summarize_target(self, name: str, columns: dict[str, torch.Tensor]) -> TargetSummary:
        decisions, contrasts, estimate = self.log.decisions, self.contrasts, self.estimates.targets[name]
        (nuisances, ratios, diagnostics), findings = self.estimates.fits[name], self.estimates.findings[name]
        reasons = [each.reason for level in reversed(Verdict) for each in findings if each.verdict == level]
        if (verdict := select_verdict(findings)) == Verdict.RELIABLE:
            count = diagnostics.effective_episodes
            reasons.append(
                f"The log covers the target's actions and states, with {count:,.0f} effective episodes."
            )
        rows = np.random.default_rng(self.seed).permutation(len(decisions))[:MAX_SUBGROUP_ROWS]
        features, coverage = decisions.features[self.context].iloc[rows], ratios.raw[rows].clip(0, 1)
        changes = compute_logged_changes(decisions.targets[name], decisions, torch.from_numpy(ratios.raw))
        is_compared = decisions.objective.baseline not in (None, name)
        return TargetSummary(
            headline=Headline(estimate.value, estimate.interval, verdict, reasons, estimate.expected_error),
            advice=[build_advice(findings, self.log.episode_count)],
            epistemic=float(columns["epistemic"].mean()),
            aleatoric=float(columns["aleatoric"].mean()),
            hardness=float(columns["hardness"].mean()),
            unsupported_mass=estimate.clipped.unsupported,
            mean_weight=float(nuisances.weights.mean()),
            max_weight=float(nuisances.weights.max()),
            effective_rows=diagnostics.effective_episodes * len(decisions) / self.log.episode_count,
            versus_logging=contrasts.estimate_difference(name, contrasts.logging),
            versus_baseline=contrasts.estimate_difference(name, contrasts.baseline) if is_compared else None,
            changed_fraction=float(changes.mean()),
            per_changed_decision=None,
            subgroups=[
                SubgroupSummary(mark_private(group.rule), group.share, group.ratio)
                for group in find_subgroups(features, nuisances.value_variances[rows], self.seed)
            ],
            overlap_gaps=[
                SubgroupSummary(
                    mark_private(gap.rule), gap.share, coverage[gap.mask(features)].mean() / coverage.mean()
                )
                for gap in find_overlap_gaps(features, coverage, self.seed)
            ],
            estimators=self._list_classical_estimates(name),
            periods=None,
        )

    def _list_classical_estimates(self, name: str) -> dict[str, ClassicalEstimate]:
        estimate, (low, high) = self.estimates.targets[name], self.log.return_range
        plain, weighted = map(
            torch.from_numpy, compute_per_decision_scores(self.log, self.estimates.fits[name].ratios.raw)
        )
        all_scores = {
            "dm": estimate.evidence.direct,
            "ipw": plain,
            "snipw": weighted,
            "dr": estimate.clipped.scores.scores,
        }
        estimates = {}
        for key, values in all_scores.items():
            scores = estimate.evidence.build_scores(values)
            interval = Interval(*scores.compute_interval(self.log.decisions.objective.level))
            estimates[key] = ClassicalEstimate(scores.mean, interval, not low <= scores.mean <= high, None)
        return estimates


def describe_unit(log: EpisodeLog) -> str:
    discounted = f", discounted by {log.discount:g} a step" * (log.discount < 1)
    is_limited = len(log.rows_by_step[-1]) > 0.01 * log.episode_count
    return f"total {log.decisions.reward_name} per episode{f' over {log.horizon} steps' * is_limited}{discounted}"


def build_advice(findings: list[Finding], episode_count: int) -> str:
    problems = [each for each in findings if each.verdict != Verdict.RELIABLE]
    if any(each.check in ("support", "extrapolation") for each in problems):
        return "Log episodes that follow the target, shorten the horizon, or assess a target nearer to the logger."
    factor = max((each.growth_factor for each in problems), default=4.0)
    if math.isinf(factor):
        return "More episodes alone would not make this reliable. Resolve the failed checks first."
    goal = "would make this reliable" if problems else "would halve the interval"
    return f"About {round_up((factor - 1) * episode_count):,} more episodes from the same logger {goal}."
