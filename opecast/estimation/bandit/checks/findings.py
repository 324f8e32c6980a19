"""What a check reports, and the summary's list of checks."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from opecast.data.bandit.log import BanditLog
from opecast.data.tables.header import quote_value
from opecast.estimation.results import Check, Verdict

# Each check's false alarm rate, shared among its columns or targets, so that all checks together stay below 5%.
SIGNIFICANCE = 0.004
MAX_LISTED_FINDINGS = 5
PASSED_DETAILS = {
    "clusters": "No column was found whose groups of rows are correlated.",
    "leaks": "No context column was found to depend on the action or to reveal the reward.",
    "episodes": "No action was found to change the same unit's later context.",
    "time": "Neither the choice of actions nor their effect was found to change over time.",
    "support": "No action of a target was found to be impossible where the target takes it.",
    "balance": "The fitted propensities balance every context column.",
    "missing_rewards": "Whether a reward is missing was not found to depend on the action or the context.",
    "fitted_targets": "No target was found to follow the noise in these rows' rewards.",
    "tails": "The rewards vary enough, and have tails light enough, for the interval.",
    "kernel_bias": "Narrower kernels give the same values. The intervals include the remaining smoothing bias.",
}


class Finding(NamedTuple):
    """One reason for a verdict.

    Attributes:
        verdict: The best verdict that it allows. A fault that was repaired allows `reliable`.
        check: The name of the check that failed, if any.
        growth_factor: The factor by which the log must grow to remove it, or infinity if no growth does.
    """

    verdict: Verdict
    reason: str
    check: str | None = None
    growth_factor: float = math.inf


def select_verdict(findings: Sequence[Finding]) -> Verdict:
    return Verdict.select_worst(*(finding.verdict for finding in findings))


def summarize_checks(
    log: BanditLog, shared: Sequence[Finding], by_target: Mapping[str, Sequence[Finding]]
) -> list[Check]:
    """List the checks that apply to `log`, from the findings that all targets share and those of each target."""
    is_skipped = {
        "time": log.times is None,
        "balance": log.propensities is not None,
        "missing_rewards": log.observed is None,
        "kernel_bias": log.labels is not None,
    }
    passed_details, checks = dict(PASSED_DETAILS), []
    if log.cluster_codes is not None:
        passed_details["clusters"] = (
            f"The intervals treat the groups of {quote_value(log.cluster)} as the independent units."
        )
    elif log.cluster:
        passed_details["clusters"] = "The rows were declared independent."
    for name in (name for name in PASSED_DETAILS if not is_skipped.get(name)):
        details = [finding.reason for finding in shared if finding.check == name]
        details += [
            f"Target {target!r}: {finding.reason}"
            for target, findings in by_target.items()
            for finding in findings
            if finding.check == name
        ]
        if (hidden := len(details) - MAX_LISTED_FINDINGS) > 0:
            details[MAX_LISTED_FINDINGS:] = [f"{hidden} more findings are in the targets' reasons."]
        checks.append(Check(name, not details, " ".join(details) or passed_details[name]))
    return checks
