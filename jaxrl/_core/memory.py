"""Refuses a run that cannot fit, by the shapes in its trace, before anything is allocated."""

from collections.abc import Iterator
from typing import Any

import jax
from jax.extend import core

from jaxrl._core.struct import fields, is_static
from jaxrl._utils.errors import ConfigError
from jaxrl._utils.resources import free_on

_SMALL = 2**28  # bytes, which are not worth asking the system about
_FUSED = 8  # times the memory. The compiler may never store an array that is not so much larger.


def check_state(agent: Any, state: Any) -> None:
    arrays = list(map(jax.typeof, jax.tree.leaves(state)))
    _check(agent, sum(map(_bytes, arrays)), arrays, 1)


def check_program(agent: Any, jaxpr: Any, members: int, **options: int) -> None:
    """Of a program for so many `members`. `options` are further settings that give sizes."""
    largest = max(_arrays(jaxpr, set()), key=_bytes, default=None)
    if largest is not None:
        _check(agent, _bytes(largest) // members, [largest], _FUSED, **options)


def check_peak(agent: Any, needed: int, jaxprs: list[Any], **options: int) -> None:
    """Of what the compiler says that it needs."""
    _check(agent, needed, (x for each in jaxprs for x in _arrays(each, set())), 1, **options)


def is_small(jaxpr: Any) -> bool:
    """Whether all that a program computes, if it were kept at once, would be of no concern."""
    return sum(map(_bytes, _arrays(jaxpr, set()))) < _SMALL


def _check(agent: Any, needed: int, arrays: Any, slack: int, **options: int) -> None:
    if needed < _SMALL or jax.process_count() > 1:  # where the hosts might not agree
        return
    if (free := free_on(jax.local_devices()[:1])) is None or needed <= slack * free:
        return
    shape = max(arrays, key=_bytes).shape
    sizes = {spec.name: getattr(agent, spec.name) for spec in fields(agent) if is_static(spec)}
    counts = {n: [x for x in jax.tree.leaves(v) if type(x) is int] for n, v in sizes.items()}
    counts |= {name: [size] for name, size in options.items()}
    # A longer axis may be the product of several settings, so the largest of those stands for it.
    names = [name for name, found in counts.items() if max(shape, default=1) in found]
    names = names or sorted(counts, key=lambda name: -max(counts[name], default=0))[:3]
    settings = ", ".join(f"{name}={(sizes | options)[name]}" for name in names)
    raise ConfigError(
        f"{type(agent).__name__} needs {needed / 2**30:,.1f} GiB, but {free / 2**30:,.1f} GiB of "
        f"memory is free. Its largest array has the shape {shape}. Lower {settings or 'its sizes'}."
    )


def _arrays(jaxpr: Any, seen: set[int]) -> Iterator[Any]:
    if id(jaxpr) not in seen:
        seen.add(id(jaxpr))
        for eqn in jaxpr.eqns:
            yield from (var.aval for var in eqn.outvars if hasattr(var.aval, "dtype"))
            for inner in core.jaxprs_in_params(eqn.params):
                yield from _arrays(inner, seen)


def _bytes(array: Any) -> int:
    return int(array.size * array.dtype.itemsize)
