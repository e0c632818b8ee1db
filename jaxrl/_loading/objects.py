"""Builds jaxrl's own objects from their descriptions, and recognises the user's.

Names are looked up in a fixed table, so nothing that a file names is ever imported.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxrl._core import Box, Discrete, MultiDiscrete
from jaxrl._describe.description import brief, changes, describe, edits
from jaxrl._utils import leaves
from jaxrl._utils.errors import ConfigError, warn


class Foreign(Exception):
    """The description holds something that only the user can supply."""


@contextlib.contextmanager
def naming_damage(path: Path) -> Iterator[None]:
    """For reading JSON that is valid, but may not be what jaxrl wrote."""
    try:
        yield
    except (AttributeError, KeyError, TypeError, Foreign) as error:
        raise ConfigError(f"{path} is damaged ({type(error).__name__}: {error}).") from error


def build(node: Any) -> Any:
    if isinstance(node, list):
        return tuple(map(build, node))
    if not isinstance(node, dict):
        return node
    if node.get("own"):
        raise Foreign(brief(node))
    if "float" in node:
        return float(node["float"])
    if "list" in node:
        return list(build(node["list"]))
    if "dict" in node:
        return {name: build(value) for name, value in node["dict"].items()}
    if "array" in node:
        return np.resize(np.array(build(node["array"]), node["dtype"]), node["shape"])
    if node.get("type") == "Teacher":
        return _teacher(node)
    values = build({"dict": node["traced"] | node["static"]})
    if "env" in node:
        return _env(node["env"], values)
    if node["type"] not in (types := _types()):
        raise Foreign(brief(node))
    return types[node["type"]](**values)


def reopen(name: str, stored: Any, given: Any, source: str) -> Any:
    """The object that was stored, with its stored values. `given` lends what is the user's own."""
    found, edited = _differences(name, stored, given, source) if given is not None else ([], [])
    try:
        return build(stored)
    except Foreign as foreign:
        if given is None:
            raise ConfigError(
                f"The {name} of {source} uses {foreign}, which jaxrl cannot build by itself. Pass "
                f"it back as {name}=..., in Python."
            ) from None
    values = leaves.named(given)
    for change in found:
        path = "/".join(change.path[1:])
        if path not in values or (isinstance(change.old, dict) and change.old.get("own")):
            raise ConfigError(f"{change}, but {source} opens only with what it was trained with.")
        values[path] = build(change.old)
    _warn_of_edits(edited, source)
    return leaves.with_leaves(given, values) if found else given


def for_resume(name: str, stored: Any, given: Any, source: str) -> Any:
    """The object to go on with: `given` if there is one, whose traced values may be new."""
    if given is None:
        return reopen(name, stored, None, source)
    found, edited = _differences(name, stored, given, source)
    _warn_of_edits(edited, source)
    if found:
        message = f"{source} goes on with changes: {'; '.join(map(str, found))}."
        warn(message)
    return given


def _differences(name: str, stored: Any, given: Any, source: str) -> tuple[list[Any], list[str]]:
    described = describe(given)
    found = list(changes(stored, described, (name,)))
    for change in found:
        if change.static:
            raise ConfigError(
                f"{change}. That is static, so {source} cannot take the change. Use the stored "
                "value, or start a new run from this one's weights with init=."
            )
    return found, list(edits(stored, described, (name,)))


def _warn_of_edits(edited: list[str], source: str) -> None:
    if edited:
        warn(
            f"{source} was trained with another {', '.join(edited)}: a value or its code has "
            "changed. The one given now takes its place. If you did not mean that, pass the "
            "original."
        )


def _teacher(node: dict[str, Any]) -> Any:
    if not isinstance(file := node["static"]["_file"], str):
        raise Foreign("a Teacher's policy")
    try:
        teacher = _types()["Teacher"](file, weight=build(node["traced"]["weight"]))
    except ConfigError as error:
        raise Foreign(f"a Teacher's policy ({error})") from error
    if any(changes(node, describe(teacher), ())):
        raise Foreign(f"a Teacher's policy ({file} now holds another)")
    return teacher


def _env(name: str, params: dict[str, Any]) -> Any:
    from jaxrl import envs

    if ":" in name:  # Gymnasium would import the module before the colon
        raise Foreign(name)
    try:
        return envs.make(name, **params)
    except ConfigError as error:  # as when the user's own code registers it
        raise Foreign(f"{name} ({error})") from error


def _types() -> dict[str, Any]:
    from jaxrl import agents, extensions, tuning
    from jaxrl.envs import probes
    from jaxrl.envs._wrappers import randomized
    from jaxrl.envs._wrappers import wrappers as _wrappers
    from jaxrl.parts import networks, recurrent, schedules, transformers

    public = [
        getattr(module, name)
        for module in (agents, extensions, probes, tuning)
        for name in module.__all__
    ]
    parts = (
        networks.MLP,
        networks.CNN,
        networks.Simba,
        recurrent.GRU,
        recurrent.S5,
        transformers.Transformer,
        schedules.Linear,
        schedules.Cosine,
    )
    wrappers = (
        _wrappers.Hidden,
        _wrappers.FrameStack,
        _wrappers.ActionRepeat,
        randomized.Randomized,
    )
    kinds = [*public, *parts, *wrappers, Box, Discrete, MultiDiscrete]
    return {kind.__name__: kind for kind in kinds if isinstance(kind, type)}
