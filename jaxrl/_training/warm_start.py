"""Starts a run from the weights of an earlier one."""

from typing import Any

import jax.numpy as jnp

from jaxrl._core import leaves, migrations
from jaxrl._core.agent import Agent
from jaxrl._core.errors import ConfigError

Weights = dict[str, Any]  # leaves of an agent's state, by name


def weights_of(earlier: Any, *agents: Agent) -> Weights | None:
    """What these agents count as weights, from a `Run` or a result of `make_train`."""
    if earlier is None:
        return None
    state = getattr(getattr(earlier, "state", None), "agent", None)
    if state is None:
        raise ConfigError(f"init must be an earlier Run, but got {type(earlier).__name__}.")
    return _of(state, [field for agent in agents for field in agent.weights])


def apply(agent: Agent, state: Any, weights: Weights) -> Any:
    """A fresh state of `agent` with `weights` put in."""
    needed, given = _of(state, agent.weights), leaves.under(weights, agent.weights)
    if not needed:
        raise ConfigError(
            f"init has nothing to set: the state of {type(agent).__name__} has none of its "
            f"weights, {agent.weights}. Name its fields in the class attribute `weights`."
        )
    given = migrations.apply(given, needed)  # a resumed run reads them from its folder
    leaves.check_shapes(given, needed, "the earlier run")
    return leaves.with_leaves(state, given)


def _of(state: Any, fields: Any) -> Weights:
    return {n: x for n, x in leaves.under(leaves.named(state), fields).items() if jnp.size(x)}
