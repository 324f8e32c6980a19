"""Ranking preference sets by their reward models' expected error, and checking that forecast."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch

from opecast.data.preferences.inputs import PairInputs
from opecast.data.preferences.sets import MIN_PROMPTS
from opecast.estimation.preferences.errors import (
    compute_error_rate,
    compute_expected_errors,
    compute_judge,
    compute_label_errors,
)
from opecast.estimation.preferences.results import (
    LengthBaseline,
    ModelMetrics,
    PairCounts,
    PairScores,
    PreferenceSummary,
    RankedSet,
)
from opecast.estimation.preferences.similarity import fit_mixture_weights
from opecast.estimation.results import Check, Interval, Verdict
from opecast.functional.unit_scores import UnitScores

# Above this expected error, a reward model is no better than random in practice.
MAX_EXPECTED_ERROR = 0.42
MIN_ERROR_GAP = 0.01
# How far the error on the target's labels may exceed the expected error, beyond sampling noise.
CALIBRATION_TOLERANCE = 0.05
# Two sets agree where the mean of (2p - 1)(2q - 1) over the target is above this, and conflict below its negative.
MIN_AGREEMENT = 0.05


@dataclass(frozen=True)
class _Target:
    """Means and intervals over the target's pairs, clustered by prompt."""

    pairs: PairInputs
    judge: np.ndarray

    def score(self, values: np.ndarray) -> UnitScores:
        known = np.isfinite(values)
        clusters = np.unique(self.pairs.prompts[known], return_inverse=True)[1]
        return UnitScores(torch.from_numpy(values[known]).double(), cluster_ids=torch.from_numpy(clusters))

    def compare(self, choices: np.ndarray, best_choices: np.ndarray) -> tuple[float, float]:
        """Return the gap in expected error, and its standard error over the pairs and over labels from the judge."""
        gaps = self.score((best_choices - choices) * (self.judge - 0.5))
        label_variances = (best_choices - choices) ** 2 * self.judge * (1 - self.judge)
        return gaps.mean, math.hypot(gaps.standard_error, label_variances.sum() ** 0.5 / len(self.judge))

    def measure(self, probabilities: np.ndarray, baseline: np.ndarray | None = None) -> Interval | None:
        """Return the 95% interval of the error on the labels, less `baseline`'s, or None with too few labels."""
        errors = compute_label_errors(probabilities, self.pairs.first_wins)
        if len(np.unique(self.pairs.prompts[np.isfinite(errors)])) < MIN_PROMPTS:
            return None
        if baseline is not None:
            errors = errors - compute_label_errors(baseline, self.pairs.first_wins)
        return Interval(*self.score(errors).compute_interval())


def summarise_preferences(
    pairs: PairInputs,
    length_gaps: np.ndarray,
    sets: Mapping[str, PairInputs],
    scores: Mapping[str, PairScores],
    pooled: PairScores,
    head: str,
) -> PreferenceSummary:
    """`pairs` is the target, and `length_gaps` how much longer its first responses are. Its labels never rank."""
    weights = fit_mixture_weights([sets[name] for name in scores], pairs)
    target = _Target(pairs, compute_judge(list(scores.values()), pooled, weights))
    choices = {name: np.sign(each.first_wins - 0.5) for name, each in scores.items()}
    errors = {name: float(compute_expected_errors(choices[name], target.judge).mean()) for name in scores}
    order = sorted(scores, key=lambda name: (errors[name], scores[name].epistemic.mean()))
    gaps = {name: target.compare(choices[name], choices[order[0]]) for name in order}
    ranking = [
        RankedSet(
            name, errors[name], gaps[name][1], _compute_metrics(scores[name], pairs), _count_pairs(sets[name])
        )
        for name in order
    ]
    best, too_close, better = ranking[0], [], []
    for name in order[1:]:
        # Labels measure the gap, so where there are enough they replace the forecast.
        interval = target.measure(scores[name].first_wins, scores[best.set].first_wins)
        if interval and interval.high < 0:
            better.append(name)
        elif not (interval.low > 0 if interval else _is_significant(*gaps[name])):
            too_close.append(name)
    checks, is_unsupported = _check_labels(target, best, scores)
    is_random = best.expected_error > MAX_EXPECTED_ERROR
    detail = (
        f"The expected error of {best.expected_error:.0%} is hardly better than random. Label your own pairs."
        if is_random
        else f"The expected error of {best.expected_error:.0%} is within the limit of {MAX_EXPECTED_ERROR:.0%}."
    )
    checks.append(Check("better_than_random", not is_random, detail))
    if len(order) > 1:
        relations = [
            f"{relation} {', '.join(names)}"
            for relation, names in (("worse on the labels than", better), ("within noise of", too_close))
            if names
        ]
        detail = f"{best.set} is {' and '.join(relations) or 'ahead of every other set beyond noise'}."
        checks.append(Check("separation", not relations, detail))
    baseline = None
    if length_gaps.any():
        longer = np.sign(length_gaps)
        expected = float(compute_expected_errors(longer, target.judge).mean())
        baseline = LengthBaseline(expected, compute_error_rate(0.5 + longer, pairs.first_wins))
        interval = target.measure(scores[best.set].first_wins, 0.5 + longer)
        passed = (
            interval.high < 0 if interval else _is_significant(*target.compare(longer, choices[best.set]))
        )
        own, other = (
            (best.metrics.target_error, baseline.target_error)
            if interval
            else (best.expected_error, expected)
        )
        detail = (
            f'{best.set} {"beats" if passed else "does not clearly beat"} the baseline "longer wins": '
            f"{own:.0%} against {other:.0%} {'measured' if interval else 'expected'} error."
        )
        checks.append(Check("length_baseline", passed, detail))
    verdict = Verdict.RELIABLE if all(check.passed for check in checks) else Verdict.UNCERTAIN
    return PreferenceSummary(
        ranking=ranking,
        too_close=too_close,
        better_on_labels=better,
        verdict=Verdict.UNSUPPORTED if is_unsupported or is_random else verdict,
        checks=checks,
        longer_wins=baseline,
        pooled=_compute_metrics(pooled, pairs),
        target=_count_pairs(pairs),
        embedding_model=pairs.model,
        head=head,
    )


