"""Starts a run from the weights of an earlier one."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxrl._core import Agent
from jaxrl._core.conventions import Conventions
from jaxrl._utils import leaves
from jaxrl._utils.errors import ConfigError

Weights = dict[str, Any]  # leaves of an agent's state, by name
_MEANINGS = "activation", "distribution", "v_min", "v_max"  # change what weights mean, but no shape


def conventions_of(earlier: Any) -> Conventions:
    """Those that the weights of an earlier run, or of none, are made for."""
    return Conventions.of(getattr(getattr(earlier, "policy", None), "spec", None))


def weights_of(earlier: Any, *agents: Agent) -> Weights | None:
    """What these agents count as weights, from a `Run` or a result of `make_train`."""
    if earlier is None:
        return None
    state = getattr(getattr(earlier, "state", None), "agent", None)
    if state is None:
        raise ConfigError(f"init must be an earlier Run, but got {type(earlier).__name__}.")
    for name in _MEANINGS if hasattr(earlier, "agent") else ():
        old, *new = (getattr(agent, name, ()) for agent in (earlier.agent, *agents))
        for value in new:
            if all(isinstance(x, str | float) for x in (old, value)) and old != value:
                raise ConfigError(
                    f"init's weights were trained with {name}={old!r}, and would mean something "
                    f"else with {value!r}. Use the same, or train from scratch."
                )
    fields = [field for agent in agents for field in _fields(agent, state)]
    # An extension takes the weights of one in the same place only if that is of its kind.
    before = getattr(earlier, "agent", agents[0]).all_extensions
    pairs = (
        pair
        for agent in agents
        for pair in enumerate(zip(before, agent.all_extensions, strict=False))
    )
    unlike = tuple(f"extensions.{i}." for i, (old, new) in pairs if type(old) is not type(new))
    return _of(state, [field for field in fields if not field.startswith(unlike)])


def weight_fields(agent: Agent) -> list[str]:
    """Its `weights`, and those of its extensions."""
    numbered = enumerate(agent.all_extensions)
    return [*agent.weights, *(f"extensions.{i}.{x}" for i, each in numbered for x in each.weights)]


def apply(agent: Agent, state: Any, weights: Weights) -> Any:
    """A fresh state of `agent` with `weights` put in."""
    # What the earlier agent had no such field for starts afresh.
    fields = [x for x in _fields(agent, state) if x in agent.weights or leaves.under(weights, [x])]
    needed = _of(state, fields)
    given = leaves.under(weights, fields)
    if not needed:
        raise ConfigError(
            f"init has nothing to set: the state of {type(agent).__name__} has none of its "
            f"weights, {agent.weights}. Name its fields in the class attribute `weights`."
        )
    leaves.check_shapes(given, needed, "the earlier run")
    return leaves.with_leaves(state, given)


def _fields(agent: Agent, state: Any) -> list[str]:
    """Its `weights`. Unless its own class names those, also what the user has added to them."""
    is_declared = "weights" in vars(type(agent))
    return [*weight_fields(agent), *([] if is_declared else _left_out(state, agent.weights))]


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
