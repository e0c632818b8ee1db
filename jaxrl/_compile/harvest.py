"""Sums values from deep inside a function's loops and branches, without changing what it carries.

`sow` and `reap` are Oryx's words.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core
from jax.interpreters import partial_eval

from jaxrl._compile import jaxprs

Sums = dict[str, jax.Array]  # each is [total, count]
_Tree = TypeVar("_Tree")
_MARK = "jaxrl.sown:"


def sow(values: dict[str, jax.Array], result: _Tree) -> _Tree:
    """`result` as it is. The scalars count only where something uses it."""
    named = [checkpoint_name(jax.lax.stop_gradient(x), _MARK + n) for n, x in values.items()]
    return jax.lax.optimization_barrier((result, named))[0]


def reap(function: Callable[[], _Tree]) -> tuple[_Tree, Sums]:
    """`function()`, and the sums of what it has sown."""
    closed, shapes = jax.make_jaxpr(function, return_shape=True)()
    zeros = {name: jnp.zeros(2, jnp.float32) for name in _names(closed.jaxpr)}
    results, sums = _run(closed, [], zeros)
    return jax.tree.unflatten(jax.tree.structure(shapes), results), sums


def _sown(eqn: Any) -> str | None:
    name = eqn.params["name"] if eqn.primitive.name == "name" else ""
    return name.removeprefix(_MARK) if name.startswith(_MARK) else None


def _used(jaxpr: Any) -> Any:
    """Without what no result needs. It does not reach into a `while`."""
    return partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0]


def _names(jaxpr: Any) -> set[str]:
    eqns = _used(jaxpr).eqns
    return set().union(*map(_names_within, eqns), filter(None, map(_sown, eqns)))


def _names_within(eqn: Any) -> set[str]:
    return set().union(*map(_names, core.jaxprs_in_params(eqn.params)))


def _run(closed: Any, inputs: Sequence[Any], sums: Sums) -> tuple[list[Any], Sums]:
    def apply(eqn: Any, inputs: list[Any]) -> list[Any]:
        nonlocal sums
        if name := _sown(eqn):  # It has the axes of any `vmap`.
            added = jnp.array([jnp.sum(inputs[0]), jnp.size(inputs[0])], jnp.float32)
            sums = sums | {name: sums[name] + added}
            return inputs
        if not _names_within(eqn):
            return jaxprs.bind(eqn, inputs)
        with jaxprs.context_of(eqn):
            results, sums = _inside(eqn, inputs, sums)
        return results

    used = core.ClosedJaxpr(_used(closed.jaxpr), closed.consts)
    return jaxprs.evaluate(used, inputs, apply)[0], sums


def _inside(eqn: Any, inputs: list[Any], sums: Sums) -> tuple[list[Any], Sums]:
    params = eqn.params
    if eqn.primitive is jax.lax.scan_p:
        consts, start, rows = jaxprs.scan_inputs(eqn, inputs)

        def step(carry: Any, row: Any) -> Any:
            results, sums = _run(params["jaxpr"], [*consts, *carry[0], *row], carry[1])
            return (results[: len(start)], sums), results[len(start) :]

        options = {name: params[name] for name in ("length", "reverse", "unroll")}
        (end, sums), stacked = jax.lax.scan(step, (start, sums), rows, **options)
        return end + stacked, sums
    if eqn.primitive is jax.lax.while_p:
        of_test, consts, start = jaxprs.while_inputs(eqn, inputs)
        return jax.lax.while_loop(
            lambda carry: core.jaxpr_as_fun(params["cond_jaxpr"])(*of_test, *carry[0])[0],
            lambda carry: _run(params["body_jaxpr"], [*consts, *carry[0]], carry[1]),
            (start, sums),
        )
    if eqn.primitive is jax.lax.cond_p:
        branches = [lambda *x, each=each: _run(each, *x) for each in params["branches"]]
        chosen: tuple[list[Any], Sums] = jax.lax.switch(inputs[0], branches, inputs[1:], sums)
        return chosen
    return _run(jaxprs.callee(eqn), inputs, sums)