def _check_labels(
    target: _Target, best: RankedSet, scores: Mapping[str, PairScores]
) -> tuple[list[Check], bool]:
    """Check the best set against the other sets and the target's labels. Also return whether they contradict it."""
    name, checks = best.set, []
    others = {other: each.first_wins for other, each in scores.items() if other != name}
    probabilities = scores[name].first_wins
    agreement = {other: np.mean((2 * probabilities - 1) * (2 * each - 1)) for other, each in others.items()}
    supporting = [other for other in others if agreement[other] > MIN_AGREEMENT]
    opposing = [other for other in others if agreement[other] < -MIN_AGREEMENT]
    is_contradicted = len(opposing) > len(supporting)
    if others:
        detail = (
            f"{name} and {', '.join(opposing)} prefer opposite responses. The labels on one side may be flipped."
            if opposing
            else f"No other set prefers the opposite responses to {name}."
        )
        checks.append(Check("sets_agree", not opposing, detail))
    if interval := target.measure(probabilities):
        detail = (
            f"{name} gets {best.metrics.target_error:.0%} of the target's labels wrong (95% interval "
            f"{max(interval.low, 0):.0%} to {min(interval.high, 1):.0%}), and its expected error is "
            f"{best.expected_error:.0%}."
        )
        is_contradicted, is_optimistic = (
            interval.high >= 0.5,
            interval.low > best.expected_error + CALIBRATION_TOLERANCE,
        )
        if interval.low > 0.5:
            detail += " That is worse than random: its labels or the target's are probably flipped."
        elif is_contradicted:
            detail += " That is not clearly better than random."
        elif is_optimistic:
            detail += " Use the measured error, since the expected one is too low."
        checks.append(Check("target_labels", not (is_contradicted or is_optimistic), detail))
    else:
        detail = (
            f"{', '.join(supporting)} prefer(s) the same responses as {name}."
            if supporting
            else f"No other set confirms the labels of {name}, so flipped labels would give the same expected error. "
            f"Label at least {MIN_PROMPTS} of the target's prompts, or add an independent set."
        )
        checks.append(Check("independent_evidence", bool(supporting), detail))
    return checks, is_contradicted


def _is_significant(gap: float, standard_error: float) -> bool:
    return gap > MIN_ERROR_GAP and gap > 2 * standard_error


def _compute_metrics(scores: PairScores, target: PairInputs) -> ModelMetrics:
    error_rate = compute_error_rate(scores.first_wins, target.first_wins)
    return ModelMetrics(float(scores.epistemic.mean()), float(scores.aleatoric.mean()), error_rate)


def _count_pairs(pairs: PairInputs) -> PairCounts:
    masks = pairs.first_wins == 0.5, np.isnan(pairs.first_wins), pairs.long
    return PairCounts(len(pairs), *(int(mask.sum()) for mask in masks))
