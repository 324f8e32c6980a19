"""The batches and step outputs that the bandit DataModules, ensembles and callback share."""

from typing import NamedTuple

from torch import Tensor


class LoggedRows(NamedTuple):
    """Logged rows, with leading axes (members, batch) in training and (1, batch) otherwise.

    `actions` are label codes or standardised values; `rewards` are on the model's scale.
    `candidates` is (..., actions, features) where each row has candidates of its own.
    The weights are those of the rows in the losses of the reward and of the action, or None if they are equal.
    """

    contexts: Tensor
    action_inputs: Tensor
    actions: Tensor
    rewards: Tensor
    candidates: Tensor | None = None
    reward_weights: Tensor | None = None
    action_weights: Tensor | None = None

    def select(self, members: slice) -> "LoggedRows":
        return LoggedRows._make(None if field is None else field[members] for field in self)


class TrainingBatch(NamedTuple):
    """`held_out` is the same in every step: the rows that select each member's best weights."""

    train: LoggedRows
    held_out: LoggedRows | None


class Queries(NamedTuple):
    """Rows to predict. Slot 0 is the logged action, where there is one; the targets' actions follow.

    Attributes:
        rows: (batch,) indices in the table, or None if the loader does not know them.
        members: Those that never trained on these rows.
        contexts: (batch, features).
        action_inputs: (batch, slots, features).
    """

    rows: Tensor | None
    members: slice
    contexts: Tensor
    action_inputs: Tensor
    logged: LoggedRows | None


class Moments(NamedTuple):
    """Each member's predictive mean and variance, (members, batch, slots), in the user's units.

    `observed` is the (batch,) outcome of slot 0, where it is known, and NaN in a row where it is missing.
    """

    rows: Tensor | None
    means: Tensor
    variances: Tensor
    observed: Tensor | None = None
