"""When the next checkpoint is due."""

import contextlib
import datetime
import math
import re
import time
from typing import Any

from jaxrl._utils.errors import ConfigError, whole

_SECONDS = {"s": 1, "m": 60, "min": 60, "h": 3600}
_DEFAULT_SECONDS = 60
_DEFAULT_COST = 0.02  # the most that saving may take of a run's time, unless the user says


def checked(every: Any) -> int | str | None:
    """`checkpoint_every` as a number of steps, or as a time in seconds such as "60s"."""
    if every is None:
        return None
    if isinstance(every, datetime.timedelta):
        every = f"{every.total_seconds():f}s"
    if isinstance(every, str):
        if match := re.fullmatch(r"(\d+\.?\d*|\.\d+) ?(s|m|min|h)", every):
            return f"{float(match[1]) * _SECONDS[match[2]]:f}".rstrip("0").rstrip(".") + "s"
    else:
        with contextlib.suppress(ConfigError):
            return whole("checkpoint_every", every)
    raise ConfigError(
        f"checkpoint_every={every!r} must be a time such as '30s', '10m' or '2h', or a whole "
        "number of steps."
    )


def checked_keep(keep: Any) -> int | str | None:
    if isinstance(keep, str) and keep != "all":
        raise ConfigError(f"keep={keep!r} must be a number of checkpoints, or 'all'.")
    return keep if keep is None or isinstance(keep, str) else whole("keep", keep)


class Cadence:
    def __init__(self, every: int | str | None, steps_per_iteration: int) -> None:
        self.adapts = every is None
        self._iterations = max(every // steps_per_iteration, 1) if isinstance(every, int) else None
        self.seconds: float = _DEFAULT_SECONDS
        if every is not None:
            self.seconds = math.inf if isinstance(every, int) else float(every[:-1])
        self._last = time.monotonic()

    def next_stop(self, iteration: int) -> float:
        """The iteration that a chunk must not pass."""
        period = self._iterations
        return math.inf if period is None else (iteration // period + 1) * period

    def due(self, iteration: int, seconds_left: float) -> bool:
        if self._iterations is not None:
            return iteration % self._iterations == 0
        # The end has a checkpoint of its own, so by default none is written just before it.
        ends_soon = self.adapts and seconds_left < self.seconds / 4
        return time.monotonic() - self._last >= self.seconds * (1.25 if ends_soon else 1)

    def saved(self, took: float) -> None:
        self._last = time.monotonic()
        if self.adapts:
            self.seconds = max(_DEFAULT_SECONDS, took / _DEFAULT_COST)
