"""Cutting rollouts into minibatches."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl._core.errors import ConfigError

__all__ = ["check_minibatches", "flatten", "minibatch_indices", "take"]


def flatten(tree: Any) -> Any:
    """Merge the first two axes, time and env, of every leaf."""
    return jax.tree.map(lambda x: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]), tree)


def take(tree: Any, index: jax.Array) -> Any:
    """The rows `index` of every leaf."""
    return jax.tree.map(lambda x: jnp.take(x, index, axis=0, mode="clip"), tree)


def minibatch_indices(key: jax.Array, size: int, num_minibatches: int, epochs: int) -> jax.Array:
    """Row numbers shaped (epochs * num_minibatches, rows). Each epoch is a fresh shuffle."""
    index_bits = (size - 1).bit_length()
    if index_bits <= 16:
        # Sorting one array, with random high bits above the row number, is several times faster
        # on CPU than the key-value sort of `jax.random.permutation`.
        noise = jax.random.bits(key, (epochs, size), jnp.uint32) << index_bits
        packed = jax.lax.sort(noise | jnp.arange(size, dtype=jnp.uint32)[None], is_stable=False)
        order = (packed & (2**index_bits - 1)).astype(jnp.int32)
    else:
        order = jax.vmap(lambda k: jax.random.permutation(k, size))(jax.random.split(key, epochs))
    return order.reshape(epochs * num_minibatches, size // num_minibatches)


def check_minibatches(num_minibatches: int, num_envs: int, rollout_length: int) -> None:
    """Raise a `ConfigError` unless a rollout splits into equal minibatches."""
    size = num_envs * rollout_length
    if size % num_minibatches:
        below = next(n for n in range(min(num_minibatches, size), 0, -1) if size % n == 0)
        above = next((n for n in range(num_minibatches, size + 1) if size % n == 0), None)
        raise ConfigError(
            f"num_minibatches={num_minibatches} does not divide the {size} steps of a rollout "
            f"(num_envs={num_envs} x rollout_length={rollout_length}). "
            f"Try {below}{f' or {above}' if above else ''}."
        )
