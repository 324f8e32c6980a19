"""The summary of a streamed log: the checks and diagnostics of its sample, with the estimates of all its rows."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from opecast.data.bandit.log import MIN_ROWS, BanditLog
from opecast.data.bandit.log_parts import take_rows
from opecast.data.tables.header import normalize_name, quote_value
from opecast.data.tables.reading import AUXILIARY_NAME
from opecast.estimation.bandit.assessment import Assessor
from opecast.estimation.bandit.changes import estimate_gain_per_change
from opecast.estimation.bandit.checks.clusters import MIN_CONTEXT_GROUPS, MIN_GROUPS
from opecast.estimation.bandit.checks.findings import Finding, select_verdict, summarize_checks
from opecast.estimation.bandit.classical import summarize_classical_estimates
from opecast.estimation.bandit.contrasts import Contrasts
from opecast.estimation.bandit.records import AssessSummary, TargetSummary
from opecast.estimation.bandit.values import PolicyEstimate, estimate_logging_value, estimate_value
from opecast.estimation.bandit.verdict import (
    MAX_UNCORRECTED_MASS,
    MAX_UNSUPPORTED_MASS,
    MIN_EFFECTIVE_CLUSTERS,
    build_headline,
)
from opecast.estimation.decision import build_decision
from opecast.estimation.recommender.buckets import UNIT_COUNT, Sums, Totals, build_bucket_evidence
from opecast.estimation.results import ValueEstimate, Verdict, format_percent, mark_private
from opecast.utilities.terminal import format_number

MAX_CANDIDATE_CLUSTERS = 3
# Grouping by a column must raise a variance by this many standard errors of the ratio.
MIN_DESIGN_Z = 4.0
# The other estimators threshold each row's weight, which the buckets' sums do not keep.
LINEAR_ESTIMATORS = ("dm", "ipw", "snipw", "dr", "sndr")


def list_groupings(log: BanditLog) -> list[str | None]:
    """Return the columns to sum the scores by, with None for independent rows.

    A sample rarely has two rows of one user, so the columns that may be clusters are tested on all the rows.
    """
    if log.cluster is not None:
        return [None if log.cluster_codes is None else log.cluster]
    counts = {column: cells.nunique() / MIN_GROUPS for column, cells in log.auxiliary.items()}
    counts |= {
        column: cells.nunique() / MIN_CONTEXT_GROUPS
        for column, cells in log.features.items()
        if cells.dtype == "category"
        or (AUXILIARY_NAME.search(normalize_name(column)) and not (cells % 1 > 0).any())
    }
    columns = [str(column) for column, count in counts.items() if count >= 1]
    columns.sort(key=lambda column: (not AUXILIARY_NAME.search(normalize_name(column)), -counts[column]))
    return [None, *columns[:MAX_CANDIDATE_CLUSTERS]]


def _select_grouping(totals: Totals) -> int:
    """Return the grouping that most raises a policy's variance beyond chance, or else the first."""
    sums = Sums(*totals.sums.unflatten(3, (UNIT_COUNT, -1)).sum(4).movedim(2, 0))
    scores = sums.direct + sums.weighted_reward - sums.weighted_prediction
    deviations = scores - sums.size * scores.sum(2, keepdim=True) / sums.size.sum(2, keepdim=True)
    variances = deviations.square().sum(2)
    # The relative errors of the variances, which unequal units and heavy tails raise.
    errors = (deviations.pow(4).sum(2) / variances.square().clamp_min(1e-300) * 2 / 3).sqrt()
    ratios = variances / variances[:, :1].clamp_min(1e-300)
    is_raised = ratios > 1 + MIN_DESIGN_Z * errors.hypot(errors[:, :1])
    return int((ratios * is_raised).amax(0).argmax())


