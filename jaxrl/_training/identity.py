"""What tells one experiment's results from another's, beside the descriptions of its objects."""

import dataclasses
import hashlib
import inspect
import types
from typing import Any

import jax

from jaxrl._describe.description import describe
from jaxrl._loop.problem import place
from jaxrl._storage import provenance
from jaxrl._training.checkpointing import OBJECTS, OPTIONS
from jaxrl._training.experiment import Experiment

_PLAIN = bool, int, float, str, types.NoneType


def of(experiment: Experiment) -> dict[str, Any]:
    """Under the keys of `run.json`. It keeps no data or weights alive."""
    earlier = getattr(experiment, "record", None)
    start: dict[str, Any] = {"settings": {n: getattr(jax.config, n) for n in provenance._SETTINGS}}
    if earlier:
        start = earlier["starts"][-1] | {"replaced": {n: earlier[n] for n in OBJECTS}}
    return {
        **{name: getattr(experiment, name) for name in OPTIONS},
        "reading": experiment.conventions.reading,
        "begun_in": experiment.conventions.begun_in,
        "ends": experiment.ends,
        "budgets": [int(x.get("steps", experiment.steps)) for x in experiment.configs or [{}]],
        "env_names": env_names(experiment),
        "code": earlier.get("code", {}) if earlier else code(experiment),
        "init": earlier["init"] if earlier else init(experiment),
        "data": earlier["data"] if earlier else provenance.of_data(experiment.data),
        "starts": [*earlier["starts"], start] if earlier else [start],
        # What the last start has, to compare with those before. A member's own agent has axes too.
        "given": of_objects(experiment, ("agent", "env")) if earlier else None,
    }


def of_objects(experiment: Experiment, names: tuple[str, ...] = OBJECTS) -> dict[str, Any]:
    return {name: describe(getattr(experiment, name)) for name in names}


def env_names(experiment: Experiment) -> list[str]:
    """Of each config. An env's description has only the name of its class."""
    return [place(m.problem.simulator) for m in experiment.members[:: len(experiment.seeds)]]


def init(experiment: Experiment) -> str | bool:
    return experiment.weights is not None and provenance.fingerprint(experiment.weights)


def code(experiment: Experiment) -> dict[str, str]:
    """By name, a digest of each of the user's classes. Comments are no part of it."""
    found: dict[str, set[str]] = {}
    for kind in _own_classes([getattr(experiment, name) for name in OBJECTS]):
        described = {spec.name for spec in dataclasses.fields(kind)}
        parts = [
            (name, _content(value))
            for base in filter(_is_own, kind.__mro__)
            for name, value in sorted(vars(base).items())
            if name == "__call__" or not (name.startswith("__") or name in described)
        ]
        found.setdefault(kind.__name__, set()).add(repr(parts))
    return {
        name: hashlib.sha256(repr(sorted(texts)).encode()).hexdigest()[:16]
        for name, texts in sorted(found.items())
    }


def _own_classes(nodes: list[Any]) -> set[type]:
    seen = {}
    while nodes:
        if id(node := nodes.pop()) in seen:
            continue
        seen[id(node)] = node
        if isinstance(node, list | tuple | dict):
            nodes += node.values() if isinstance(node, dict) else node
        elif dataclasses.is_dataclass(type(node)):
            nodes += getattr(node, "__dict__", {}).values()
    kinds = set(map(type, seen.values()))
    return {kind for kind in kinds if dataclasses.is_dataclass(kind) and _is_own(kind)}


def _is_own(kind: type) -> bool:
    return kind.__module__.partition(".")[0] not in ("jaxrl", "flax", "builtins")


def _content(node: Any) -> Any:
    """A method's bytecode and the numbers that it closes over, or an attribute's plain value."""
    if isinstance(node, types.CodeType):
        return node.co_code, node.co_names, list(map(_content, node.co_consts))
    if isinstance(node, tuple):
        return list(map(_content, node))
    if isinstance(node, _PLAIN):
        return node
    if isinstance(node, property | staticmethod | classmethod):
        return _content(node.fget if isinstance(node, property) else node.__func__)
    if not (inspect.isfunction(node) and inspect.isfunction(function := inspect.unwrap(node))):
        return None
    cells = [x.cell_contents for x in function.__closure__ or () if x != types.CellType()]
    values = [x for x in [*cells, *(function.__defaults__ or ())] if isinstance(x, _PLAIN)]
    return _content(function.__code__), values
