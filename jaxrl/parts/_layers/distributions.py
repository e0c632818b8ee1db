"""The actors' distributions that are distrax's, with a categorical that is fast for few classes."""

import functools
import itertools
import warnings

import jax
import jax.numpy as jnp

with warnings.catch_warnings(action="ignore"):  # TensorFlow Probability's, in the midst of a run
    import distrax

_FEW = 8  # An axis this short, or shorter, does not fill a vector register.


def normal(mean: jax.Array, std: jax.Array) -> distrax.Independent:
    """For a batch."""
    each = distrax.Normal(mean, jnp.broadcast_to(std, mean.shape))
    return distrax.Independent(each, mean.ndim - 1)


def categoricals(logits: jax.Array) -> distrax.Independent:
    return distrax.Independent(categorical(logits), 1)


def categorical(logits: jax.Array) -> distrax.Categorical:
    if logits.shape[-1] <= _FEW:
        return _FewCategorical(logits)
    return distrax.Categorical(logits, dtype=jnp.int32)


class _FewCategorical(distrax.Categorical):
    """Keeps an array per class, since reducing a short last axis does not vectorise."""

    def __init__(self, logits: jax.Array) -> None:
        super().__init__(logits, dtype=jnp.int32)  # XLA drops what of it goes unused
        columns = jnp.unstack(logits, axis=-1)
        top = jax.lax.stop_gradient(functools.reduce(jnp.maximum, columns))
        log_total = jnp.log(sum(jnp.exp(column - top) for column in columns))
        self._columns = [column - top - log_total for column in columns]

    @property
    def logits(self) -> jax.Array:
        return jnp.stack(self._columns, axis=-1)

    def mode(self) -> jax.Array:
        return self.logits.argmax(axis=-1).astype(jnp.int32)

    def log_prob(self, value: jax.Array) -> jax.Array:
        result = jnp.float32(-jnp.inf)
        for i, column in enumerate(self._columns):
            result = jnp.where(value == i, column, result)
        return result

    def entropy(self) -> jax.Array:
        finite = [jnp.maximum(column, -1e9) for column in self._columns]
        return -functools.reduce(jnp.add, [jnp.exp(column) * column for column in finite])

    def _sample_n(self, key: jax.Array, n: int) -> jax.Array:
        # The draw is scaled by the rounded total, so that a class of probability 0 is never drawn.
        *bounds, total = itertools.accumulate(jnp.exp(column)[None] for column in self._columns)
        draw = total * jax.random.uniform(key, (n, *total.shape[1:]))
        return sum((draw >= bound for bound in bounds), jnp.zeros(draw.shape, jnp.int32))
