"""DataCOPE's decomposition of uncertainty, and its forecast of the error."""

from typing import NamedTuple

import torch
from torch import Tensor


class Decomposition(NamedTuple):
    mean: Tensor
    epistemic: Tensor
    aleatoric: Tensor


def decompose_variance(means: Tensor, variances: Tensor) -> Decomposition:
    """DataCOPE's Eq. 8, over the leading members axis: epistemic = Var(means), aleatoric = Mean(variances).

    The first is the unbiased sample variance, so that it does not depend on the number of members.

    >>> [part.item() for part in decompose_variance(torch.tensor([1.0, 3.0]), torch.tensor([0.5, 1.5]))]
    [2.0, 2.0, 1.0]
    """
    mean = means.mean(0)
    return Decomposition(mean, (means - mean).square().sum(0) / max(len(means) - 1, 1), variances.mean(0))


def fit_hardness(
    epistemic: Tensor, aleatoric: Tensor, residuals: Tensor, bootstrap_count: int = 20
) -> Tensor:
    """The coefficients of h = c0 + c1·epistemic + c2·aleatoric (Eq. 9), averaged over bootstrap fits (E.1).

    >>> epistemic, aleatoric = torch.arange(50.0), torch.arange(50.0) % 7
    >>> fit_hardness(epistemic, aleatoric, 1 + 2 * epistemic + 3 * aleatoric).round().tolist()
    [1.0, 2.0, 3.0]
    """
    design = torch.stack([torch.ones_like(epistemic), epistemic, aleatoric], dim=1).double()
    scales = design.square().mean(0).sqrt().clamp_min(1e-300)
    design = design / scales
    generator = torch.Generator(design.device).manual_seed(0)
    counts = torch.poisson(design.new_ones(bootstrap_count, len(design)), generator)
    grams = (counts @ (design[:, :, None] * design[:, None, :]).flatten(1)).view(bootstrap_count, 3, 3)
    moments = counts @ (design * residuals.double()[:, None])
    return (torch.linalg.pinv(grams, rtol=1e-10, hermitian=True) @ moments[..., None]).mean(0)[:, 0] / scales


def predict_hardness(coefficients: Tensor, epistemic: Tensor, aleatoric: Tensor) -> Tensor:
    """Each row's forecast squared error, max(h, 0).

    >>> predict_hardness(torch.tensor([1.0, 2, 3]), torch.tensor(1.0), torch.tensor(2.0)).item()
    9.0
    """
    return (coefficients[0] + coefficients[1] * epistemic + coefficients[2] * aleatoric).clamp_min(0)
