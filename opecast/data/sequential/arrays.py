"""Validating the arrays of a log, one at a time."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from opecast.policies.spaces import MAX_DISCRETE_ACTIONS, find_action_indices, list_joint_actions
from opecast.utilities.errors import InputError

MAX_UNPACKED_BYTES = 8 * 2**30
# Up to this many rows are outliers if they lie so many times the range of all other rows outside that range.
MAX_OUTLIER_COUNT, OUTLIER_RATIO, CLIPPED_OUTLIER_RATIO = 5, 100, 1000
# Integer actions are indices unless they use fewer than one in so many of the indices up to their maximum.
_SPARSE_INDEX_RATIO = 10


class Actions(NamedTuple):
    values: np.ndarray  # float32; one-hot if discrete
    discrete: bool
    labels: np.ndarray | None = None


def read_numbers(
    arrays: Mapping[str, Any], key: str, step_count: int, width: int | None = None, finite: bool = True
) -> np.ndarray:
    """Return `arrays[key]` as float32 of shape (step_count, width)."""
    try:
        with np.errstate(over="ignore", invalid="ignore"):
            values = np.asarray(arrays[key]).astype(np.float32, copy=False)
    except (TypeError, ValueError) as error:
        raise InputError(f"{key!r} is not an array of numbers with a row per step ({error})") from error
    if values.shape[:1] != (step_count,):
        raise InputError(f"{key!r} has the shape {values.shape}, but 'observations' has {step_count:,} rows")
    if not values.size or (width is not None and values.size != step_count * width):
        raise InputError(f"{key!r} has the shape {values.shape}; expected ({step_count}, {width or 'size'})")
    values = np.require(values.reshape(step_count, -1), requirements=["C", "W"])
    if finite:
        _reject_rows(key, values, ~np.isfinite(values), "is not a finite number")
    return values


def read_flags(arrays: Mapping[str, Any], key: str, step_count: int) -> np.ndarray:
    """Return `arrays[key]` as booleans, which are all False if the array is absent."""
    if key not in arrays:
        return np.zeros(step_count, bool)
    values = read_numbers(arrays, key, step_count, 1)
    _reject_rows(key, values, (values != 0) & (values != 1), "is neither 0 nor 1")
    return values[:, 0] == 1


def _reject_rows(key: str, values: np.ndarray, invalid: np.ndarray, cause: str) -> None:
    if invalid.any():
        rows = np.flatnonzero(invalid.any(1))
        others = f" (and {len(rows) - 1:,} more rows)" if len(rows) > 1 else ""
        raise InputError(f"{key!r}, row {rows[0]}{others}: {values[rows[0]][invalid[rows[0]]][0]:g} {cause}")


def read_actions(arrays: Mapping[str, Any], step_count: int) -> Actions:
    """Integer actions are discrete, and so are any that come with an action count."""
    values, counts = read_numbers(arrays, "actions", step_count), arrays.get("metadata/action_count")
    ids: np.ndarray = np.asarray(arrays["actions"]).reshape(values.shape)
    if counts is None and ids.dtype.kind not in "iub" and not np.any(arrays.get("discrete_action")):
        return Actions(values, discrete=False)
    is_one_hot = ids.shape[1] > 1 and np.isin(ids, (0, 1)).all() and (ids.sum(1) == 1).all()
    if is_one_hot and (counts is None or np.size(counts) == 1):
        return Actions(values, discrete=True)
    _reject_rows("actions", values, values != values.round(), "is not a whole number")
    ids = ids.astype(np.int64)
    if counts is None:
        labels = list_joint_actions([_infer_labels(column) for column in ids.T])
    else:
        labels = list_joint_actions([range(int(count)) for count in np.broadcast_to(counts, ids.shape[1])])
    if 4 * len(labels) * step_count > MAX_UNPACKED_BYTES:
        raise InputError(
            f"it has {len(labels):,} discrete actions over {step_count:,} steps; "
            f"the limit is {MAX_UNPACKED_BYTES // 4:,} actions times steps"
        )
    try:
        indices = find_action_indices(ids, labels)
    except InputError as error:
        raise InputError(f"'actions', {error}") from error
    one_hot = np.zeros((step_count, len(labels)), np.float32)
    one_hot[np.arange(step_count), indices] = 1
    are_indices = np.array_equal(labels, np.arange(len(labels))[:, None])
    return Actions(one_hot, discrete=True, labels=None if are_indices else labels)


def _infer_labels(ids: np.ndarray) -> np.ndarray:
    labels = np.unique(ids)
    if labels[0] >= 0 and labels[-1] < min(_SPARSE_INDEX_RATIO * max(len(labels), 2), MAX_DISCRETE_ACTIONS):
        return np.arange(max(labels[-1] + 1, 2))
    return labels


def clip_outliers(
    key: str, values: np.ndarray, min_range: float, terminals: np.ndarray | None = None
) -> tuple[np.ndarray, list[int], list[str]]:
    """Return `values` with isolated extreme entries clipped, the clipped rows, and a note on each outlier.

    The range of the other rows counts as at least `min_range`, or as their magnitude if they are constant.
    Since a rare prize or penalty is often real, the threshold for clipping is 1,000 times higher in
    `terminals` rows and where the other rows are constant.
    """
    clipped_rows: list[int] = []
    notes: list[str] = []
    max_count = min(MAX_OUTLIER_COUNT, len(values) // 20)
    if not max_count or max(values.max(), -values.min()) <= OUTLIER_RATIO * min_range:
        return values, clipped_rows, notes
    result = values
    for index, column in enumerate(values.T):
        partitioned = np.partition(column, [max_count, -max_count - 1])
        low, high = float(partitioned[max_count]), float(partitioned[-max_count - 1])
        scale = max(high - low, min_range) if high > low else max(abs(high), 1.0)
        ratios = np.maximum(column.astype(np.float64) - high, low - column.astype(np.float64)) / scale
        is_outlier = ratios > OUTLIER_RATIO
        if not is_outlier.any() or is_outlier.sum() > max_count:
            continue
        bounds = column[~is_outlier].min(), column[~is_outlier].max()
        for row in np.flatnonzero(is_outlier).tolist():
            is_plausible = high == low or (terminals is not None and terminals[row])
            clip = ratios[row] > CLIPPED_OUTLIER_RATIO * (1000 if is_plausible else 1)
            if clip:
                result = values.copy() if result is values else result
                result[row, index] = column[row].clip(*bounds)
                clipped_rows.append(row)
            if clip or key == "rewards":
                notes.append(
                    f"{key!r}, row {row}: {column[row]:g} is extreme beside the other rows, which range from "
                    f"{bounds[0]:.4g} to {bounds[1]:.4g}. "
                    + ("It was clipped to that range." if clip else "It was kept, and may decide the result.")
                )
    return result, clipped_rows, notes[:MAX_OUTLIER_COUNT]
