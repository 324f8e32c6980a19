"""The smoothing bias of the kernel that weights continuous actions.

The kernel averages the reward model's residuals near the target's action. Where the model's error has curvature, that
average is biased by a term of order h² in the bandwidth h. Where the reward jumps, no bandwidth removes the bias.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from opecast.estimation.bandit.checks.findings import Finding
from opecast.estimation.bandit.evidence import Evidence
from opecast.estimation.bandit.intervals import compute_effective_count
from opecast.estimation.results import Verdict
from opecast.functional.unit_scores import UnitScores
from opecast.utilities.terminal import format_number

MIN_EFFECTIVE_ROWS = 40
MAX_HALVINGS = 8
# Two bandwidths disagree, or the two sides of the target's action do, beyond this many standard errors.
DISAGREEMENT_Z, JUMP_Z = 2.8, 3.0
# The reward model's own curvature within the kernel matters beyond this many standard errors.
MAX_CURVATURE_Z = 4.0


def correct_kernel_bias(
    evidence: Evidence,
    compute_weights: Callable[[float], Tensor],
    offsets: Tensor,
    bandwidth: float,
    minimum: float,
) -> tuple[Evidence, list[Finding]]:
    """Halve `bandwidth` until all narrower kernels agree with it (Lepski 1991), and allow for the remaining bias.

    Args:
        compute_weights: The importance weights at a bandwidth.
        offsets: Each logged action minus the target's.
        minimum: The narrowest bandwidth that the grid of logged actions permits.
    """
    if compute_effective_count(evidence.weights) < MIN_EFFECTIVE_ROWS / 4:
        return evidence, []
    weights = [compute_weights(2 * bandwidth), evidence.weights, compute_weights(bandwidth / 2)]
    for halvings in range(2, MAX_HALVINGS):
        narrower = compute_weights(bandwidth / 2**halvings)
        if (
            bandwidth / 2 ** (halvings - 1) < minimum
            or compute_effective_count(narrower) < MIN_EFFECTIVE_ROWS / 2
        ):
            break
        weights.append(narrower)
    corrections = [_average_values(evidence, each, evidence.residuals) for each in weights]

    def disagrees(index: int) -> bool:
        differences = [each.subtract(corrections[index]) for each in corrections[index + 1 :]]
        return any(abs(each.mean) > DISAGREEMENT_Z * each.standard_error for each in differences)

    def is_curved(index: int) -> bool:
        curvature = _average_values(evidence, weights[index], evidence.direct - evidence.predicted)
        return abs(curvature.mean) > MAX_CURVATURE_Z * max(
            curvature.standard_error, corrections[index].standard_error
        )

    index = 1
    while index < len(weights) - 2 and disagrees(index):
        index += 1
    jump = _detect_jump(evidence, weights[index - 1], weights[index], offsets)
    # The test misses a bias of a few standard errors. Where there is curvature, one more halving quarters that bias.
    if index < len(weights) - 2 and (is_curved(index) or index > 1 or disagrees(0)):
        index += 1
    # The model's error can bend as sharply as the model does, as at a misplaced knot.
    while index < len(weights) - 2 and is_curved(index):
        index += 1
    wide_change, narrow_change = (
        corrections[each + 1].subtract(corrections[each]) for each in (index - 1, index)
    )
    # Richardson extrapolation gives a third of the change from 2h to h as the bias of a smooth error. At a kink or
    # a sharp peak the bias is the whole of that change, and twice the change from h to h / 2. The latter is noisier,
    # so only its excess over chance counts.
    excess = max(1 - 1.5 * narrow_change.standard_error / max(abs(narrow_change.mean), 1e-300), 0)
    shifts = [
        0.0,
        wide_change.mean / (3 if index == 1 else 1),
        2 * narrow_change.mean * (1 if disagrees(index) else excess),
    ]
    selected, findings = bandwidth / 2 ** (index - 1), []
    if index > 1:
        # Near a sharp bend the model's error can be narrower than any kernel, so the residuals do not remove it.
        evidence = evidence._replace(bias_std=evidence.reward_model_std)
        reason = (
            f"The reward changes quickly near the target's action, so the kernel's bandwidth was reduced to "
            f"{format_number(selected, 2)}. The interval includes the remaining bias."
        )
        findings = [Finding(Verdict.RELIABLE, reason, "kernel_bias")]
    if jump:
        shifts += [-jump / 2, jump / 2]
        reason = (
            f"The mean reward jumps by up to {format_number(jump, 2)} near the target's action, and the log cannot "
            "tell on which side the action lies. The interval covers both."
        )
        findings = [Finding(Verdict.UNCERTAIN, reason, "kernel_bias")]
    return evidence._replace(weights=weights[index], below=-min(shifts), above=max(shifts)), findings


def _average_values(evidence: Evidence, weights: Tensor, values: Tensor) -> UnitScores:
    weights = _clip_weights(weights)
    weights = weights / max(evidence.average(weights), 1e-300)
    mean = evidence.average(weights * values)
    return evidence.build_scores(mean + weights * (values - mean))


def _detect_jump(evidence: Evidence, wide_weights: Tensor, weights: Tensor, offsets: Tensor) -> float:
    """Return an upper bound on the size of a jump in the reward at the target's action, or 0 if none is evident."""
    wide, narrow = (_estimate_jump(evidence, each, offsets) for each in (wide_weights, weights))
    if not (wide and narrow) or abs(wide.mean) <= JUMP_Z * wide.standard_error:
        return 0.0
    # A smooth reward's apparent jump shrinks eightfold when the bandwidth is halved, and a real one does not.
    persists = narrow.mean / wide.mean > 0.5 and abs(narrow.mean) > 1.5 * narrow.standard_error
    return abs(wide.mean) + wide.standard_error if persists else 0.0


def _estimate_jump(evidence: Evidence, weights: Tensor, offsets: Tensor) -> UnitScores | None:
    """Subtract the local linear limits of the reward from each side (Hahn, Todd and van der Klaauw 2001)."""
    weights, outcomes, limits = _clip_weights(weights), evidence.rewards - evidence.direct, []
    if weights[offsets == 0].sum() > weights.sum() / 4:
        return None
    for side in (offsets > 0, offsets < 0):
        side_weights = weights * side
        if compute_effective_count(side_weights) < MIN_EFFECTIVE_ROWS / 4:
            return None
        design = torch.stack(
            [torch.ones_like(offsets), offsets * side_weights.sum() / (side_weights @ offsets)]
        )
        moments = design * side_weights * evidence.relative_weights @ design.T
        if moments.det() < 0.1 * moments[0, 0] ** 2:
            return None
        loadings = torch.linalg.solve(moments, design * side_weights)
        coefficients = loadings @ (evidence.relative_weights * outcomes)
        limits.append(coefficients[0] + len(offsets) * loadings[0] * (outcomes - coefficients @ design))
    return evidence.build_scores(limits[0] - limits[1])


def _clip_weights(weights: Tensor) -> Tensor:
    return weights.clamp_max(len(weights) / 20)
