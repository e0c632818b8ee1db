"""A graph as a C header: one function, with its weights, that needs only the standard library."""

import itertools
import re
import textwrap
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxrl._policy.export_graph import FLOAT, INT, REDUCTIONS, Graph, Inexpressible, Node
from jaxrl._utils.errors import ConfigError

_FUNCTIONS = "exp", "log", "tanh", "sqrt", "erf", "sin", "cos", "floor"
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "eq": "==", "lt": "<", "le": "<="}
_FORMULAS = {
    **{name: name + "f({0})" for name in _FUNCTIONS},
    **{name: f"{{0}} {sign} {{1}}" for name, sign in _OPERATORS.items()},
    "neg": "-({0})",
    "abs": "{0} < 0 ? -({0}) : {0}",
    "max": "{0} < {1} ? {1} : {0}",
    "min": "{0} > {1} ? {1} : {0}",
    "pow": "powf({0}, {1})",
    "round": "nearbyintf({0})",
    "logistic": "1.0f / (1.0f + expf(-({0})))",
    "select": "{0} ? {2} : {1}",
    "convert": "({type}){0}",
}
_HEADER = """\
/* A greedy policy, exported by jaxrl. It takes the env's own observation, and gives an action in
 * the env's units. Arrays are flat, in row-major order. It has no hidden state of its own,
 * and uses about {stack:,} bytes of stack. */
#ifndef JAXRL_{upper}_H
#define JAXRL_{upper}_H

#include <math.h>
#include <stdbool.h>
#include <stdint.h>

{sizes}

static inline void {name}_act({parameters})
{{
{body}
}}

#endif
"""


def header(graph: Graph, path: Path) -> bytes:
    name = _name_of(path)
    for other in path.parent.glob("*.[hH]"):
        is_namesake = other.name != path.name and _name_of(other).upper() == name.upper()
        if is_namesake and other.is_file() and b"exported by jaxrl" in other.read_bytes():
            raise ConfigError(
                f"{path.name} and {other.name} would both define {name.upper()}_ACTION_SIZE, so no "
                "program could include the two. Choose a name that differs in a letter or a digit."
            )
    ports = [*graph.inputs, *graph.outputs]
    if len({_identifier(port.name).upper() for port in ports}) < len(ports):
        raise Inexpressible("observations whose names differ only in case or punctuation")
    writer = _Writer(graph)
    lines = list(writer.statements())
    body = textwrap.indent("\n".join([*writer.declarations(), "", *lines]), "    ")
    return _HEADER.format(
        name=name,
        # Of two policies of one name, a guard by the name alone would silently drop the second.
        upper=f"{name.upper()}_{zlib.crc32(body.encode()):08X}",
        stack=4 * sum(size for size, _ in writer.buffers.values()),
        sizes="\n".join(
            f"#define {name.upper()}_{_identifier(port.name).upper()}_SIZE {port.value.size}"
            for port in ports
        ),
        parameters=", ".join(
            f"{'const ' * (i < len(graph.inputs))}{_type(port.dtype)} *{_identifier(port.name)}"
            for i, port in enumerate(ports)
        ),
        body=body,
    ).encode()


def _name_of(path: Path) -> str:
    return _identifier(path.stem if re.match("[A-Za-z]", path.stem) else f"policy_{path.stem}")


def _identifier(name: str) -> str:
    return re.sub(r"\W", "_", name, flags=re.ASCII)


def _type(dtype: np.dtype) -> str:
    if dtype.kind in "iu":
        return f"{dtype.name}_t"
    return {"bool": "bool", "float64": "double"}.get(dtype.name, "float")


def _literal(x: Any) -> str:
    if x.dtype != FLOAT:
        return str(x)
    return f"{x!s}f" if np.isfinite(x) else str(x).upper().replace("INF", "INFINITY")


