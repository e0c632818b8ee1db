"""Draws indices in proportion to their priorities, in O(log size) each."""

import jax
import jax.numpy as jnp

from jaxrl._core import Struct

_WIDTH = 16  # children per node: a million leaves take five levels, where a binary tree takes 20


class SumTree(Struct):
    """Each level is shaped (nodes, children). The first is the root, the last the leaves."""

    levels: tuple[jax.Array, ...]
    highest: jax.Array  # the highest priority yet

    @classmethod
    def empty(cls, size: int) -> "SumTree":
        levels: list[jax.Array] = []
        while not levels or size > 1:
            size = -(-size // _WIDTH)
            levels.insert(0, jnp.zeros((size, _WIDTH), jnp.float32))
        return cls(levels=tuple(levels), highest=jnp.float32(1))

    def set(self, index: jax.Array, priority: jax.Array) -> "SumTree":
        # Sums are made afresh from the children. Adding differences would let rounding pile up.
        levels = []
        value = priority
        for level in reversed(self.levels):
            index, child = jnp.divmod(index, _WIDTH)
            levels.append(level.at[index, child].set(value))
            value = levels[-1][index].sum(axis=1)
        return SumTree(
            levels=tuple(levels[::-1]), highest=jnp.maximum(self.highest, priority.max())
        )

    def sample(self, key: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
        """Indices and their priorities. One whose priority is zero is never drawn."""
        index = jnp.zeros(count, jnp.int32)
        draws = jax.random.uniform(key, (len(self.levels), count, 1), jnp.float32)
        for level, draw in zip(self.levels, draws, strict=True):
            children = level[index]
            bounds = jnp.where(children > 0, jnp.cumsum(children, axis=1), 0)
            child = jnp.argmax(bounds > draw * bounds.max(axis=1, keepdims=True), axis=1)
            index = index * _WIDTH + child.astype(jnp.int32)
        # Reading the leaves once more would make XLA copy them before the next `set`.
        return index, jnp.where(jax.nn.one_hot(child, _WIDTH, dtype=bool), children, 0).sum(axis=1)
