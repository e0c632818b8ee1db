"""`tracing.jit` for a method that Python calls in a loop, as it does a policy.

Looking through a policy's tree takes several times as long as its network does. So that is done
once for each object and kind of arguments, and the program is given only the leaves that it reads.
Microseconds count: XLA's CPU thread sleeps after ten without work, and takes forty to wake.
"""

import functools
import itertools
import operator
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
from jax.interpreters import partial_eval

from jaxrl._compile import jaxprs, tracing

try:
    from jax._src.config import trace_context as _settings
except ImportError:

    def _settings() -> Any:
        return tracing._nothing.trace().jaxpr


_config: Any = jax.config
_END = object()  # so that another length shows


class _Call(NamedTuple):
    program: weakref.ref[Any]  # which `tracing` frees when it needs the room
    own: list[Any]  # the object's leaves that it reads
    reads: list[bool]  # of the other arguments' leaves
    results: Any


class _Known:
    """An object's calls, for as long as the code and its dicts and lists are unchanged."""

    def __init__(self, instance: Any) -> None:
        self.calls: dict[Hashable, _Call] = {}
        self._version = tracing._latest
        self._containers: list[Any] = []
        jax.tree.leaves(instance, self._note)
        self._entries = [*itertools.chain(*self._containers), _END]

    def _note(self, node: Any) -> bool:
        if isinstance(node, dict | list):
            self._containers.append(node.values() if isinstance(node, dict) else node)
        return False

    def holds(self) -> bool:
        now = itertools.chain(*self._containers, [_END])
        return self._version == tracing._latest and all(map(operator.is_, now, self._entries))


def jit(function: Callable[..., Any]) -> Callable[..., Any]:
    """Its first argument is a frozen pytree that is hashed by identity."""
    jitted = tracing.jit(function)
    objects: weakref.WeakKeyDictionary[Any, _Known] = weakref.WeakKeyDictionary()

    def remember(instance: Any, kind: Hashable, count: int, traced: Any, leaves: list[Any]) -> Any:
        program, reads = _pruned(traced)
        if (known := objects.get(instance)) is None or not known.holds():
            known = objects[instance] = _Known(instance)
        first = len(leaves) - count
        own = list(itertools.compress(leaves[:first], reads))
        known.calls[kind] = _Call(weakref.ref(program), own, reads[first:], traced.out_tree)
        return traced.out_tree.unflatten(program(*itertools.compress(leaves, reads)))

    @functools.wraps(function)
    def call(instance: Any, *args: Any) -> Any:
        leaves, tree = jax.tree_util.tree_flatten(args)
        try:  # A tracer is of a type of its own, for which no call is ever remembered.
            types = [(type(x), x.shape, x.dtype) for x in leaves]
        except AttributeError:
            return jitted(instance, *args)
        kind: Any = _settings(), _config.jax_debug_nans, _config.jax_disable_jit, tree, *types
        known = objects.get(instance)
        found = known.calls.get(kind) if known and known.holds() else None
        if found and (program := found.program()):
            given = itertools.compress(leaves, found.reads)
            return found.results.unflatten(program(*found.own, *given))
        return jitted(instance, *args, run=functools.partial(remember, instance, kind, len(leaves)))

    return call


def _pruned(traced: Any) -> tuple[Any, list[bool]]:
    """A program of the leaves that it reads, and which those are."""
    closed = traced.jaxpr
    key = _pruned, jaxprs.key(closed)
    if (found := tracing._small.get(key)) is None:
        tracing.make_room()
        jaxpr, reads = partial_eval.dce_jaxpr(closed.jaxpr, [True] * len(closed.out_avals))

        def program(*leaves: Any) -> Any:
            return jax.core.eval_jaxpr(jaxpr, closed.consts, *leaves)

        program.__name__ = traced.fun_name
        found = tracing._small.put(key, (jax.jit(program), reads))
    return found
