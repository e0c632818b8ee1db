"""A pytree's arrays by name, which is how states are stored and compared."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._utils.errors import ConfigError

Arrays = dict[str, np.ndarray]


class ShapeMismatch(ConfigError):
    """Stored arrays do not fit a state. `fault` says which, without the advice."""

    def __init__(self, fault: str) -> None:
        super().__init__(fault)
        self.fault = fault

    def __str__(self) -> str:
        if re.match(r"source/(collector/)?episode_info/|source/buffer/stored/info/", self.fault):
            return f"{self.fault} The env's info must have the keys that it was trained with."
        return (
            f"{self.fault} Use the same spaces, networks (hidden_sizes, num_critics, layer_norm) "
            "and normalisers (normalize_obs)."
        )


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


def without_optimizers(state: Any) -> Any:
    def is_optimizer(node: Any) -> bool:
        return type(node).__module__.startswith("optax.")

    return jax.tree.map(lambda x: None if is_optimizer(x) else x, state, is_leaf=is_optimizer)


def size_in_bytes(tree: Any) -> int:
    return sum(int(x.size) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def plain(tree: Any, fetch: Callable[[Any], Any] = np.asarray) -> dict[str, Any]:
    """The leaves in NumPy, with keys as their bits. Those of size zero are left out."""
    bits = {n: jax.random.key_data(x) if is_key(x) else x for n, x in named(tree).items()}
    return {name: fetch(leaf) for name, leaf in bits.items() if np.size(leaf)}


def stored_like(template: Any) -> dict[str, jax.ShapeDtypeStruct]:
    """The names, shapes and types of `plain(template)`."""

    def like(leaf: Any) -> jax.ShapeDtypeStruct:
        shape = jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)
        return jax.eval_shape(jax.random.key_data, shape) if is_key(leaf) else shape

    return {name: like(leaf) for name, leaf in named(template).items() if all(leaf.shape)}


def fill(template: Any, arrays: Mapping[str, np.ndarray], source: str) -> Any:
    """The inverse of `plain`. `template` has the shapes and types, and `source` is for errors."""
    needed = stored_like(template)
    check_shapes(arrays, needed, source)

    def leaf(name: str, like: Any) -> Any:
        if name not in needed:
            return np.zeros(like.shape, like.dtype)
        if is_key(like):
            return jax.random.wrap_key_data(jnp.asarray(np.asarray(arrays[name])), dtype=like.dtype)
        if arrays[name].dtype == like.dtype:  # It may be lazy.
            return arrays[name]
        if arrays[name].dtype.kind == "V":  # an npz file does not know bfloat16
            return arrays[name].view(like.dtype)
        return arrays[name].astype(like.dtype)

    return with_leaves(template, {name: leaf(name, like) for name, like in named(template).items()})


def check_shapes(given: Mapping[str, Any], needed: Mapping[str, Any], source: str) -> None:
    """Raise a `ShapeMismatch` unless both have arrays of the same names and shapes."""
    for name in sorted(given.keys() | needed.keys()):
        was, now = (np.shape(each[name]) if name in each else "absent" for each in (given, needed))
        if was != now:
            raise ShapeMismatch(f"{name} is {was} in {source}, but {now} here.")
