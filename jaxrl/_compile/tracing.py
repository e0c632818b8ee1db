"""Runs the code as it stands at the call, and compiles it only if what it computes is new.

JAX remembers a trace by the function and the types of its arguments, so it misses an edited global,
helper or method. Here every public call traces afresh, and looks its programs up by their jaxprs.
"""

import collections
import contextlib
import functools
import gc
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.extend as jex

from jaxrl._compile import jaxprs
from jaxrl._utils import resources

# Part of the key of all JAX's traces, also those of a user's own `jit`, `scan` or `cond`.
_version = jax.make_user_context(None)
_latest = 0
_KEPT = 8  # versions


def afresh() -> int:
    """From here on, `current` uses no earlier trace. Returns this version of the code."""
    global _latest
    _latest += 1
    if _latest % _KEPT == 0:
        _forget_traces()
    return _latest


def _forget_traces() -> None:
    """This one cache of JAX's has no limit, and would keep some 5 MB for each version.

    The public `jax.clear_caches` would also drop the user's compiled functions.
    """
    with contextlib.suppress(ImportError, AttributeError):
        from jax._src.interpreters.partial_eval import trace_to_jaxpr

        trace_to_jaxpr.cache_clear()


def current(version: int | None = None) -> contextlib.AbstractContextManager[Any]:
    """Trace inside it. Do not compute there: JAX would compile each operation again."""
    return _version(_version.value or version or _latest)


class Cache:
    """The programs or traces used last."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._lock = threading.Lock()
        self._programs: collections.OrderedDict[Hashable, Any] = collections.OrderedDict()
        with contextlib.suppress(AttributeError):  # It only lets `jax.clear_caches` reach this one.
            jex.backend.register_backend_cache(self, "jaxrl")

    def get(self, key: Hashable) -> Any:
        with self._lock:
            if key in self._programs:
                self._programs.move_to_end(key)
            return self._programs.get(key)

    def put(self, key: Hashable, program: Any) -> Any:
        with self._lock:
            self._programs[key] = program
            if len(self._programs) > self._size:
                self._programs.popitem(last=False)
        return program

    def cache_clear(self) -> None:
        with self._lock:
            self._programs.clear()


def of_leaves(traced: Any, donated: Sequence[int] = ()) -> Any:
    """A new `jit` of what was traced, from leaves to leaves. Its machine code is freed with it."""
    run = jex.core.jaxpr_as_fun(traced.jaxpr)

    def program(*leaves: Any) -> Any:
        return run(*leaves)

    program.__name__ = traced.fun_name
    return jax.jit(program, donate_argnums=donated)


def on_trees(program: Callable[..., Any], traced: Any) -> Callable[..., Any]:
    """A program `of_leaves`, with the arguments and results of what was traced."""
    results = traced.out_tree
    return lambda *args: results.unflatten(program(*jax.tree.leaves(args)))


training = Cache(36)  # On CPU a training has three programs.
_small = Cache(32)  # programs that act, evaluate or collect, and those of `make_train`
_nothing = jax.jit(lambda: None)  # whose trace stands for all the settings that bear on tracing


def make_room() -> None:
    """Call before compiling. Each kernel takes memory maps, and XLA crashes when they run out."""
    if resources.share_of_maps_used() > 0.6:
        training.cache_clear()
        _small.cache_clear()
        gc.collect()


def jit(function: Callable[..., Any], static: Sequence[str] = ()) -> Callable[..., Any]:
    """`jax.jit` for the `current` code. The `static` arguments are given by keyword."""
    jitted = jax.jit(function, static_argnames=static)
    traces = Cache(8)  # JAX takes several times as long to find one as a policy takes to act

    def run(traced: Any, leaves: list[Any]) -> Any:
        key = jaxprs.key(traced.jaxpr)
        if (program := _small.get(key)) is None:
            make_room()
            program = _small.put(key, of_leaves(traced))
        return traced.out_tree.unflatten(program(*leaves))

    @functools.wraps(function)
    def call(*args: Any, version: int | None = None, run: Any = run, **options: Any) -> Any:
        leaves, tree = jax.tree.flatten(args)
        # A result that does not exist is no NaN under this flag, which JAX's traces do not know.
        is_debugging = getattr(jax.config, "jax_debug_nans")  # noqa: B009
        with current((version or _latest) * -1 if is_debugging else version):
            if are_transformed(leaves) or getattr(jax.config, "jax_disable_jit"):  # noqa: B009
                return jitted(*args, **options)
            types = _nothing.trace().jaxpr, tree, *map(jax.typeof, leaves), *options.items()
            if (traced := traces.get(types)) is None:
                traced = jitted.trace(*args, **options)
                if len(traced.jaxpr.in_avals) > len(leaves):  # It closes over such values.
                    return jitted(*args, **options)
                traces.put(types, traced)
        return run(traced, leaves)

    return call


def are_transformed(leaves: Sequence[Any]) -> bool:
    """Whether they belong to a caller's `jit`, `vmap` or `grad`, which then does the compiling."""
    return any(issubclass(kind, jax.core.Tracer) for kind in set(map(type, leaves)))
