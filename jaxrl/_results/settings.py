"""Everything that decides what a config learns, in one form however it was spelled."""

import hashlib
import itertools
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from jaxrl._describe.description import changes, has_own
from jaxrl._describe.privacy import is_withheld, without_secrets
from jaxrl._loading import legacy, objects
from jaxrl._loop.problem import place

Settings = dict[str, Any]  # hashable values, by the names that a sweep's axes have
#: The names that are no field of the agent or of an env.
GENERAL = (
    "steps",
    "earlier_steps",
    "stop_at",
    "evaluations",
    "init",
    "replicas",
    "x64",
    "matmul_precision",
    "begun_in",
    "reading",
    "changed",
    "schedule",
)
# A field of an agent that has one of these names goes by "agent.<name>".
_TAKEN = {*GENERAL, "agent", "env", "eval_env", "data", "name", "config", "seed", "status", "step"}
_WHOLE = "agent", "env", "steps"  # the axes that are no field


class Opaque(NamedTuple):
    """What has no short text, such as a function or a data set."""

    name: str
    digest: str

    @classmethod
    def of(cls, name: str, content: Any) -> "Opaque":
        return cls(name, hashlib.sha256(repr(content).encode()).hexdigest())


class Config(NamedTuple):
    settings: Settings
    end: int  # the step at which it ends, to which `settings["steps"]` is rounded
    axes: tuple[str, ...]  # as its sweep spelled them
    env_name: str | None
    code: Mapping[str, str]  # by name, digests of the user's classes


def configs(record: Mapping[str, Any]) -> list[Config]:
    """Those of a `run.json`. Only its text is read: nothing that it names is built."""
    record = legacy.completed(dict(record))
    described = [{"dict": {}}] if record["configs"] is None else record["configs"]["list"]
    names = record.get("env_names") or [None] * len(described)
    code = {str(kind): str(digest) for kind, digest in record.get("code", ())}
    general = _general(record)
    agent = _of_agent(record["agent"])
    env = _flat(_trained_in(record["env"], record["eval_env"]), "env")
    evaluated = _flat(record["eval_env"], "eval_env")
    twins: dict[str, int] = {}
    result = []
    for config, end, name in zip(described, record["ends"], names, strict=True):
        axes = {
            axis if axis in _WHOLE or axis.startswith("env.") else _of_field(axis): node
            for axis, node in without_secrets(config)["dict"].items()
        }
        # Two of the user's objects on an axis may have one description.
        twin = twins[repr(axes)] = twins.get(repr(axes), -1) + 1
        settings = general | (_of_agent(axes["agent"]) if "agent" in axes else agent)
        settings |= _flat(axes["env"], "env") if "env" in axes else env
        for axis, node in sorted(axes.items()):
            path = axis if axis in _WHOLE else _set(settings, axis, node)
            if twin and has_own(node):
                settings[path] = Opaque.of(name_of(settings[path]), (settings[path], twin))
        is_same = evaluated == {f"eval_{n}": x for n, x in settings.items() if is_of(n, "env")}
        settings |= {} if is_same or record["eval_env"] is None else evaluated
        budgets = [int(x) for x in (axes.get("steps", record["steps"]), *record["later_steps"])]
        *others, settings["steps"] = (budget for budget, _ in itertools.groupby(budgets))
        settings["earlier_steps"] = tuple(others)
        result.append(Config(settings, int(end), tuple(axes), name and str(name), code))
    return result


def is_of(name: str, owner: str) -> bool:
    return name == owner or name.startswith(f"{owner}.")


def is_of_task(name: str) -> bool:
    return is_of(name, "env") or is_of(name, "eval_env")


def name_of(value: Any) -> str:
    return value.name if isinstance(value, Opaque) else str(value)


def default_env_name(settings: Settings) -> str:
    """For a record without `env_names`."""
    if settings["env"] is None:
        return place(None)
    return name_of(settings.get("env.label") or settings.get("env.unwrapped") or settings["env"])


def _general(record: Mapping[str, Any]) -> Settings:
    stops = record["stop_at"] is not None  # Evaluations then decide when training ends.
    evaluations = int(record["num_evals"]), int(record["eval_episodes"])
    jax_settings = record["starts"][-1].get("settings", {})
    init = record["init"]
    if init is True:  # Which weights is not known, so they are taken for this folder's own.
        init = record["starts"][0].get("time"), record["seeds"]
    return {
        "stop_at": _leaf(record["stop_at"]),
        **({"evaluations": evaluations} if stops else {}),
        "init": Opaque.of("", init) if init else None,
        "data": _data(record["data"]) if record["data"] else None,
        "replicas": int(record["replicas"]),
        "x64": bool(jax_settings.get("jax_enable_x64")),
        "matmul_precision": str(jax_settings.get("jax_default_matmul_precision") or "default"),
        "begun_in": int(record["begun_in"]),
        "reading": int(record["reading"]),
        "changed": _changed(record),
        "schedule": Opaque.of("", record["schedule"]) if record.get("schedule") else None,
    }


