"""Builds jaxrl's own objects from their descriptions, and recognises the user's.

Names are looked up in a fixed table, so nothing that a file names is ever imported.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl._core import Box, Discrete, MultiDiscrete
from jaxrl._core.struct import with_attributes
from jaxrl._describe.description import KEYWORDS, brief, changes, describe, edits, has_own, is_alike
from jaxrl._loading import lent
from jaxrl._utils import leaves
from jaxrl._utils.errors import ConfigError, warn


class Foreign(Exception):
    """The description holds something that only the user can supply."""


class NotPassedBack(ConfigError):
    """A `Foreign` that the user has not supplied."""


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
    except Foreign:
        if given is None:
            return _from_the_loan(name, stored, source)
    values = leaves.named(given)
    for change in found:
        path = "/".join(change.path[1:])
        if path not in values or (isinstance(change.old, dict) and change.old.get("own")):
            raise ConfigError(f"{change}, but {source} opens only with what it was trained with.")
        values[path] = build(change.old)
    _warn_of_edits(edited, source)
    return leaves.with_leaves(given, values) if found else given


def rebuilt(node: Any, like: Any = None) -> Any:
    """`build`, where the user's own parts come from `like` or from the current loan."""
    if like is not None and not any(changes(node, describe(like), ())):
        return like
    try:
        return build(node)
    except Foreign:
        if lent.current.get() is None:
            raise
        if isinstance(node, list) or "list" in node:
            items = node if isinstance(node, list) else node["list"]
            likes = dict(enumerate(like)) if isinstance(like, tuple | list) else {}
            found = [rebuilt(item, likes.get(i)) for i, item in enumerate(items)]
            return tuple(found) if items is node else found
        if "dict" in node and not node.get("own"):
            likes = dict(like) if isinstance(like, Mapping) else {}
            return {name: rebuilt(item, likes.get(name)) for name, item in node["dict"].items()}
        if "traced" not in node:
            raise
    if like is not None and is_alike(node, describe(like)):
        return _onto(node, like)
    if (best := _best_offer(node)) is not None:
        return best
    if node.get("own") or node.get("type") not in _types().keys() - {"Teacher"}:
        raise Foreign(brief(node))
    return _types()[node["type"]](**rebuilt({"dict": node["traced"] | node["static"]}))


def _from_the_loan(name: str, stored: Any, source: str) -> Any:
    try:
        found = rebuilt(stored)
    except Foreign as foreign:
        raise NotPassedBack(
            f"The {name} of {source} uses {foreign}, which jaxrl cannot build by itself. Pass "
            f"it back as {name}=..., in Python."
        ) from None
    _warn_of_edits(list(edits(stored, describe(found), (name,))), source)
    return found


class _Fit(NamedTuple):
    name: str
    found: Any  # with the stored values
    misfit: int  # edited functions, and fields that only it or only the description has
    distance: int  # values that had to be restored


def _best_offer(node: dict[str, Any]) -> Any:
    """The lent object that is nearest to `node`, with the stored values."""
    loan: Any = lent.current.get()
    values = {}
    for name, item in (node["traced"] | node["static"]).items() if node.get("own") else ():
        with contextlib.suppress(Foreign):
            values[name] = build(item)
    keywords = build(node.get("keywords", {"dict": {}}))
    fits = []
    for name, offer in loan.offers(node.get("type"), values, keywords).items():
        described = {"env": offer} if isinstance(offer, str) else describe(offer)
        if not is_alike(node, described):
            continue
        try:
            found = _onto(node, offer)
        except Foreign as foreign:
            loan.faults[name] = f"{name} lacks {foreign}."
            continue
        now = describe(found)
        if any(changes(node, now, ())):
            loan.faults[name] = f"In {name}, {next(changes(node, now, ()))}."
            continue
        unknown = (node["traced"] | node["static"]).keys() ^ (now["traced"] | now["static"]).keys()
        misfit = len(unknown) + len(list(edits(node, now, ())))
        fits.append(_Fit(name, found, misfit, len(list(changes(node, described, ())))))
    if not fits:
        return None
    best, *others = sorted(fits, key=lambda fit: (fit.misfit, fit.distance))
    code: Any = jax.tree.structure(best.found)  # its class, and its static fields
    for other in (each for each in others if each.misfit == best.misfit):
        is_level = other.distance == best.distance or type(other.found) is not type(best.found)
        if is_level and code != jax.tree.structure(other.found):
            raise ConfigError(
                f"{best.name} and {other.name} differ in code that a folder cannot tell apart. "
                "Name one, or for a sweep of both, pass them back as configs=..., in Python."
            )
    loan.used.add(best.name)
    return best.found


def _onto(node: dict[str, Any], like: Any) -> Any:
    """`like`, which is of the same kind as `node`, with the stored values."""
    from jaxrl import envs
    from jaxrl.envs._mjcf.env import MjcfEnv

    stored = node["traced"] | node["static"]
    if isinstance(like, MjcfEnv):  # No name makes it, so it keeps its file and its functions.
        stored = {name: x for name, x in stored.items() if not has_own(x)}
    elif "env" in node:  # The user has named it, so it may import what it needs.
        likes = (
            {} if isinstance(like, str) else {n: x for p in like._recipe() for n, x in p.items()}
        )
        if ":" in str(stored.get("env_id")) and stored["env_id"] != likes.get("env_id"):
            raise Foreign(f"env_id={brief(stored['env_id'])}")
        return envs.make(node["env"], **rebuilt({"dict": stored}, likes))
    if not dataclasses.is_dataclass(like) or isinstance(like, type):
        raise Foreign(f"the stored values of {brief(node)}")
    names = [spec.name for spec in dataclasses.fields(like) if spec.init and spec.name in stored]
    found = dataclasses.replace(like, **{n: rebuilt(stored[n], getattr(like, n)) for n in names})
    keywords = getattr(like, "__dict__", {}).get(KEYWORDS)
    return with_attributes(found, **{KEYWORDS: keywords}) if keywords else found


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

    # Gymnasium would import the module before a colon, and its envs for old Gym pass on an id.
    if ":" in name or ":" in str(params.get("env_id")):
        raise Foreign(name)
    try:
        return envs.make(name, **params)
    except ConfigError as error:  # as when the user's own code registers it
        raise Foreign(f"{name} ({error})") from error


@functools.cache
def defaults(kind: str) -> dict[str, Any]:
    """Described, what `build` gives the fields of jaxrl's class that a description lacks."""
    found: Any = _types().get(kind)
    specs = dataclasses.fields(found) if dataclasses.is_dataclass(found) else ()
    given = (spec for spec in specs if spec.default is not dataclasses.MISSING)
    return {x.name: describe(x.default) for x in given if x.name not in ("parent", "name")}


def _types() -> dict[str, Any]:
    from jaxrl import agents, extensions, tuning
    from jaxrl.envs import probes
    from jaxrl.envs._wrappers import curriculum, multi_task, randomized, trials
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
        networks.MOORE,
        networks.Simba,
        networks.InvertedResidual,
        recurrent.GRU,
        recurrent.MinGRU,
        recurrent.S5,
        transformers.GTrXL,
        transformers.Transformer,
        schedules.Linear,
        schedules.Cosine,
    )
    wrappers = (
        _wrappers.Hidden,
        _wrappers.FrameStack,
        _wrappers.ActionRepeat,
        randomized.Randomized,
        trials.Trials,
        curriculum.Curriculum,
        multi_task.MultiTask,
    )
    kinds = [*public, *parts, *wrappers, Box, Discrete, MultiDiscrete]
    return {kind.__name__: kind for kind in kinds if isinstance(kind, type)}
