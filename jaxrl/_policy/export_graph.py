"""A graph of a few operations on flat arrays, to write as ONNX or as C, and its builders."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

REDUCTIONS = "reduce_sum", "reduce_max", "reduce_min", "argmax", "argmin"
FLOAT = np.dtype("float32")
INT = np.dtype("int32")  # Booleans are the integers 0 and 1.


class Inexpressible(Exception):
    """Its text says what the function uses."""


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """A flat array. The inputs of an elementwise one have its size, or size 1."""

    op: str
    inputs: Sequence[Any]  # nodes, and flat NumPy arrays
    size: int
    dtype: np.dtype
    params: dict[str, Any] = dataclasses.field(default_factory=dict)


class Port(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    value: Any


class Graph(NamedTuple):
    inputs: list[Port]
    nodes: list[Node]  # each after its inputs
    outputs: list[Port]
    float_types: set[str]  # in which the function itself computes


def type_of(x: Any) -> np.dtype:
    if jnp.issubdtype(x.dtype, jnp.inexact):
        return FLOAT
    if x.dtype not in (bool, "int8", "uint8", "int16", "uint16", "int32", "int64"):
        raise Inexpressible(f"arrays of type {x.dtype}")
    return INT


def flat(x: Any) -> Any:
    return x if isinstance(x, Node) else np.asarray(x).astype(type_of(x)).ravel()


def take(x: Any, index: Any, **params: Any) -> Any:
    x = flat(x)
    index = np.ravel(index)
    if np.array_equal(index, np.arange(x.size)):
        return x
    if not isinstance(x, Node):
        return x[index]
    if x.op == "take":
        return take(x.inputs[0], x.params["index"][index])
    return Node("take", [x], index.size, x.dtype, {"index": index, **params})


def join(parts: Sequence[Any]) -> Any:
    parts = [flat(x) for x in parts if x.size]
    if not any(isinstance(x, Node) for x in parts):
        return np.concatenate(parts)
    size = sum(x.size for x in parts)
    return parts[0] if len(parts) == 1 else Node("concatenate", parts, size, parts[0].dtype)


def transposed(x: Any, shape: Sequence[int], axes: Sequence[int]) -> Any:
    index = np.arange(x.size).reshape(shape).transpose(axes)
    return take(x, index, shape=list(shape), axes=list(axes))


def broadcast(x: Any, shape: Sequence[int], full: Sequence[int]) -> Any:
    return take(x, np.broadcast_to(np.arange(x.size).reshape(shape), full))


def elementwise(op: str, *args: Any, dtype: Any = None) -> Any:
    """An elementwise operation. A Python number has the type of the last array."""

    def least(x: Any) -> Any:  # Nothing need be broadcast to be an operand.
        if isinstance(x, Node):
            return x.inputs[0] if x.op == "take" and x.inputs[0].size == 1 else x
        return x[:1] if (x == x[0]).all() else x

    kind = type_of([x for x in args if hasattr(x, "dtype")][-1])
    inputs = [flat(x) if hasattr(x, "dtype") else np.array([x], kind) for x in args]
    size = max(x.size for x in inputs)
    inputs = list(map(least, inputs))
    dtype = dtype or (INT if op in ("eq", "lt", "le") else kind)
    node = Node(op, inputs, max(x.size for x in inputs), dtype)
    return node if node.size == size else take(node, np.zeros(size, int))
