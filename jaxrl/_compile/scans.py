"""Loops of known length, in the forms that an accelerator runs with few kernels."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl._compile import platforms

_ACCELERATOR_UNROLL = 16

#: Consecutive steps: a step's label, or a list of (pattern, how often it repeats).
Pattern = Any


def recurrence(step: Callable[..., Any], start: Any, rows: Any, reverse: bool = False) -> Any:
    """`lax.scan`, for a step of a few elementwise operations.

    An accelerator launches kernels for every turn of a loop, so there the steps are unrolled to
    share them. On CPU a small loop is one kernel already, and unrolling only slows compiling.
    """
    scan = functools.partial(jax.lax.scan, step, reverse=reverse)
    unrolled = functools.partial(scan, unroll=_ACCELERATOR_UNROLL)
    return platforms.choose(start, rows, cpu=scan, accelerator=unrolled)


def pattern(cycle: Sequence[Hashable], count: int) -> Pattern:
    """The first `count` labels of `cycle` over and over, with what repeats written once."""
    times, rest = divmod(count, max(len(cycle), 1))
    unit = cycle[0] if len(cycle) == 1 else _compressed(tuple(cycle))
    return ([(unit, times)] if times else []) + _compressed(tuple(cycle[:rest]))


def _compressed(labels: tuple[Hashable, ...]) -> Pattern:
    def repeats(unit: int) -> int:
        same = (i for i in range(unit, len(labels)) if labels[i] != labels[i - unit])
        return next(same, len(labels)) // unit

    parts = []
    while labels:
        units = [unit for unit in range(1, len(labels) // 2 + 1) if repeats(unit) > 1]
        unit = max(units, key=lambda unit: unit * repeats(unit), default=1)
        parts.append((labels[0] if unit == 1 else _compressed(labels[:unit]), repeats(unit)))
        labels = labels[unit * repeats(unit) :]
    return parts


def length(steps: Pattern) -> int:
    return sum(times * length(part) for part, times in steps) if isinstance(steps, list) else 1


def copies(steps: Pattern) -> int:
    """How often `follow` puts a step into the program."""
    return sum(copies(part) for part, _ in steps) if isinstance(steps, list) else 1


def follow(
    steps: Pattern, step: Callable[[Any, Any, Any], Any], carry: Any, first: Any, scan: Any
) -> Any:
    """`carry = step(label, number, carry)` for each step. Numbers count on from `first`.

    Each step is the body of a `scan`, and so is each part of the pattern that repeats.
    """
    if not isinstance(steps, list):
        return step(steps, first, carry)
    for part, times in steps:

        def turn(carry: Any, first: jax.Array, part: Pattern = part) -> tuple[Any, None]:
            return follow(part, step, carry, first, scan), None

        firsts = first + length(part) * jnp.arange(times, dtype=jnp.int32)
        is_inline = times == 1 and isinstance(part, list)
        carry = (turn(carry, first) if is_inline else scan(turn, carry, firsts))[0]
        first += times * length(part)
    return carry
