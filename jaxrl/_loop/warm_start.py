"""Starts a run from the weights of an earlier one."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxrl._core import leaves, migrations
from jaxrl._core.agent import Agent
from jaxrl._core.errors import ConfigError, warn

Weights = dict[str, Any]  # leaves of an agent's state, by name
_READINGS = "activation", "distribution", "v_min", "v_max"  # change what weights mean, but no shape


def weights_of(earlier: Any, *agents: Agent) -> Weights | None:
    """What these agents count as weights, from a `Run` or a result of `make_train`."""
    if earlier is None:
        return None
    state = getattr(getattr(earlier, "state", None), "agent", None)
    if state is None:
        raise ConfigError(f"init must be an earlier Run, but got {type(earlier).__name__}.")
    for name in _READINGS if hasattr(earlier, "agent") else ():
        old, *new = (getattr(agent, name, ()) for agent in (earlier.agent, *agents))
        for value in new:
            if all(isinstance(x, str | float) for x in (old, value)) and old != value:
                warn(f"init's weights were trained with {name}={old!r}, but this is {value!r}.")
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
    if "weights" not in vars(type(agent)) and (left_out := _left_out(state, agent.weights)):
        kind = type(agent).__name__
        warn(
            f"init does not copy {', '.join(left_out)}, so {kind} starts that afresh. To copy it, "
            f"give {kind} the class attribute weights = {(*agent.weights, *left_out)}. If it is "
            f"meant to start afresh, say so with weights = {agent.weights}."
        )
    return leaves.with_leaves(state, given)


def _left_out(state: Any, fields: Any) -> list[str]:
    """The user's own fields that may hold a network: arrays of floats, outside any optimiser."""
    ours = [kind for kind in type(state).__mro__ if kind.__module__.startswith("jaxrl.")]
    known = [name for kind in ours for name in getattr(kind, "__dataclass_fields__", ())]
    arrays = leaves.named(leaves.without_optimizers(state))
    covered = leaves.under(arrays, [*fields, *known])
    names = [
        name.partition("/")[0]
        for name, x in arrays.items()
        if name not in covered and np.ndim(x) and jnp.issubdtype(x.dtype, jnp.floating)
    ]
    return list(dict.fromkeys(names))


def _of(state: Any, fields: Any) -> Weights:
    return {n: x for n, x in leaves.under(leaves.named(state), fields).items() if jnp.size(x)}
