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
    missing = [name for name in agent.weights if not hasattr(state, name)]
    if missing:
        raise ConfigError(f"init has no {', '.join(missing)}, which {type(agent).__name__} needs.")
    return {name: getattr(state, name) for name in agent.weights}


def apply(state: Any, weights: dict[str, Any]) -> Any:
    """A fresh agent state with `weights` put in."""
    fresh = {name: getattr(state, name) for name in weights}
    needed, given = _shapes(fresh), _shapes(weights)
    for path in sorted(needed.keys() | given.keys()):
        if needed.get(path) != given.get(path):
            raise ConfigError(
                f"init does not fit: {path} is {given.get(path, 'absent')} in the earlier run, but "
                f"{needed.get(path, 'absent')} here. Use the same networks, normalisers and spaces."
            )
    return state._replace(**weights) if isinstance(state, tuple) else state.replace(**weights)


def _shapes(tree: Any) -> dict[str, tuple[int, ...]]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(p, simple=True, separator="/"): jnp.shape(x) for p, x in leaves}
