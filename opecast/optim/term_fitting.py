"""Product terms for every member of a cross-fitted ensemble."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from opecast.optim.glm import Outcomes, WeightedDesign
from opecast.optim.ramps import RampDictionary, Ramps
from opecast.optim.term_search import TermSearch

# The searches of one fold share this many rows, so a large log gets fewer searches.
MAX_SEARCH_ROWS, MAX_SEARCH_CELLS, MIN_SEARCH_ROWS = 24_000, 2_000_000, 2000
MAX_SEARCHES_PER_FOLD = 4
# Searches that see different rows disagree where the evidence for a term is weak.
SUBSAMPLE_FRACTION = 0.85
NEWTON_STEP_COUNT = 3


class FittedTerms(NamedTuple):
    """One member's terms.

    Attributes:
        ramps: (terms, factors) ramps.
        coefficients: (outputs, terms).
        perturbations: A draw of the coefficients' sampling error. A fold's draws sum to 0.
        predictor_mean, predictor_std: (outputs,) moments of the terms' sum.
        residual_std: The root mean squared residual, or 1 for categorical outcomes.
    """

    ramps: Ramps
    coefficients: np.ndarray
    perturbations: np.ndarray
    predictor_mean: np.ndarray
    predictor_std: np.ndarray
    residual_std: float


def fit_member_terms(
    inputs: np.ndarray,
    outcomes: Outcomes,
    fold_ids: np.ndarray,
    members_per_fold: int,
    action_size: int,
    shape: tuple[int, int],
    seed: int,
) -> Iterator[FittedTerms]:
    """Yield each member's terms, fold by fold, fitted without that fold. The rows are in random order.

    `shape` is the maximum number of terms and of factors in a term.
    """
    generator = np.random.default_rng(seed)
    row_limit = int(np.clip(MAX_SEARCH_CELLS // inputs.shape[1], MIN_SEARCH_ROWS, MAX_SEARCH_ROWS))
    dictionary = RampDictionary(inputs[:row_limit])
    search_count = int(np.clip(row_limit // len(inputs), 1, min(members_per_fold, MAX_SEARCHES_PER_FOLD)))
    transposed = inputs.T.copy()
    for fold in range(fold_ids.max() + 1):
        rows = np.flatnonzero((fold_ids != fold) & (outcomes.weights > 0))
        multipliers = generator.standard_normal((members_per_fold, 1, len(rows)), np.float32)
        multipliers -= multipliers.mean(0)
        searched, fold_inputs = rows[rows < row_limit], transposed[:, rows]
        fitted: dict[int, FittedTerms] = {}
        for index in range(search_count):
            size = round(len(searched) * (SUBSAMPLE_FRACTION if search_count > 1 else 1))
            sample = generator.choice(searched, size, replace=False)
            search = TermSearch(dictionary, inputs, sample, action_size, shape, generator)
            terms, coefficients = search.select_terms(outcomes.select_rows(sample))
            ramps = Ramps(*(field[terms] for field in dictionary.ramps))
            features = dictionary.evaluate_terms(terms, fold_inputs)
            members = range(index, members_per_fold, search_count)
            refitted = _refit_terms(
                ramps, features, coefficients, outcomes.select_rows(rows), multipliers[members]
            )
            fitted |= dict(zip(members, refitted, strict=True))
        yield from (fitted[member] for member in range(members_per_fold))


def _refit_terms(
    ramps: Ramps, features: np.ndarray, coefficients: np.ndarray, outcomes: Outcomes, multipliers: np.ndarray
) -> Iterator[FittedTerms]:
    """Refit on all of `outcomes`, and draw one wild-bootstrap error (Wu 1986) for each row of `multipliers`."""
    predictor = coefficients @ features
    for _ in range(NEWTON_STEP_COUNT if outcomes.is_categorical else 1):
        residuals, weights = outcomes.linearize(predictor)
        design = WeightedDesign(features, weights)
        coefficients = design.solve(predictor + residuals)
        predictor = coefficients @ features
    residuals = outcomes.linearize(predictor)[0]
    std = 1.0 if outcomes.is_categorical else float(np.sqrt(np.mean(residuals**2 @ design.shares)))
    for draws in multipliers:
        errors = design.solve(draws * residuals)
        yield FittedTerms(ramps, coefficients, errors, predictor.mean(1), predictor.std(1), std)
