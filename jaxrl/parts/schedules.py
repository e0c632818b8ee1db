"""Values that change as training goes on.

A `Schedule` is a pytree of its numbers and a function of progress (0 to 1), so neither its numbers
nor the length of a run are compiled in.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxrl._core import Struct, field

__all__ = ["Cosine", "Linear", "Schedule", "Scheduled", "value"]


class Schedule(Struct):
    """Base class: a subclass maps progress, from 0 to 1, to a value.

    >>> class Drop(schedules.Schedule):
    ...     start: float
    ...     def __call__(self, progress):
    ...         return self.start * jnp.where(progress < 0.5, 1, 0.1)
    >>> agent = agents.PPO(learning_rate=Drop(start=1e-3))
    """

    def __call__(self, progress: ArrayLike) -> jax.Array:
        raise NotImplementedError


class Linear(Schedule):
    """A straight line from `start` to `end`.

    >>> print(schedules.Linear(start=1.0, end=0.5, fraction=0.5)(0.25))
    0.75
    """

    start: float
    end: float = 0.0
    fraction: float = field(default=1.0, min=1e-9, help="The progress at which `end` is reached.")

    def __call__(self, progress: ArrayLike) -> jax.Array:
        return self.start + (self.end - self.start) * jnp.minimum(progress / self.fraction, 1)


class Cosine(Schedule):
    """Half a cosine wave from `start` to `end`.

    >>> agent = agents.PPO(learning_rate=schedules.Cosine(start=3e-4))
    """

    start: float
    end: float = 0.0

    def __call__(self, progress: ArrayLike) -> jax.Array:
        return self.end + (self.start - self.end) * (1 + jnp.cos(jnp.pi * progress)) / 2


#: A `Schedule`, or an optax schedule: a function of the number of gradient steps taken.
#: For example, `PPO(learning_rate=optax.cosine_decay_schedule(1e-3, 10_000))`.
Scheduled = Schedule | Callable[[jax.Array], ArrayLike]


def value(
    setting: ArrayLike | Scheduled, progress: ArrayLike, updates: jax.Array, decay: ArrayLike = 0.0
) -> jax.Array:
    """The value of a setting now, `updates` gradient steps into training.

    A plain number loses the fraction `decay` of itself, linearly, by the end. A schedule does not.

    >>> print(schedules.value(2.0, progress=0.25, updates=0, decay=1.0))
    1.5
    """
    if isinstance(setting, Schedule):
        return setting(progress)
    if callable(setting):
        return jnp.asarray(setting(updates), jnp.float32)
    return jnp.asarray(setting * (1 - decay * progress))
