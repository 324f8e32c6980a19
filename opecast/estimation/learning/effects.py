"""The effect of each action in each context: a constant effect, plus a stack of three candidate deviations."""

from typing import NamedTuple

import numpy as np

from opecast.estimation.learning.residuals import Residuals, fit_constant_effects, fit_linear_effects
from opecast.estimation.learning.sparse_effects import fit_sparse_effects
from opecast.estimation.learning.stacking import fit_stack_weights
from opecast.estimation.learning.terms import TermModel, build_dictionary, sum_models

CANDIDATES = ("ensemble", "sparse", "linear")
# Limits the rows times the terms of one fit.
MAX_FIT_CELLS = 16_000_000
MAX_DICTIONARY_ROWS = 20_000


class EffectModel(NamedTuple):
    """The scores are the reward ensemble's means times the first of `weights`, plus the `terms`."""

    terms: TermModel
    weights: np.ndarray

    def predict_scores(self, contexts: np.ndarray, ensemble_means: np.ndarray) -> np.ndarray:
        centred = ensemble_means - ensemble_means.mean(1, keepdims=True)
        return self.weights[0] * centred + self.terms.predict_scores(contexts)


def fit_effects(
    residuals: Residuals, contexts: np.ndarray, ensemble_means: np.ndarray, fold_ids: np.ndarray, seed: int
) -> tuple[EffectModel, list[EffectModel]]:
    """Return the model for new rows, and for each fold a model that has not seen its rewards.

    The first averages the folds' candidates, as the ensemble averages its members. `ensemble_means` are out of fold.
    """
    order = np.random.default_rng(seed).permutation(len(contexts))
    dictionary = build_dictionary(contexts[order[:MAX_DICTIONARY_ROWS]].T)
    max_rows = max(MAX_FIT_CELLS // (len(dictionary.terms) + 100), 2000)
    fits, predictions = [], np.empty((len(contexts), len(CANDIDATES)))
    remainders = np.empty(len(contexts))
    for fold in range(fold_ids.max() + 1):
        others, rows = order[fold_ids[order] != fold], np.flatnonzero(fold_ids == fold)
        constant = fit_constant_effects(residuals.select_rows(others))
        # Each fold of a large log draws other rows, so that their average has seen more.
        others = np.roll(others, -fold * max_rows)[:max_rows]
        training = residuals.select_rows(others).subtract_scores(constant.coefficients)
        inputs = np.ascontiguousarray(contexts[others].T)
        sparse = fit_sparse_effects(training, dictionary, inputs)
        linear = fit_linear_effects(training, dictionary.terms[dictionary.is_main], inputs)
        fits.append((constant, sparse, linear))
        held_out = residuals.select_rows(rows).subtract_scores(constant.coefficients)
        deviations = [ensemble_means[rows] - constant.coefficients]
        deviations += [model.predict_scores(contexts[rows]) for model in (sparse, linear)]
        predictions[rows] = np.column_stack([held_out.explain_rewards(scores) for scores in deviations])
        remainders[rows] = held_out.rewards
    weights, fold_weights = fit_stack_weights(remainders, predictions, fold_ids)

    def combine_fits(selected: list, weights: np.ndarray) -> EffectModel:
        shares = np.tile([1 - weights[0], *weights[1:]], len(selected)) / len(selected)
        return EffectModel(sum_models([model for fit in selected for model in fit], shares.tolist()), weights)

    return combine_fits(fits, weights), [
        combine_fits([fit], each) for fit, each in zip(fits, fold_weights, strict=True)
    ]
