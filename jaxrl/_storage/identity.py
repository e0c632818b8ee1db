"""What tells one experiment's results from another's, beside the descriptions of its objects."""

import dataclasses
import hashlib
import inspect
import types
from collections.abc import Mapping
from typing import Any

from jaxrl._loop.problem import place
from jaxrl._storage import provenance

EDITED = "+"
_PLAIN = bool, int, float, str, types.NoneType


def of(experiment: Any, earlier: Mapping[str, Any] | None) -> dict[str, Any]:
    """Keys of an `Experiment`'s `run.json`. `earlier` is the record that it was opened from."""
    firsts = experiment.members[:: len(experiment.seeds)]
    code = _code(experiment) | dict((earlier or {}).get("code", ()))
    return {
        "env_names": [place(member.problem.simulator) for member in firsts],
        "code": sorted(code.items()),
        "init": earlier["init"] if earlier else _init(experiment),
        "data": earlier["data"] if earlier else provenance.of_data(experiment.data),
    }


def with_edits(experiment: Any, earlier: Mapping[str, Any]) -> list[tuple[str, str]]:
    """The key `code` of a resume, in which a class that has been edited has both its digests."""
    code = dict(earlier.get("code", ()))
    for name, digest in _code(experiment).items():
        if not code.setdefault(name, digest).endswith(digest):
            code[name] += EDITED + digest
    return sorted(code.items())


def _init(experiment: Any) -> str | bool:
    return experiment.weights is not None and provenance.fingerprint(experiment.weights)


def _code(experiment: Any) -> dict[str, str]:
    """By name, a digest of each of the user's classes. Comments are no part of it."""
    objects = [experiment.agent, experiment.env, experiment.eval_env, experiment.configs]
    found: dict[str, set[str]] = {}
    for kind in _own_classes(objects):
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
        for name, texts in found.items()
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
