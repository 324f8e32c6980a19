"""Ridge regression on random features, cross-validated over episodes. Every closed-form worker is built on it."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

FOLD_COUNT = 8
MAX_QUADRATIC_COUNT, COSINE_COUNT = 112, 112
# The range of the cosines' frequencies, in radians for each standard deviation: one smooth group and one rough.
FREQUENCY_RANGES = ((0.4, 1.3), (1.3, 5.0))
LINEAR_PENALTY, EXCLUDED = 0.01, 1e12
# Candidate penalties on the quadratic, smooth and rough features.
PENALTIES = (
    (EXCLUDED, EXCLUDED, EXCLUDED),
    (3e4, 3e4, EXCLUDED),
    (1e3, EXCLUDED, EXCLUDED),
    (1.0, EXCLUDED, EXCLUDED),
    (1e3, 1e3, 3e4),
    (30.0, 100.0, 3e3),
    (100.0, 100.0, 100.0),
    (1.0, 3.0, 100.0),
    (1.0, 1.0, 1.0),
    (0.01, 0.01, 0.3),
)
# The share of the projections' variance that is spread equally over the inputs, whatever their relevance.
ISOTROPIC_SHARE = 0.1


@dataclass(frozen=True, eq=False)
class RandomFeatures:
    """φ(x) = [1, z, (z·u)², cos(z·w + b)] for standardised z (Rahimi and Recht 2007)."""

    mean: Tensor
    inverse_scale: Tensor
    projections: Tensor  # (inputs, quadratic + cosine features)
    phases: Tensor

    @staticmethod
    def sample(inputs: Tensor, generator: torch.Generator, metric: Tensor | None = None) -> "RandomFeatures":
        """Draw projections with the covariance `metric`, whose trace is 1. By default it is isotropic."""
        size, spread = inputs.shape[1], inputs.amax(0) - inputs.amin(0)
        inverse_scale = torch.where(spread > 0, 1 / inputs.std(0, correction=0).maximum(spread / 20), 0.0)
        root = torch.eye(size) / size**0.5 if metric is None else torch.linalg.cholesky(metric)
        frequencies = [
            torch.logspace(math.log10(low), math.log10(high), COSINE_COUNT) for low, high in FREQUENCY_RANGES
        ]
        scales = torch.cat([torch.full([min(size * (size + 1), MAX_QUADRATIC_COUNT)], 0.7), *frequencies])
        projections = root @ torch.randn(size, len(scales), generator=generator) * scales
        phases = 2 * math.pi * torch.rand(2 * COSINE_COUNT, generator=generator)
        return RandomFeatures(inputs.mean(0), inverse_scale, projections, phases)

    @property
    def group_sizes(self) -> list[int]:
        size, count = self.projections.shape
        return [1 + size, count - len(self.phases), COSINE_COUNT, COSINE_COUNT]

    def __call__(self, inputs: Tensor) -> Tensor:
        standard = (inputs - self.mean) * self.inverse_scale
        features = standard @ self._padded_projections
        linear_count, quadratic_count = self.group_sizes[:2]
        features[..., 0] = 1
        features[..., linear_count : linear_count + quadratic_count].square_()
        features[..., linear_count + quadratic_count :].add_(self.phases).cos_()
        return features

    @cached_property
    def _padded_projections(self) -> Tensor:
        size = len(self.projections)
        return torch.cat([torch.zeros(size, 1), torch.eye(size), self.projections], 1)

    def compute_metric(self, inputs: Tensor, coefficients: Tensor) -> Tensor:
        """Return the root of the covariance of a fit's gradients, which points along its nonlinear directions.

        This is one step of a recursive feature machine (Radhakrishnan et al. 2024).
        """
        linear_count, quadratic_count = self.group_sizes[:2]
        projected = (inputs - self.mean) * self.inverse_scale @ self.projections
        quadratic, cosine = projected.tensor_split([quadratic_count], 1)
        slopes = torch.cat([2 * quadratic, -(cosine + self.phases).sin()], 1)
        slopes, nonlinear = slopes - slopes.mean(0), coefficients[linear_count:]
        covariance = self.projections @ ((slopes.T @ slopes) * (nonlinear @ nonlinear.T)) @ self.projections.T
        values, vectors = torch.linalg.eigh(covariance.double())
        roots = values.clamp_min(0).sqrt() + 1e-12
        shares = (1 - ISOTROPIC_SHARE) * roots / roots.sum() + ISOTROPIC_SHARE / len(roots)
        return (vectors * shares @ vectors.T).float()

    def list_penalties(self) -> Tensor:
        """Return (candidates, features). The intercept is all but unpenalised."""
        groups = torch.tensor([(LINEAR_PENALTY, *each) for each in PENALTIES], dtype=torch.float64)
        penalties = groups.repeat_interleave(torch.tensor(self.group_sizes), 1)
        penalties[:, 0] = 1e-8
        return penalties


class RidgeFit(NamedTuple):
    fold_coefficients: Tensor  # (folds, features, outputs), each fitted without its fold
    residuals: Tensor  # (rows, outputs), out of fold
    penalties: Tensor  # (outputs, features)

    @property
    def coefficients(self) -> Tensor:
        return self.fold_coefficients.mean(0)

    def draw_coefficients(self) -> Tensor:
        """Return one draw for each fold, with the jackknife's covariance: θ + √(folds - 1) (θ_fold - θ)."""
        return self.coefficients + (FOLD_COUNT - 1) ** 0.5 * (self.fold_coefficients - self.coefficients)


