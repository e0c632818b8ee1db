"""An `Operation` as a JAX primitive. Every `vmap` adds to its one leading axis of members.

It is a kernel only where that is safe. Its derivatives are XLA's, as is a program for another
platform, for `jax.export`, or for XLA to split among devices.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxrl._kernels import choice
from jaxrl._kernels.launch import INTERPRETER, Card
from jaxrl._kernels.operation import Operation


def on_xla(name: str, function: Callable[..., list[Any]]) -> core.Primitive:
    """A primitive that is `function(*arrays, **params)` in every way."""
    primitive = core.Primitive(name)
    primitive.multiple_results = True

    def types(*avals: Any, **params: Any) -> Any:
        return jax.make_jaxpr(functools.partial(function, **params))(*avals).out_avals

    def jvp(arrays: Any, tangents: Any, **params: Any) -> Any:
        tangents = tuple(map(ad.instantiate_zeros, tangents))
        return jax.jvp(functools.partial(function, **params), tuple(arrays), tangents)

    def batch(arrays: Any, axes: Any, **params: Any) -> Any:
        results = jax.vmap(functools.partial(function, **params), tuple(axes))(*arrays)
        return results, [0] * len(results)

    primitive.def_impl(function)
    primitive.def_abstract_eval(types)
    mlir.register_lowering(primitive, mlir.lower_fun(function))
    ad.primitive_jvps[primitive] = jvp
    batching.primitive_batchers[primitive] = batch
    return primitive


def fused(name: str) -> core.Primitive:
    """A primitive with the params `operation`, which `choice` has approved, and `card`."""

    def reference(*arrays: Any, operation: Operation, card: Card) -> list[Any]:
        return operation.on_xla(*arrays)

    def lower(platform: str, ctx: Any, *values: Any, operation: Operation, card: Card) -> Any:
        is_ours = platform == ("cpu" if card == INTERPRETER else "cuda")
        function = operation.on_xla
        if is_ours and not choice.failures and _stays_whole(ctx.module_context):
            function = functools.partial(operation.on_card, card)
        return mlir.lower_fun(function)(ctx, *values)

    primitive = on_xla(name, reference)
    batching.primitive_batchers[primitive] = functools.partial(over_members, primitive)
    for platform in "cpu", "cuda":
        mlir.register_lowering(primitive, functools.partial(lower, platform), platform)
    _PRIMITIVES.add(primitive)
    return primitive


_PRIMITIVES: set[core.Primitive] = set()


def _stays_whole(module: Any) -> bool:
    """XLA cannot split a kernel: it would run all of it on every device. Nor can one be stored."""
    if module.lowering_parameters.for_export:
        return False
    axes = module.axis_context
    if hasattr(axes, "manual_axes"):  # inside `shard_map`
        return all(size == 1 or n in axes.manual_axes for n, size in axes.mesh.shape.items())
    return bool(axes.num_devices == 1)


def over_members(primitive: core.Primitive, arrays: Any, axes: Any, **params: Any) -> Any:
    size = next(x.shape[axis] for x, axis in zip(arrays, axes, strict=True) if axis is not None)
    arrays = jax.vmap(lambda *x: x, tuple(axes))(*arrays)
    members = arrays[0].shape[1]
    results = primitive.bind(*(jax.lax.collapse(x, 0, 2) for x in arrays), **params)
    return [y.reshape(size, members, *y.shape[1:]) for y in results], [0] * len(results)


def call(primitive: core.Primitive, operation: Operation, card: Card, arrays: Sequence[Any]) -> Any:
    """`operation.reference(*arrays)`."""
    members = _varying_alike([jnp.asarray(x)[None] for x in arrays])
    results = primitive.bind(*members, operation=operation, card=card)
    return [y.squeeze(0) for y in results]


def _varying_alike(arrays: list[jax.Array]) -> list[jax.Array]:
    """In `shard_map`, the gradient of this cast adds up that of a replicated array."""
    varying = [jax.typeof(x).manual_axis_type.varying for x in arrays]
    every = frozenset().union(*varying)
    return [
        x if axes == every else jax.lax.pcast(x, tuple(every - axes), to="varying")
        for x, axes in zip(arrays, varying, strict=True)
    ]


def operations_in(jaxpr: Any) -> set[Operation]:
    """The kernels that a traced program runs."""

    @functools.cache
    def search(jaxpr: Any) -> set[Operation]:
        found = {each.params["operation"] for each in jaxpr.eqns if each.primitive in _PRIMITIVES}
        return found.union(*map(search, core.subjaxprs(jaxpr)))

    return set() if choice.failures else search(jaxpr)
