"""How structured observations and labelled actions map to the vectors that policies use."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opecast.utilities.errors import InputError

MAX_DISCRETE_ACTIONS = 10_000
# The shape of one observation, or a dict of layouts in the order in which they are concatenated.
Layout = tuple[int, ...] | dict[str, "Layout"]


@dataclass(frozen=True, eq=False)
class Spaces:
    observation_size: int
    action_size: int
    discrete: bool
    observation_layout: Layout | None = None  # None for a plain vector
    action_labels: np.ndarray | None = None  # (action_size, columns); None for the indices 0, 1, ...


def flatten_observations(values: Any) -> tuple[np.ndarray, Layout]:
    """Return one row per step and the layout. Dict keys are sorted, as in `gymnasium.spaces.Dict`.

    >>> rows, layout = flatten_observations({"b": [[1, 2]], "a": [3]})
    >>> rows.tolist(), layout
    ([[3, 1, 2]], {'a': (), 'b': (2,)})
    """
    if not isinstance(values, Mapping):
        array = np.asarray(values)
        if array.ndim != 1 or not array.size or not isinstance(array[0], Mapping):
            return array.reshape(len(array), math.prod(array.shape[1:])), array.shape[1:]
        values = {key: [row[key] for row in array] for key in array[0]}
    parts = {key: flatten_observations(values[key]) for key in sorted(values)}
    if len({len(rows) for rows, _ in parts.values()}) != 1:
        raise InputError(
            f"its parts differ in length: { {key: len(rows) for key, (rows, _) in parts.items()} }"
        )
    return np.hstack([rows for rows, _ in parts.values()]), {
        key: layout for key, (_, layout) in parts.items()
    }


def get_layout(space: Any) -> Layout | None:
    """Return the layout of a Gymnasium space that consists of boxes, or None for a vector or any other space."""
    from gymnasium.spaces import Box, Dict

    if isinstance(space, Dict):
        parts = {
            key: part.shape if isinstance(part, Box) else get_layout(part) for key, part in space.items()
        }
        return None if None in parts.values() else parts  # type: ignore[return-value]
    return space.shape if isinstance(space, Box) and len(space.shape) > 1 else None


def count_columns(layout: Layout) -> int:
    return sum(map(count_columns, layout.values())) if isinstance(layout, dict) else math.prod(layout)


def restore_observations(rows: Any, layout: Layout) -> Any:
    """Invert `flatten_observations`, for an array or a tensor."""
    if not isinstance(layout, dict):
        return rows.reshape(len(rows), *layout)
    parts, start = {}, 0
    for key, part in layout.items():
        parts[key] = restore_observations(rows[:, start : (start := start + count_columns(part))], part)
    return parts


def list_joint_actions(column_labels: Sequence[Any]) -> np.ndarray:
    """Return every combination of the labels of a multi-discrete action's columns, the last varying fastest.

    >>> list_joint_actions([[0, 1], [5, 7]]).tolist()
    [[0, 5], [0, 7], [1, 5], [1, 7]]
    """
    if (count := math.prod(map(len, column_labels))) > MAX_DISCRETE_ACTIONS:
        raise InputError(
            f"it has {count:,} discrete actions; the limit is {MAX_DISCRETE_ACTIONS:,}. "
            "Continuous actions must be floats"
        )
    indices = np.indices([len(labels) for labels in column_labels]).reshape(len(column_labels), -1)
    return np.stack(
        [np.asarray(labels)[index] for labels, index in zip(column_labels, indices, strict=True)], 1
    )


def find_action_indices(actions: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the index of each row of `actions` in `labels`, which `list_joint_actions` made from sorted labels."""
    indices = np.zeros(len(actions), np.int64)
    for values, levels in zip(actions.T, map(np.unique, labels.T), strict=True):
        indices = indices * len(levels) + np.searchsorted(levels, values).clip(max=len(levels) - 1)
    if len(invalid := np.flatnonzero((labels[indices] != actions).any(1))):
        first, last = (labels[index].squeeze().tolist() for index in (0, -1))
        raise InputError(
            f"row {invalid[0]}: {actions[invalid[0]].squeeze().tolist()!r} is not one of the "
            f"{len(labels):,} discrete actions {first!r} to {last!r}"
        )
    return indices
