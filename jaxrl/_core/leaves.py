"""A pytree's arrays by name, which is how states are stored and compared."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._core.errors import ConfigError

Arrays = dict[str, np.ndarray]


def named(tree: Any) -> dict[str, Any]:
    """Each leaf under its path, as in "agent/params/Dense_0/bias", in the tree's order."""
    found: dict[str, Any] = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        while name in found:
            name += "'"
        found[name] = leaf
    return found


def with_leaves(tree: Any, changes: Mapping[str, Any]) -> Any:
    """`tree`, with the leaves of these names replaced."""
    return jax.tree.unflatten(jax.tree.structure(tree), {**named(tree), **changes}.values())


def under(leaves: Mapping[str, Any], fields: Iterable[str]) -> dict[str, Any]:
    """The leaves within these fields, in whose names dots reach inside."""
    prefixes = tuple(f"{field.replace('.', '/')}/" for field in fields)
    return {name: leaf for name, leaf in leaves.items() if f"{name}/".startswith(prefixes)}


def size_in_bytes(tree: Any) -> int:
    return sum(int(x.size) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def plain(tree: Any, fetch: Callable[[Any], np.ndarray] = np.asarray) -> Arrays:
    """The leaves in NumPy, with keys as their bits. Those of size zero are left out."""
    bits = {n: jax.random.key_data(x) if is_key(x) else x for n, x in named(tree).items()}
    return {name: fetch(leaf) for name, leaf in bits.items() if np.size(leaf)}


def fill(template: Any, arrays: Mapping[str, np.ndarray], source: str) -> Any:
    """The inverse of `plain`. `template` has the shapes and types, and `source` is for errors."""
    wanted = named(template)
    needed = {name: shape for name, x in wanted.items() if all(shape := _stored_shape(x))}
    check_shapes({name: array.shape for name, array in arrays.items()}, needed, source)

    def leaf(name: str, like: Any) -> Any:
        if name not in needed:
            return np.zeros(like.shape, like.dtype)
        if is_key(like):
            return jax.random.wrap_key_data(jnp.asarray(arrays[name]), dtype=like.dtype)
        if arrays[name].dtype.kind == "V":  # an npz file does not know bfloat16
            return arrays[name].view(like.dtype)
        return arrays[name].astype(like.dtype, copy=False)

    return with_leaves(template, {name: leaf(name, like) for name, like in wanted.items()})


def check_shapes(given: Mapping[str, Any], needed: Mapping[str, Any], source: str) -> None:
    for name in sorted(given.keys() | needed.keys()):
        if given.get(name) != needed.get(name):
            raise ConfigError(
                f"{name} is {given.get(name, 'absent')} in {source}, but "
                f"{needed.get(name, 'absent')} here. Use the same spaces, networks (hidden_sizes, "
                "num_critics, layer_norm) and normalisers (normalize_obs)."
            )


def _stored_shape(leaf: Any) -> tuple[int, ...]:
    if is_key(leaf):
        leaf = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(leaf.shape, leaf.dtype))
    return jnp.shape(leaf)
