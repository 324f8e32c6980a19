"""Comparing policies that were estimated on the same units: their differences, the best one, and its lift."""

from collections.abc import Collection, Mapping
from itertools import combinations
from typing import Any

import torch

from opecast.data.bandit.log import BanditLog
from opecast.estimation.bandit.checks.selection import (
    compute_joint_quantile,
    estimate_selection_bias,
    find_largest_errors,
)
from opecast.estimation.bandit.records import BestTarget, Difference, Headline
from opecast.estimation.bandit.values import PolicyEstimate, estimate_difference, widen_interval
from opecast.estimation.decision import Lift, Recommendation, select_recommendation
from opecast.estimation.results import ValueEstimate, Verdict
from opecast.functional.unit_scores import simulate_errors

# With more targets than this, each is compared with the best one only.
MAX_TARGETS_FOR_ALL_PAIRS = 10


class Contrasts:
    """The direction, baseline and confidence level are those of `log.objective`.

    Attributes:
        baseline: The estimate of the baseline target, or else of the logging policy.
        ranked: The targets' names, the best first.
        difference_z: The normal quantile at which the intervals of all pairwise differences hold together.
    """

    def __init__(
        self, estimates: Mapping[str, PolicyEstimate], logging: PolicyEstimate, log: BanditLog, seed: int
    ) -> None:
        self.estimates, self.logging, self.log, self.objective = estimates, logging, log, log.objective
        self.baseline = logging if self.objective.baseline is None else estimates[self.objective.baseline]
        self.ranked = sorted(estimates, key=lambda name: -self.objective.sign * estimates[name].value)
        scores = [estimate.clipped.scores for estimate in (*estimates.values(), logging)]
        self.errors = errors = simulate_errors(scores, seed).T.contiguous()
        largest = [
            find_largest_errors(errors[:index] - errors[index], float(errors.std()))
            for index in range(1, len(scores))
        ]
        self.difference_z = (
            compute_joint_quantile(largest, self.objective) if len(estimates) > 1 else self.objective.z
        )

    def estimate_difference(self, name: str, other: PolicyEstimate) -> ValueEstimate:
        """Return the value of the target `name` minus that of `other`."""
        return estimate_difference(self.estimates[name], other, self.log, self.difference_z)

    def list_differences(
        self, headlines: Mapping[str, Headline], eligible: Collection[str]
    ) -> list[Difference]:
        differences = []
        for first, second in combinations(self.ranked, 2):
            if len(self.ranked) <= MAX_TARGETS_FOR_ALL_PAIRS or first == self.ranked[0]:
                estimate = self.estimate_difference(first, self.estimates[second])
                verdict = Verdict.select_worst(headlines[first].verdict, headlines[second].verdict)
                is_gain = select_recommendation(estimate.interval, self.objective) == Recommendation.SWITCH
                is_better = is_gain and first in eligible and second in eligible
                differences.append(Difference(first, second, estimate, verdict, is_better))
        return differences

    def select_best(self, eligible: Collection[str]) -> BestTarget:
        """Return the best of the `eligible` targets or, if there are none, the best of all with no claim to win."""
        names, sign = [name for name in self.ranked if name in eligible] or self.ranked, self.objective.sign
        best = self.estimates[names[0]]
        value, interval = best.value, best.interval
        if len(names) > 1:
            errors = self.errors[[list(self.estimates).index(name) for name in names]]
            z = compute_joint_quantile([find_largest_errors(errors, float(errors.std()))], self.objective)
            interval = widen_interval(best, self.log, z)
            utilities = torch.tensor(
                [sign * self.estimates[name].value for name in names], dtype=torch.float64
            )
            value = min(
                max(value - sign * estimate_selection_bias(utilities, errors), interval.low), interval.high
            )
        beats_baseline = self.recommend(names[0], eligible) == Recommendation.SWITCH
        return BestTarget(names[0], ValueEstimate(value, interval), beats_baseline, bool(eligible))

    def recommend(self, name: str, eligible: Collection[str]) -> Recommendation:
        """Choose between the target `name` and the baseline."""
        if not self._are_eligible(name, eligible):
            return Recommendation.CANNOT_TELL
        return select_recommendation(self.estimate_difference(name, self.baseline).interval, self.objective)

    def select_challenger(self, eligible: Collection[str]) -> str:
        """Return the best target besides the baseline, an `eligible` one if there is any."""
        names = [name for name in self.ranked if name != self.objective.baseline]
        return next((name for name in names if name in eligible), names[0])

    def describe_ineligible(self, eligible: Collection[str], challenger: str) -> list[str]:
        """Name the targets that were passed over for `challenger`, whatever their values."""
        names = [name for name in self.ranked if name not in (*eligible, challenger, self.objective.baseline)]
        more = f" and {len(names) - 3} more" * (len(names) > 3)
        return [f"This log cannot judge {', '.join(map(repr, names[:3]))}{more}."] if names else []

    def build_lift(
        self, name: str, headlines: Mapping[str, Headline], eligible: Collection[str], **details: Any
    ) -> Lift:
        """Compare the target `name` with the baseline. `details` are the remaining fields of `Lift`."""
        difference = self.estimates[name].clipped.subtract(self.baseline.clipped)
        influences = difference.scores.influence, self.baseline.clipped.scores.influence
        is_baseline_worse = self.objective.baseline is not None and (
            headlines[name].verdict == Verdict.RELIABLE
            or (name in eligible and not self._are_eligible(name, eligible))
        )
        weakest = str(self.objective.baseline) if is_baseline_worse else name
        return Lift(
            target=name,
            estimate=self.estimate_difference(name, self.baseline),
            baseline_value=ValueEstimate(self.baseline.value, self.baseline.interval),
            correlation=float(torch.cosine_similarity(*influences, dim=0, eps=1e-150)),
            allowances=(difference.below, difference.above),
            sample_size=len(self.log),
            verdict=headlines[weakest].verdict,
            reason=f"For {weakest!r}: " * is_baseline_worse + headlines[weakest].reasons[0],
            is_eligible=self._are_eligible(name, eligible),
            **details,
        )

    def _are_eligible(self, name: str, eligible: Collection[str]) -> bool:
        """Whether both the target `name` and the baseline are."""
        return name in eligible and self.objective.baseline in (None, *eligible)
