"""Arrays with an axis of members, which need never be whole in one memory."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np


class LazyArray(np.lib.mixins.NDArrayOperatorsMixin):
    """An index or a slice reads those rows alone. Any other use reads it all, as a NumPy array."""

    __hash__ = object.__hash__

    def __init__(self, shape: Sequence[int], dtype: Any) -> None:
        self.shape = tuple(shape)
        self.dtype = np.dtype(dtype)
        self.ndim = len(self.shape)
        self.size = math.prod(self.shape)
        self.nbytes = self.size * self.dtype.itemsize

    def rows(self, start: int, stop: int) -> np.ndarray:
        raise NotImplementedError

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, tuple) and index and isinstance(index[0], slice):
            return self[index[0]][:, *index[1:]]
        if isinstance(index, int | np.integer):
            row = range(len(self))[int(index)]
            return self.rows(row, row + 1)[0]
        if isinstance(index, slice) and index.step in (None, 1):
            start, stop, _ = index.indices(len(self))
            if start < stop:
                return self.rows(start, stop)
        return np.asarray(self)[index]

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(self.rows(0, len(self)), dtype, copy=copy or None)

    def __array_ufunc__(self, ufunc: Any, method: Any, *inputs: Any, **options: Any) -> Any:
        whole = (np.asarray(x) if isinstance(x, LazyArray) else x for x in inputs)
        return getattr(ufunc, method)(*whole, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return getattr(np.asarray(self), name)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.dtype}{list(self.shape)})"


class Shards(LazyArray):
    """This process's rows of an array of which each device has `share`, by their first row."""

    def __init__(
        self, shape: Sequence[int], dtype: Any, share: int, pieces: dict[int, np.ndarray]
    ) -> None:
        super().__init__(shape, dtype)
        self.share = share
        self.pieces = pieces

    @classmethod
    def whole(cls, array: np.ndarray) -> "Shards":
        return cls(array.shape, array.dtype, len(array), {0: array})

    def rows(self, start: int, stop: int) -> np.ndarray:
        firsts = range(start - start % self.share, stop, self.share)
        parts = [self.pieces[first][max(start - first, 0) : stop - first] for first in firsts]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)


class Stacked(LazyArray):
    """Rows of other arrays, each given as an array and an index."""

    def __init__(self, places: Sequence[tuple[Any, int]]) -> None:
        super().__init__((len(places), *places[0][0].shape[1:]), places[0][0].dtype)
        self._places = places

    def rows(self, start: int, stop: int) -> np.ndarray:
        parts = []
        numbered = enumerate(self._places[start:stop])
        for _, neighbours in itertools.groupby(numbered, lambda x: (id(x[1][0]), x[1][1] - x[0])):
            (_, (array, first)), *others = neighbours
            parts.append(array[first : first + 1 + len(others)])
        return np.concatenate(parts)


def on_host(array: Any) -> Any:
    """As a NumPy array, unless it is lazy."""
    return array if isinstance(array, LazyArray) else np.asarray(array)
