"""Reads jaxprs: their work, and a key that is equal for two only if they compute the same."""

import hashlib
import math
import weakref
from collections.abc import Hashable
from typing import Any

import jax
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


def bind(eqn: Any, inputs: list[Any]) -> list[Any]:
    """The results of one of a jaxpr's operations, on these inputs."""
    with eqn.ctx.manager:
        result = eqn.primitive.bind(*inputs, **eqn.primitive.get_bind_params(eqn.params))
    return list(result) if eqn.primitive.multiple_results else [result]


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
