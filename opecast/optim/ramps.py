"""The factors from which product terms are built: steps, hinges and linear functions of one input."""

from typing import NamedTuple

import numpy as np
import scipy.sparse

# A knot has this many rows on each side, so it neither fits nor reveals a few rows.
MIN_SIDE_ROWS = 10
ROWS_PER_BIN, MIN_BINS, MAX_BINS, MAX_TOTAL_BINS = 60, 8, 128, 8000
STEP, LINEAR, HINGE = range(3)
# Below every standardised input, so a ramp that starts here is always 1.
CONSTANT_ORIGIN = -1e4


class Ramps(NamedTuple):
    """Ramp i is clip((x[columns[i]] - origins[i]) · slopes[i], 0, 1). The fields share any shape."""

    columns: np.ndarray
    origins: np.ndarray
    slopes: np.ndarray


class RampDictionary:
    """Every candidate ramp on `inputs` (rows, columns). Ramp 0 is the constant 1.

    Attributes:
        kinds: `STEP`, `LINEAR` or `HINGE` for each ramp.
        group_starts: The first ramp of each (column, kind) group.
        bins: (rows, bins) indicators of each column's quantile bins, without its most frequent one.
        bin_values: (ramps, bins) values of each ramp at the bins' means, minus the value at that bin.
    """

    def __init__(self, inputs: np.ndarray) -> None:
        row_count, column_count = inputs.shape
        bin_limit = min(row_count // ROWS_PER_BIN, MAX_BINS, MAX_TOTAL_BINS // max(column_count, 1))
        codes = np.zeros(inputs.shape, np.int32)
        parts = [np.array([[0], [CONSTANT_ORIGIN], [1], [STEP]])]
        blocks, bin_count = [np.zeros((1, 1))], 1
        for column, values in enumerate(inputs.T.astype(float)):
            knots, origins, slopes, kinds = _list_ramps(values, max(bin_limit, MIN_BINS))
            if not len(knots):
                continue
            bins = np.searchsorted(knots, values)
            counts = np.bincount(bins)
            block = ((np.bincount(bins, values) / counts - origins[:, None]) * slopes[:, None]).clip(0, 1)
            # Shifting a ramp leaves its centred score unchanged, so the most frequent bin needs no entries.
            blocks.append(block - block[:, counts.argmax(), None])
            codes[:, column] = np.where(bins == counts.argmax(), 0, bin_count + bins)
            bin_count += len(counts)
            parts.append(np.stack([np.full(len(kinds), column), origins, slopes, kinds]))
        columns, origins, slopes, kinds = np.hstack(parts)
        self.ramps = Ramps(columns.astype(int), origins.astype(np.float32), slopes.astype(np.float32))
        self.kinds = kinds.astype(int)
        is_start = np.diff(3 * columns + kinds, prepend=-1) != 0
        is_start[1:2] = True
        self.group_starts = np.flatnonzero(is_start)
        pointers = np.append(0, np.count_nonzero(codes, axis=1).cumsum())
        self.bins = scipy.sparse.csr_array(
            (np.ones(pointers[-1], np.float32), codes[codes > 0], pointers), (row_count, bin_count)
        )
        self.bin_values = scipy.sparse.block_diag(blocks, "csr", np.float32)
        self.bin_values.eliminate_zeros()
        self.squared_bin_values = self.bin_values.power(2)

    def get_main_effect(self, column: int) -> list[int]:
        """Return the ramp that is linear in `column`, or nothing if the column hardly varies."""
        (indices,) = np.nonzero(self.ramps.columns[1:] == column)
        return (1 + indices[:1]).tolist()

    def evaluate_terms(self, terms: np.ndarray, transposed_inputs: np.ndarray) -> np.ndarray:
        """Return the (terms, rows) products of the (terms, factors) ramps, from (columns, rows) inputs."""
        unique, inverse = np.unique(terms, return_inverse=True)
        columns, origins, slopes = (field[unique] for field in self.ramps)
        values = transposed_inputs[columns]
        values -= origins[:, None]
        values *= slopes[:, None]
        values.clip(0, 1, out=values)
        first, *others = inverse.reshape(terms.shape).T
        products = values[first]
        for factors in others:
            products *= values[factors]
        return products


def _list_ramps(values: np.ndarray, bin_limit: int) -> tuple[np.ndarray, ...]:
    """Return one column's knots, then the origins, slopes and kinds of its rising and falling ramps."""
    ordered, count = np.sort(values), len(values)
    ranks = np.flatnonzero(np.diff(ordered))
    if len(ranks) >= bin_limit:
        tails = np.array([MIN_SIDE_ROWS, 2 * MIN_SIDE_ROWS])
        ranks = np.r_[tails - 1, np.arange(1, bin_limit) * count // bin_limit, count - 1 - tails]
    ends = np.unique(np.searchsorted(ordered, ordered[ranks.clip(0, count - 1)], "right"))
    ends = ends[(ends >= MIN_SIDE_ROWS) & (ends <= count - MIN_SIDE_ROWS)]
    below, above = ordered[ends - 1], ordered[ends]
    # Each group is (kind, the inputs at which its ramps are 0, those at which they are 1).
    groups = [(STEP, np.r_[below, above], np.r_[above, below])]
    if len(ends) > 1:
        low, high = np.floor(2 * ordered[0]) / 2, np.ceil(2 * ordered[-1]) / 2
        corners = above[:: 1 + (len(ends) > MIN_BINS)]
        corners = corners[corners < ordered[-1]]
        groups.insert(0, (LINEAR, np.array([low, high]), np.array([high, low])))
        groups.append((HINGE, np.tile(corners, 2), np.repeat([high, low], len(corners))))
    origins, tops = (np.concatenate([group[index] for group in groups]) for index in (1, 2))
    kinds = np.concatenate([np.full(len(zeros), kind) for kind, zeros, _ in groups])
    return below, origins, 1 / (tops - origins), kinds
