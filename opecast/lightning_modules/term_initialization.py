"""Sets the product terms of a `TermNetwork` from the training rows, before gradient descent starts."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from opecast.data.bandit.folds import FOLD_COUNT
from opecast.nn.product_terms import FACTOR_COUNT, MAX_TERM_COUNT
from opecast.nn.term_network import TermNetwork
from opecast.optim.glm import Outcomes
from opecast.optim.ramps import CONSTANT_ORIGIN
from opecast.optim.term_fitting import fit_member_terms

# Scales the perceptrons' inputs that no term uses, so that many irrelevant columns add less noise.
UNUSED_INPUT_GATE = 0.3
MIN_STD = 0.01


class TrainingData(NamedTuple):
    """A network's inputs, the outcomes that it predicts, and the rows' weights if they differ."""

    inputs: Tensor
    values: Tensor
    weights: Tensor | None


@torch.no_grad()
def initialize_terms(net: TermNetwork, data: TrainingData, fold_ids: np.ndarray, seed: int) -> None:
    """`data` has no members axis. Each member's terms are fitted without the rows of its fold."""
    inputs, values = (tensor.float().cpu().numpy() for tensor in data[:2])
    weights = np.ones_like(values) if data.weights is None else data.weights.cpu().numpy()
    member_count, _, output_size = net.terms.coefficients.shape
    indicators = values[None] if output_size == 1 else values == np.arange(output_size)[:, None]
    outcomes = Outcomes(indicators.astype(np.float32), weights, is_categorical=len(net.parts) == 1)
    shape, terms = (MAX_TERM_COUNT, FACTOR_COUNT), net.terms
    fits = fit_member_terms(
        inputs, outcomes, fold_ids, member_count // FOLD_COUNT, net.action_size, shape, seed
    )
    for member, fit in enumerate(fits):
        columns, origins, slopes = fit.ramps
        gates = np.full(inputs.shape[1], UNUSED_INPUT_GATE)
        gates[columns[origins > CONSTANT_ORIGIN]] = gates[len(gates) - net.action_size :] = 1
        for buffer, array in (
            (terms.columns, columns),
            (terms.origins, origins),
            (terms.slopes, slopes),
            (terms.coefficients, fit.coefficients.T),
            (terms.perturbations, fit.perturbations.T),
            (net.gates, gates[None]),
            (net.predictor_means, fit.predictor_mean[None]),
            (net.predictor_stds, fit.predictor_std.clip(MIN_STD)[None]),
        ):
            buffer[member].zero_()[: len(array)] = torch.from_numpy(array)
        net.residual_stds[member] = max(fit.residual_std, MIN_STD)
    terms.count_terms()
