"""From a log and its cross-fitted predictions to the summary and per-row table of `assess`."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from opecast.estimation.bandit.advice import build_advice, list_assumptions
from opecast.estimation.bandit.changes import (
    compute_logged_changes,
    compute_target_changes,
    estimate_gain_per_change,
)
from opecast.estimation.bandit.checks.balance import check_balance
from opecast.estimation.bandit.checks.carryover import check_carryover
from opecast.estimation.bandit.checks.findings import Finding, select_verdict, summarize_checks
from opecast.estimation.bandit.checks.fitted_targets import OverfittingTest
from opecast.estimation.bandit.checks.support import check_overlap_gaps
from opecast.estimation.bandit.checks.tails import check_tail
from opecast.estimation.bandit.checks.time import check_drift
from opecast.estimation.bandit.classical import summarize_classical_estimates
from opecast.estimation.bandit.contrasts import Contrasts
from opecast.estimation.bandit.evidence import Evidence
from opecast.estimation.bandit.missing import check_missing_rewards, describe_missing_rewards
from opecast.estimation.bandit.predictions import Predictions, average_under_target, get_target_slots
from opecast.estimation.bandit.records import (
    AssessSummary,
    Period,
    SubgroupSummary,
    TargetSummary,
)
from opecast.estimation.bandit.row_tables import build_row_table
from opecast.estimation.bandit.screening import Screening
from opecast.estimation.bandit.segments import check_segments, describe_segments, summarize_segments
from opecast.estimation.bandit.sensitivity import estimate_sensitivity
from opecast.estimation.bandit.subgroups import find_overlap_gaps, find_subgroups
from opecast.estimation.bandit.values import (
    PolicyEstimate,
    estimate_logging_value,
    estimate_value,
)
from opecast.estimation.bandit.verdict import build_headline, list_findings
from opecast.estimation.bandit.weights import EvidenceBuilder
from opecast.estimation.decision import Decision, Lift, build_decision
from opecast.estimation.results import ValueEstimate, Verdict, mark_private
from opecast.functional.uncertainty import predict_hardness


class Assessor:
    """Estimates every target of one log. `summary` and `rows` hold the results.

    Args:
        builder: A replacement for the default `EvidenceBuilder` of the log.
        adjust_evidence: Changes a named target's evidence before its value is estimated.
    """

    def __init__(
        self,
        screening: Screening,
        predictions: Predictions,
        seed: int,
        builder: EvidenceBuilder | None = None,
        adjust_evidence: Callable[[str, Evidence], Evidence] | None = None,
    ) -> None:
        log = screening.log
        self.log, self.predictions, self.seed = log, predictions, seed
        self.slots = get_target_slots(log.targets)
        self.builder = builder = builder or EvidenceBuilder(log, predictions)
        self.logging = estimate_logging_value(builder.build_logging_evidence(), log)
        self.segment_findings = check_segments(log, builder.propensities)
        self.shared_findings = [
            *screening.findings,
            *self.segment_findings,
            *check_carryover(log),
            *check_tail(log, builder.tail),
            *check_missing_rewards(log, builder.observation_weights.numpy()),
        ]
        self.estimates: dict[str, PolicyEstimate] = {}
        self.findings: dict[str, list[Finding]] = {}
        self.periods: dict[str, list[Period] | None] = {}
        overfitting = OverfittingTest(log)
        for name, target in log.targets.items():
            evidence, kernel_findings = builder.build_target_evidence(target, self.slots[name])
            evidence = adjust_evidence(name, evidence) if adjust_evidence else evidence
            estimate = self.estimates[name] = estimate_value(evidence, log)
            self.periods[name], drift = check_drift(estimate, self.logging.evidence, log)
            refitted = screening.target_findings.get(name)
            fitted = [refitted] if refitted else overfitting.check_target(target, evidence)
            self.findings[name] = [
                *drift,
                *fitted,
                *kernel_findings,
                *list_findings(estimate, target, log, builder.gaps),
            ]
        if log.propensities is None:
            for name, finding in check_balance(
                log, {name: each.evidence for name, each in self.estimates.items()}
            ):
                self.findings[name].append(finding)
        self.contrasts = Contrasts(self.estimates, self.logging, log, seed)
        columns = {name: self._compute_row_columns(name) for name in log.targets}
        self.rows = build_row_table(log.row_names, columns)
        self.summary = self._summarize(
            {name: self._summarize_target(name, columns[name]) for name in log.targets}
        )

    def _summarize(self, targets: dict[str, TargetSummary]) -> AssessSummary:
        log, predictions, builder = self.log, self.predictions, self.builder
        unit = f"mean {log.reward_name} per decision{' after costs' * bool(log.objective.costs)}"
        headlines = {name: target.headline for name, target in targets.items()}
        # A target that is overfitted, or whose effect drifts, cannot be recommended for any rows.
        excluded = [
            name
            for name, findings in self.findings.items()
            if self.periods[name] or any(finding.check == "fitted_targets" for finding in findings)
        ]
        eligible = [
            name
            for name, findings in self.findings.items()
            if name not in excluded and select_verdict(findings) != Verdict.UNSUPPORTED
        ]
        findings = {name: self.shared_findings + self.findings[name] for name in targets}
        adjusted = [builder.fixed_effects.column] if builder.fixed_effects else []
        decision = self._decide(targets, eligible, unit)
        by, segments = None if log.segments is None else str(log.segments.name), None
        if by is not None and not self.segment_findings:
            segments = summarize_segments(self.contrasts, findings, decision.target, excluded, self.seed)
        details = [
            *decision.details,
            *describe_segments(segments, by, decision.target),
            *(each.reason for each in self.segment_findings if each.verdict == Verdict.RELIABLE),
            *self.contrasts.describe_ineligible(eligible, decision.target),
        ]
        return AssessSummary(
            decision=replace(decision, details=details),
            log=Path(log.name).name,
            rows=len(log),
            unit=unit,
            reward_range=log.reward_range,
            likelihood="mixture" if predictions.encoding.base_rate is None else "bernoulli",
            propensities="fitted" if log.propensities is None else "given",
            bandwidth=builder.kernel.bandwidth if builder.kernel else None,
            reward_model=predictions.shares,
            hardness=dict(
                zip(("constant", "epistemic", "aleatoric"), predictions.hardness.tolist(), strict=True)
            ),
            logging_policy=ValueEstimate(self.logging.value, self.logging.interval),
            targets=targets,
            differences=self.contrasts.list_differences(headlines, eligible),
            best=self.contrasts.select_best(eligible),
            recommendations={
                name: self.contrasts.recommend(name, eligible)
                for name in targets
                if name != log.objective.baseline
            },
            by=by,
            segments=segments,
            checks=summarize_checks(log, self.shared_findings, self.findings),
            context=list(dict.fromkeys([*predictions.encoding.contexts.columns, *adjusted])),
            cluster=None if log.cluster_codes is None else log.cluster,
            time=log.time,
            assumptions=list_assumptions(log),
            notes=[*describe_missing_rewards(log), *predictions.encoding.contexts.notes],
        )

    def _decide(self, targets: Mapping[str, TargetSummary], eligible: list[str], unit: str) -> Decision:
        log, contrasts, baseline = self.log, self.contrasts, self.log.objective.baseline
        name = contrasts.select_challenger(eligible)
        estimate, changed_fraction = self.estimates[name], targets[name].changed_fraction
        if baseline is not None:
            changes = compute_target_changes(log.targets[name], log.targets[baseline], log)
            changed_fraction = estimate.evidence.average(changes)
        headlines = {each: target.headline for each, target in targets.items()}
        lift = contrasts.build_lift(name, headlines, eligible, changed_fraction=changed_fraction, unit=unit)
        if unsupported := [
            targets[each] for each in (name, baseline or name) if targets[each].unsupported_mass
        ]:
            lift = replace(lift, advice=unsupported[0].advice[0])
        if log.propensities is None:
            sensitivity = estimate_sensitivity(
                estimate, contrasts.baseline, lift.estimate, log, self.builder.propensities
            )
            lift = replace(lift, sensitivity=sensitivity)
        return build_decision(self.adjust_lift(lift), log.objective)

    def adjust_lift(self, lift: Lift) -> Lift:
        """A hook for logs whose unit is not a row."""
        return lift

    def _compute_row_columns(self, name: str) -> dict[str, Tensor]:
        estimate, predictions = self.estimates[name], self.predictions
        evidence = estimate.evidence
        _, epistemic, aleatoric = average_under_target(
            predictions.uncertainty, self.slots[name], self.log.targets[name]
        )
        return {
            "predicted": evidence.add_costs(evidence.direct),
            "epistemic": epistemic,
            "aleatoric": aleatoric,
            "hardness": predict_hardness(predictions.hardness, epistemic, aleatoric),
            "weight": evidence.weights,
            "term": evidence.add_costs(evidence.direct + estimate.clipped.weights * evidence.residuals),
        }

    def _summarize_target(self, name: str, columns: Mapping[str, Tensor]) -> TargetSummary:
        log, target, estimate = self.log, self.log.targets[name], self.estimates[name]
        weights, average, contrasts = estimate.evidence.weights, estimate.evidence.average, self.contrasts
        # Overlap and changes concern the actions alone, whether or not their rewards are known.
        action_weights = (
            weights if log.observed is None else self.builder.compute_weights(target, self.builder.bandwidth)
        )
        subgroups = find_subgroups(log.features, columns["epistemic"].numpy(), self.seed)
        coverage = action_weights.clamp_max(1).numpy()
        gaps = find_overlap_gaps(log.features, coverage, self.seed)
        self.findings[name] += check_overlap_gaps(gaps, estimate.evidence, log)
        # Drift comes first, since it is the headline.
        leading = 1 if self.periods[name] else 0
        findings = [*self.findings[name][:leading], *self.shared_findings, *self.findings[name][leading:]]
        weakest_rule = next((mark_private(group.rule) for group in gaps + subgroups), None)
        changes = compute_logged_changes(
            target, log, self.builder.compute_weights(target, self.builder.bandwidth)
        )
        return TargetSummary(
            headline=build_headline(estimate, findings, log),
            advice=build_advice(findings, estimate, target, log, weakest_rule),
            epistemic=average(columns["epistemic"]),
            aleatoric=average(columns["aleatoric"]),
            hardness=average(columns["hardness"]),
            unsupported_mass=estimate.clipped.unsupported,
            mean_weight=average(weights),
            max_weight=float(weights.max()),
            effective_rows=estimate.clipped.effective_rows,
            versus_logging=contrasts.estimate_difference(name, self.logging),
            versus_baseline=None
            if log.objective.baseline in (None, name)
            else contrasts.estimate_difference(name, contrasts.baseline),
            changed_fraction=average(changes),
            per_changed_decision=estimate_gain_per_change(estimate, self.logging, changes, log.objective.z),
            subgroups=[
                SubgroupSummary(mark_private(group.rule), group.share, group.ratio) for group in subgroups
            ],
            overlap_gaps=[
                SubgroupSummary(
                    mark_private(gap.rule),
                    gap.share,
                    coverage[gap.mask(log.features)].mean() / coverage.mean(),
                )
                for gap in gaps
            ],
            estimators=summarize_classical_estimates(estimate.evidence, log, self.seed),
            periods=self.periods[name],
        )
