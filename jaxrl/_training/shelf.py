"""Keeps the states of finished batches out of the way of the next."""

import dataclasses
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrl._core import leaves
from jaxrl._core.memory import free_on_host
from jaxrl._training.job import Job
from jaxrl._training.outcome import Outcome
from jaxrl._training.population import join, split

_SHARE = 0.2  # of free memory, for all the members' states together


class Shelf:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._room = _SHARE * min(free_on_host() or 2**62, job.max_memory or 2**62)

    def put(self, outcome: Outcome) -> Outcome:
        """On the host if there is room. Else without envs and buffers, and at worst on disk."""
        share = len(outcome.members) / len(self._job.members)
        if share == 1:
            return outcome
        own, clock = split(outcome.state)
        if leaves.size_in_bytes(own) > share * self._room and not self._job.continues:
            own = own.replace(source=None)
        keep: Any = np.array
        if leaves.size_in_bytes(own) > share * self._room:
            keep = _Scratch().write
        own = jax.tree.map(lambda x: x if leaves.is_key(x) else keep(x), own)
        return dataclasses.replace(outcome, state=join(own, clock))


class _Scratch:
    """A temporary folder, which lasts as long as any array that was written to it."""

    def __init__(self) -> None:
        self._folder, self._count = tempfile.TemporaryDirectory(prefix="jaxrl-"), 0

    def write(self, array: Any) -> "_OnDisk":
        self._count += 1
        path = Path(self._folder.name, str(self._count))
        np.asarray(array).tofile(path)
        return _OnDisk(self, path, array.shape[1:], array.dtype)


@dataclasses.dataclass(frozen=True)
class _OnDisk:
    """An array of which one row at a time is read."""

    scratch: _Scratch
    path: Path
    row: tuple[int, ...]
    dtype: np.dtype[Any]

    def __getitem__(self, index: int) -> np.ndarray:
        size = int(np.prod(self.row))
        offset = index * size * self.dtype.itemsize
        return np.fromfile(self.path, self.dtype, size, offset=offset).reshape(self.row)
