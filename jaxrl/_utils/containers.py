"""Lists and other libraries' containers, such as those of Hydra's configs, as tuples and dicts."""

import dataclasses
from collections.abc import Hashable, Mapping, MutableMapping, Sequence
from typing import Any

import jax
import numpy as np

_NO_LISTS = str, bytes, bytearray, memoryview, range, list, tuple


def is_foreign_list(value: Any) -> bool:
    is_other = isinstance(value, Sequence) and not isinstance(value, _NO_LISTS)
    return is_other and jax.tree_util.all_leaves([value])


def is_foreign_dict(value: Any) -> bool:
    """One that is frozen so as to be hashed is not."""
    if not isinstance(value, Mapping) or isinstance(value, dict):
        return False
    is_frozen = isinstance(value, Hashable) and not isinstance(value, MutableMapping)
    return not is_frozen and jax.tree_util.all_leaves([value])


def native(value: Any) -> Any:
    """With tuples and dicts in place of foreign containers. Python's own keep their types."""
    if is_foreign_list(value):
        return tupled(tuple(value))
    if is_foreign_dict(value):
        return tupled(dict(value))
    if type(value) is dict:
        return {name: native(item) for name, item in value.items()}
    return type(value)(map(native, value)) if type(value) in (list, tuple) else value


def tupled(value: Any) -> Any:
    """`native`, and with tuples for lists too. A list of arrays stays, as a state's tree must."""
    if type(value) is dict:
        return {name: tupled(item) for name, item in value.items()}
    if type(value) is tuple or (type(value) is list and are_settings(value)):
        return tuple(map(tupled, value))
    return native(value)


def hashable_module(value: Any) -> Any:
    """A Flax module with tuples for its lists, such as its sizes. Anything else stays."""
    if isinstance(value, type) or not (dataclasses.is_dataclass(value) and hasattr(value, "clone")):
        return value
    given = {spec.name: vars(value).get(spec.name) for spec in dataclasses.fields(value)}
    lists = {n: tupled(x) for n, x in given.items() if type(x) is list or is_foreign_list(x)}
    return value.clone(**lists) if lists else value


def listed(value: Any) -> Any:
    """With lists for tuples."""
    return list(map(listed, value)) if type(value) is tuple else value


def are_settings(value: Any) -> bool:
    """Whether it holds no array."""
    arrays = np.ndarray, jax.Array, jax.ShapeDtypeStruct
    return not any(isinstance(leaf, arrays) for leaf in jax.tree.leaves(value))