class _Writer:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.constants: list[np.ndarray] = []
        self.buffers: dict[str, tuple[int, np.dtype]] = {}
        self.names: dict[Node, str] = {}  # of the buffers that are still to be read

    def declarations(self) -> Iterator[str]:
        for i, array in enumerate(self.constants):
            values = textwrap.fill(", ".join(map(_literal, array)), 92, break_on_hyphens=False)
            yield f"static const {_type(array.dtype)} c{i}[{array.size}] = {{"
            yield textwrap.indent(values, "    ") + "};"
        for name, (size, dtype) in self.buffers.items():
            yield f"{_type(dtype)} {name}[{size}];"

    def statements(self) -> Iterator[str]:
        readers: list[Any] = [
            *self.graph.nodes,
            *(Node("", [x.value], 0, INT) for x in self.graph.outputs),
        ]
        last = {x: node for node in readers for x in node.inputs if isinstance(x, Node)}
        for port in self.graph.inputs:
            if port.value in last:
                given = f"({_type(port.value.dtype)}){_identifier(port.name)}[i]"
                yield _loop(port.value.size, f"{self.allocate(port.value)}[i] = {given};")
            else:
                yield f"(void){_identifier(port.name)};"
        for node in self.graph.nodes:
            yield from self.written(node, self.allocate(node))
            self.names = {x: name for x, name in self.names.items() if last[x] is not node}
        for port in self.graph.outputs:
            value = f"({_type(port.dtype)}){self.at(port.value)}"
            yield _loop(port.value.size, f"{_identifier(port.name)}[i] = {value};")

    def allocate(self, node: Node) -> str:
        """A buffer that nothing will read again, or else a new one."""
        kind = (node.size, node.dtype)
        busy = self.names.values()
        free = (name for name, its in self.buffers.items() if its == kind and name not in busy)
        self.names[node] = name = next(free, f"v{len(self.buffers)}")
        self.buffers[name] = kind
        return name

    def at(self, x: Any, index: str = "i") -> str:
        if isinstance(x, Node):
            return f"{self.names[x]}[{index if x.size > 1 else 0}]"
        if x.size == 1:
            return _literal(x[0])
        self.constants.append(x)
        return f"c{len(self.constants) - 1}[{index}]"

    def written(self, node: Node, out: str) -> Iterator[str]:
        inputs = node.inputs
        if node.op == "conv":
            raise Inexpressible("a convolution")
        if node.op == "concatenate":
            starts = itertools.accumulate((x.size for x in inputs), initial=0)
            for x, start in zip(inputs, starts, strict=False):
                yield _loop(x.size, f"{out}[{start} + i] = {self.at(x)};")
        elif node.op == "take":
            index = node.params["index"].astype(INT)
            steps = np.unique(np.diff(index))
            place = f"{index[0]} + {steps[0]} * i" if len(steps) == 1 else self.at(index)
            yield _loop(node.size, f"{out}[i] = {self.at(inputs[0], place)};")
        elif node.op == "lookup":
            yield _loop(node.size, f"{out}[i] = {self.at(inputs[0], self.at(inputs[1]))};")
        elif node.op == "matmul":
            _, rows, terms, columns = node.params["sizes"]
            x = self.at(inputs[0], f"i * {terms} + k")
            y = self.at(inputs[1], f"(i / {rows} * {terms} + k) * {columns} + j")
            yield _loop(node.size, f"{out}[i] = 0;")
            row = _loop(columns, f"{out}[i * {columns} + j] += {x} * {y};", "j")
            yield _loop(node.size // columns, _loop(terms, row, "k"))
        elif node.op in REDUCTIONS:
            yield from self.reduction(node, out)
        else:
            formula = _FORMULAS[node.op]
            if node.op in ("max", "min") and node.dtype == FLOAT:  # As in JAX, a NaN is passed on.
                formula = "{1} != {1} || " + formula
            value = formula.format(*map(self.at, inputs), type=_type(node.dtype))
            yield _loop(node.size, f"{out}[i] = {value};")

    def reduction(self, node: Node, out: str) -> Iterator[str]:
        def entry(column: str) -> str:
            return self.at(node.inputs[0], f"i * {count} + {column}")

        count = node.inputs[0].size // node.size
        result = f"{out}[i]"
        beats = ">" if node.op.endswith("max") else "<"
        if node.op == "reduce_sum":
            first = "0"
            step = f"{result} += {entry('k')};"
        elif node.op.startswith("arg"):
            first = "0"
            step = f"if ({entry('k')} {beats} {entry(result)}) {result} = k;"
        else:
            first = entry("0")
            step = f"if ({entry('k')} {beats} {result}) {result} = {entry('k')};"
        yield _loop(node.size, f"{result} = {first};")
        yield _loop(node.size, _loop(count, step, "k"))


def _loop(count: int, statement: str, i: str = "i") -> str:
    return f"for (int32_t {i} = 0; {i} < {count}; {i}++)\n{textwrap.indent(statement, '    ')}"