class CrossValidatedRidge:
    """Fits any targets on fixed `features`, choosing for each output the row of `penalties` that predicts best.

    >>> features = torch.stack([torch.ones(16), torch.arange(16.0)], 1)
    >>> ridge = CrossValidatedRidge(features, torch.arange(16) % 8, torch.tensor([[0, 1e-6], [0, 1e6]]))
    >>> ridge.fit(3 + 2 * features[:, 1:]).coefficients.round().tolist()
    [[3.0], [2.0]]
    """

    def __init__(self, features: Tensor, folds: Tensor, penalties: Tensor) -> None:
        self.features, self.penalties = features, penalties
        self.fold_rows = [(folds == fold).nonzero()[:, 0] for fold in range(FOLD_COUNT)]
        self.grams = torch.stack([(part := features[rows].double()).T @ part for rows in self.fold_rows])
        self.gram = self.grams.sum(0)
        self._factors = []
        for penalty in penalties:
            used = (penalty < EXCLUDED).nonzero()[:, 0]
            matrices = (self.gram - self.grams)[:, used][:, :, used] + penalty[used].diag()
            self._factors.append((used, torch.linalg.cholesky(matrices)))

    def solve(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return each candidate's fold coefficients, and its out-of-fold mean squared error on each output."""
        targets = targets.double()
        moments = torch.stack([self.features[rows].double().T @ targets[rows] for rows in self.fold_rows])
        solutions = moments.new_zeros(len(self._factors), *moments.shape)
        for solution, (used, factors) in zip(solutions, self._factors, strict=True):
            solution[:, used] = torch.cholesky_solve((moments.sum(0) - moments)[:, used], factors)
        losses = torch.stack([(each * (self.grams @ each - 2 * moments)).sum((0, 1)) for each in solutions])
        return solutions, (losses + targets.square().sum(0)) / max(len(targets), 1)

    def fit(self, targets: Tensor) -> RidgeFit:
        solutions, errors = self.solve(targets)
        best = errors.argmin(0)
        coefficients = solutions[best, :, :, torch.arange(len(best))].permute(1, 2, 0).float()
        residuals = targets.float().clone()
        for rows, fold_coefficients in zip(self.fold_rows, coefficients, strict=True):
            residuals[rows] -= self.features[rows] @ fold_coefficients
        return RidgeFit(coefficients, residuals, self.penalties[best])


def fit_softmax(features: Tensor, labels: Tensor, penalty: Tensor, iteration_count: int = 40) -> Tensor:
    """Return the (features, classes) coefficients of a multinomial logistic regression on one-hot `labels`.

    `penalty` is a ridge regression's. It is scaled by the labels' variance, which is the likelihood's curvature.

    >>> coefficients = fit_softmax(torch.ones(4, 1), torch.eye(2)[[0, 0, 0, 1]], torch.zeros(1))
    >>> coefficients.softmax(1).round(decimals=2).tolist()
    [[0.75, 0.25]]
    """
    curvature = float(labels.var(0, correction=0).mean().clamp_min(1e-6))
    hessian = curvature * (features.double().T @ features.double() + (penalty + 1e-6).diag())
    # L-BFGS converges in few iterations on whitened coefficients.
    whitening = torch.linalg.inv(torch.linalg.cholesky(hessian)).T.float()
    weights = torch.zeros(features.shape[1], labels.shape[1])
    optimizer = torch.optim.LBFGS([weights], max_iter=iteration_count, line_search_fn="strong_wolfe")

    def compute_loss() -> Tensor:
        coefficients = whitening @ weights
        log_probs, shrinkage = (features @ coefficients).log_softmax(1), curvature * penalty.float()[:, None]
        weights.grad = whitening.T @ (features.T @ (log_probs.exp() - labels) + shrinkage * coefficients)
        return (shrinkage * coefficients.square()).sum() / 2 - (labels * log_probs).sum()

    optimizer.step(compute_loss)
    return whitening @ weights
