"""Reverse-mode derivatives of loops whose length is traced, for which JAX has none."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

Result = TypeVar("Result")


def through(fast: Callable[[], Result], plain: Callable[[], Result]) -> Result:
    """`fast()`, unless it is being differentiated: then `plain()`, which gives the same.

    Both are traced now, so that whatever they close over becomes an argument and gets a gradient.
    """
    if jax.config.jax_debug_key_reuse:  # type: ignore[attr-defined]
        return fast()  # That check cannot look into a custom rule, and takes it to use every key.
    first, shapes = jax.make_jaxpr(fast, return_shape=True)()
    second = jax.make_jaxpr(plain)()
    run_fast = functools.partial(jax.core.eval_jaxpr, first.jaxpr)
    run_plain = functools.partial(jax.core.eval_jaxpr, second.jaxpr)
    either = jax.custom_jvp(lambda consts, _: run_fast(consts))
    either.defjvp(lambda consts, tangents: jax.jvp(run_plain, consts[1:], tangents[1:]))
    outputs = either(list(first.consts), list(second.consts))
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs)


def bounded_loop(start: Any, end: Any, most: int, step: Callable[..., Any], carry: Any) -> Any:
    """`fori_loop`, as a scan of the `most` turns that it may take."""

    def turn(carry: Any, i: jax.Array) -> tuple[Any, None]:
        return jax.lax.cond(i < end, step, lambda _, carry: carry, i, carry), None

    return jax.lax.scan(turn, carry, start + jnp.arange(most, dtype=jnp.int32))[0]
