"""Host arrays that JAX can use in place."""

import math
from typing import Any

import numpy as np

_CHUNK = 2**18  # values handled at once, so that no temporary array grows with the data
# XLA's CPU devices all share a host array that is aligned so. Of any other, each takes a copy.
_ALIGNMENT = 64


def copy_rows(values: np.ndarray, dtype: Any, index: np.ndarray | None = None) -> np.ndarray:
    """`values[index].astype(dtype)` in an aligned array, with no temporary of that size."""
    shape = len(values if index is None else index), *values.shape[1:]
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    offset = -memory.ctypes.data % _ALIGNMENT
    result = memory[offset : offset + size].view(dtype).reshape(shape)
    rows = rows_per_chunk(values)
    for start in range(0, len(result), rows):
        part = slice(start, start + rows)
        result[part] = values[part] if index is None else values.take(index[part], axis=0)
    return result


def extremes(values: np.ndarray) -> tuple[Any, Any]:
    """The `min` and `max` along the first axis, at which NumPy is slow if the rows are short."""
    rows = rows_per_chunk(values)
    chunks = (np.asfortranarray(values[i : i + rows]) for i in range(0, len(values), rows))
    lows, highs = zip(*((x.min(axis=0), x.max(axis=0)) for x in chunks), strict=True)
    return np.min(lows, axis=0), np.max(highs, axis=0)


def rows_differ(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Which rows differ by more than saving them as text or in float32 explains."""
    differ = np.zeros(len(first), bool)
    rows = rows_per_chunk(first)
    for start in range(0, len(first), rows):
        part = slice(start, start + rows)
        same = np.isclose(first[part], second[part], rtol=1e-5, atol=1e-6)
        differ[part] = ~same.reshape(len(same), -1).all(axis=1)
    return differ


def rows_per_chunk(values: np.ndarray) -> int:
    return max(1, _CHUNK // max(1, values[:1].size))
