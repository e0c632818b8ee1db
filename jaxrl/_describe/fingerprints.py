"""Tells whether a function is still the one that a run was trained with.

A function of arrays, such as a schedule, is known by its trace: what it computes, wherever its
numbers come from. An optimiser cannot be traced apart from its weights, whose names and shapes
decide its masks. So it is known by its code and the values that it holds, as is any function that
the trial arguments do not suit. Nothing is compiled.
"""

import dataclasses
import enum
import functools
import hashlib
import inspect
import numbers
import sys
import types
import warnings
from collections.abc import Mapping
from importlib import metadata
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxrl._utils import leaves

_COUNT = jax.ShapeDtypeStruct((), np.int32)
_VECTOR = jax.ShapeDtypeStruct((64,), np.float32)
_NUMBER = jax.ShapeDtypeStruct((), np.float32)
# For a schedule or a function of the learning rate, an activation or a guide, and a loss.
_TRIALS = (_COUNT,), (_VECTOR,), (_VECTOR, _VECTOR), (_VECTOR, _VECTOR, _NUMBER)
_LIBRARIES = ("jax", "flax", "optax")  # whose version stands for their code
_PLAIN = str, bytes, enum.Enum, np.dtype, range, types.NoneType


def of(function: Any) -> dict[str, Any]:
    """`exact` holds under the `versions` that it names. `numbers` is meant to outlast them."""
    reader = _Reader()
    reader.read(function)
    return {
        "exact": _digest(reader.words),
        "numbers": _digest(sorted(reader.numbers)),
        "versions": dict(sorted(reader.versions.items())),
    }


def differ(old: dict[str, Any], new: dict[str, Any]) -> bool:
    shared = old["versions"].keys() & new["versions"].keys()
    part = "exact" if all(old["versions"][n] == new["versions"][n] for n in shared) else "numbers"
    return bool(old[part] != new[part])


