"""Cutting rollouts into minibatches, and large batches into pieces."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl._compile import platforms
from jaxrl._utils.errors import ConfigError

__all__ = ["check_minibatches", "epochs", "flatten", "mean_in_pieces", "minibatch_indices", "take"]

_CACHED = 1024  # inputs whose activations, in a wide network, stay in a CPU's cache


def flatten(tree: Any) -> Any:
    """Merge the first two axes, time and env, of every leaf.

    >>> batches.flatten({"obs": jnp.zeros((5, 2, 3))})["obs"].shape
    (10, 3)
    """
    return jax.tree.map(lambda x: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]), tree)


def take(tree: Any, index: jax.Array) -> Any:
    """The rows `index` of every leaf.

    >>> print(batches.take({"x": jnp.array([5, 6, 7])}, jnp.array([2, 0]))["x"])
    [7 5]
    """
    return jax.tree.map(lambda x: jnp.take(x, index, axis=0, mode="clip"), tree)


def minibatch_indices(key: jax.Array, size: int, num_minibatches: int, epochs: int) -> jax.Array:
    """Row numbers shaped (epochs * num_minibatches, rows). Each epoch is a fresh shuffle.

    >>> batches.minibatch_indices(key, size=64, num_minibatches=4, epochs=2).shape
    (8, 16)
    """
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


def epochs(
    key: jax.Array,
    step: Callable[[Any, Any], tuple[Any, Any]],
    state: Any,
    samples: Any,
    num_minibatches: int,
    epochs: int,
) -> tuple[Any, Any]:
    """`state, metrics = step(state, minibatch)` over shuffled rows. Returns each metric's mean.

    >>> def step(total, rows):
    ...     return total + rows.sum(), {"size": len(rows)}
    >>> total, metrics = batches.epochs(key, step, 0.0, jnp.ones(8), num_minibatches=4, epochs=3)
    >>> print(total, metrics["size"])
    24.0 2.0
    """
    structure = []

    def turn(state: Any, rows: jax.Array) -> tuple[Any, jax.Array]:
        state, metrics = step(state, take(samples, rows))
        structure.append(jax.tree.structure(metrics))
        # As one array, since each that a loop writes takes a kernel.
        return state, jnp.array([jnp.mean(x) for x in jax.tree.leaves(metrics)], jnp.float32)

    rows = minibatch_indices(key, len(jax.tree.leaves(samples)[0]), num_minibatches, epochs)
    state, metrics = jax.lax.scan(turn, state, rows)
    return state, jax.tree.unflatten(structure[-1], jnp.unstack(metrics.mean(axis=0)))


def mean_in_pieces(
    mean: Callable[[Any, Any], jax.Array],
    params: Any,
    batch: Any,
    inputs_per_row: int = 1,
    stop_gradient: bool = True,
) -> jax.Array:
    """`mean(params, batch)`, a loss averaged over rows. Only `params` gets a gradient.

    On CPU, the gradient of a large batch is taken a piece at a time, which is faster and needs less
    memory. `inputs_per_row` is how many inputs `mean` gives its network for each row. If `batch`
    does not depend on `params`, `stop_gradient=False` lets a meta-gradient reach it.

    >>> def mean(weight, rows):
    ...     return (weight * rows).mean()
    >>> print(jax.grad(batches.mean_in_pieces, argnums=1)(mean, 1.0, jnp.full(4096, 2.0)))
    2.0
    """
    batch = jax.lax.stop_gradient(batch) if stop_gradient else batch
    size = len(jax.tree.leaves(batch)[0])
    most = max(1, _CACHED // inputs_per_row)
    rows = next((n for n in range(most, most // 4, -1) if size % n == 0), size)
    if size <= rows:
        return mean(params, batch)

    @jax.custom_jvp
    def whole(params: Any, batch: Any) -> jax.Array:
        return mean(params, batch)

    @whole.defjvp
    def with_tangent(inputs: tuple[Any, Any], tangents: tuple[Any, Any]) -> tuple[Any, Any]:
        params, batch = inputs

        def add(sums: Any, piece: Any) -> tuple[Any, None]:
            return jax.tree.map(jnp.add, sums, jax.value_and_grad(mean)(params, piece)), None

        pieces = jax.tree.map(lambda x: x.reshape(-1, rows, *x.shape[1:]), batch)
        zeros = jnp.float32(0), jax.tree.map(jnp.zeros_like, params)
        total, grads = jax.lax.scan(add, zeros, pieces)[0]
        slopes = jax.tree.map(lambda a, b: (a * b).sum(), grads, tangents[0])
        return total * (rows / size), sum(jax.tree.leaves(slopes)) * (rows / size)

    return platforms.choose(params, batch, cpu=whole, accelerator=mean)


def check_minibatches(num_minibatches: int, num_envs: int, rollout_length: int) -> None:
    """Raise a `ConfigError` unless a rollout splits into equal minibatches.

    >>> batches.check_minibatches(4, num_envs=4, rollout_length=128)
    """
    size = num_envs * rollout_length
    if size % num_minibatches:
        below = next(n for n in range(min(num_minibatches, size), 0, -1) if size % n == 0)
        above = next((n for n in range(num_minibatches, size + 1) if size % n == 0), None)
        raise ConfigError(
            f"num_minibatches={num_minibatches} does not divide the {size} steps of a rollout "
            f"(num_envs={num_envs} x rollout_length={rollout_length}). "
            f"Try {below}{f' or {above}' if above else ''}."
        )
