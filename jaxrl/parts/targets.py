"""Target networks."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jaxrl._compile import platforms
from jaxrl._core import Clock

__all__ = ["follow"]


def follow(target: Any, online: Any, tau: ArrayLike, clock: Clock, period: int = 1) -> Any:
    """Polyak averaging: `target` moves `tau` of the way to `online`, each `period`-th update.

    Call it in each `update`. A `tau` of 1 is a hard copy.

    >>> print(targets.follow(jnp.zeros(1), jnp.ones(1), 0.25, jaxrl.Clock(0, 100)))
    [0.25]
    """

    def moved() -> Any:
        def leaf(new: Any, old: Any) -> Any:  # A network's counters are copied.
            is_number = jnp.issubdtype(jnp.result_type(new), jnp.inexact)
            return optax.incremental_update(new, old, tau) if is_number else new

        return jax.tree.map(leaf, online, target)

    if period == 1:
        return moved()
    return platforms.choose(
        clock.every(period),
        cpu=lambda due: jax.lax.cond(due, moved, lambda: target),
        # A select fuses with the optimiser's step, where a branch would wait for the host.
        accelerator=lambda due: jax.tree.map(lambda *x: jnp.where(due, *x), moved(), target),
    )
