"""Finds the methods that an agent's class would never call, by the names in its code."""

import dis
import functools
import inspect
import itertools
from collections.abc import Iterator
from typing import Any

from jaxrl import Agent, ConfigError


def reached(kind: type, name: str) -> set[Any]:
    """The functions of a class that its method `name` may come to call, itself included."""
    found: set[Any] = set()

    def visit(name: str, classes: tuple[type, ...]) -> None:
        owner = next((each for each in classes if name in vars(each)), None)
        function = inspect.unwrap(vars(owner)[name]) if owner else None
        if owner and inspect.isfunction(function) and function not in found:
            found.add(function)
            later = classes[classes.index(owner) + 1 :]
            pairs = list(_name_pairs(function.__code__))
            for called in (second for first, second in pairs if first == "self"):
                visit(called, kind.__mro__)
            names = {second for _, second in pairs}
            if name in names and names & {"super", *(each.__name__ for each in later)}:
                visit(name, later)

    visit(name, kind.__mro__)
    return found


def _name_pairs(code: Any) -> Iterator[tuple[str, str]]:
    """Each name in the code, after the one before it: `self.loss` gives ("self", "loss")."""
    values = [step.argval for step in dis.get_instructions(code)]
    flat = [x for value in values for x in (value if isinstance(value, tuple) else [value])]
    yield from itertools.pairwise(["", *(x for x in flat if isinstance(x, str))])
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _name_pairs(inner)


@functools.lru_cache(maxsize=256)
def check_bases(kind: type) -> None:
    """Raise a `ConfigError` if one base would skip a method by which another differs."""
    for mix in kind.__mro__:
        bases = [base for base in mix.__bases__ if issubclass(base, Agent)]
        for base, other in ((a, b) for a in bases for b in bases if a is not b):
            classes = [each for each in base.__mro__ if each not in other.__mro__]
            changes = {x for each in classes for x in vars(each).values() if inspect.isfunction(x)}
            for caller in _inherited(kind, other, base):
                if skipped := (reached(base, caller) & changes) - reached(kind, caller):
                    raise ConfigError(
                        f"{mix.__name__} mixes {base.__name__} and {other.__name__}, but "
                        f"{other.__name__}.{caller} would skip "
                        f"{min(each.__qualname__ for each in skipped)}. Define {caller} in "
                        f"{mix.__name__}, or use an extension in place of one base."
                    )


def _inherited(kind: type, other: type, base: type) -> list[str]:
    """The methods that `kind` takes from `other`, and in which that differs from `base`."""
    return [
        name
        for name, function in inspect.getmembers(other, inspect.isfunction)
        if not name.startswith("__")
        and getattr(kind, name) is function is not getattr(base, name, 0)
    ]
