"""Tells a time limit from a real ending, in an env that reports both as `done`.

An ending is a time limit if it would not have come with the env's clock a step behind. Only the
comparisons that depend on nothing but the clock are set back, so the dynamics stay as they were,
and are computed once.
"""

import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import partial_eval

from jaxrl._compile import jaxprs

_CLOCKS = re.compile(
    r"(^|_)(t|i|n|n?steps?|time(r|steps?)?|ticks?|count(er)?|elapsed|clock|frames?|turns?|"
    r"days?|hours?|rounds?|moves|iter(ation)?s?|idx|index)($|_)"
)
_STEPS = re.compile(r"_?(t|time|(time_?|n_?|num_)?steps?|step_(count|num))")  # surely one
#: What envs call a flag, in their info, for an ending by a time limit.
FLAGS = "time_out", "timeout", "truncation", "truncated", "TimeLimit.truncated"


def flagged(info: Any) -> Any:
    found: Any = False
    for name in FLAGS:
        if name in (info or ()) and jnp.ndim(info[name]) == 0:
            found = jnp.logical_or(found, info[name])
    return found


def stepped(step: Callable[..., tuple[Any, Any, Any]], state: Any, *others: Any) -> tuple[Any, Any]:
    """`step(state, *others)`, which gives `(done, next state, more)`, and whether time is up.

    A clock is a scalar of the state that is named like one, and that follows only from itself,
    or one whose name leaves no doubt, which the env may then also set to zero at an ending.
    """
    paths = [path for path, x in jax.tree.leaves_with_path(state) if _may_be_a_clock(path, x)]
    if not paths:
        return step(state, *others), False
    closed, shapes = jax.make_jaxpr(step, return_shape=True)(state, *others)
    given = jax.tree.leaves((state, others))
    values = _Values(closed, given)
    places = _places(state)
    after = _places(shapes[1])
    behind = {}
    for path in paths:
        now = jnp.asarray(given[places[path]])
        if path in after and _inputs_of(closed.jaxpr, 1 + after[path]) == [places[path]]:
            later = values.results[1 + after[path]]
            tick = jnp.where((later == 0) & (now > 1), 1, later - now)  # if it has been set to zero
        elif _STEPS.fullmatch(_name(path)):
            tick = jnp.ones_like(now)
        else:
            continue
        # Nothing comes before the first step, which in a bandit is all there is.
        behind[places[path]] = jnp.where(now == 0, now, now - tick).astype(now.dtype)
    outputs = jax.tree.unflatten(jax.tree.structure(shapes), values.results)
    if not behind.keys() & set(_inputs_of(closed.jaxpr, 0)):
        return outputs, False
    anyway = values.set_back(behind)[0]
    return outputs, (values.results[0] != 0) & (anyway == 0)


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path[-1:], simple=True).lower()


def _may_be_a_clock(path: Any, leaf: Any) -> bool:
    is_number = jnp.ndim(leaf) == 0 and jnp.issubdtype(jax.typeof(leaf).dtype, jnp.number)
    return is_number and bool(_CLOCKS.search(_name(path)))


def _places(tree: Any) -> dict[Any, int]:
    return {path: i for i, (path, _) in enumerate(jax.tree.leaves_with_path(tree))}


def _inputs_of(jaxpr: Any, output: int) -> list[int]:
    used = partial_eval.dce_jaxpr(jaxpr, [i == output for i in range(len(jaxpr.outvars))])[1]
    return [i for i, is_used in enumerate(used) if is_used]


class _Values:
    """Evaluates a jaxpr and keeps its operations, to do again those that the clock bears on."""

    def __init__(self, closed: Any, given: list[Any]) -> None:
        self._values: list[Any] = list(given)
        self._inputs = len(given)
        self._operations: list[tuple[Any, list[int], list[int]]] = []
        self._outputs = self._record(closed, list(range(len(given))))
        self.results = [self._values[i] for i in self._outputs]

    def set_back(self, clocks: dict[int, Any]) -> list[Any]:
        """The outputs, if every test of the time had seen these `clocks`."""
        worldly = set(range(self._inputs)) - clocks.keys()
        earlier = dict(clocks)
        changed = dict[int, Any]()
        for eqn, inputs, outputs in self._operations:
            if changed.keys() & inputs and not eqn.effects:
                changed |= zip(outputs, self._bind(eqn, inputs, changed), strict=True)
            if worldly & set(inputs) or eqn.effects:
                worldly |= set(outputs)
            elif earlier.keys() & inputs:
                earlier |= zip(outputs, self._bind(eqn, inputs, earlier), strict=True)
                changed |= {i: earlier[i] for i in outputs if jax.typeof(earlier[i]).dtype == bool}
        return [changed.get(i, self._values[i]) for i in self._outputs]

    def _record(self, closed: Any, inputs: list[int]) -> list[int]:
        def read(atoms: Any) -> list[int]:
            return [self._add([x.val])[0] if isinstance(x, core.Literal) else at[x] for x in atoms]

        jaxpr = getattr(closed, "jaxpr", closed)
        known = self._add(getattr(closed, "consts", ())) + inputs
        at = dict(zip([*jaxpr.constvars, *jaxpr.invars], known, strict=True))
        for eqn in jaxpr.eqns:
            used = read(eqn.invars)
            if eqn.primitive is core.primitives.jit_p:
                made = self._record(eqn.params["jaxpr"], used)
            else:
                made = self._add(self._bind(eqn, used, {}))
                self._operations.append((eqn, used, made))
            at |= zip(eqn.outvars, made, strict=True)
        return read(jaxpr.outvars)

    def _add(self, values: Any) -> list[int]:
        self._values += values
        return list(range(len(self._values) - len(values), len(self._values)))

    def _bind(self, eqn: Any, inputs: list[int], instead: dict[int, Any]) -> list[Any]:
        return jaxprs.bind(eqn, [instead.get(i, self._values[i]) for i in inputs])
