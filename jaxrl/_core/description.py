"""Agents, envs and spaces as JSON, in the notation of docs/stored-formats.md.

A description holds names and values, never code. What jaxrl did not define is marked "own": it can
be recognised when the user passes it back, but not built.
"""

import dataclasses
import enum
import functools
import hashlib
import inspect
import math
import os
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl._core import leaves
from jaxrl._core.env import Env
from jaxrl._core.spaces import Box, Discrete, MultiDiscrete, arguments
from jaxrl._core.struct import Struct, is_static

_LONGEST = 4096  # values of an array that are written out. Beyond that, a digest stands for them.


def describe(node: Any) -> Any:
    if node is None or isinstance(node, bool | int | str):
        return node
    if isinstance(node, float):
        return float(node) if math.isfinite(node) else {"float": str(node)}
    if isinstance(node, np.generic | np.ndarray | jax.Array):
        return _array(node, _LONGEST)
    if type(node) is tuple:
        return [describe(item) for item in node]
    if type(node) is list:
        return {"list": describe(tuple(node))}
    if isinstance(node, Mapping):
        entries = {"dict": {str(key): describe(value) for key, value in node.items()}}
        return entries if all(isinstance(key, str) for key in node) else entries | {"own": True}
    if isinstance(node, Box):
        bounds = {"low": _array(node.low, math.inf), "high": _array(node.high, math.inf)}
        form = {"shape": [int(size) for size in node.shape], "dtype": node.dtype.name}
        return {"type": "Box", "traced": bounds, "static": form}
    if isinstance(node, Discrete | MultiDiscrete):
        return {"type": type(node).__name__, **_fields({}, arguments(node))}
    if isinstance(node, Env) and (recipe := node._recipe()) is not None:
        return {"env": node.name, **_fields(*recipe)}
    return _object(node)


def _object(node: Any) -> dict[str, Any]:
    kind = type(node)
    traced: dict[str, Any] = {}
    static: dict[str, Any] = {}
    if isinstance(node, functools.partial):
        static = {"function": node.func, "args": node.args, "keywords": node.keywords}
    elif dataclasses.is_dataclass(kind):
        is_module = hasattr(node, "parent") and hasattr(node, "scope")  # Flax adds two fields
        is_tree = not jax.tree_util.all_leaves([node]) and bool(
            jax.tree.leaves(node) or isinstance(node, Struct)
        )
        for spec in dataclasses.fields(kind):
            if not (is_module and spec.name in ("parent", "name")):
                is_leaf = is_tree and not is_static(spec) and not spec.metadata.get("static")
                (traced if is_leaf else static)[spec.name] = getattr(node, spec.name)
    elif isinstance(node, tuple) and hasattr(node, "_asdict"):
        traced = node._asdict()
    elif isinstance(node, enum.Enum | os.PathLike | range | np.dtype):
        static = {"value": str(node)}
    elif isinstance(node, set | frozenset):
        static = {"items": tuple(sorted(node, key=str))}
    else:
        name = str(getattr(node, "__name__", kind.__name__))
        return {"type": name, "own": True, **_fields({}, _numbers_within(node))}
    own = {} if kind.__module__.startswith("jaxrl.") else {"own": True}
    return {"type": kind.__name__, **own, **_fields(traced, static)}


def _numbers_within(function: Any, depth: int = 4) -> dict[str, Any]:
    """Those that an optax schedule or optimiser was made with, and holds in its closure."""
    if not (depth and inspect.isfunction(function) and function.__module__.startswith("optax.")):
        return {}
    numbers = {}
    for name, value in leaves.named(inspect.getclosurevars(function).nonlocals).items():
        if isinstance(value, int | float):
            numbers[name] = value
        numbers |= {f"{name}/{n}": x for n, x in _numbers_within(value, depth - 1).items()}
    return numbers


def _fields(traced: dict[str, Any], static: dict[str, Any]) -> dict[str, Any]:
    parts = {"traced": traced, "static": static}
    return {part: {n: describe(x) for n, x in values.items()} for part, values in parts.items()}


def _array(node: Any, longest: float) -> Any:
    array = np.asarray(jax.random.key_data(node) if leaves.is_key(node) else node)
    if array.ndim == 0:
        return describe(array.item())
    form = {"shape": list(array.shape), "dtype": array.dtype.name}
    values = array.flat[:1] if (array == array.flat[:1]).all() else array.ravel()
    if len(values) > longest:
        return {"sha256": hashlib.sha256(values.tobytes()).hexdigest(), **form, "own": True}
    return {"array": [describe(value) for value in values.tolist()], **form}


class Change(NamedTuple):
    path: tuple[str, ...]  # of field names, keys and indices
    old: Any
    new: Any
    static: bool

    def __str__(self) -> str:
        return f"{'.'.join(self.path)} was {brief(self.old)} and is now {brief(self.new)}"


def changes(old: Any, new: Any, path: tuple[str, ...], static: bool = True) -> Iterator[Change]:
    """Where two descriptions differ. A field that only one of them has is no difference."""
    if _kind(old) != _kind(new):
        yield Change(path, old, new, static)
    elif isinstance(old, list):
        if len(old) != len(new) or not any(isinstance(item, list | dict) for item in old):
            yield from [Change(path, old, new, static)] * (old != new)
        else:
            for i, pair in enumerate(zip(old, new, strict=True)):
                yield from changes(pair[0], pair[1], (*path, str(i)), static)
    elif isinstance(old, dict) and "list" in old:
        yield from changes(old["list"], new["list"], path, static)
    elif isinstance(old, dict) and "dict" in old:
        for key in old["dict"] | new["dict"]:
            yield from changes(old["dict"].get(key), new["dict"].get(key), (*path, key), static)
    elif isinstance(old, dict) and "static" in old and "static" in new:
        before = old["traced"] | old["static"]
        for name, value in (new["traced"] | new["static"]).items():
            fixed = name in new["static"] or (static and len(path) > 1)
            yield from changes(before.get(name, value), value, (*path, name), fixed)
    elif old != new:
        yield Change(path, old, new, static)


def _kind(node: Any) -> Any:
    if isinstance(node, dict):
        name = node.get("type") or node.get("env") or next(iter(node))
        return f"your own {name}" if node.get("own") else name
    return list if isinstance(node, list) else None


def brief(node: Any) -> str:
    """A description in a few words."""
    if isinstance(node, list):
        return f"({', '.join(map(brief, node))})"
    if not isinstance(node, dict):
        return repr(node)
    if "list" in node:
        return brief(node["list"])
    return (
        f"an array of shape {tuple(node['shape'])}"
        if "shape" in node
        else (str(node.get("float") or _kind(node)))
    )
