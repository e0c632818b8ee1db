"""`load_policy`."""

import collections
import types
from typing import Any

import jax

from jaxrl._compile import tracing
from jaxrl._core import Agent, columns
from jaxrl._loading import legacy, objects
from jaxrl._loading.legacy.arrays import migrated
from jaxrl._policy import policy_file, spot_checks
from jaxrl._policy.policy import Policy
from jaxrl._utils.files import PathLike, as_path

_FOR_LEARNING = ("optimizer", "learning_rate", "clip", "surrogate", "step_size", "entropy_coef")


def load_policy(path: PathLike, *, agent: Agent | None = None) -> Policy:
    """Open what `Policy.save` wrote. Pass `agent` if it, or a network of it, is your own.

    >>> run.policy.save("policy.npz")
    >>> actions = jaxrl.load_policy("policy.npz")(obs)
    """
    tracing.afresh()
    file = as_path("path", path)
    header, arrays = policy_file.read(file)
    agent = policy_file.without_extensions(agent)
    with objects.naming_damage(file):
        described = header["agent"] if agent is not None else _for_acting(header["agent"])
        stored: Agent = objects.reopen("agent", described, agent, str(file))
        names = "observation_space", "action_space"
        env = types.SimpleNamespace(**{name: _spaces(header[name]) for name in names})
        env._frame_shapes = objects.build(header.get("frame_shapes"))
        spec = legacy.conventions(header).spec(env)
        named = columns.from_json(header.get("columns"))
    shapes = jax.eval_shape(lambda: stored.init(jax.random.key(0), spec))
    blank = Policy._of(stored, shapes, env, spec).replace(_columns=named)
    policy: Policy = policy_file.with_unused(blank, migrated(stored, arrays), str(file))
    spot_checks.check(policy, header.get("actions"), str(file), "Pass the agent as it was then.")
    return policy


def _spaces(node: Any) -> Any:
    """A named tuple of the user's is made anew, with the same names."""
    if isinstance(node, list):
        return tuple(map(_spaces, node))
    if "dict" in node and not node.get("own"):
        return {name: _spaces(each) for name, each in node["dict"].items()}
    if node.get("own") and (fields := node.get("traced")):
        kind: Any = collections.namedtuple(node["type"], fields)  # type: ignore[misc]
        return kind(*map(_spaces, fields.values()))
    return objects.build(node)


def _for_acting(agent: dict[str, Any]) -> dict[str, Any]:
    """In our agents, an optax schedule or optimiser only bears on learning, so it is left out."""

    def is_needed(name: str, node: Any) -> bool:
        return name not in _FOR_LEARNING or not (isinstance(node, dict) and node.get("own"))

    parts = "traced", "static"
    return agent | {p: {n: x for n, x in agent[p].items() if is_needed(n, x)} for p in parts}
