"""The batches that the episode DataModule and the transition ensemble share."""

from typing import NamedTuple

from torch import Tensor


class Transitions(NamedTuple):
    """Rows of `EpisodeInputs`, with leading axes (members, batch)."""

    states: Tensor
    codes: Tensor
    responses: Tensor

    def select(self, members: slice) -> "Transitions":
        return Transitions._make(field[members] for field in self)


class TransitionBatch(NamedTuple):
    """`held_out` is the same in every step: the rows that select each member's best weights."""

    train: Transitions
    held_out: Transitions


class TransitionQueries(NamedTuple):
    """Rows with a leading axis of 1, and the members that never trained on them."""

    rows: Transitions
    members: slice
