"""Sums over an episode, which do not drift in float32."""

from typing import Any

import jax
import jax.numpy as jnp

_SHORT = 1000  # steps, over which a plain sum keeps five digits


def is_long(limit: int | None) -> bool:
    return limit is None or limit > _SHORT


def no_error(limit: int | None, size: int) -> Any:
    """The rounding errors of `size` new sums, or `()` if episodes of this limit need none."""
    return jnp.zeros(size, jnp.float32) if is_long(limit) else ()


def add(total: jax.Array, error: Any, term: Any) -> tuple[jax.Array, Any]:
    """Kahan summation: the new total, and what it has lost to rounding."""
    if isinstance(error, tuple):
        return total + term, ()
    term = term + error
    new = total + term
    return new, jnp.where(jnp.isfinite(new), term - (new - total), 0)
