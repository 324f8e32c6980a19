"""The result of `learn`: that of `assess`, with the policy and a description of it."""

from collections.abc import Callable
from typing import Any

import pandas as pd

from opecast.data.bandit.policy_actions import MAX_BUDGET_RATIO
from opecast.estimation.learning.records import LearnSummary, PolicySummary, RuleSummary
from opecast.estimation.results import format_percent
from opecast.report.assess_result import Assessment
from opecast.utilities.terminal import format_interval, format_number

POLICY_FILE = "policy.safetensors"
MAX_LISTED_ACTIONS = 6


class Learning(Assessment):
    """The result of `learn`.

    Attributes:
        policy: Takes a table with the context columns, and returns a Series of actions.
    """

    template = "learn.html"
    record: LearnSummary

    def __init__(
        self, record: LearnSummary, rows: pd.DataFrame, models: Any, policy: Callable[[Any], pd.Series]
    ) -> None:
        super().__init__(record, rows, models, None)
        self.policy = policy

    def remarks(self) -> list[str]:
        policy = self.record.policy
        lines = [*describe_policy(policy), introduce_rules(policy)]
        lines += [
            f"  {rule.rule}: {describe_action(rule, policy)} ({format_percent(rule.share)} of the rows)"
            for rule in select_shown_rules(policy)
        ]
        if self.record.gain_curve:
            lines.append(f"At each budget, the value minus that of always taking {policy.control!r}:")
        lines += [
            f"  {format_percent(point.budget)}: {format_number(point.gain.value)} "
            f"({format_interval(point.gain.interval)}), treating {format_percent(point.treated_fraction)}"
            for point in self.record.gain_curve or ()
        ]
        return [*filter(None, lines), *super().remarks()]

    def build_page_context(self, redact: bool) -> dict[str, Any]:
        from opecast.report.learn import plot_gain_curve

        policy, curve = self.record.policy, self.record.gain_curve
        return super().build_page_context(redact) | {
            "policy_file": POLICY_FILE,
            "policy_sentences": describe_policy(policy),
            "rules_introduction": introduce_rules(policy),
            "rules": [
                (rule.rule, describe_action(rule, policy), format_percent(rule.share))
                for rule in select_shown_rules(policy)
            ],
            "gain_chart": curve and plot_gain_curve(curve, policy, self.record.unit),
        }


def describe_policy(policy: PolicySummary) -> list[str]:
    shares = [f"{action!r} in {format_percent(share)}" for action, share in policy.actions.items()]
    if len(shares) > MAX_LISTED_ACTIONS:
        shares[MAX_LISTED_ACTIONS - 1 :] = [
            f"{len(shares) - MAX_LISTED_ACTIONS + 1} other actions in the rest"
        ]
    listed = " and ".join(filter(None, [", ".join(shares[:-1]), shares[-1]]))
    lines = [f"The learned policy takes {listed} of the rows."]
    if policy.budget is not None:
        lines.append(
            f"Its budget allows an action other than {policy.control!r} in {format_percent(policy.budget)}."
        )
        if (policy.logging_treated_fraction or 0) > MAX_BUDGET_RATIO * policy.budget:
            lines.append(
                f"The logging policy took one in {format_percent(policy.logging_treated_fraction or 0)}, so keeping "
                "it would exceed the budget."
            )
    if policy.fallback_fraction >= 0.005 and policy.depth is None:
        lines.append(
            f"In {format_percent(policy.fallback_fraction)} of the rows it keeps to the logging policy, because the "
            "log cannot justify the action that looks best."
        )
    return lines


def select_shown_rules(policy: PolicySummary) -> list[RuleSummary]:
    """An approximation with a single rule says nothing that the actions' shares do not."""
    return policy.rules if policy.depth or len(policy.rules) > 1 else []


def introduce_rules(policy: PolicySummary) -> str:
    if policy.depth:
        return "These rules are the whole policy:"
    opening = f"These rules approximate it, and match {format_percent(policy.agreement)} of its decisions:"
    return opening if select_shown_rules(policy) else ""


def describe_action(rule: RuleSummary, policy: PolicySummary) -> str:
    if rule.probability == 1:
        return rule.action
    return f"{rule.action} for a random {format_percent(rule.probability)}, else {policy.control}"
