"""A graph as an ONNX model. Each value there is a matrix, with a row for each of a batch."""

import itertools
from typing import Any

import numpy as np

from jaxrl._policy.export_graph import INT, REDUCTIONS, Graph, Node
from jaxrl._utils.errors import import_extra

_OPSET = 18
_IR_VERSION = 8
_NAMES = {"logistic": "Sigmoid", "argmax": "ArgMax", "argmin": "ArgMin"}
_COMPARISONS = {"eq": "Equal", "lt": "Less", "le": "LessOrEqual"}


def serialized(graph: Graph) -> bytes:
    return _Writer(graph).model().SerializeToString()


class _Writer:
    def __init__(self, graph: Graph) -> None:
        self.onnx = import_extra("onnx", "onnx", "Export to ONNX")
        self.graph = graph
        self.fresh = (f"v{i}" for i in itertools.count())
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self.names: dict[Node, str] = {}

    def model(self) -> Any:
        def declared(port: Any) -> Any:
            kind = helper.np_dtype_to_tensor_dtype(port.dtype)
            return helper.make_tensor_value_info(port.name, kind, ["batch", *port.shape])

        helper = self.onnx.helper
        for port in self.graph.inputs:
            x = self.reshaped(port.name, port.value.size)
            self.names[port.value] = self.cast(x, port.value.dtype, port.dtype)
        for node in self.graph.nodes:
            self.names[node] = self.written(node)
        for port in self.graph.outputs:
            x = self.cast(self.batched(port.value), port.dtype, port.value.dtype)
            self.reshaped(x, *port.shape)
            self.nodes[-1].output[0] = port.name
        ports = (list(map(declared, each)) for each in (self.graph.inputs, self.graph.outputs))
        return helper.make_model(
            helper.make_graph(self.nodes, "policy", *ports, self.constants),
            opset_imports=[helper.make_opsetid("", _OPSET)],
            ir_version=_IR_VERSION,
            producer_name="jaxrl",
        )

    def add(self, op: str, *inputs: Any, **attributes: Any) -> str:
        """Inputs are names, nodes, arrays, or lists of indices."""
        names = list(map(self.name, inputs))
        self.nodes.append(self.onnx.helper.make_node(op, names, [next(self.fresh)], **attributes))
        return str(self.nodes[-1].output[0])

    def name(self, x: Any) -> str:
        if isinstance(x, Node | str):
            return self.names[x] if isinstance(x, Node) else x
        array = np.array(x, np.int64) if isinstance(x, list) else x
        self.constants.append(self.onnx.numpy_helper.from_array(array, next(self.fresh)))
        return str(self.constants[-1].name)

    def cast(self, x: Any, dtype: Any, now: Any = None) -> str:
        if now is not None and now == dtype:
            return self.name(x)
        return self.add("Cast", x, to=self.onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def reshaped(self, x: Any, *shape: int) -> Any:
        """A constant gets no axis for the batch."""
        if isinstance(x, np.ndarray):
            return x.reshape(shape)
        return self.add("Reshape", x, [0, *shape])

    def batched(self, x: Any) -> Any:
        if isinstance(x, Node):
            return x
        size = self.add("Shape", self.graph.inputs[0].name, end=1)
        return self.add("Expand", x, self.add("Concat", size, [x.size], axis=0))

    def written(self, node: Node) -> str:
        inputs = node.inputs
        name = _NAMES.get(node.op, node.op.title().replace("_", ""))
        if not any(isinstance(x, Node) for x in inputs):
            inputs = list(map(self.batched, inputs))
        if node.op == "take" and "axes" in node.params:
            axes = [0, *(int(i) + 1 for i in node.params["axes"])]
            x = self.add("Transpose", self.reshaped(inputs[0], *node.params["shape"]), perm=axes)
            return self.reshaped(x, node.size)
        if node.op == "take":
            return self.add("Gather", inputs[0], node.params["index"].astype(INT), axis=1)
        if node.op == "lookup" and isinstance(inputs[0], Node):
            return self.add("GatherElements", *inputs, axis=1)
        if node.op == "lookup":
            return self.add("Gather", *inputs, axis=0)
        if node.op == "concatenate":
            return self.add("Concat", *map(self.batched, inputs), axis=1)
        if node.op == "matmul":
            return self.matmul(node)
        if node.op == "conv":
            return self.convolution(node)
        if node.op in REDUCTIONS:
            rows = self.reshaped(inputs[0], node.size, inputs[0].size // node.size)
            if node.op.startswith("arg"):
                return self.cast(self.add(name, rows, axis=2, keepdims=0), INT)
            return self.add(name, rows, [2], keepdims=0)
        if node.op == "convert":
            return self.cast(inputs[0], node.dtype)
        if node.op == "select":
            return self.add("Where", self.cast(inputs[0], bool), inputs[2], inputs[1])
        if node.op in _COMPARISONS:
            return self.cast(self.add(_COMPARISONS[node.op], *inputs), INT)
        return self.add(name, *inputs)

    def matmul(self, node: Node) -> str:
        x, y = node.inputs
        batch, rows, terms, columns = node.params["sizes"]
        if batch == rows == 1 and not isinstance(y, Node):  # a plain layer
            return self.add("MatMul", x, y.reshape(terms, columns))
        x = self.reshaped(x, batch, rows, terms)
        y = self.reshaped(y, batch, terms, columns)
        return self.reshaped(self.add("MatMul", x, y), node.size)

    def convolution(self, node: Node) -> str:
        result = self.add(
            "Conv",
            self.add("Reshape", node.inputs[0], [-1, *node.params["shape"][1:]]),
            node.params["kernel"],
            strides=node.params["window_strides"],
            pads=np.transpose(node.params["padding"]).ravel().tolist(),
            dilations=node.params["rhs_dilation"],
            group=node.params["feature_group_count"],
        )
        return self.add("Reshape", result, [-1, node.size])
