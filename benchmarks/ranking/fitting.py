"""Fitting the aggregator's coefficients to true returns."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from opecast.estimation.ranking.aggregation import KINDS, Coefficients, Inputs, aggregate_estimates

# Normal priors, as standard deviations about the starting point, on the weights' and the variances' coefficients.
WEIGHT_PRIOR, VARIANCE_PRIOR = 1.0, 1.5
# The table assumes no functional form. Importance sampling understates its error once its weights degenerate.
PRIOR_LOG_WEIGHTS = {"table": 4.0, "iw": -2.0}
# The true returns are themselves simulated, and so have a small error.
TRUTH_VARIANCE = 1e-4
ORDER_SHARPNESS, ACCURACY_SCALE = 20.0, 2.0


def compute_losses(inputs: Inputs, truth: Tensor, coefficients: Coefficients) -> tuple[Tensor, Tensor]:
    """Return the smoothed share of misordered pairs plus the error of the values, and the negative log-likelihood."""
    posterior, target = aggregate_estimates(inputs, coefficients), inputs.scale.compress(truth)
    errors, freedom = target - posterior.mean, posterior.degrees_of_freedom
    margins = (posterior.mean[:, None] - posterior.mean) * (truth[:, None] - truth).sign()
    accuracy = 4 * (-ORDER_SHARPNESS * margins).sigmoid().mean() + (errors.square().mean() + 0.01).log() / 2
    factor = torch.linalg.cholesky(posterior.covariance + TRUTH_VARIANCE * torch.eye(len(truth)))
    distance = torch.linalg.solve_triangular(factor, errors[:, None], upper=False).square().sum()
    return accuracy, factor.diag().log().sum() + (freedom + len(truth)) / 2 * (distance / freedom).log1p()


def fit_coefficients(tasks: list[tuple[Inputs, Tensor]]) -> Coefficients:
    """Fit the workers' weights for accuracy, and then the error's components by maximum likelihood."""
    # The prior favours a worker that is precise, right on the logger and confirmed by another, and the neural model as
    # far as it predicts held-out runs better than the random features, which the other workers share.
    start = Coefficients(
        torch.tensor([PRIOR_LOG_WEIGHTS.get(kind, 0.0) for kind in KINDS]).double(),
        torch.tensor([-1, -0.5, -0.5, 1.5]).double(),
        torch.tensor([0.0, -1, -1, -1, -3, -6, -4, -1, -2, -2]).double(),
        torch.tensor(0.0).double(),
    )
    fitted = Coefficients(*(part.clone() for part in start))
    _minimise_loss(
        lambda: ACCURACY_SCALE * sum(compute_losses(*task, fitted)[0] for task in tasks),
        fitted[:2],
        WEIGHT_PRIOR,
    )
    _minimise_loss(
        lambda: sum(compute_losses(*task, fitted)[1] for task in tasks), fitted[2:], VARIANCE_PRIOR
    )
    return fitted


def _minimise_loss(compute_loss: Callable[[], Tensor], parameters: Sequence[Tensor], prior: float) -> None:
    """Update `parameters` in place, under a normal prior about their present values."""
    origins = [parameter.clone() for parameter in parameters]
    optimizer = torch.optim.LBFGS(
        [each.requires_grad_() for each in parameters], max_iter=25, line_search_fn="strong_wolfe"
    )

    def compute_total() -> Tensor:
        optimizer.zero_grad()
        distance = sum(
            (each - origin).square().sum() for each, origin in zip(parameters, origins, strict=True)
        )
        total = compute_loss() + distance / (2 * prior**2)
        total.backward()
        return total

    optimizer.step(compute_total)
    for parameter in parameters:
        parameter.requires_grad_(False)
