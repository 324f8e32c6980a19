"""Screening and assessing a slate log, as a one-step log with a row for each slot."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np
import torch

from opecast.data.bandit.folds import FoldSplit, split_clusters
from opecast.data.recommender.slates import SlateLog
from opecast.estimation.bandit.assessment import Assessor
from opecast.estimation.bandit.checks.leaks import find_caused_columns
from opecast.estimation.bandit.predictions import Predictions
from opecast.estimation.bandit.screening import Screening, screen_log
from opecast.estimation.decision import Lift
from opecast.estimation.recommender.slate_evidence import SlateEvidenceBuilder
from opecast.estimation.recommender.summaries import build_check, summarize_estimates
from opecast.estimation.results import Check
from opecast.functional import slates as formulas
from opecast.functional.estimators import Estimate, dm


@dataclass(frozen=True)
class SlateScreening(Screening):
    """Its folds never split a slate, whose slots can share one reward."""

    def split_folds(self, seed: int) -> FoldSplit:
        return split_clusters(np.asarray(self.log.cluster_codes), seed)


class SlateAssessor(Assessor):
    builder: SlateEvidenceBuilder

    def adjust_lift(self, lift: Lift) -> Lift:
        unit, count = (
            lift.unit.replace("per decision", "per slate"),
            lift.sample_size // self.builder.slot_count,
        )
        return replace(lift, unit=unit, sample_size=count, sample_name="slates")


def screen_slates(slates: SlateLog, named_columns: Collection[str], seed: int) -> Screening:
    """Screen the slates with their total rewards, and test the context against each slot's action."""
    first = replace(slates.slots[0], rewards=slates.totals, declared_range=None, targets={}, target_specs={})
    screening = screen_log(first, named_columns, seed)
    log, findings = screening.log, list(screening.findings)
    for slot in slates.slots[1:] if log.propensities is not None else ():
        caused = dict(find_caused_columns(replace(log, actions=slot.actions, propensities=slot.propensities)))
        dates = tuple(column for column in log.date_columns if column not in caused)
        log = replace(log, features=log.features.drop(columns=list(caused)), date_columns=dates)
        findings += caused.values()
    return SlateScreening(slates.stack_slots(log), findings, is_modified=True)


def assess_slates(slates: SlateLog, screening: Screening, predictions: Predictions, seed: int) -> Assessor:
    """Assess the log from `screen_slates`. The summary counts slates, and `rows` has a line for each slot."""
    log, slot_count = screening.log, len(slates.slots)
    builder = SlateEvidenceBuilder(log, predictions, slot_count, slates.has_slot_rewards)
    assessor = SlateAssessor(screening, predictions, seed, builder)
    summary, targets = assessor.summary, {}
    rewards = builder.rewards.view(-1, slot_count) / slot_count
    estimators = {"pseudo_inverse": formulas.pseudo_inverse, "slate_ipw": formulas.slate_ipw}
    if slates.has_slot_rewards:
        estimators |= {"independent": formulas.independent, "cascade": formulas.cascade}
    for (name, target), direct in zip(log.targets.items(), builder.directs, strict=True):
        weights = builder.compute_weights(target, 0.0).view(-1, slot_count)
        estimates = {"dm": dm(direct)} | {
            key: Estimate(*(part.repeat_interleave(slot_count) for part in estimator(rewards, weights)))
            for key, estimator in estimators.items()
        }
        targets[name] = replace(
            summary.targets[name],
            # Later advice is about the residuals, which the pseudo-inverse weights rescale.
            advice=summary.targets[name].advice[: None if slates.has_slot_rewards else 1],
            estimators=summarize_estimates(estimates, assessor.estimates[name].evidence, log),
        )
    assessor.rows["predicted"] = torch.cat(builder.directs).numpy()
    assessor.rows.insert(1, "slot", np.arange(len(assessor.rows)) % slot_count + 1)

    structure = (
        "each slot's reward depends on its own action"
        if slates.has_slot_rewards
        else "the slots' effects add up"
    )
    checks = [
        Check("clusters", True, "The intervals treat the slates as the independent units.")
        if check.name == "clusters" and log.cluster is None
        else check
        for check in summary.checks
    ]
    assessor.summary = replace(
        summary,
        rows=len(log) // slot_count,
        unit=f"mean {log.reward_name} per slate",
        targets=targets,
        segments=summary.segments
        and [replace(each, rows=each.rows // slot_count) for each in summary.segments],
        checks=[*checks, build_check("slots", (), assessor, "No slot was found to change another's effect.")],
        context=[column for column in summary.context if column != log.features.columns[-1]],
        assumptions=[*summary.assumptions, f"Beyond what the check slots could detect, {structure}."],
        notes=[
            *summary.notes,
            f"Counts of rows in the targets' reasons, advice and periods are of slots: a slate has {slot_count}.",
        ],
    )
    return assessor
