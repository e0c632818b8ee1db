"""Makes the replicas on CPU exchange their arrays in one order.

XLA's CPU runtime starts an all-reduce once the one before it has started. A loop counts as started
long before the all-reduces inside it have, so each replica may reach them in another order.
Processes then add up the wrong arrays, and devices can hold every thread while they wait.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core


def in_order(function: Callable[..., Any], axis: str) -> Callable[..., Any]:
    """`function`, in which each all-reduce over `axis` waits for the one before it to end."""

    def ordered(*args: Any) -> Any:
        jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        outputs = core.jaxpr_as_fun(_ordered(jaxpr, axis))(*jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    return ordered


def _exchanges(equation: Any) -> bool:
    inner = (each for jaxpr in core.jaxprs_in_params(equation.params) for each in jaxpr.eqns)
    return equation.primitive is jax.lax.psum_p or any(map(_exchanges, inner))


def _ordered(value: Any, axis: str) -> Any:
    """A jaxpr, or any other parameter of an equation."""
    if type(value) is tuple:
        return tuple(_ordered(each, axis) for each in value)
    if not isinstance(value, core.Jaxpr):
        is_closed = isinstance(value, core.ClosedJaxpr)
        return value.replace(jaxpr=_ordered(value.jaxpr, axis)) if is_closed else value
    equations = list(value.eqns)
    turn: list[Any] = []
    found = [(i, each) for i, each in enumerate(equations) if _exchanges(each)]
    for i, each in found:
        equations[i] = each.replace(params={n: _ordered(x, axis) for n, x in each.params.items()})
        if len(found) > 1:
            equations[i] = _waiting(value, equations[i], turn, axis)
            turn = equations[i].outvars[:1]
    return value.replace(eqns=equations)


def _waiting(jaxpr: Any, equation: Any, turn: list[Any], axis: str) -> Any:
    """`equation` in a branch that `turn` always takes, with the next turn as a first output.

    XLA removes an `optimization_barrier` before it runs anything, but it has to keep a branch.
    """
    inputs = list(dict.fromkeys(v for v in equation.invars if isinstance(v, core.Var)))
    outputs = [v for v in equation.outvars if not isinstance(v, core.DropVar)]
    alone = jaxpr.replace(
        constvars=[], invars=inputs, outvars=outputs, eqns=[equation], effects=equation.effects
    )

    def waiting(turn: list[jax.Array], inputs: list[jax.Array]) -> Any:
        return jax.lax.cond(
            turn[0] if turn else jax.lax.axis_index(axis) >= 0,
            lambda: (True, jax.core.eval_jaxpr(alone, [], *inputs)),
            lambda: (False, [jnp.zeros(v.aval.shape, v.aval.dtype) for v in outputs]),
        )

    shapes = ([v.aval for v in some] for some in (turn, inputs))
    (call,) = jax.make_jaxpr(jax.jit(waiting))(*shapes).eqns
    return call.replace(invars=[*turn, *inputs], outvars=[call.outvars[0], *outputs])