def summarize_stream(
    sampled: Assessor, totals: Totals, groupings: Sequence[str | None], row_count: int
) -> AssessSummary:
    """Replace the estimates in the summary of `sampled` by those in `totals`, which cover `row_count` rows."""
    sample, summary, grouping = sampled.log, sampled.summary, _select_grouping(totals)
    observed = -float(totals.maxima[-1]), float(totals.maxima[-2])
    bounds = min(observed[0], sample.reward_range[0]), max(observed[1], sample.reward_range[1])
    evidence, _ = build_bucket_evidence(totals.sums[-1, grouping], sampled.logging.evidence)
    # The formulas need a log only for its objective and reward range. Buckets' means are never binary.
    log = replace(
        take_rows(sample, np.arange(MIN_ROWS), sample.name),
        rewards=np.linspace(*bounds, MIN_ROWS),
        declared_range=bounds if sample.is_binary else sample.declared_range,
    )
    logging = estimate_logging_value(evidence, log)
    shared = [*sampled.shared_findings, *_check_all_rows(sample, logging, observed, row_count)]
    if grouping:
        reason = f"Rows with the same {quote_value(groupings[grouping])} are correlated, so the intervals allow for it."
        shared.append(Finding(Verdict.RELIABLE, reason, "clusters"))

    estimates, changes, findings, growth = {}, {}, {}, row_count / len(sample)
    for name, sums in zip(sample.targets, totals.sums[:, grouping], strict=False):
        evidence, changes[name] = build_bucket_evidence(sums, sampled.estimates[name].evidence)
        estimates[name] = estimate_value(evidence, log)
        # The sample's findings hold unless the log is as much larger as would remove them.
        findings[name] = [
            finding._replace(growth_factor=finding.growth_factor / growth)
            for finding in sampled.findings[name]
            if finding.growth_factor > growth
        ]
        findings[name] += _check_overlap(estimates[name], findings[name])
    contrasts = Contrasts(estimates, logging, log, sampled.seed)

    def summarize_target(index: int, name: str) -> TargetSummary:
        estimate, target, sums = (
            estimates[name],
            summary.targets[name],
            Sums(*totals.sums[index, grouping].sum(1)),
        )
        effective_rows = float(sums.weight**2 / sums.squared_weight.clamp_min(1e-300))
        combined = [*findings[name], *shared]
        headline = build_headline(estimate, combined, sample)
        if headline.verdict == Verdict.RELIABLE:
            headline.reasons[-1] = (
                f"The log covers the target's actions, with {effective_rows:,.0f} effective rows."
            )
        classical = summarize_classical_estimates(estimate.evidence, log, sampled.seed)
        has_baseline = log.objective.baseline not in (None, name)
        return replace(
            target,
            headline=headline,
            advice=[f"Judging by the sample of {len(sample):,} rows: {target.advice[0]}", *target.advice[1:]],
            unsupported_mass=estimate.clipped.unsupported,
            mean_weight=float(sums.weight / sums.size),
            max_weight=float(totals.maxima[index]),
            effective_rows=effective_rows,
            versus_logging=contrasts.estimate_difference(name, logging),
            versus_baseline=contrasts.estimate_difference(name, contrasts.baseline) if has_baseline else None,
            changed_fraction=float(sums.change / sums.size),
            per_changed_decision=estimate_gain_per_change(estimate, logging, changes[name], log.objective.z),
            estimators={key: classical[key] for key in LINEAR_ESTIMATORS},
        )

    targets = {name: summarize_target(index, name) for index, name in enumerate(sample.targets)}
    headlines = {name: target.headline for name, target in targets.items()}
    eligible = [
        name
        for name, own in findings.items()
        if select_verdict(own) != Verdict.UNSUPPORTED
        and not any(each.check in ("time", "fitted_targets") for each in own)
    ]
    challenger = contrasts.select_challenger(eligible)
    changed_fraction = targets[challenger].changed_fraction if log.objective.baseline is None else None
    lift = contrasts.build_lift(
        challenger, headlines, eligible, changed_fraction=changed_fraction, unit=summary.unit
    )
    note = (
        f"The log was streamed. The values use all {row_count:,} rows, and the models, checks, subgroups and any "
        f"periods a random sample of {len(sample):,}."
    )
    return replace(
        summary,
        decision=build_decision(replace(lift, sample_size=row_count), log.objective),
        rows=row_count,
        reward_range=bounds,
        logging_policy=ValueEstimate(logging.value, logging.interval),
        targets=targets,
        differences=contrasts.list_differences(headlines, eligible),
        best=contrasts.select_best(eligible),
        recommendations={name: contrasts.recommend(name, eligible) for name in summary.recommendations},
        checks=summarize_checks(sample, shared, findings),
        cluster=groupings[grouping],
        notes=[*summary.notes, note],
    )


def _check_all_rows(
    sample: BanditLog, logging: PolicyEstimate, observed: tuple[float, float], row_count: int
) -> Iterator[Finding]:
    """Yield the faults that a sample can hide: one dominant reward, and too few clusters."""
    scores = logging.clipped.scores
    extreme = max(observed, key=lambda reward: abs(reward - np.median(sample.rewards)))
    if not sample.is_binary and abs(extreme - scores.mean) > 0.9 * row_count * scores.standard_error > 0:
        reason = f"One reward of {mark_private(format_number(extreme))} has most of the rewards' variance. Check it."
        yield Finding(Verdict.UNCERTAIN, reason, "tails")
    if scores.unit_count < MIN_EFFECTIVE_CLUSTERS:
        yield Finding(Verdict.UNCERTAIN, f"The estimate is based on only {scores.unit_count} clusters.")


def _check_overlap(estimate: PolicyEstimate, known: Sequence[Finding]) -> Iterator[Finding]:
    """Yield a lack of support that all the rows show, if it is worse than the `known` findings of the sample."""
    unsupported, uncorrected = estimate.clipped.unsupported, estimate.clipped.uncorrected
    verdict = Verdict.UNSUPPORTED if unsupported >= MAX_UNSUPPORTED_MASS else Verdict.UNCERTAIN
    found = select_verdict([finding for finding in known if finding.check == "support"])
    is_material = unsupported > 0.005 or uncorrected >= MAX_UNCORRECTED_MASS
    if is_material and Verdict.select_worst(verdict, found) != found:
        reason = (
            f"In about {format_percent(uncorrected)} of its decisions the target does what the logger almost never "
            "did in such contexts. The interval allows for that."
        )
        yield Finding(verdict, reason, "support")
