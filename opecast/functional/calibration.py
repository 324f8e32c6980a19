"""Scales that make a cross-fitted ensemble's variances match its errors, from the logged outcomes alone."""

import math

import torch
from torch import Tensor

# The log-normal prior of the ratio of the squared error to the members' variance.
PRIOR_RATIO, PRIOR_LOG_STD = 1.5, 1.0
MIN_FRACTION = 0.25


def fit_variance_scales(
    means: Tensor, in_sample: Tensor, variances: Tensor, values: Tensor, fold_ids: Tensor, weights: Tensor
) -> Tensor:
    """Return the factors of the epistemic variance within a fold and over all members, and of the aleatoric variance.

    `means` and `variances` are (folds, members per fold, rows). Let f be a row's out-of-fold prediction and g that
    of the members that trained on it. The mean of (y - f)·(g - f) is Cov(g, y) plus the variance between folds.
    Cov(g, y) is σ² times the degrees of freedom per row (Efron 2004), which for a Bayesian linear smoother equals its
    mean squared error on the true means. So this sum estimates f's error, a little high, without knowing the noise σ².

    g is read from `in_sample`, which differs from `means` if an input is itself cross-fitted, such as a level's mean.

    Means of 100 groups, each fitted to 80 of its 100 rows, have the squared error σ² / 80 = 0.0125:

    >>> values = torch.randn(5, 20, 100, generator=torch.Generator().manual_seed(0))
    >>> fits = ((values.sum((0, 1)) - values.sum(1)) / 80).repeat(1, 100)
    >>> means = fits[:, None] + torch.tensor([[-0.05], [0.05]])
    >>> folds, ones = torch.arange(10_000) // 2000, torch.ones(10_000)
    >>> scales = fit_variance_scales(means, means, torch.ones_like(means), values.flatten(), folds, ones)
    >>> round(float(scales[0] * means.var(1).mean()), 3)
    0.016
    """
    shares, rows = weights / weights.sum(), torch.arange(len(values), device=values.device)
    by_fold = means.mean(1)
    held_out = by_fold[fold_ids, rows]
    residuals = values - held_out
    trained = in_sample.mean(1)
    products = residuals * ((trained.sum(0) - trained[fold_ids, rows]) / (len(means) - 1) - held_out)
    estimate = shares @ products
    # Each pair of rows enters twice, which doubles the variance.
    standard_error = math.sqrt(2) * (shares * (products - estimate)).norm()
    spread = shares @ means.var(1).mean(0)
    log_ratios = torch.linspace(-4, 8, 241, dtype=means.dtype, device=means.device)
    errors = spread * PRIOR_RATIO * (PRIOR_LOG_STD * log_ratios).exp()
    # The grid's own resolution is part of the likelihood's width.
    deviations = (errors - estimate) / math.hypot(standard_error, 0.05 * estimate, 1e-30)
    error = (-(log_ratios.square() + deviations.square()) / 2).softmax(0) @ errors
    # Averaging the folds removes the variance between them.
    pooled_error = (error - shares @ by_fold.var(0, correction=0)).clamp_min(MIN_FRACTION * error)
    total = shares @ residuals.square()
    noise = (total - error).clamp_min(MIN_FRACTION * total)
    forecasts = spread, shares @ means.flatten(0, 1).var(0), shares @ variances.mean(1)[fold_ids, rows]
    return (torch.stack([error, pooled_error, noise]) / torch.stack(forecasts)).nan_to_num(1.0, 1.0)
