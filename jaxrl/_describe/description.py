"""Agents, envs and spaces as JSON, in the notation of docs/stored-formats.md.

A description holds names and values, never code. What jaxrl did not define is marked "own": it can
be recognised when the user passes it back, but not built.
"""

import contextlib
import contextvars
import dataclasses
import enum
import functools
import hashlib
import math
import numbers
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl._core import Box, Discrete, Env, HostEnv, MultiDiscrete, Struct
from jaxrl._core.spaces import arguments
from jaxrl._core.struct import is_static
from jaxrl._describe import fingerprints, privacy
from jaxrl._utils import containers, leaves

_LONGEST = 4096  # values of an array that are written out. Beyond that, a digest stands for them.
#: The attribute that holds the keywords with which a user's function has made an env.
KEYWORDS = "_made_with"
_ABSENT = {"type": "absent", "traced": {}, "static": {}}
_within = contextvars.ContextVar[tuple[Any, ...]]("within", default=())  # what is being described


def _never_failing(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """What holds itself, or raises when it is looked at, is known by the name of its type."""

    @functools.wraps(function)
    def guarded(node: Any) -> Any:
        outer = _within.get()
        token = _within.set((*outer, node))
        try:
            with contextlib.suppress(Exception):
                if not any(node is each for each in outer):
                    return function(node)
        finally:
            _within.reset(token)
        return {"type": type(node).__name__, "own": True, **_fields({}, {})}

    return guarded


@_never_failing
def describe(node: Any) -> Any:
    if node is None or isinstance(node, bool | int | str):
        return node
    if isinstance(node, float):
        return float(node) if math.isfinite(node) else {"float": str(node)}
    if isinstance(node, np.generic | np.ndarray | jax.Array):
        return _array(node, _LONGEST)
    if type(node) is tuple or containers.is_foreign_list(node):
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
        return {"env": node.name, **_keywords(node), **_fields(*recipe)}
    return _object(node)


def _keywords(node: Any) -> dict[str, Any]:
    has_some = isinstance(node, Env) and KEYWORDS in vars(node)
    return {"keywords": describe(vars(node)[KEYWORDS])} if has_some else {}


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
    elif isinstance(node, enum.Enum | os.PathLike | range | np.dtype | numbers.Number | bytes):
        static = {"value": str(node)}
    elif isinstance(node, set | frozenset):
        static = {"items": tuple(sorted(node, key=str))}
    else:
        name = str(getattr(node, "__name__", kind.__name__))
        return {"type": name, "own": True, **_fields({}, _arguments(node)), **_fingerprint(node)}
    mark: dict[str, Any] = {} if kind.__module__.startswith("jaxrl.") else {"own": True}
    mark |= _keywords(node)
    return {"type": kind.__name__, **mark, **_fields(traced, static), **_fingerprint(node)}


def _fingerprint(node: Any) -> dict[str, Any]:
    is_function = callable(node) and not (isinstance(node, type) or dataclasses.is_dataclass(node))
    if not (is_function or fingerprints.is_optimizer(node)):
        return {}
    outer = _within.get()[:-1]
    # A partial is taken whole, and a host env's function would start simulators.
    if any(isinstance(each, functools.partial | HostEnv) for each in outer):
        return {}
    env = next((each for each in reversed(outer) if isinstance(each, Env)), None)
    with contextlib.suppress(Exception):
        return {"jaxpr": fingerprints.of(node, env)}
    return {}


def _arguments(function: Any, depth: int = 4) -> dict[str, Any]:
    """The plain numbers in an optax function, by name, for labels and messages.

    They are also all that version 1 of the formats knows of it.
    """
    found = {}
    with contextlib.suppress(ValueError):  # from a dict whose keys cannot be sorted
        closure = fingerprints.optax_closure(function) if depth else {}
        for name, value in leaves.named(closure).items():
            if isinstance(value, int | float):
                found[name] = value
            found |= {f"{name}/{n}": x for n, x in _arguments(value, depth - 1).items()}
    return found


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


def edits(old: Any, new: Any, path: tuple[str, ...]) -> Iterator[str]:
    """The paths of what `changes` cannot see: edited functions, and an env's added keywords."""
    old, new = _items(old), _items(new)
    if isinstance(old, list) and isinstance(new, list):
        old, new = ({str(i): item for i, item in enumerate(each)} for each in (old, new))
        for key in old:
            yield from edits(old[key], new.get(key), (*path, key))
    elif isinstance(old, dict) and isinstance(new, dict) and _kind(old) == _kind(new):
        if "fingerprint" in old:  # as up to jaxrl 0.2, of code that is no longer read
            return
        if "jaxpr" in old and "jaxpr" in new:
            if fingerprints.differ(old["jaxpr"], new["jaxpr"]):
                yield ".".join(path)
        elif "jaxpr" in new and not old["traced"]:  # a function, as version 1 has it
            if leaves.named(old["static"]).keys() != leaves.named(new["static"]).keys():
                yield ".".join(path)
        else:
            before, now = (
                each.get("dict", {}) | each.get("traced", {}) | each.get("static", {})
                for each in (old, new)
            )
            for name in before:
                yield from edits(before[name], now.get(name), (*path, name))
            if "env" in old:
                yield from (".".join((*path, name)) for name in sorted(before.keys() ^ now.keys()))


def changes(old: Any, new: Any, path: tuple[str, ...], static: bool = True) -> Iterator[Change]:
    """Where two descriptions differ. A field that only one of them has is no difference."""
    if privacy.is_withheld(old):
        return
    old, new = _items(old), _items(new)
    if _kind(old) != _kind(new):
        yield Change(path, old, new, static)
    elif isinstance(old, list):
        if len(old) != len(new) or not any(isinstance(item, list | dict) for item in old):
            if old != new:
                yield Change(path, old, new, static)
        else:
            for i, pair in enumerate(zip(old, new, strict=True)):
                yield from changes(pair[0], pair[1], (*path, str(i)), static)
    elif isinstance(old, dict) and "dict" in old:
        for key in old["dict"] | new["dict"]:
            pair = old["dict"].get(key, _ABSENT), new["dict"].get(key, _ABSENT)
            yield from changes(*pair, (*path, key), static)
    elif isinstance(old, dict) and "static" in old and "static" in new:
        before = old["traced"] | old["static"]
        for name, value in (new["traced"] | new["static"]).items():
            fixed = name in new["static"] or (static and len(path) > 1)
            yield from changes(before.get(name, value), value, (*path, name), fixed)
    elif old != new:
        yield Change(path, old, new, static)


def is_alike(first: Any, second: Any) -> bool:
    """Whether two descriptions are of one class, or of one env of `envs.make`."""
    return bool(_kind(first) == _kind(second))


def _items(node: Any) -> Any:
    """A list is no different from a tuple of the same items."""
    return node.get("list", node) if isinstance(node, dict) else node


def _kind(node: Any) -> Any:
    if isinstance(node, dict):
        name = node.get("type") or node.get("env") or next(iter(node))
        return f"your own {name}" if node.get("own") else name
    return list if isinstance(node, list) else None


def has_own(node: Any) -> bool:
    """Whether any part of a description is something that only the user can supply."""
    return "'own': True" in repr(node)


def brief(node: Any) -> str:
    """A description in a few words."""
    if isinstance(node, list):
        return f"({', '.join(map(brief, node))})"
    if not isinstance(node, dict):
        return repr(node)
    if privacy.is_withheld(node):
        return f"{node['withheld']} (which is not stored)"
    if "list" in node:
        return brief(node["list"])
    if "shape" in node:
        return f"an array of shape {tuple(node['shape'])}"
    return str(node.get("float") or _kind(node))
