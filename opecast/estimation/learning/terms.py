"""Functions of the encoded context that are sums of terms. A term is a product of up to three factors."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

MAX_FACTORS = 3
MAX_THRESHOLDS_PER_COLUMN, MAX_THRESHOLDS = 15, 400
CHUNK_CELL_COUNT = 2**21
# A factor is (column, threshold, offset). With x the column, its value is x - offset if the threshold is infinite,
# and (x > threshold) - offset otherwise. The column -1 marks an absent factor.
COLUMN, THRESHOLD, OFFSET = range(3)
ABSENT_FACTOR = (-1, np.inf, 0)


def build_terms(factors: Sequence[Sequence[Sequence[float]]]) -> np.ndarray:
    """Return a (terms, MAX_FACTORS, 3) array from each term's list of factors."""
    padded = [[*each, *[ABSENT_FACTOR] * (MAX_FACTORS - len(each))] for each in factors]
    return np.array(padded, np.float32).reshape(-1, MAX_FACTORS, 3)


def evaluate_terms(terms: np.ndarray, inputs: np.ndarray) -> np.ndarray:
    """Return the (terms, rows) values for (columns, rows) `inputs`.

    >>> inputs = np.array([[1.0, 2.0, 3.0], [0.0, 1.0, 1.0]], np.float32)
    >>> evaluate_terms(build_terms([[], [(0, np.inf, 1), (1, 0.5, 0)]]), inputs).tolist()
    [[1.0, 1.0, 1.0], [0.0, 1.0, 2.0]]
    """
    values = np.ones((len(terms), inputs.shape[1]), np.float32)
    for row, term in zip(values, terms.tolist(), strict=True):
        for column, threshold, offset in term:
            if column >= 0:
                cells = inputs[int(column)]
                row *= (cells if threshold == np.inf else cells > threshold) - np.float32(offset)
    return values


class Dictionary(NamedTuple):
    """Terms with one centred factor, their prior probabilities, and a mask of each column's first term."""

    terms: np.ndarray
    priors: np.ndarray
    is_main: np.ndarray


def build_dictionary(inputs: np.ndarray) -> Dictionary:
    """Give each column a linear term and steps at its quantiles. A column with two values has one step only."""
    count = min(MAX_THRESHOLDS // max(len(inputs), 1) * 2 + 1, MAX_THRESHOLDS_PER_COLUMN)
    factors, priors, is_main = [], [], []
    for column, cells in enumerate(inputs):
        levels, counts = np.unique(cells, return_counts=True)
        if len(levels) < 2:
            continue
        below = np.searchsorted(counts.cumsum(), np.arange(1, count + 1) / (count + 1) * len(cells))
        below = np.unique(below.clip(max=len(levels) - 2))
        # Rounding keeps a row's own value out of the saved policy.
        thresholds = np.unique(((levels[below] + levels[below + 1]) / 2).round(3))
        steps = [(column, threshold, round((cells > threshold).mean(), 3)) for threshold in thresholds]
        linear = [(column, np.inf, round(cells.mean(), 3))] * (len(levels) > 2)
        factors += linear + steps
        priors += [1.0] * len(linear) + [1 / len(steps)] * len(steps)
        is_main += [True] + [False] * (len(linear) + len(steps) - 1)
    terms = build_terms([[factor] for factor in factors])
    return Dictionary(terms, np.array(priors) / (sum(priors) or 1), np.array(is_main, bool))


class TermModel(NamedTuple):
    """Each action's score is the sum of the `terms` times their (terms, actions) `coefficients`."""

    terms: np.ndarray
    coefficients: np.ndarray

    def predict_scores(self, contexts: np.ndarray) -> np.ndarray:
        """Return (rows, actions) scores for (rows, columns) `contexts`."""
        step = max(CHUNK_CELL_COUNT // max(len(self.terms), 1), 2048)
        chunks = (
            np.ascontiguousarray(contexts[start : start + step].T) for start in range(0, len(contexts), step)
        )
        coefficients = self.coefficients.astype(np.float32)
        return np.concatenate([evaluate_terms(self.terms, chunk).T @ coefficients for chunk in chunks])


def sum_models(models: Sequence[TermModel], weights: Sequence[float]) -> TermModel:
    """Return the weighted sum of `models`, in which each distinct term occurs once."""
    terms, indices = np.unique(np.concatenate([model.terms for model in models]), axis=0, return_inverse=True)
    coefficients = np.zeros((len(terms), models[0].coefficients.shape[1]))
    weighted = [weight * model.coefficients for model, weight in zip(models, weights, strict=True)]
    np.add.at(coefficients, indices.ravel(), np.concatenate(weighted))
    return TermModel(terms, coefficients)
