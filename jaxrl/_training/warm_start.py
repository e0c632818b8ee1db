"""Starts a run from the weights of an earlier one."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl._core.agent import Agent
from jaxrl._core.errors import ConfigError


def weights_of(earlier: Any, agent: Agent) -> dict[str, Any] | None:
    """The fields that `agent` counts as weights, from a `Run` or a result of `make_train`."""
    if earlier is None:
        return None
    state = getattr(getattr(earlier, "state", None), "agent", None)
    if state is None:
        raise ConfigError(f"init must be an earlier Run, but got {type(earlier).__name__}.")
    try:
        return {path: _get(state, path) for path in agent.weights}
    except AttributeError as error:
        message = f"init has no {error.name}, which {type(agent).__name__} needs."
        raise ConfigError(message) from error


def apply(state: Any, weights: dict[str, Any]) -> Any:
    """A fresh agent state with `weights` put in."""
    fresh = {path: _get(state, path) for path in weights}
    needed, given = _shapes(fresh), _shapes(weights)
    for path in sorted(needed.keys() | given.keys()):
        if needed.get(path) != given.get(path):
            raise ConfigError(
                f"init does not fit: {path} is {given.get(path, 'absent')} in the earlier run, but "
                f"{needed.get(path, 'absent')} here. Use the same networks, normalisers and spaces."
            )
    for path, value in weights.items():
        state = _set(state, path, value)
    return state


def _get(node: Any, path: str) -> Any:
    for name in path.split("."):
        node = None if node is None else getattr(node, name)
    return node


def _set(node: Any, path: str, value: Any) -> Any:
    if node is None:
        return None
    name, _, rest = path.partition(".")
    change = {name: _set(getattr(node, name), rest, value) if rest else value}
    return node._replace(**change) if hasattr(node, "_replace") else node.replace(**change)


def _shapes(tree: Any) -> dict[str, tuple[int, ...]]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(p, simple=True, separator="/"): jnp.shape(x) for p, x in leaves}
