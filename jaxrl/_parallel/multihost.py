"""Keeps the processes of a `jax.distributed` job in step."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxrl._utils.errors import ConfigError

_TEXT_BYTES = 8192  # room for any path


@dataclasses.dataclass(frozen=True)
class Hosts:
    """The processes that train together. Each must make the same calls, in one order."""

    several: bool

    @classmethod
    def of(cls, devices: Sequence[Any]) -> "Hosts":
        return cls(len({device.process_index for device in devices}) > 1)

    @property
    def count(self) -> int:
        return jax.process_count() if self.several else 1

    @property
    def index(self) -> int:
        return jax.process_index() if self.several else 0

    @property
    def is_primary(self) -> bool:
        """Whether this is the process that keeps the folder and reports."""
        return self.index == 0

    def gather(self, array: np.ndarray) -> np.ndarray:
        """That of each process, stacked."""
        return _gather(array) if self.several else array[None]

    def all_max(self, *numbers: int) -> list[int]:
        """The highest that any process has of each number."""
        if not self.several:
            return list(numbers)
        return [int(n) for n in _gather(np.array(numbers, np.int32)).max(axis=0)]

    def first_text(self, text: str) -> str:
        """That of the first process that has any."""
        if not self.several:
            return text
        padded = os.fsencode(text)[:_TEXT_BYTES].ljust(_TEXT_BYTES, b"\0")
        heard = (row.tobytes().rstrip(b"\0") for row in _gather(np.frombuffer(padded, np.uint8)))
        return os.fsdecode(next(filter(None, heard), b""))

    def on_primary(self, action: Callable[[], object]) -> None:
        """The primary acts once all have come here. If it is refused, all raise."""
        self.all_max(0)
        refusal = None
        try:
            if self.is_primary:
                action()
        except ConfigError as error:
            refusal = error
        if heard := self.first_text(str(refusal or "")):
            raise refusal or ConfigError(heard)


ALONE = Hosts(several=False)


def fetch(array: Any) -> np.ndarray:
    """The whole of a small array in this process. On one CPU device it is a view."""
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        return np.asarray(array) if array.is_fully_replicated else _gather(array, tiled=True)
    return np.asarray(array)


def _gather(array: Any, tiled: bool = False) -> np.ndarray:
    from jax.experimental import multihost_utils

    return np.asarray(multihost_utils.process_allgather(array, tiled=tiled))
