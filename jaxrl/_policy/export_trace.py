"""Turns a function's jaxpr into a graph for export.

Whatever does not depend on the inputs is computed here, and becomes a constant. An operation that
only moves values becomes a `take`, whose indices are what it makes of `arange`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import partial_eval

from jaxrl._compile import jaxprs, platforms
from jaxrl._policy.export_graph import (
    FLOAT,
    INT,
    REDUCTIONS,
    Graph,
    Inexpressible,
    Node,
    Port,
    broadcast,
    elementwise,
    flat,
    join,
    take,
    transposed,
    type_of,
)


class _Complex(NamedTuple):
    real: Any
    imag: Any


def trace(function: Callable[..., dict[str, Any]], inputs: dict[str, Any]) -> Graph:
    """`function` takes keywords shaped like `inputs`. The keys of both name the ports."""

    def named(tree: Any) -> list[tuple[str, Any]]:
        pairs = jax.tree.leaves_with_path(tree)
        return [(jax.tree_util.keystr(path, simple=True, separator="."), x) for path, x in pairs]

    # With no `jit` a `scan` is unrolled, and an accelerator's layers are the plain ones.
    with jax.disable_jit(), platforms.tracing_for("gpu"):
        closed, shapes = jax.make_jaxpr(lambda x: function(**x), return_shape=True)(inputs)
    given = [
        Port(n, x.shape, x.dtype, Node("input", (), x.size, type_of(x))) for n, x in named(inputs)
    ]
    float_types: set[str] = set()
    results = _run(closed, [port.value for port in given], float_types)
    pairs = zip(named(shapes), map(flat, results), strict=True)
    outputs = [Port(name, x.shape, x.dtype, value) for (name, x), value in pairs]
    nodes: dict[Node, None] = {}
    stack = [port.value for port in outputs if isinstance(port.value, Node)]
    while stack:
        waiting = [x for x in stack[-1].inputs if isinstance(x, Node) and x not in nodes]
        if waiting:
            stack.append(waiting[0])
        else:
            nodes[stack.pop()] = None
    return Graph(given, [node for node in nodes if node.op != "input"], outputs, float_types)


def _run(closed: Any, args: Sequence[Any], float_types: set[str]) -> list[Any]:
    def read(var: Any) -> Any:
        return np.asarray(var.val, var.aval.dtype) if hasattr(var, "val") else values[var]

    whole = getattr(closed, "jaxpr", closed)
    jaxpr: Any = partial_eval.dce_jaxpr(whole, [True] * len(whole.outvars), instantiate=True)[0]
    given = *getattr(closed, "consts", ()), *args
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))
    for eqn in jaxpr.eqns:
        name = eqn.primitive.name
        args = list(map(read, eqn.invars))
        if name in _CALLS:
            results = _run(eqn.params[_CALLS[name]], args, float_types)
        elif name == "cond" and not isinstance(args[0], Node):
            results = _run(eqn.params["branches"][int(args[0])], args[1:], float_types)
        elif not any(isinstance(x, Node | _Complex) for x in args):
            results = _bind(eqn, args)
        else:
            types = {var.aval.dtype for var in (*eqn.invars, *eqn.outvars)}
            float_types |= {each.name for each in types if jnp.issubdtype(each, jnp.floating)}
            is_complex = any(jnp.issubdtype(each, jnp.complexfloating) for each in types)
            results = (_complex if is_complex else _apply)(eqn, args)
        values |= zip(eqn.outvars, results, strict=True)
    return list(map(read, jaxpr.outvars))


def _bind(eqn: Any, args: Sequence[Any], **changes: Any) -> list[Any]:
    return jaxprs.bind(eqn.replace(params=eqn.params | changes), list(args))


#: What both formats have, beside `convert`, `round` and `select`.
_ELEMENTWISE = (
    "add sub mul div neg max min abs eq lt le exp log tanh logistic sqrt pow erf sin cos floor"
)
_REWRITES: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(elementwise, name) for name in _ELEMENTWISE.split()},
    "gt": lambda x, y: elementwise("lt", y, x),
    "ge": lambda x, y: elementwise("le", y, x),
    "ne": lambda x, y: elementwise("sub", 1, elementwise("eq", x, y)),
    "is_finite": lambda x: elementwise("lt", elementwise("abs", x), math.inf),
    "sign": lambda x: elementwise(
        "select", elementwise("lt", x, 0), elementwise("select", elementwise("lt", 0, x), x, 1), -1
    ),
    "clamp": lambda low, x, high: elementwise("min", elementwise("max", x, low), high),
    "square": lambda x: elementwise("mul", x, x),
    "rsqrt": lambda x: elementwise("div", 1, elementwise("sqrt", x)),
    "log1p": lambda x: elementwise("log", elementwise("add", 1, x)),
    "expm1": lambda x: elementwise("sub", elementwise("exp", x), 1),
    "erfc": lambda x: elementwise("sub", 1, elementwise("erf", x)),
}
_LOGIC: dict[str, Callable[..., Any]] = {
    "and": _REWRITES["min"],
    "or": _REWRITES["max"],
    "not": lambda x: elementwise("sub", 1, x),
}
_OTHERS = "select_n", "round", "convert_element_type", "integer_pow"
_CALLS = {
    **dict.fromkeys(["jit", "remat2"], "jaxpr"),
    **dict.fromkeys(["closed_call", "custom_jvp_call", "custom_vjp_call"], "call_jaxpr"),
    "custom_vmap_call": "call",
}
#: How many operands hold values that are moved. The others say where to.
_MOVES = {
    **dict.fromkeys(["broadcast_in_dim", "copy", "reshape", "rev", "slice", "squeeze"], 1),
    **dict.fromkeys(["dynamic_slice", "gather", "split", "stop_gradient", "tile", "unstack"], 1),
    **dict.fromkeys(["pad", "dynamic_update_slice"], 2),
    **dict.fromkeys(["concatenate", "stack"], 10**9),
}


def _apply(eqn: Any, args: list[Any]) -> list[Any]:
    name = eqn.primitive.name
    out = eqn.outvars[0].aval
    avals = [var.aval for var in eqn.invars]
    if name in _MOVES and not any(isinstance(x, Node) for x in args[_MOVES[name] :]):
        return _move(eqn, args[: _MOVES[name]], args[_MOVES[name] :])
    if name == "transpose":
        return [transposed(args[0], avals[0].shape, eqn.params["permutation"])]
    if name in _STRUCTURED:
        return [_STRUCTURED[name](eqn, *args)]
    if name not in (*_REWRITES, *_LOGIC, *_OTHERS):
        raise Inexpressible(f"the operation `{name}`")
    args = [broadcast(x, aval.shape, out.shape) for x, aval in zip(args, avals, strict=True)]
    if name in _LOGIC and out.dtype == bool:
        return [_LOGIC[name](*args)]
    if name == "select_n" and len(args) == 3:
        return [elementwise("select", *args)]
    if name == "round" and eqn.params["rounding_method"] == jax.lax.RoundingMethod.TO_NEAREST_EVEN:
        return [elementwise("round", *args)]
    if name == "convert_element_type":
        return [_converted(args[0], avals[0].dtype, out)]
    is_whole = jnp.issubdtype(out.dtype, jnp.integer)
    may_wrap = out.dtype.itemsize < 4 and name in ("add", "sub", "mul", "neg", "square")
    if is_whole and (may_wrap or name in ("div", "integer_pow")):
        raise Inexpressible(f"the operation `{name}` on {out.dtype}")
    if name == "integer_pow":
        return [elementwise("pow", *args, eqn.params["y"])]
    if name not in _REWRITES or len({type_of(aval) for aval in avals}) > 1:
        raise Inexpressible(f"the operation `{name}`")
    return [_REWRITES[name](*args)]


def _converted(x: Node, source: np.dtype, out: Any) -> Any:
    """Small integers are kept in int32. As in XLA, floats saturate there, and integers wrap."""
    if out.dtype == bool:
        return _REWRITES["ne"](x, 0)
    if out.dtype.kind in "iu" and out.dtype.itemsize < 4 and not np.can_cast(source, out.dtype):
        low, high = np.iinfo(out.dtype).min, np.iinfo(out.dtype).max
        if x.dtype == FLOAT:
            x = _REWRITES["clamp"](low, x, high)
        else:
            above = elementwise("convert", elementwise("sub", x, low), dtype=FLOAT)
            turns = elementwise("floor", elementwise("div", above, high - low + 1))
            turns = elementwise("convert", turns, dtype=INT)
            x = elementwise("sub", x, elementwise("mul", turns, high - low + 1))
    return x if x.dtype == type_of(out) else elementwise("convert", x, dtype=type_of(out))


def _move(eqn: Any, moved: list[Any], rest: list[Any]) -> list[Any]:
    starts = np.cumsum([0, *(x.size for x in moved)])
    shapes = [v.aval.shape for v in eqn.invars]
    places = [
        np.arange(starts[i], starts[i + 1], dtype=INT).reshape(shapes[i]) for i in range(len(moved))
    ]
    found = _bind(eqn, [*places, *rest], **{"fill_value": -1} if "fill_value" in eqn.params else {})
    if any((np.asarray(index) < 0).any() for index in found):
        raise Inexpressible("an index that is out of bounds")
    whole = join(moved)
    return [take(whole, np.asarray(index)) for index in found]


def _complex(eqn: Any, args: list[Any]) -> list[Any]:
    """By real and imaginary parts. That is enough for a diagonal state-space layer."""

    def parts(x: Any) -> _Complex:
        if isinstance(x, _Complex):
            return x
        return _Complex(np.real(x), np.imag(x)) if np.iscomplexobj(x) else _Complex(x, x)

    def widened(x: Any, var: Any) -> Any:
        return broadcast(x, var.aval.shape, eqn.outvars[0].aval.shape)

    name = eqn.primitive.name
    split = list(map(parts, args))
    if name == "complex":
        return [_Complex(*map(widened, args, eqn.invars))]
    if name in ("real", "imag"):
        return [getattr(args[0], name)]
    if name == "mul":
        (a, b), (c, d) = (
            [widened(x, var) for x in each] for each, var in zip(split, eqn.invars, strict=True)
        )
        products = [elementwise("mul", x, y) for x, y in ((a, c), (b, d), (a, d), (b, c))]
        return [_Complex(elementwise("sub", *products[:2]), elementwise("add", *products[2:]))]
    if name not in (*_MOVES, "transpose", "select_n", "add", "sub", "neg"):
        raise Inexpressible(f"the operation `{name}` on complex numbers")
    return list(map(_Complex, *(_apply(eqn, list(part)) for part in zip(*split, strict=True))))


def _matmul(eqn: Any, x: Any, y: Any) -> Node:
    """Of operands shaped (batch, rows, terms) and (batch, terms, columns)."""
    summed, paired = eqn.params["dimension_numbers"]
    shapes = [v.aval.shape for v in eqn.invars]
    if {type_of(x), type_of(y)} != {FLOAT}:
        raise Inexpressible("a matmul of integers")
    free = [[i for i in range(len(shapes[n])) if i not in (*summed[n], *paired[n])] for n in (0, 1)]
    x = transposed(x, shapes[0], [*paired[0], *free[0], *summed[0]])
    y = transposed(y, shapes[1], [*paired[1], *summed[1], *free[1]])
    groups = (0, paired[0]), (0, free[0]), (0, summed[0]), (1, free[1])
    sizes = [math.prod(shapes[n][i] for i in axes) for n, axes in groups]
    return Node("matmul", [x, y], eqn.outvars[0].aval.size, FLOAT, {"sizes": sizes})


def _reduce(eqn: Any, x: Node) -> Node:
    """Over each row of a matrix."""
    axes = eqn.params["axes"]
    shape = eqn.invars[0].aval.shape
    out = eqn.outvars[0].aval
    x = transposed(x, shape, [*(i for i in range(len(shape)) if i not in axes), *axes])
    op = {"reduce_or": "reduce_max", "reduce_and": "reduce_min"}.get(eqn.primitive.name)
    if op and out.dtype != bool:
        raise Inexpressible("bitwise operations")
    return Node(op or eqn.primitive.name, [x], out.size, type_of(out))


def _pool(eqn: Any, x: Node) -> Node:
    op = eqn.primitive.name.replace("_window", "")
    if {*eqn.params["base_dilation"], *eqn.params["window_dilation"]} != {1} or x.dtype != FLOAT:
        raise Inexpressible("pooling that is dilated, or of integers")
    index = np.arange(x.size).reshape(eqn.invars[0].aval.shape)
    index = np.pad(index, eqn.params["padding"], constant_values=x.size)
    windows = np.lib.stride_tricks.sliding_window_view(index, eqn.params["window_dimensions"])
    windows = windows[tuple(slice(None, None, step) for step in eqn.params["window_strides"])]
    padded = join([x, np.array([0 if op == "reduce_sum" else -np.inf], FLOAT)])
    return Node(op, [take(padded, windows)], eqn.outvars[0].aval.size, FLOAT)


def _lookup(eqn: Any, table: Any, ids: Node) -> Node:
    """A gather at indices that vary, as in an embedding. They are clipped to the table."""
    axes = eqn.params["dimension_numbers"]
    source, given = (v.aval for v in eqn.invars)
    places = np.arange(source.size, dtype=INT).reshape(source.shape)
    (index,) = _bind(eqn, [places, np.zeros(given.shape, INT)], fill_value=-1)
    rows = np.arange(0, given.size, given.shape[-1]).reshape(given.shape[:-1])
    rows = np.broadcast_to(np.expand_dims(rows, axes.offset_dims), index.shape)
    for i, axis in enumerate(axes.start_index_map):
        last = source.shape[axis] - eqn.params["slice_sizes"][axis]
        offset = elementwise(
            "mul", _REWRITES["clamp"](0, ids, last), math.prod(source.shape[axis + 1 :])
        )
        index = elementwise("add", index, take(offset, rows + i))
    return Node("lookup", [flat(table), index], index.size, type_of(source))


def _convolution(eqn: Any, x: Node, kernel: Any) -> Node:
    """With channels first."""
    axes = eqn.params["dimension_numbers"]
    is_plain = {*eqn.params["lhs_dilation"], eqn.params["batch_group_count"]} == {1}
    if isinstance(kernel, Node) or not is_plain:
        raise Inexpressible("a convolution that is transposed, or whose kernel varies")
    shape = eqn.invars[0].aval.shape
    out = eqn.outvars[0].aval
    params = eqn.params | {
        "shape": [shape[i] for i in axes.lhs_spec],
        "kernel": np.asarray(kernel).astype(FLOAT).transpose(axes.rhs_spec),
    }
    node = Node("conv", [transposed(x, shape, axes.lhs_spec)], out.size, FLOAT, params)
    return transposed(
        node, [out.shape[i] for i in axes.out_spec], np.argsort(axes.out_spec).tolist()
    )


_STRUCTURED: dict[str, Any] = {
    **dict.fromkeys([*REDUCTIONS, "reduce_or", "reduce_and"], _reduce),
    **dict.fromkeys(["reduce_window_sum", "reduce_window_max"], _pool),
    "dot_general": _matmul,
    "gather": _lookup,
    "conv_general_dilated": _convolution,
}