def _data(data: Mapping[str, Any]) -> Opaque:
    path = (data.get("loaded_with") or {"dict": {}})["dict"].get("path")
    path = path["withheld"] if is_withheld(path) else path
    return Opaque(PurePath(path).name if isinstance(path, str) else "", str(data["fingerprint"]))


def _changed(record: Mapping[str, Any]) -> tuple[str, ...]:
    """The values that a resume has replaced on the way."""
    now = record.get("given") or record
    return tuple(
        str(change)
        for name in ("agent", "env")
        for start in record["starts"]
        for change in changes(start.get("replaced", {}).get(name, now[name]), now[name], ())
    )


def _trained_in(env: Any, eval_env: Any) -> Any:
    if env is not None or eval_env is None:
        return env
    return next(iter(eval_env["dict"].values())) if "dict" in eval_env else eval_env


def _of_agent(node: Any) -> Settings:
    found = _flat(node, "agent")
    kind = {"agent": found.pop("agent")}
    return kind | {_of_field(name.removeprefix("agent.")): x for name, x in found.items()}


def _of_field(name: str) -> str:
    return f"agent.{name}" if name.partition(".")[0] in _TAKEN else name


def _set(settings: Settings, name: str, node: Any) -> str:
    """As `replace` would, for an axis. Returns the name that it has set."""
    drawn = name.replace("env.", "env.ranges.", 1)
    if name.startswith("env.") and drawn in settings:  # `envs.randomize` takes one value too
        name = drawn
        node = node if isinstance(node, list | dict) else [node, node]
    elif name == "env.max_episode_steps" and isinstance(node, int):
        node *= settings.get("env.repeats", 1)  # `ActionRepeat` sets that of the env within
    for inner in [each for each in settings if each.startswith(f"{name}.")]:
        del settings[inner]
    settings |= _flattened(node, name)
    return name


def _flat(node: Any, name: str) -> Settings:
    return _flattened(without_secrets(node), name)


def _flattened(node: Any, name: str) -> Settings:
    node = node.get("list", node) if isinstance(node, dict) else node
    if isinstance(node, list) and any(isinstance(x, dict) and "float" not in x for x in node):
        parts = _parts(dict(enumerate(node)), name)
        return parts | {name: tuple(name_of(parts[f"{name}.{i}"]) for i in range(len(node)))}
    if isinstance(node, dict) and "dict" in node:
        # The first of several evaluation envs gives the return. Other dicts have no order.
        keys = tuple(node["dict"] if name == "eval_env" else sorted(node["dict"]))
        return _parts(node["dict"], name) | {name: keys}
    if not (isinstance(node, dict) and "traced" in node):
        return {name: _leaf(node)}
    # The keywords with which a user's function has made an env need not be its fields.
    fields = node.get("keywords", {}).get("dict", {}) | node["traced"] | node["static"]
    kind = str(node.get("type") or node["env"])
    if "type" in node and not node.get("own"):  # A later release may have added fields.
        fields = objects.defaults(kind) | fields
    if kind == "Partial" and not (fields["args"] or fields["keywords"]["dict"]):
        # A traced field holds a function in this.
        return _flattened(fields["function"] | {"jaxpr": node.get("jaxpr")}, name)
    if isinstance(inner := fields.get("env"), dict) and "traced" in inner:  # a wrapper
        within = _flattened(fields.pop("env"), name)
        own = _parts(fields, name)
        shadowed = {f"{n}.within.{len(within)}": within[n] for n in own.keys() & within.keys()}
        wrappers = (kind, *within.get(f"{name}.wrappers", ()))
        return within | shadowed | own | {f"{name}.wrappers": wrappers}
    digest = (node.get("jaxpr") or {}).get("sha256")
    return _parts(fields, name) | {name: Opaque(kind, str(digest)) if digest else kind}


def _parts(fields: Mapping[Any, Any], name: str) -> Settings:
    return {n: x for key, y in fields.items() for n, x in _flattened(y, f"{name}.{key}").items()}


def _leaf(node: Any) -> Any:
    if isinstance(node, float):
        # Training computes in float32, so np.float32(1e-3) is 1e-3.
        with np.errstate(over="ignore"):
            return float(str(np.float32(node)))
    if isinstance(node, list):
        return tuple(map(_leaf, node))
    if not isinstance(node, dict):
        return node
    if "float" in node:
        return node["float"] if node["float"] == "nan" else float(node["float"])
    if "array" in node:
        values = _leaf(node["array"])
        if len(node["shape"]) == 1 and node["shape"][0] <= 4:  # One value stands for all.
            return values * node["shape"][0] if len(values) == 1 else values
        return Opaque.of("array", (values, node["shape"]))
    return Opaque.of(str(node.get("withheld", "array")), sorted(node.items()))
