"""Agreement between the replicas of a data-parallel run. Anywhere else, these change nothing.

`optimizers.build` and the normalisers use them, so most agents need no call of their own.
"""

from typing import Any

import jax
from jax.flatten_util import ravel_pytree

__all__ = ["count", "maximum", "mean"]

# Devices, and the replicas that share one where there are fewer devices than replicas.
_AXES = "devices", "replicas"


def count() -> int:
    """How many replicas train together.

    >>> replicas.count()
    1
    """
    try:
        return jax.lax.axis_size(_AXES)
    except NameError:
        return 1


def mean(tree: Any) -> Any:
    """The mean of each leaf over the replicas.

    >>> grads = replicas.mean(jax.grad(jnp.square)(3.0))
    """
    if count() == 1:
        return tree
    flat, unravel = ravel_pytree(tree)  # one exchange between devices, not one per leaf
    return unravel(jax.lax.pmean(flat, _AXES))


def maximum(x: jax.Array) -> jax.Array:
    """The largest of the replicas' values. It passes no gradient between them.

    >>> largest = replicas.maximum(jnp.abs(obs).max())
    """
    return x if count() == 1 else jax.lax.pmax(jax.lax.stop_gradient(x), _AXES)
