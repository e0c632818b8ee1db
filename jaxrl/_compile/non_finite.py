"""Follows one NaN or infinity back through a jaxpr, to the operation that made it.

`jax_debug_nans` stops at any NaN, also one that a `where` then drops. This runs the jaxpr, starts
at a value that did harm, and enters only the loops and calls that it came out of.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxrl._compile import jaxprs

Answers = Iterator[list[Any]] | None
_ALL = slice(None)
#: Operations that only move values, and which of their inputs those come from.
_MOVES: dict[str, Any] = {
    "select_n": slice(1, None),
    "dynamic_update_slice": slice(2),
    "scatter": slice(0, 3, 2),
    **dict.fromkeys(("gather", "dynamic_slice"), slice(1)),
    **dict.fromkeys(("broadcast_in_dim", "concatenate", "pad", "reshape", "rev", "slice"), _ALL),
    **dict.fromkeys(("split", "squeeze", "stack", "tile", "transpose", "unstack"), _ALL),
}
#: How the names begin of operations that may keep the shape, but are not elementwise.
_MIXES = "cholesky", "conv_", "cum", "dot", "fft", "reduce_window", "scatter", "triangular"


class Place(NamedTuple):
    """One number among several arrays."""

    array: int
    entry: int  # in the flattened array


class Step(NamedTuple):
    """An operation that the value has come out of."""

    stack: tuple[Any, ...]  # the loops and calls around it, and itself last
    value: float
    operands: tuple[Any, ...]  # its inputs at that entry, if it is elementwise
    result: int  # which of its results


class Run:
    """A jaxpr with all its values. If there are `answers`, they stand for its callbacks."""

    def __init__(self, closed: Any, inputs: Sequence[Any], answers: Answers = None) -> None:
        self.inputs = inputs
        self._jaxpr = closed.jaxpr
        self._answers = answers
        self._inner: dict[Any, _Inside] = {}
        self.results, self._read = jaxprs.evaluate(closed, inputs, self._apply)

    def _apply(self, eqn: Any, inputs: list[Any]) -> list[Any]:
        if eqn.primitive.name == "io_callback" and self._answers is not None:
            return next(self._answers)
        is_whole = len(self._jaxpr.eqns) == 1 and jaxprs.callee(eqn) is not None
        if is_whole or (eqn.effects and _has_inside(eqn)):  # An effect must not happen twice.
            self._inner[eqn] = _Inside(eqn, inputs, self._answers)
            return self._inner[eqn].results
        return jaxprs.bind(eqn, inputs)

    def follow(self, result: Place, trail: list[Step], stack: tuple[Any, ...] = ()) -> Place | None:
        """Adds each step back to `trail`. Returns the input that it leads to, if it does."""
        makers = {var: eqn for eqn in self._jaxpr.eqns for var in eqn.outvars}
        var = self._jaxpr.outvars[result.array]
        entry = result.entry
        while not isinstance(var, core.Literal) and var in makers:
            eqn = makers[var]
            inputs = list(map(self._read, eqn.invars))
            place = Place(eqn.outvars.index(var), entry)
            if np.isfinite(value := entry_of(self._read(var), entry)):
                raise NotRepeated
            if _has_inside(eqn):
                inside = self._inner.get(eqn) or _Inside(eqn, inputs, self._answers)
                source = inside.follow(place, value, trail, (*stack, eqn))
            else:
                operands = _operands(eqn, inputs, self._read(var), entry)
                trail.append(Step((*stack, eqn), value, operands, place.array))
                source = _source(eqn, inputs, operands, place, value)
            if source is None:
                return None
            var = eqn.invars[source.array]
            entry = source.entry
        if np.isfinite(entry_of(self._read(var), entry)):
            raise NotRepeated
        is_input = not isinstance(var, core.Literal) and var in self._jaxpr.invars
        return Place(self._jaxpr.invars.index(var), entry) if is_input else None


class NotRepeated(Exception):
    """Run in smaller pieces, which round differently, the value was finite."""


class _Inside:
    """The turns of a loop, or the one turn of a call or a branch."""

    def __init__(self, eqn: Any, inputs: list[Any], answers: Answers) -> None:
        self._answers = answers
        self._turns: list[Run | list[Any]] = []  # each, or else its inputs
        self._rows: list[int] = []  # of a scan's inputs and results, at each turn
        self._skipped = 0  # inputs that the body does not get
        self._carry = range(0)  # among the body's inputs
        params = eqn.params
        self._body = jaxprs.callee(eqn) or params.get("body_jaxpr") or params.get("jaxpr")
        if eqn.primitive is jax.lax.cond_p:
            self._body = params["branches"][int(inputs[0])]
            self._skipped = 1
        self._compiled = jax.jit(core.jaxpr_as_fun(self._body))
        if eqn.primitive is jax.lax.scan_p:
            self._scan(eqn, inputs)
        elif eqn.primitive is jax.lax.while_p:
            self._while(eqn, inputs)
        else:
            run = Run(self._body, inputs[self._skipped :], answers)
            self._turns = [run]
            self.results: list[Any] = run.results

    def _turn(self, inputs: list[Any]) -> list[Any]:
        if not self._body.effects:
            self._turns.append(inputs)
            return list(self._compiled(*inputs))
        self._turns.append(run := Run(self._body, inputs, self._answers))
        return run.results

    def _scan(self, eqn: Any, inputs: list[Any]) -> None:
        consts, carry, rows = jaxprs.scan_inputs(eqn, inputs)
        self._carry = range(len(consts), len(consts) + len(carry))
        self._rows = sorted(range(eqn.params["length"]), reverse=eqn.params["reverse"])
        outputs = {}
        for row in self._rows:
            results = self._turn([*consts, *carry, *(x[row] for x in rows)])
            carry = results[: len(carry)]
            outputs[row] = results[len(carry) :]
        self.results = list(carry)
        if eqn.effects:  # Otherwise the caller has them.
            self.results += map(jnp.stack, zip(*map(outputs.get, sorted(outputs)), strict=True))

    def _while(self, eqn: Any, inputs: list[Any]) -> None:
        of_test, consts, carry = jaxprs.while_inputs(eqn, inputs)
        self._skipped = len(of_test)
        self._carry = range(len(consts), len(consts) + len(carry))
        test = jax.jit(core.jaxpr_as_fun(eqn.params["cond_jaxpr"]))
        while np.any(goes_on := test(*of_test, *carry)[0]):  # Under vmap, there is one for each.
            after = self._turn([*consts, *carry])
            carry = after if np.all(goes_on) else _where(goes_on, after, carry)
        self.results = carry

    def follow(
        self, place: Place, value: float, trail: list[Step], stack: tuple[Any, ...]
    ) -> Place | None:
        carry = self._carry
        turn = len(self._turns) - 1
        if self._rows and place.array >= len(carry):
            row, entry = divmod(place.entry, self._body.out_avals[place.array].size)
            turn = self._rows.index(row)
            place = Place(place.array, entry)
        while turn >= 0:
            run = self._turns[turn]
            if isinstance(run, list) and turn and self._has_it(run, place, value):
                turn -= 1  # Of a value that stays, it is the first appearance that matters.
                continue
            run = Run(self._body, run, self._answers) if isinstance(run, list) else run
            if (source := run.follow(place, trail, stack)) is None:
                return None
            if source.array not in carry:
                is_row = self._rows and source.array >= carry.stop
                before = self._rows[turn] * self._body.in_avals[source.array].size if is_row else 0
                return Place(self._skipped + source.array, before + source.entry)
            place = Place(source.array - carry.start, source.entry)
            value = entry_of(run.inputs[source.array], source.entry)
            turn -= 1
        return Place(self._skipped + carry[place.array], place.entry)

    def _has_it(self, inputs: list[Any], place: Place, value: float) -> bool:
        """Whether a turn was given that entry of its carry as it was to return it."""
        if place.array >= len(self._carry):
            return False
        return is_alike(entry_of(inputs[self._carry[place.array]], place.entry), value)


def _where(flags: Any, new: list[Any], old: list[Any]) -> list[Any]:
    axes = tuple(range(flags.ndim))
    return [
        jax.lax.select(jax.lax.broadcast_in_dim(flags, x.shape, axes), x, y)
        for x, y in zip(new, old, strict=True)
    ]


def _has_inside(eqn: Any) -> bool:
    loops = jax.lax.scan_p, jax.lax.while_p, jax.lax.cond_p
    return eqn.primitive in loops or jaxprs.callee(eqn) is not None


def is_float(array: Any) -> bool:
    return bool(jax.dtypes.issubdtype(jax.typeof(array).dtype, jnp.floating))


def entry_of(array: Any, entry: int) -> float:
    return float(np.asarray(array).flat[entry])


def is_alike(first: float, second: float) -> bool:
    return first == second or bool(np.isnan(first) and np.isnan(second))


def first_entry(array: Any, test: Callable[[Any], Any]) -> int | None:
    """Of those in an array of floats that pass the test."""
    found: Any = np.flatnonzero(test(np.asarray(array))) if is_float(array) else []
    return int(found[0]) if len(found) else None


def _operands(eqn: Any, inputs: list[Any], output: Any, entry: int) -> tuple[Any, ...]:
    """JAX's elementwise operations broadcast scalars, and axes of length one."""
    name = eqn.primitive.name
    mixes = name in _MOVES or name.startswith(_MIXES) or eqn.primitive.multiple_results
    if mixes or not all(is_float(x) and np.ndim(x) in (0, output.ndim) for x in inputs):
        return ()
    try:
        return tuple(np.broadcast_to(x, output.shape).flat[entry] for x in inputs)
    except ValueError:
        return ()


