"""How far training has come."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class Clock(NamedTuple):
    """How far training has come. It counts iterations, as env steps would overflow int32.

    >>> float(jaxrl.Clock(iteration=jnp.int32(25), horizon=jnp.int32(100)).progress)
    0.25
    """

    iteration: jax.Array
    horizon: jax.Array  # the iteration at which schedules end
    update: jax.Array | None = None  # earlier calls of `update`, if not one per iteration

    @property
    def progress(self) -> jax.Array:
        """0 at the start of training, rising to 1 at the horizon and staying there."""
        return jnp.minimum(self.iteration / self.horizon, 1.0)

    def every(self, period: int) -> jax.Array:
        """True at each `period`-th update. A `cond` on it stays a branch across a population."""
        count = self.iteration if self.update is None else self.update
        decided = _decided.get()
        if decided and decided[0] is count and isinstance(period, int) and decided[1] == period:
            return decided[2]
        return count % period == period - 1


_decided: contextvars.ContextVar[Any] = contextvars.ContextVar("decided", default=None)


@contextlib.contextmanager
def deciding(clock: Clock, period: int, due: bool | None) -> Iterator[None]:
    """Inside it, `clock.every(period)` is the constant `due`, so a `cond` on it compiles away.

    It holds for this very `clock.update`, and for no count that is made from it.
    """
    token = _decided.set(None if due is None else (clock.update, period, np.bool_(due)))
    try:
        yield
    finally:
        _decided.reset(token)
