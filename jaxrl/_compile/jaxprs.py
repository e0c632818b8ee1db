"""Reads jaxprs: their work, and a key that is equal for two only if they compute the same."""

import contextlib
import hashlib
import math
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.extend as jex
import numpy as np
from jax.extend import core

from jaxrl._utils import leaves

# Their rules for transformations are closures, new in each trace, and play no part in running.
_WITH_RULES = "custom_jvp_call", "custom_vjp_call", "custom_vmap_call"
_PER_OPERATION = 32  # the least that an operation counts for
#: A digest in which each object stands as a number, and the ((type, object), number) of those.
Key = tuple[bytes, frozenset[tuple[Hashable, int]]]
_keys: weakref.WeakKeyDictionary[Any, Key] = weakref.WeakKeyDictionary()


def key(jaxpr: Any) -> Key:
    """Of its operations and the values of its constants. Python callbacks go by their own `==`."""
    if jaxpr not in _keys:
        walk = _Walk()
        # A frozenset remembers its hash.
        _keys[jaxpr] = walk.digest(jaxpr), frozenset(walk.numbers.items())
    return _keys[jaxpr]


@contextlib.contextmanager
def context_of(eqn: Any) -> Iterator[None]:
    """What is traced inside it has this operation's settings, named scopes and line of code."""
    scopes = jex.source_info_util.current_name_stack() + eqn.source_info.name_stack
    with (
        eqn.ctx.manager,
        jex.source_info_util.user_context(eqn.source_info.traceback, name_stack=scopes),
    ):
        yield


def bind(eqn: Any, inputs: list[Any]) -> list[Any]:
    """The results of one of a jaxpr's operations, on these inputs."""
    with context_of(eqn):
        result = eqn.primitive.bind(*inputs, **eqn.primitive.get_bind_params(eqn.params))
    return list(result) if eqn.primitive.multiple_results else [result]


def evaluate(
    closed: Any, inputs: Sequence[Any], apply: Callable[[Any, list[Any]], list[Any]] = bind
) -> tuple[list[Any], Callable[[Any], Any]]:
    """The results, with `apply` for each operation, and a function that reads any variable."""
    jaxpr = closed.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *inputs], strict=True))

    def read(var: Any) -> Any:
        return var.val if isinstance(var, core.Literal) else values[var]

    for eqn in jaxpr.eqns:
        values.update(zip(eqn.outvars, apply(eqn, list(map(read, eqn.invars))), strict=True))
    return list(map(read, jaxpr.outvars)), read


def callee(eqn: Any) -> Any:
    """The closed jaxpr that an operation such as `jit` runs on its inputs, or else None."""
    if eqn.primitive.name not in ("jit", "closed_call", "remat2", "checkpoint", *_WITH_RULES):
        return None
    inner = next(filter(_is_jaxpr, eqn.params.values()))
    return inner if hasattr(inner, "consts") else core.ClosedJaxpr(inner, ())


def scan_inputs(eqn: Any, inputs: list[Any]) -> tuple[list[Any], list[Any], list[Any]]:
    """Its constants, its carry and what it scans over. Only JAX's shapes say so in all versions."""
    body = eqn.params["jaxpr"].jaxpr

    def alike(outer: Any, inner: Any) -> int:
        return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))

    end = alike(eqn.invars, body.invars)
    start = end - alike(eqn.outvars, body.outvars)
    return inputs[:start], inputs[start:end], inputs[end:]


def while_inputs(eqn: Any, inputs: list[Any]) -> tuple[list[Any], list[Any], list[Any]]:
    """The constants of its test, those of its body, and its carry."""
    start = eqn.params["cond_nconsts"]
    end = start + eqn.params["body_nconsts"]
    return inputs[:start], inputs[start:end], inputs[end:]


def work(jaxpr: Any) -> float:
    """The numbers that it computes. Infinite if it has an effect, or a loop of unknown length."""
    total = 0.0
    for each in jaxpr.eqns:
        if each.effects or each.primitive is jax.lax.while_p:
            return math.inf
        is_matmul = each.primitive in (jax.lax.dot_general_p, jax.lax.conv_general_dilated_p)
        sizes = [var.aval.size for var in (each.invars if is_matmul else []) + each.outvars]
        inner = sum(map(work, core.jaxprs_in_params(each.params)))
        turns = each.params["length"] if each.primitive is jax.lax.scan_p else 1
        total += turns * inner if inner else max([_PER_OPERATION, *sizes])
    return total


def _is_jaxpr(value: Any) -> bool:
    return isinstance(value, core.Jaxpr | core.ClosedJaxpr)


class _Walk:
    """Digests the structure, in which every other object stands as a number."""

    def __init__(self) -> None:
        self.numbers: dict[Hashable, int] = {}
        self._digests: dict[Any, bytes] = {}

    def digest(self, jaxpr: Any) -> bytes:
        if jaxpr not in self._digests:
            constants = list(map(self._constant, getattr(jaxpr, "consts", ())))
            text = repr((constants, self._operations(getattr(jaxpr, "jaxpr", jaxpr))))
            self._digests[jaxpr] = hashlib.sha256(text.encode()).digest()
        return self._digests[jaxpr]

    def _operations(self, jaxpr: Any) -> list[Any]:
        places: dict[Any, int] = {}

        def variables(some: Any) -> list[Any]:
            return [
                (
                    self._constant(v.val)
                    if isinstance(v, core.Literal)
                    else places.setdefault(v, len(places)),
                    self._number(v.aval),
                )
                for v in some
            ]

        found: list[Any] = [variables(jaxpr.constvars), variables(jaxpr.invars)]
        for each in jaxpr.eqns:
            params = each.params
            if each.primitive.name in _WITH_RULES:
                params = {n: x for n, x in params.items() if _is_jaxpr(x)}
            found.append(self._parameter((each.primitive, each.ctx, *params.items())))
            found += variables(each.invars), variables(each.outvars)
        return [*found, variables(jaxpr.outvars)]

    def _parameter(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return list(map(self._parameter, value))
        if _is_jaxpr(value):
            return self.digest(value)
        return self._number(value)

    def _number(self, value: Hashable) -> int:
        return self.numbers.setdefault((type(value), value), len(self.numbers))

    def _constant(self, value: Any) -> Any:
        if isinstance(value, jax.Ref) or not getattr(value, "is_fully_addressable", True):
            return self._number(object())  # It may change, or this process cannot read it.
        array = np.asarray(jax.random.key_data(value) if leaves.is_key(value) else value)
        return hashlib.sha256(array.tobytes()).digest()