def _source(
    eqn: Any, inputs: list[Any], operands: tuple[Any, ...], place: Place, value: float
) -> Place | None:
    """The input that this result has from before. A NaN may also come of an infinity."""
    if eqn.primitive.name == "optimization_barrier":
        return place
    if eqn.primitive.name in _MOVES:
        return _moved(eqn, inputs, place)
    for test in (np.isnan, np.isinf) if np.isnan(value) else (np.isinf,):
        for i, array in enumerate(inputs):
            if operands and test(operands[i]):
                entries = np.arange(np.size(array)).reshape(np.shape(array))
                shape = eqn.outvars[0].aval.shape
                return Place(i, int(np.broadcast_to(entries, shape).flat[place.entry]))
            if not operands and is_float(array):
                suspects = np.flatnonzero(test(np.asarray(array)))
                if (entry := _feeding(eqn, inputs, i, suspects, place)) is not None:
                    return Place(i, entry)
    return None


def _feeding(eqn: Any, inputs: list[Any], i: int, suspects: Any, place: Place) -> int | None:
    """Of these entries of one input, the first that a sum, a product or the like reads there."""

    def is_read(entries: Any) -> bool:
        probes = [
            np.where(np.isfinite(x), x, np.ones_like(x)) if is_float(x) else x for x in inputs
        ]
        probes[i].flat[entries] = np.nan
        return not np.isfinite(entry_of(jaxprs.bind(eqn, probes)[place.array], place.entry))

    if not (len(suspects) and is_read(suspects)):
        return None
    while len(suspects) > 1:
        first, rest = np.array_split(suspects, 2)
        suspects = first if is_read(first) else rest
    return int(suspects[0])


def _moved(eqn: Any, inputs: list[Any], place: Place) -> Place | None:
    """Moves the entries' numbers in place of their values."""
    moved = range(len(inputs))[_MOVES[eqn.primitive.name]]
    starts = np.cumsum([0, *(np.size(inputs[i]) for i in moved)])
    inputs = list(inputs)
    for i, start, end in zip(moved, starts, starts[1:], strict=False):
        inputs[i] = np.arange(start, end, dtype=np.int32).reshape(np.shape(inputs[i]))
    if "fill_value" in eqn.params:  # of an index that is out of bounds
        eqn = eqn.replace(params=eqn.params | {"fill_value": -1})
    if (number := int(entry_of(jaxprs.bind(eqn, inputs)[place.array], place.entry))) < 0:
        return None
    which = int(np.searchsorted(starts, number, "right")) - 1
    return Place(moved[which], int(number - starts[which]))
