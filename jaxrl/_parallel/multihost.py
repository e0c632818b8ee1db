"""Keeps the processes of a `jax.distributed` job in step."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxrl._core.errors import ConfigError

_MESSAGE_BYTES = 2048


@dataclasses.dataclass(frozen=True)
class Hosts:
    """The processes that train together. Each must make the same calls, in one order."""

    several: bool

    @classmethod
    def of(cls, devices: Sequence[Any]) -> "Hosts":
        return cls(len({device.process_index for device in devices}) > 1)

    @property
    def is_primary(self) -> bool:
        """Whether this is the process that writes and reports."""
        return not self.several or jax.process_index() == 0

    def all_max(self, *numbers: int) -> list[int]:
        """The highest that any process has of each number."""
        if not self.several:
            return list(numbers)
        return [int(n) for n in _gather(np.array(numbers, np.int32)).max(axis=0)]

    def on_primary(self, action: Callable[[], object]) -> None:
        """The primary acts once all have come here. If it is refused, all raise."""
        self.all_max(0)
        refusal = None
        try:
            if self.is_primary:
                action()
        except ConfigError as error:
            refusal = error
        if self.several:
            text = str(refusal or "").encode()[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES)
            heard = _gather(np.frombuffer(text, np.uint8))[0].tobytes().decode(errors="ignore")
            refusal = refusal or (ConfigError(heard.strip()) if heard.strip() else None)
        if refusal is not None:
            raise refusal


def fetch(array: Any) -> np.ndarray:
    """The whole of an array in this process. On one CPU device it is a view."""
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        return _gather(array, tiled=True)
    return np.asarray(array)


def _gather(array: Any, tiled: bool = False) -> np.ndarray:
    from jax.experimental import multihost_utils

    return np.asarray(multihost_utils.process_allgather(array, tiled=tiled))
