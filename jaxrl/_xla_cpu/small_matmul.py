"""Matmuls with few terms, written out for XLA's CPU backend.

A call to its matrix library costs more than such a matmul does, and cannot fuse with the bias and
activation that follow. As a lowering rule, this serves any network or env, and their gradients.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax._src.lax.lax import _dot_general_lower
from jax.interpreters import mlir

_FEW = 8


def rule(context: Any, lhs: Any, rhs: Any, **params: Any) -> Any:
    """Lowers `dot_general`."""
    summed, batch = params["dimension_numbers"]
    few = len(summed[0]) == 1 and 0 < context.avals_in[0].shape[summed[0][0]] <= _FEW
    plain = all(x.dtype == jnp.float32 for x in (*context.avals_in, *context.avals_out))
    if not (few and plain):
        return _dot_general_lower(context, lhs, rhs, platform="cpu", **params)

    def term_by_term(x: jax.Array, y: jax.Array) -> jax.Array:
        # Both become (term, *batch, *x's other axes, *y's other axes), with 1 for those they lack.
        lead = 1 + len(batch[0])
        x = jnp.moveaxis(x, (*summed[0], *batch[0]), range(lead))
        y = jnp.moveaxis(y, (*summed[1], *batch[1]), range(lead))
        y = jax.lax.expand_dims(y, range(lead, x.ndim))
        x = jax.lax.expand_dims(x, range(x.ndim, y.ndim))
        return functools.reduce(jax.lax.add, map(jax.lax.mul, jnp.unstack(x), jnp.unstack(y)))

    return mlir.lower_fun(term_by_term, multiple_results=False)(context, lhs, rhs)


RULES = ((jax.lax.dot_general_p, rule),)
