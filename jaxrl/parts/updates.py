"""Gradient steps on an agent's state: one with `params`, `opt_state` and a count of `updates`."""

from collections.abc import Callable
from typing import Annotated, Any, TypeAlias

import jax
import jax.numpy as jnp
import optax

from jaxrl._core import Clock, Mean
from jaxrl.parts import _norms, optimizers
from jaxrl.parts._layers.stateful import gradient

__all__ = ["Metrics", "Obs", "Params", "apply_gradients", "every", "gradient", "minimize"]

#: What `update` reports, by name: scalars, or a `jaxrl.Mean(total, weight)`.
Metrics = dict[str, Any]
#: A network's variables, as from `networks.init(...)`, or several of those by name.
Params = dict[str, Any]
#: A batch of observations: an array, or a dict or tuple of them, as from `spec.zeros(8)`.
Obs: TypeAlias = Annotated[Any, "observations"]


def apply_gradients(
    optimizer: optax.GradientTransformation, state: Any, grads: Any, part: str | None = None
) -> Any:
    """One step on `state.params`, or on `state.params[part]`, which has an `opt_state[part]`.

    A step of all the params, or of the "critic", adds one to `state.updates`.

    >>> state = agent.init(key, spec)
    >>> grads = jax.tree.map(jnp.ones_like, state.params)
    >>> print(updates.apply_gradients(agent.make_optimizer(1e-3), state, grads).updates)
    1
    """
    if part is None:
        params, opt_state = optimizers.step(optimizer, state.params, grads, state.opt_state)
    else:
        params = dict(state.params)
        opt_state = dict(state.opt_state)
        with _norms.of_part(part):
            stepped = optimizers.step(optimizer, params[part], grads, opt_state[part])
        params[part], opt_state[part] = stepped
    count = optax.safe_increment(state.updates) if part in (None, "critic") else state.updates
    return state.replace(params=params, opt_state=opt_state, updates=count)


def minimize(
    optimizer: optax.GradientTransformation,
    loss: Callable[..., tuple[jax.Array, Metrics]],
    state: Any,
    *args: Any,
    part: str | None = None,
    key: jax.Array | None = None,
) -> tuple[Any, Metrics]:
    """`apply_gradients` of `loss(params, state, *args) -> (loss, metrics)`. With the metrics.

    `key` is for dropout, as in `gradient`. One key may serve many steps.

    >>> def loss(params, state):
    ...     return optax.tree.norm(params), {}
    >>> state, metrics = updates.minimize(agent.make_optimizer(1e-3), loss, agent.init(key, spec))
    """
    params = state.params if part is None else state.params[part]
    grads, metrics = gradient(loss, key, state.updates)(params, state, *args)
    return apply_gradients(optimizer, state, grads, part), metrics


def every(
    clock: Clock, period: int, step: Callable[[Any], tuple[Any, Metrics]], state: Any
) -> tuple[Any, Metrics]:
    """A delayed update: `state, metrics = step(state)` at each `period`-th update.

    At the others the state stays, and the metrics have a weight of zero. If `period` is the agent's
    static field `policy_delay`, an accelerator does not wait at the branch.

    >>> count, _ = updates.every(jaxrl.Clock(1, 100), 2, lambda count: (count + 1, {}), 0)
    >>> print(count)
    1
    """
    if isinstance(period, int) and period == 1:
        return step(state)

    @jax.jit  # One trace gives the metrics' names, and the branch.
    def taken(state: Any) -> tuple[Any, Metrics]:
        state, metrics = step(state)
        return state, {name: Mean.of(metric) for name, metric in metrics.items()}

    def skipped(state: Any) -> tuple[Any, Metrics]:
        return state, jax.tree.map(jnp.zeros_like, shapes)

    shapes = taken.eval_shape(state)[1]
    return jax.lax.cond(clock.every(period), taken, skipped, state)
