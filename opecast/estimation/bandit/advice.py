"""What would narrow a target's interval, and the assumptions that remain untested."""

import math
from collections.abc import Sequence

import numpy as np

from opecast.data.bandit.log import BanditLog, Target
from opecast.estimation.bandit.checks.findings import Finding, select_verdict
from opecast.estimation.bandit.checks.tails import MIN_RARE_OUTCOMES
from opecast.estimation.bandit.values import PolicyEstimate
from opecast.estimation.bandit.verdict import MIN_EFFECTIVE_ROWS, describe_sparse_actions
from opecast.estimation.results import Verdict, mark_private, round_up

# An action that was expected fewer times than this can be absent from a log by chance.
MAX_CHANCE_COUNT = 7


def build_advice(
    findings: Sequence[Finding],
    estimate: PolicyEstimate,
    target: Target,
    log: BanditLog,
    weakest_rule: str | None,
) -> list[str]:
    """Say how many more rows would help and where, or that better features would."""
    where = f", above all where {weakest_rule}" if weakest_rule else ""
    factor = max((each.growth_factor for each in findings if each.verdict != Verdict.RELIABLE), default=1.0)
    if (
        estimate.clipped.unsupported
        and select_verdict([each for each in findings if each.check == "support"]) != Verdict.RELIABLE
    ):
        return [_advise_on_support(estimate, target, log, where)]
    if math.isinf(factor):
        return ["More rows alone would not make this reliable. Resolve the failed checks first."]
    factor, goal = (factor, "would make this reliable") if factor > 1 else (4.0, "would halve the interval")
    units = "" if log.cluster_codes is None else ", in new clusters,"
    advice = [
        f"About {round_up((factor - 1) * len(log)):,} more rows from the same logger{units} {goal}, as would about "
        f"{round_up((factor - 1) * max(estimate.clipped.effective_rows, 1.0)):,} that follow the target{where}."
    ]
    variance = estimate.evidence.reward_std**2 or math.inf
    if (unexplained := estimate.evidence.average(estimate.evidence.noise) / variance) > 0.5:
        advice.append(
            f"The features and the action explain {max(1 - unexplained, 0):.0%} of the reward's variance. "
            "Features that predict the reward better would narrow the interval with no new rows."
        )
    return advice


def _advise_on_support(estimate: PolicyEstimate, target: Target, log: BanditLog, where: str) -> str:
    actions = describe_sparse_actions(estimate, target, log) or "the target's actions"
    rare_share = max(np.mean(log.rewards != np.median(log.rewards)), 0.01)
    needed = round_up(max(MIN_EFFECTIVE_ROWS, MIN_RARE_OUTCOMES / rare_share))
    remedy = f"at least {needed:,} decisions that follow the target, with {actions}{where}"
    if log.labels is not None:
        observed = log.action_counts[log.actions] / len(log) if log.propensities is None else log.propensities
        if (smallest := float(observed.min())) < 1 and smallest * estimate.clipped.unsupported * len(
            log
        ) < MAX_CHANCE_COUNT:
            return (
                f"The log may just be too short: if the logger takes the target's actions with a probability of at "
                f"least {mark_private(f'{smallest:.2g}')}, as it does the logged ones, about "
                f"{round_up(needed / smallest):,} more rows would help. Otherwise, log {remedy}."
            )
    return f"More rows from the same logger will not help. Log {remedy}."


def list_assumptions(log: BanditLog) -> list[str]:
    """List the assumptions that no data can check."""
    if log.propensities is not None:
        assumptions = [
            "No hidden confounding: the propensities are the chances with which the logger really chose."
        ]
    elif len(log.features.columns):
        assumptions = [
            "No hidden confounding: whatever guided the logged actions and also affects the reward is in the context.",
            "The action did not affect any context column. Without propensities, only an evident outcome is detected.",
        ]
    else:
        assumptions = [
            "No hidden confounding: with no context and no propensities, actions were assigned at random."
        ]
    assumptions += [
        "After the log ends, the contexts and the way rewards follow from actions stay as they were.",
        "One decision does not change another's reward, and rows are related only through columns of the table.",
    ]
    if log.observed is not None:
        assumptions.append(
            "Given the context and the action, a reward's being missing says nothing about its size."
        )
    if log.declared_range is None and not log.is_binary:
        bounds = mark_private("{:g} to {:g}".format(*log.reward_range))
        assumptions.append(
            f"Rewards of actions that were not logged lie within the observed range, {bounds}. "
            "Set --reward-range if they may not."
        )
    if log.labels is None:
        assumptions.append(
            "The mean reward has no peak or dip narrower than the gaps between logged actions."
        )
    return assumptions
