"""Putting an array's values in row order. numpy's own copy of a transposed matrix misses the cache for each value."""

import numpy as np

_TILE = 128


def is_transposed_view(array: np.ndarray) -> bool:
    return array.ndim == 2 and min(array.shape) > 1 and array.strides[0] < array.strides[1]


def in_row_order(array: np.ndarray) -> np.ndarray:
    """The array itself, if it is contiguous."""
    if not is_transposed_view(array):
        return np.ascontiguousarray(array)
    copy_into(result := np.empty(array.shape, array.dtype), array)
    return result


def copy_into(result: np.ndarray, array: np.ndarray) -> None:
    """`result` is in row order, and may have another type."""
    if not is_transposed_view(array):
        result[...] = array
        return
    for top in range(0, array.shape[0], _TILE):
        for left in range(0, array.shape[1], _TILE):
            tile = slice(top, top + _TILE), slice(left, left + _TILE)
            # Copied as it lies first: rows that are a power of two apart would push each other out of the cache.
            result[tile] = array[tile].T.copy().T
