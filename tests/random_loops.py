"""Random nests of loops and branches over a few integer arrays, to check a compiler with."""

import random

import jax
import jax.numpy as jnp

ARRAYS = 4
UPDATES = [
    lambda x, other, t: x,
    lambda x, other, t: other,
    lambda x, other, t: x + 3,
    lambda x, other, t: (x + other) % 1009,
    lambda x, other, t: jnp.zeros_like(x),
    lambda x, other, t: x.at[t % 2].set(other[0] + 1),
]


def program(seed):
    """A function of a number of steps."""
    body = block(random.Random(seed), depth=3)
    arrays = jnp.arange(1, 1 + 2 * ARRAYS).reshape(ARRAYS, 2)
    return lambda steps: jax.lax.fori_loop(0, steps, body, list(arrays))


def block(rng, depth):
    kinds = rng.choices([update, loop, branch] if depth else [update], k=rng.randint(1, 2))
    parts = [kind(rng, depth - 1) for kind in kinds]

    def run(t, arrays):
        for part in parts:
            arrays = part(t, arrays)
        return arrays

    return run


def update(rng, depth):
    chosen = [(rng.choice(UPDATES), rng.randrange(ARRAYS)) for _ in range(ARRAYS)]
    return lambda t, arrays: [f(arrays[i], arrays[j], t) for i, (f, j) in enumerate(chosen)]


def loop(rng, depth):
    length, body = rng.randint(2, 3), block(rng, depth)
    return lambda t, arrays: jax.lax.fori_loop(0, length, lambda i, x: body(t + i, x), arrays)


def branch(rng, depth):
    period, taken, skipped = rng.randint(2, 3), block(rng, depth), block(rng, 0)
    return lambda t, arrays: jax.lax.cond(t % period != 0, taken, skipped, t, arrays)
