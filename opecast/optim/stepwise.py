"""Stepwise selection of regressors, from their Gram matrix alone."""

import numpy as np
from scipy.linalg.blas import dger

MAX_SWEEPS = 60
# A regressor whose remaining variance is below this fraction is collinear with the selected ones.
MIN_TOLERANCE = 1e-4


def select_stepwise(
    gram: np.ndarray, penalties: np.ndarray, initial_count: int, max_count: int, row_count: int | None
) -> np.ndarray:
    """Add and remove regressors while that lowers RSS / σ² plus their `penalties`, and return their mask.

    `gram` is of the regressors followed by the responses. The search starts from the first `initial_count`
    regressors, and one with a negative penalty is never removed. Each move is one sweep (Goodnight 1979).
    σ² is estimated from `row_count` rows, or is 1 without it.

    >>> x = np.random.default_rng(0).normal(size=(100, 4))
    >>> table = np.column_stack([x[:, :3], x[:, 1] + 0.1 * x[:, 3]])
    >>> select_stepwise(table.T @ table, np.full(3, 10.0), 1, 3, 100).tolist()
    [False, True, False]
    """
    gram, count = np.array(gram, float, order="F"), len(penalties)
    is_selected = np.zeros(count, bool)
    diagonal = gram.diagonal()
    thresholds = MIN_TOLERANCE * diagonal[:count]

    def sweep(index: int) -> None:
        pivot, column = gram[index, index], gram[:, index].copy()
        dger(-1 / pivot, column, column, a=gram, overwrite_a=True)
        gram[index] = gram[:, index] = column / abs(pivot)
        gram[index, index] = -1 / pivot
        is_selected[index] ^= True

    for index in range(initial_count):
        sweep(index)
    for _ in range(MAX_SWEEPS):
        selected_count = int(is_selected.sum())
        variance = 1.0
        if row_count is not None:
            variance = max(float(diagonal[count:].mean()), 1e-12) / max(row_count - selected_count, 1)
        explained = np.square(gram[:count, count:]).sum(1) / np.abs(diagonal[:count]).clip(1e-300)
        gains = explained / variance - penalties
        is_eligible = (diagonal[:count] > thresholds) & (selected_count < max_count)
        gains = np.where(is_selected, -gains, gains * is_eligible)
        if gains.max() <= 1e-6:
            break
        sweep(int(gains.argmax()))
    return is_selected
