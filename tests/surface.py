"""The public names, and their signatures."""

import dataclasses
import functools
import importlib
import inspect
import pkgutil
import re
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import jaxrl
from jaxrl._evaluation.render import Recording
from jaxrl._loop.make_train import TrainFunction, TrainResult
from jaxrl._training.history import Timing

RETURNED = Recording, Timing, TrainFunction, TrainResult  # met only as results, so with no name


def modules(package: ModuleType = jaxrl) -> Iterator[ModuleType]:
    """Those whose path has no leading underscore."""
    if hasattr(package, "__all__"):
        yield package
    for found in pkgutil.iter_modules(getattr(package, "__path__", [])):
        if not found.name.startswith("_"):
            yield from modules(importlib.import_module(f"{package.__name__}.{found.name}"))


@functools.cache
def surface() -> dict[ModuleType, dict[str, Any]]:
    """Each public name, under the first module that exports it."""
    found: dict[ModuleType, dict[str, Any]] = {}
    for module in modules():
        seen = {(name, id(x)) for names in found.values() for name, x in names.items()}
        own = {name: getattr(module, name) for name in module.__all__}
        found[module] = {
            name: x for name, x in own.items() if not ((name, id(x)) in seen or inspect.ismodule(x))
        }
    return {module: names for module, names in found.items() if names}


def is_defined(value: Any) -> bool:
    """Whether it can have a docstring, as a type alias or a constant cannot."""
    return inspect.isfunction(value) or inspect.isclass(value)


def signature(function: Any) -> str:
    """Without annotations, whose text varies with the versions of Python and JAX."""
    if inspect.isclass(function) and issubclass(function, Exception):
        return "(message)"
    is_module = hasattr(function, "setup") and hasattr(function, "apply")  # Flax adds two fields
    hidden = {"self", *["parent", "name"] * is_module}
    kept = [
        each.replace(annotation=each.empty, default=_shown(each.default))
        for each in inspect.signature(function).parameters.values()
        if each.name not in hidden and not each.name.startswith("_")
    ]
    return str(inspect.Signature(kept))


class _Text(str):
    __repr__ = str.__str__


def _shown(default: Any) -> Any:
    if default is dataclasses.MISSING:
        return _Text("MISSING")
    if default is inspect.Parameter.empty or not callable(default):
        return default
    return _Text(getattr(default, "__name__", f"{type(default).__name__}()"))


def attributes(kind: type) -> list[str]:
    """The fields of a dataclass or a named tuple."""
    if dataclasses.is_dataclass(kind):
        return [each.name for each in dataclasses.fields(kind)]
    return list(getattr(kind, "_fields", ()))


def members(kind: type) -> dict[str, Any]:
    """The public methods, properties and constants that the class itself defines."""
    hidden = {*attributes(kind), "scope", "tree_flatten", "tree_unflatten"}
    return {
        name: getattr(kind, name)
        for name in vars(kind)
        if name not in hidden
        and getattr(kind, name) is not None
        and (name == "__call__" or not name.startswith("_"))
    }


def comment(module: ModuleType, name: str) -> str:
    """The `#:` lines above an alias or a constant."""
    found = re.search(rf"((?:^ *#: .*\n)+) *{name}\b", inspect.getsource(module), re.M)
    return " ".join(re.findall("#: (.*)", found[1])) if found else ""
