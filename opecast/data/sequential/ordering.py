"""Restoring the order of shuffled or interleaved transitions from their next observations."""

import numpy as np

_CHUNK_VALUE_COUNT = 2**22


def hash_rows(values: np.ndarray) -> np.ndarray:
    """Return a 64-bit hash of each float32 row."""
    multipliers = np.random.default_rng(0).integers(2**63, size=values.shape[1], dtype=np.uint64) * 2 + 1
    chunks = np.array_split(values, 1 + values.size // _CHUNK_VALUE_COUNT)
    # Adding 0 turns -0.0 into 0.0.
    return np.concatenate(
        [(chunk + np.float32(0)).view(np.uint32).astype(np.uint64) @ multipliers for chunk in chunks]
    )


def chain_transitions(
    observations: np.ndarray, next_observations: np.ndarray, flagged: np.ndarray, breaks: np.ndarray
) -> np.ndarray | None:
    """Return a permutation in which each row is followed by the row that observes its next observation.

    `flagged` marks the ends of episodes, and `breaks` the other rows that the next row does not continue.
    Only a state that occurs once is matched. The result is None unless that repairs most of the breaks.
    """
    keys, next_keys = hash_rows(observations), hash_rows(next_observations)
    unique_keys, key_rows, key_counts = np.unique(keys, return_index=True, return_counts=True)
    matches = np.searchsorted(unique_keys, next_keys).clip(max=len(unique_keys) - 1)
    is_linked = (unique_keys[matches] == next_keys) & ~flagged
    is_linked &= (key_counts[matches] == 1) & (np.bincount(matches, is_linked)[matches] == 1)
    if is_linked[breaks].mean() <= 0.5:
        return None
    rows = np.arange(len(keys))
    is_adjacent = np.append(next_keys[:-1] == keys[1:], False) & ~flagged
    successors = np.where(is_linked, key_rows[matches], np.where(is_adjacent, rows + 1, -1))
    is_first = ~np.isin(rows, successors)
    successor_list, visited, order = successors.tolist(), bytearray(len(rows)), []
    # The second pass reaches rows that form a cycle.
    for row in (*rows[is_first].tolist(), *rows.tolist()):
        while row >= 0 and not visited[row]:
            visited[row] = True
            order.append(row)
            row = successor_list[row]
    return np.array(order)
