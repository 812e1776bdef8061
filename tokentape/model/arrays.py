"""Comparing long sequences."""

import numpy as np


def shared_prefix_length(one: np.ndarray, other: np.ndarray) -> int:
    """Return where two arrays first differ, in time that grows with the answer."""
    limit = min(len(one), len(other))
    start, step = 0, 4096
    # The store hands out the prompts of a growing conversation as views of one buffer.
    if limit > step and one[:limit].__array_interface__ == other[:limit].__array_interface__:
        return limit
    while start < limit:
        end = min(start + step, limit)
        differs = one[start:end] != other[start:end]
        first = int(differs.argmax())
        if differs[first]:
            return start + first
        start, step = end, step * 4
    return limit


def starts_with(array: np.ndarray, prefix: np.ndarray) -> bool:
    return shared_prefix_length(array, prefix) == len(prefix)
