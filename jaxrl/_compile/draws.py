"""Scans whose random numbers are drawn ahead, for all steps at once.

Agents and envs take keys, and draw wherever they like. Each split and each draw is a kernel, and
one for every step is one for the whole scan if it runs before the loop. So the step is traced, and
what follows from its input alone (keys, noise, indices, counters) is moved out, as a `vmap`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxrl._utils.leaves import is_key

_LARGEST = 1024  # numbers a step. A larger draw is worth its own kernel, and too much to keep.
_KEEP_LOOP = "skip-simplify-while-loops_trip-count-one"

Step = Callable[[Any, Any], tuple[Any, Any]]


def scan(step: Step, start: Any, xs: Any) -> tuple[Any, Any]:
    """`jax.lax.scan`, up to rounding."""
    if len(jax.tree.leaves(xs)[0]) == 1:  # With no loop here, one further out can draw for it.
        carry, y = step(start, jax.tree.map(lambda rows: rows[0], xs))
        return carry, jax.tree.map(lambda row: row[None], y)
    split = _Split(step, start, xs, lambda dtype: True)
    if not split.is_a_loop:  # which `lax.scan` mends, or else explains
        return jax.lax.scan(step, start, xs)
    return jax.lax.scan(split.rest, start, jax.vmap(split.ahead)(xs), split.length)


def exact_scan(step: Step, start: Any, xs: Any) -> tuple[Any, Any]:
    """`jax.lax.scan`, in which a step rounds the same however many steps there are.

    Only bits and integers are drawn ahead, and they reach the step through a barrier, so that XLA
    fuses it alike in a long scan and in a scan of one. They go as two rows, at a kernel each: one
    that a population shares, and one of each member's own.
    """
    split = _Split(step, start, xs, _fits_a_word)
    if not split.is_a_loop:
        return jax.lax.scan(step, start, xs)
    drawn = jax.vmap(split.ahead)(xs)
    groups = [[i for i, x in enumerate(split.shared) if x == each] for each in set(split.shared)]
    words = [_as_words(x) for x in drawn]
    rows = [jnp.hstack([words[i].reshape(split.length, -1) for i in group]) for group in groups]

    def rest(carry: Any, rows: list[jax.Array]) -> Any:
        values = {}
        for group, row in zip(groups, jax.lax.optimization_barrier(rows), strict=True):
            ends = np.cumsum([words[i].size // split.length for i in group])
            for i, part in zip(group, jnp.split(row, ends[:-1]), strict=True):
                values[i] = _from_words(part.reshape(words[i].shape[1:]), drawn[i].dtype)
        return split.rest(carry, [values[i] for i in range(len(drawn))])

    return kept_scan(rest, start, rows) if rows else kept_scan(step, start, xs)


def kept_scan(step: Step, start: Any, xs: Any) -> tuple[Any, Any]:
    """`jax.lax.scan` that stays a loop even of one turn, so nothing fuses across its ends."""
    from jax.experimental.xla_metadata import set_xla_metadata

    def marked(after: Any, before: Any) -> Any:
        # This marks the operation that made a value. As a context, it would mark all inside too.
        return after if after is before else set_xla_metadata(after, **{_KEEP_LOOP: "true"})

    carry, ys = jax.lax.scan(step, start, xs)
    return jax.tree.map(marked, carry, start), ys


def _fits_a_word(dtype: Any) -> bool:
    # Of JAX's generators, only threefry gives the same numbers in a batch as one by one.
    return str(dtype) in ("key<fry>", "int32", "uint32", "bool")


def _as_words(x: jax.Array) -> jax.Array:
    return jax.random.key_data(x) if is_key(x) else x.astype(jnp.uint32)


def _from_words(words: jax.Array, dtype: Any) -> jax.Array:
    if jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(words, dtype=dtype)
    return words.astype(dtype)


class _Split:
    """A step's equations in three parts: constant, following from its input alone, and the rest."""

    def __init__(self, step: Step, start: Any, xs: Any, may_keep: Callable[[Any], bool]) -> None:
        self.length = len(jax.tree.leaves(xs)[0])
        self._may_keep = may_keep
        x = jax.tree.map(lambda rows: jax.ShapeDtypeStruct(rows.shape[1:], rows.dtype), xs)
        traced, self._shapes = jax.make_jaxpr(step, return_shape=True)(start, x)
        self.is_a_loop = _types(self._shapes[0]) == _types(start)

        self._jaxpr = traced.jaxpr
        carried = len(jax.tree.leaves(start))
        self._consts = dict(zip(self._jaxpr.constvars, traced.consts, strict=True))
        self._carry = self._jaxpr.invars[:carried]
        self._x = self._jaxpr.invars[carried:]
        self._of_carry = set(self._carry)
        self._of_x = set(self._x)
        self._of_consts = {v for v, x in self._consts.items() if isinstance(x, jax.core.Tracer)}
        self._constant: list[core.JaxprEqn] = []
        self._ahead: list[core.JaxprEqn] = []
        self._rest: list[core.JaxprEqn] = []
        names = {var: var for var in (*self._consts, *self._jaxpr.invars)}
        self._outputs = self._sort(self._jaxpr, names)
        read = [var for each in _needed(self._rest, self._outputs) for var in each.invars]
        self._drawn = list({var: None for var in read + self._outputs if _any([var], self._of_x)})
        #: For each result of `ahead`, whether it is free of the step's closed-over tracers.
        self.shared = [var not in self._of_consts for var in self._drawn]

    def ahead(self, x: Any) -> list[Any]:
        given = dict(zip(self._x, jax.tree.leaves(x), strict=True))
        return self._run(self._ahead, given, self._drawn)

    def rest(self, carry: Any, drawn: list[Any]) -> Any:
        values = *jax.tree.leaves(carry), *drawn
        given: Any = dict(zip((*self._carry, *self._drawn), values, strict=True))
        outputs = self._run(self._rest, given, self._outputs)
        return jax.tree.unflatten(jax.tree.structure(self._shapes), outputs)

    def _sort(self, jaxpr: Any, names: dict[core.Var, Any]) -> list[Any]:
        """Files each equation under new variables, and returns those of the outputs."""

        def renamed(atoms: Any) -> list[Any]:
            return [atom if isinstance(atom, core.Literal) else names[atom] for atom in atoms]

        for equation in jaxpr.eqns:
            inputs = renamed(equation.invars)
            follows_x = _any(inputs, self._of_x)
            stays = bool(equation.effects) or _any(inputs, self._of_carry)
            stays |= follows_x and not self._is_worth_keeping(equation)
            if follows_x and stays and equation.primitive is core.primitives.jit_p:
                inner = equation.params["jaxpr"]
                consts = [core.Var(var.aval) for var in inner.jaxpr.constvars]
                self._consts.update(zip(consts, inner.consts, strict=True))
                formal = (*inner.jaxpr.constvars, *inner.jaxpr.invars)
                outputs = self._sort(inner.jaxpr, dict(zip(formal, consts + inputs, strict=True)))
            else:
                outputs = [core.Var(var.aval) for var in equation.outvars]
                part = self._rest if stays else self._ahead if follows_x else self._constant
                part.append(equation.replace(invars=inputs, outvars=outputs))
                (self._of_carry if stays else self._of_x if follows_x else set()).update(outputs)
                self._of_consts.update(outputs if _any(inputs, self._of_consts) else ())
            names.update(zip(equation.outvars, outputs, strict=True))
        return renamed(jaxpr.outvars)

    def _is_worth_keeping(self, equation: core.JaxprEqn) -> bool:
        is_broadcast = equation.primitive is jax.lax.broadcast_in_dim_p
        given: Any = equation.invars[0].aval
        largest = given.size if is_broadcast else _LARGEST
        results: Any = [var.aval for var in equation.outvars]
        return all(0 < each.size <= largest and self._may_keep(each.dtype) for each in results)

    def _run(
        self, equations: list[core.JaxprEqn], given: dict[core.Var, Any], outputs: list[Any]
    ) -> Any:
        given = self._consts | given
        needed = _needed(self._constant + equations, outputs)
        part = self._jaxpr.replace(constvars=[], invars=list(given), outvars=outputs, eqns=needed)
        return jax.core.eval_jaxpr(part, [], *given.values())


def _needed(equations: list[core.JaxprEqn], outputs: list[Any]) -> list[core.JaxprEqn]:
    read = {var for var in outputs if isinstance(var, core.Var)}
    kept = []
    for each in reversed(equations):
        if each.effects or _any(each.outvars, read):
            read.update(var for var in each.invars if isinstance(var, core.Var))
            kept.append(each)
    return kept[::-1]


def _any(atoms: Any, variables: set[core.Var]) -> bool:
    return any(isinstance(atom, core.Var) and atom in variables for atom in atoms)


def _types(tree: Any) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    types = (x if isinstance(x, jax.ShapeDtypeStruct) else jax.typeof(x) for x in leaves)
    return structure, [(each.shape, each.dtype, each.weak_type) for each in types]
