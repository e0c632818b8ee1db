"""Writes in a loop, where each array that is written takes a kernel."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

_WIDEST = 64  # numbers for each env. Copying more than that twice costs more than a kernel.
_HALF = 2**16


class Packed(NamedTuple):
    row: jax.Array  # float32, shaped (env, column)
    large: list[Any]


def pack(tree: Any, num_envs: int) -> tuple[Packed, Callable[[Packed], Any]]:
    """A batch's small leaves side by side, and the exact inverse, which takes leading axes too."""
    leaves, structure = jax.tree.flatten(jax.tree.map(jnp.asarray, tree))
    types = {i: jax.typeof(x) for i, x in enumerate(leaves) if _is_small(x, num_envs)}
    columns = [_as_floats(leaves[i].reshape(num_envs, -1)) for i in types]
    ends = list(itertools.accumulate(each.shape[1] for each in columns))

    def unpack(packed: Packed) -> Any:
        leaves = list(packed.large)
        parts = jnp.split(packed.row, ends[:-1], axis=-1)
        for (i, like), part in zip(types.items(), parts, strict=True):
            leaves[i] = _from_floats(part, like.dtype).reshape(part.shape[:-2] + like.shape)
        return jax.tree.unflatten(structure, leaves)

    large = [None if i in types else x for i, x in enumerate(leaves)]
    return Packed(jnp.concatenate(columns, axis=1), large), unpack


def _is_small(leaf: jax.Array, num_envs: int) -> bool:
    has_rows = leaf.shape[:1] == (num_envs,) and 0 < leaf.size <= _WIDEST * num_envs
    return has_rows and leaf.dtype in ("float32", "int32", "bool")


def _as_floats(x: jax.Array) -> jax.Array:
    if x.dtype == jnp.int32:  # as two halves, each of which a float holds exactly
        x = jnp.concatenate([x >> 16, x & (_HALF - 1)], axis=-1)
    return x.astype(jnp.float32)


def _from_floats(x: jax.Array, dtype: Any) -> jax.Array:
    if dtype != jnp.int32:
        return x.astype(dtype)
    high, low = jnp.split(x.astype(dtype), 2, axis=-1)
    return high * _HALF + low


def write(array: jax.Array, rows: jax.Array, first: jax.Array, axis: int = 0) -> jax.Array:
    """`dynamic_update_slice_in_dim`, which stays one under `vmap` if the members share `first`.

    JAX's own becomes a scatter, whose checks of the bounds take several kernels.
    """

    def plain(array: jax.Array, rows: jax.Array, first: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_slice_in_dim(array, rows, first, axis)

    def batched(size: int, is_batched: list[bool], *args: jax.Array) -> tuple[jax.Array, bool]:
        if is_batched[2]:
            return jax.vmap(plain, [0 if each else None for each in is_batched])(*args), True
        array, rows = (
            x if is_so else jax.lax.broadcast(x, [size])
            for x, is_so in zip(args[:2], is_batched, strict=False)
        )
        return write(array, rows, args[2], axis + 1), True

    function = jax.custom_batching.custom_vmap(plain)
    function.def_vmap(batched)
    differentiable = jax.custom_jvp(lambda *args: function(*args))  # as a `custom_vmap` is not
    differentiable.defjvp(lambda args, tangents: jax.jvp(plain, args, tangents))
    return differentiable(array, rows, first)
