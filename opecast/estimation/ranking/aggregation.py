"""The aggregator: from the workers' estimates to a joint distribution of the policies' returns.

Its coefficients are fitted to true returns by `python -m benchmarks.ranking --fit`. Every input is a ratio or a rate,
and so means the same on every task.
"""

import json
import math
from collections.abc import Mapping
from importlib.resources import files
from typing import NamedTuple

import torch
from scipy.special import stdtr, stdtrit
from torch import Tensor

from opecast.estimation.ranking.worker_result import WorkerResult
from opecast.functional.ranking import compute_spearman

KINDS = ("model", "cautious_model", "kernel", "lstd", "table", "iw")
# Their median sets the centre and the scale of a task's returns.
REFERENCE_KINDS = ("model", "kernel", "lstd", "table", "marginal")
DEGREES_OF_FREEDOM = 4
# On the compressed scale: an estimate's largest distance from the median worker's, which bounds a diverged one, and
# the largest distances from the weighted mean that count in that mean (Huber 1964) and in its variance.
MAX_GAP, HUBER_GAP, MAX_DISAGREEMENT = 8.0, 0.5, 2.0
HUBER_STEP_COUNT = 3
COEFFICIENTS_PATH = files(__package__) / "aggregator.json"


class Evidence(NamedTuple):
    """All that the aggregator reads. The workers' last policy is the clone of the logger."""

    results: dict[str, WorkerResult]
    logged_return: float
    logged_error: float
    action_distances: Tensor  # (candidates, candidates)


class Coefficients(NamedTuple):
    by_kind: Tensor  # (kinds,) of a worker's log weight
    shared: Tensor  # (worker features,) of the same
    log_variances: Tensor  # of each component of the error
    log_length: Tensor  # the distance between two policies' actions over which their biases decorrelate

    @staticmethod
    def load() -> "Coefficients":
        stored = json.loads(COEFFICIENTS_PATH.read_text())
        return Coefficients(
            **{name: torch.tensor(value, dtype=torch.float64) for name, value in stored.items()}
        )


class ReturnScale(NamedTuple):
    """u = asinh((return - centre) / width), on which a policy that fails badly does not dwarf the others."""

    centre: float
    width: float

    def compress(self, returns: Tensor) -> Tensor:
        return ((returns - self.centre) / self.width).asinh()

    def expand(self, values: Tensor) -> Tensor:
        return self.centre + self.width * values.clamp(-100, 100).sinh()


class Inputs(NamedTuple):
    """`Evidence` on the compressed scale."""

    scale: ReturnScale
    kind_rows: Tensor  # (workers,) into KINDS
    values: Tensor  # (workers, candidates), each less its offset
    offsets: Tensor  # (workers,) from the median worker
    covariances: Tensor  # (workers, candidates, candidates), of sampling
    logger_errors: Tensor  # (workers,) on the logger's own return, beyond the sampling error
    worker_features: Tensor  # (workers, features)
    ood_rates: Tensor  # (candidates,)
    distances: Tensor


class Posterior(NamedTuple):
    """A multivariate Student's t distribution of the candidates' returns, on the compressed scale."""

    scale: ReturnScale
    mean: Tensor
    covariance: Tensor
    weights: Tensor  # (workers,), which sum to 1
    degrees_of_freedom: int = DEGREES_OF_FREEDOM

    def draw_returns(self, count: int, generator: torch.Generator) -> Tensor:
        variances, vectors = torch.linalg.eigh(self.covariance)
        normal, chi = (
            torch.randn(count, size, generator=generator, dtype=torch.float64)
            for size in (len(self.mean), self.degrees_of_freedom)
        )
        errors = normal @ (vectors * variances.clamp_min(0).sqrt() @ vectors.T)
        return self.scale.expand(self.mean + errors / chi.square().mean(1, keepdim=True).sqrt())

    def compute_wins(self) -> Tensor:
        """Return the probability that each policy has a higher return than each other one."""
        variances = self.covariance.diag()
        spreads = (variances[:, None] + variances - 2 * self.covariance).clamp_min(1e-12).sqrt()
        return torch.from_numpy(
            stdtr(self.degrees_of_freedom, ((self.mean[:, None] - self.mean) / spreads).numpy())
        )

    def compute_intervals(self, level: float) -> Tensor:
        """Return (candidates, 3): each median return, and the ends of its interval."""
        quantile = float(stdtrit(self.degrees_of_freedom, (1 + level) / 2))
        margins = quantile * self.covariance.diag().clamp_min(0).sqrt()
        return self.scale.expand(torch.stack([self.mean, self.mean - margins, self.mean + margins], 1))

    def condition(self, returns: Tensor) -> "Posterior":
        """Return the distribution given the `returns` that are not NaN. A surprising one widens it (Ding 2016)."""
        known = returns.isfinite()
        errors = (self.scale.compress(returns) - self.mean)[known]
        precision = torch.linalg.pinv(self.covariance[known][:, known], hermitian=True)
        gains, freedom = self.covariance[:, known] @ precision, self.degrees_of_freedom + len(errors)
        inflation = (self.degrees_of_freedom + errors @ precision @ errors) / freedom
        return self._replace(
            mean=self.scale.compress(returns).where(known, self.mean + gains @ errors),
            covariance=inflation * (self.covariance - gains @ self.covariance[known]),
            degrees_of_freedom=freedom,
        )


