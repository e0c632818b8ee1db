"""Runs an export's graph in NumPy, so that it can be held against the policy."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxrl._policy.export_graph import REDUCTIONS, Graph, Node

_ALIKE = "add abs exp log tanh sqrt sin cos floor"
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _ALIKE.split()},
    **{"sub": np.subtract, "mul": np.multiply, "div": np.divide, "neg": np.negative},
    **{"max": np.maximum, "min": np.minimum, "pow": np.power, "round": np.rint},
    **{"eq": np.equal, "lt": np.less, "le": np.less_equal},
    "erf": np.vectorize(math.erf),
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "select": lambda which, no, yes: np.where(which, yes, no),
    "convert": lambda x: x,
}


def run(graph: Graph, inputs: list[np.ndarray]) -> list[np.ndarray]:
    """Its outputs. Like the `inputs`, they lead with an axis of the batch."""

    def read(x: Any) -> np.ndarray:
        return values[x] if isinstance(x, Node) else np.broadcast_to(x, (count, x.size))

    count = len(inputs[0])
    pairs = zip(graph.inputs, inputs, strict=True)
    values = {port.value: x.reshape(count, -1).astype(port.value.dtype) for port, x in pairs}
    with np.errstate(all="ignore"):
        for node in graph.nodes:
            result = _value(node, count, *map(read, node.inputs))
            values[node] = np.reshape(result, (count, node.size)).astype(node.dtype)
        return [read(x.value).astype(x.dtype).reshape(count, *x.shape) for x in graph.outputs]


def _value(node: Node, count: int, *inputs: Any) -> Any:
    if node.op == "take":
        return inputs[0][:, node.params["index"]]
    if node.op == "lookup":
        return np.take_along_axis(inputs[0], inputs[1], axis=1)
    if node.op == "concatenate":
        return np.concatenate(inputs, axis=1)
    if node.op == "matmul":
        batch, rows, terms, columns = node.params["sizes"]
        left = inputs[0].reshape(count, batch, rows, terms)
        return left @ inputs[1].reshape(count, batch, terms, columns)
    if node.op == "conv":
        return jax.lax.conv_general_dilated(
            inputs[0].reshape(-1, *node.params["shape"][1:]),
            node.params["kernel"],
            node.params["window_strides"],
            node.params["padding"],
            rhs_dilation=node.params["rhs_dilation"],
            feature_group_count=node.params["feature_group_count"],
            precision="highest",
        )
    if node.op in REDUCTIONS:
        rows = inputs[0].reshape(count, node.size, -1)
        return getattr(np, node.op.removeprefix("reduce_"))(rows, axis=2)
    return _FUNCTIONS[node.op](*inputs)