def captured(function: types.FunctionType) -> dict[str, Any]:
    """The variables of its closure that have a value."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells if cell != types.CellType()}


class _Reader:
    def __init__(self) -> None:
        self.words: list[str] = []
        self.numbers: set[str] = set()
        self.versions: dict[str, str] = {}
        self._seen: dict[int, tuple[int, Any]] = {}  # holds each, so that no id is used again

    def read(self, node: Any, names: tuple[str, ...] = ()) -> None:
        """`names` are the attributes that the code which holds `node` mentions."""
        if isinstance(node, jax.core.Tracer):
            self.words.append("traced")
        elif isinstance(node, _PLAIN):
            self.words.append(str(node))
        elif isinstance(node, numbers.Number | np.generic | np.ndarray | jax.Array):
            self._array(node)
        elif isinstance(node, type):
            self.words.append(node.__name__)
        elif isinstance(node, tuple | frozenset):
            self.words.append(f"{len(node)} items")
            for item in node if isinstance(node, tuple) else sorted(node, key=repr):
                self.read(item, names)
        elif id(node) in self._seen:
            self.words.append(f"as {self._seen[id(node)][0]}")
        else:
            self._seen[id(node)] = len(self._seen), node
            if not (_may_be_traced(node) and self._trace(node)):
                self._contents(node, names)

    def _array(self, node: Any) -> None:
        array = np.asarray(jax.random.key_data(node) if leaves.is_key(node) else node)
        if array.dtype.kind in "OSUMm":
            self.words.append(str(array.tolist()))
            return
        values = array.astype(complex if array.dtype.kind == "c" else float)
        self.words.append(f"{array.shape} {_digest(values.tobytes())}")
        with np.errstate(over="ignore"):
            found = np.unique(np.abs(values).astype(np.float32))
        # These come and go with the way in which a library writes a formula.
        if len(found := found[np.isfinite(found) & ~np.isin(found, (0, 1))]):
            self.numbers.add(_digest(found.tobytes()))

    def _trace(self, function: Any) -> bool:
        for arguments in _TRIALS:
            try:
                with warnings.catch_warnings(action="ignore"):
                    program, optimizer = _traced(function, arguments)
            except Exception:  # It is a function of something else.
                continue
            # A mask of weights gives flags that say nothing of what it would give for others.
            is_mask = not program.eqns and all(x.dtype == bool for x in program.out_avals)
            if optimizer is not None or not is_mask:
                self.versions |= {"jax": _version("jax"), "float": jnp.result_type(float).name}
                self._program(program)
                self.read(optimizer)
                return True
        return False

    def _program(self, program: Any) -> None:
        """Not its text, which has addresses in it, and leaves out the constants."""
        self.read(tuple(getattr(program, "consts", ())))
        jaxpr = getattr(program, "jaxpr", program)
        places = {variable: i for i, variable in enumerate([*jaxpr.constvars, *jaxpr.invars])}

        def use(atoms: Any) -> None:
            for atom in atoms:
                self.read(
                    np.asarray(atom.val) if isinstance(atom, core.Literal) else f"v{places[atom]}"
                )

        for equation in jaxpr.eqns:
            self.words.append(equation.primitive.name)
            use(equation.invars)
            for value in jax.tree.leaves(equation.params):
                if hasattr(value, "eqns"):
                    self._program(value)
                elif isinstance(value, (numbers.Number, *_PLAIN)):
                    self.words.append(str(value))
            places |= {variable: len(places) + i for i, variable in enumerate(equation.outvars)}
        use(jaxpr.outvars)

    def _contents(self, node: Any, names: tuple[str, ...]) -> None:
        if isinstance(node, Mapping):
            self.read(tuple(sorted(node.items(), key=lambda item: repr(item[0]))), names)
        elif isinstance(node, list | set):
            self.read(tuple(node) if isinstance(node, list) else frozenset(node), names)
        elif isinstance(node, functools.partial):
            self.read((node.func, node.args, node.keywords))
        elif inspect.ismethod(node):
            self._contents(node.__func__, ())
            self.read(node.__self__, _mentioned(getattr(node, "__code__", None)))
        elif inspect.isfunction(node):
            self._function(node)
        else:
            self._object(node, names)

    def _function(self, function: types.FunctionType) -> None:
        code = function.__code__
        package = _package_of(function)
        held = captured(function)
        names = _mentioned(code)
        if package in _LIBRARIES:
            self.versions[package] = _version(package)
        if _is_library(package):
            self.words.append(code.co_qualname)
        else:
            self.versions["python"] = sys.implementation.cache_tag
            self.read(code)
            held |= {name: x for name, x in function.__globals__.items() if name in names}
        self.read((function.__defaults__, function.__kwdefaults__, held), names)

    def _object(self, node: Any, names: tuple[str, ...]) -> None:
        if inspect.iscode(node):
            self.read((node.co_code, node.co_names, node.co_consts))
            return
        name = getattr(node, "__name__", None) if callable(node) or inspect.ismodule(node) else None
        self.words.append(name if isinstance(name, str) else type(node).__name__)
        if inspect.ismodule(node) and _is_library(node.__name__.partition(".")[0]):
            return
        is_own_callable = callable(node) and not _is_library(_package_of(node))
        if is_own_callable:
            self._contents(type(node).__call__, ())
        # Of anything else, such as a script's options, most does not bear on the function.
        is_whole = is_own_callable or dataclasses.is_dataclass(node) or _package_of(node) == "optax"
        wanted = (*names, "__wrapped__", "fun")  # where JAX's wrappers keep a function
        held = getattr(node, "__dict__", {})
        self.read({n: x for n, x in held.items() if is_whole or n in wanted}, names)


def _may_be_traced(node: Any) -> bool:
    """Of optax's functions only the schedules: the rest are an optimiser's parts."""
    if _package_of(node) == "optax":
        return getattr(node, "__name__", None) == "schedule"
    is_pythons = inspect.isfunction(node) and _package_of(node) in sys.stdlib_module_names
    return callable(node) and not (is_pythons or inspect.isbuiltin(node))


def _traced(function: Any, arguments: tuple[Any, ...]) -> tuple[Any, Any]:
    """Its jaxpr, and the optimiser that it returns, if it does."""
    optimizers: list[Any] = [None]

    def call(*arguments: Any) -> Any:  # JAX would remember a trace of `function` itself
        result = function(*arguments)
        if hasattr(result, "init") and hasattr(result, "update"):
            return optimizers.append((result.init, result.update))
        return result

    return jax.make_jaxpr(call)(*arguments), optimizers[-1]


def _mentioned(code: types.CodeType | None) -> tuple[str, ...]:
    if code is None:
        return ()
    inner = [_mentioned(each) for each in code.co_consts if inspect.iscode(each)]
    return sum(inner, code.co_names)


def _package_of(node: Any) -> str:
    """Where its code is from, whatever `functools.wraps` has made it say."""
    module = node.__globals__.get("__name__") if inspect.isfunction(node) else type(node).__module__
    return str(module).partition(".")[0]


def _is_library(package: str) -> bool:
    return package in (*_LIBRARIES, "jaxlib", "jaxrl", "numpy", *sys.stdlib_module_names)


@functools.cache
def _version(package: str) -> str:
    return metadata.version(package)


def _digest(value: Any) -> str:
    data = value if isinstance(value, bytes) else repr(value).encode()
    return hashlib.sha256(data).hexdigest()[:16]
