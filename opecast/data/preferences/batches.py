"""The batches that the preference DataModule and ensemble share."""

from typing import NamedTuple

from torch import Tensor


class Pairs(NamedTuple):
    """Each member's rows of one table. Wide embeddings are copied out only for the members being run.

    Attributes:
        rows: (members, batch) indices into the other two.
        features: (pairs, 2, size). The scaled features, followed by the styles.
        first_wins: (pairs,).
    """

    rows: Tensor
    features: Tensor
    first_wins: Tensor

    def select(self, members: slice) -> "Pairs":
        return self._replace(rows=self.rows[members])


class PairBatch(NamedTuple):
    train: Pairs
    held_out: Pairs


class PairQueries(NamedTuple):
    """Pairs to predict, with (1, batch) rows, and the members that never saw their prompts."""

    pairs: Pairs
    members: slice
    labelled: bool
