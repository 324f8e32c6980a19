"""The checks and classical estimates that a recommender's log adds to the summary of `assess`."""

from collections.abc import Mapping, Sequence

from opecast.data.bandit.log import BanditLog
from opecast.estimation.bandit.assessment import Assessor
from opecast.estimation.bandit.checks.findings import MAX_LISTED_FINDINGS
from opecast.estimation.bandit.evidence import Evidence
from opecast.estimation.bandit.records import ClassicalEstimate
from opecast.estimation.results import Check, Interval
from opecast.functional.estimators import Estimate


def build_check(name: str, shared: Sequence[str], assessor: Assessor, passed_detail: str) -> Check:
    """Return the check `name`, from the `shared` faults and the targets' findings."""
    details = [
        *shared,
        *(
            f"Target {target!r}: {finding.reason}"
            for target, findings in assessor.findings.items()
            for finding in findings
            if finding.check == name
        ),
    ]
    return Check(name, not details, " ".join(details[:MAX_LISTED_FINDINGS]) or passed_detail)


def summarize_estimates(
    estimates: Mapping[str, Estimate], evidence: Evidence, log: BanditLog
) -> dict[str, ClassicalEstimate]:
    """Give each estimate its sampling interval. Their terms have an entry for each row of `evidence`."""
    summaries = {}
    for name, estimate in estimates.items():
        scores = evidence.build_scores(evidence.add_costs(estimate.terms))
        is_in_range = log.reward_range[0] <= evidence.average(estimate.terms) <= log.reward_range[1]
        interval = Interval(*scores.compute_interval(log.objective.level))
        summaries[name] = ClassicalEstimate(scores.mean, interval, not is_in_range, None)
    return summaries