def _compute_median(values: Tensor, dim: int = 0) -> Tensor:
    return values.quantile(0.5, dim=dim)


def _choose_scale(results: Mapping[str, WorkerResult]) -> tuple[ReturnScale, Tensor]:
    """Return the scale, and the median worker's returns. The width is at least the workers' typical error."""
    members = [results[kind] for kind in REFERENCE_KINDS if kind in results]
    values = torch.stack([member.values for member in members])
    reference = _compute_median(values)
    centre, errors = (
        _compute_median(reference),
        torch.stack([each.deviations.norm(dim=0) for each in members]),
    )
    spreads = (
        _compute_median((reference - centre).abs()),
        _compute_median((values - reference).abs().flatten()),
    )
    width = math.hypot(2 * spreads[0], spreads[1], _compute_median(errors.amin(0)), 1e-6 * centre, 1e-30)
    return ReturnScale(float(centre), width), reference


def _compute_best_agreement(values: Tensor, is_neural: Tensor) -> Tensor:
    """Return each worker's highest Spearman correlation with another. The two neural workers count as one."""
    is_same = torch.eye(len(values), dtype=torch.bool) | is_neural[:, None] & is_neural
    return compute_spearman(values[:, None], values).nan_to_num().masked_fill(is_same, 0).amax(1)


def prepare_inputs(evidence: Evidence) -> Inputs:
    results = evidence.results
    scale, reference = _choose_scale(results)
    values = scale.compress(torch.stack([result.values for result in results.values()]))
    gaps = values - scale.compress(reference)
    offsets = _compute_median(gaps, 1)
    deviations = [
        (result.deviations / (scale.width * row.cosh()))[:, :-1].clamp(-10, 10)
        for result, row in zip(results.values(), values, strict=True)
    ]
    errors = torch.stack([(each - _compute_median(each, 1)[:, None]).norm(dim=0) for each in deviations])
    logged = scale.compress(torch.tensor(evidence.logged_return, dtype=torch.float64))
    allowance = evidence.logged_error / (scale.width * logged.cosh())
    logger_errors = ((values[:, -1] - logged).abs() - allowance).clamp_min(0)
    # The table has no evidence on an action that a state's visits did not try, whatever the models make of it.
    judges = [result for kind, result in results.items() if kind in ("model", "table")] or list(
        results.values()
    )
    ood_rates = torch.stack([result.extrapolation[:-1] for result in judges]).amax(0)
    step_errors = [
        results[kind].multi_step_error + 0.01 if kind in results else math.nan for kind in ("kernel", "model")
    ]
    advantage = torch.tensor(step_errors[0] / step_errors[1]).double().log().nan_to_num().clamp(-1, 1)
    is_neural = torch.tensor([kind.endswith("model") for kind in results])
    values = (scale.compress(reference) + (gaps - offsets[:, None]).clamp(-MAX_GAP, MAX_GAP))[:, :-1]
    features = (
        (errors.mean(1) + 0.03).log(),
        (logger_errors + 0.1).log(),
        (1.05 - _compute_best_agreement(values, is_neural)).log(),
        is_neural * advantage,
    )
    return Inputs(
        scale,
        torch.tensor([KINDS.index("lstd" if kind == "marginal" else kind) for kind in results]),
        values,
        offsets,
        torch.stack([each.T @ each for each in deviations]),
        logger_errors,
        torch.stack(features, 1),
        ood_rates,
        evidence.action_distances,
    )


def aggregate_estimates(inputs: Inputs, coefficients: Coefficients) -> Posterior:
    """The mean is a robust, weighted mean of the workers. The covariance is a weighted sum of error components."""
    logits = coefficients.by_kind[inputs.kind_rows] + inputs.worker_features @ coefficients.shared
    shares = logits.softmax(0)
    centred, offset = shares @ inputs.values, shares @ inputs.offsets
    for _ in range(HUBER_STEP_COUNT):
        centred = centred + shares @ (inputs.values - centred).clamp(-HUBER_GAP, HUBER_GAP)
    gaps = shares.sqrt()[:, None] * (inputs.values - centred).clamp(-MAX_DISAGREEMENT, MAX_DISAGREEMENT)
    contrasts = centred - centred.mean()
    disagreement = gaps.square().sum(0) + 1e-12
    similarity = (-inputs.distances / coefficients.log_length.exp()).exp()

    def correlate(variances: Tensor) -> Tensor:
        """The covariance of biases that are shared by policies as far as they take the same actions."""
        deviations = (variances + 1e-12).sqrt().expand_as(centred)
        return deviations[:, None] * similarity * deviations

    components = (
        torch.einsum("w,wpq->pq", shares, inputs.covariances),
        gaps.T @ gaps,
        correlate(disagreement),
        correlate(disagreement.mean()),
        correlate(inputs.ood_rates),
        correlate(torch.ones_like(offset)),
        contrasts[:, None] * contrasts,
        shares @ (inputs.offsets - offset).square(),
        shares @ inputs.logger_errors.square(),
        inputs.ood_rates.mean(),
    )
    covariance = torch.stack(torch.broadcast_tensors(*components), -1) @ coefficients.log_variances.exp()
    return Posterior(inputs.scale, centred + offset, covariance, shares)
