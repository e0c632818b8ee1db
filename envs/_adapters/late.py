"""Puts off the imports that a simulator needs only for drawing."""

import contextlib
import importlib
import sys
import types
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def put_off(*names: str) -> Iterator[None]:
    """Code that imports one of these inside the block gets a stand-in, which loads it when used.

    The stand-ins leave `sys.modules` with the block, so all other code gets the real modules.
    """
    absent = [name for name in names if name.partition(".")[0] not in sys.modules]
    stand_ins = {name: _StandIn(name) for name in absent}
    for name, stand_in in stand_ins.items():
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(stand_ins[parent], child, stand_in)
    sys.modules.update(stand_ins)
    try:
        yield
    finally:
        _withdraw()


class _StandIn(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # Importing and inspecting ask for these.
            raise AttributeError(name)
        _withdraw()
        return getattr(importlib.import_module(self.__name__), name)


def _withdraw() -> None:
    for name, module in list(sys.modules.items()):
        if type(module) is _StandIn:
            del sys.modules[name]
