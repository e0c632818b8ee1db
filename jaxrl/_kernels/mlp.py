"""An MLP with its head, as a fused operation whose gradient is one too."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad, batching

from jaxrl._kernels import choice, primitive
from jaxrl._kernels.launch import Card, Launch
from jaxrl._kernels.operation import Operation, padded, run_once

ACTIVATIONS: dict[str, Callable[..., jax.Array]] = {
    name: getattr(jax.nn, name) for name in ("tanh", "relu", "leaky_relu", "elu", "silu", "gelu")
}
#: Triton's name for each of JAX's precisions. Three TF32 products come close to one of float32.
PRECISIONS = dict.fromkeys([None, "default", "bfloat16", "high", "tensorfloat32"], "tf32")
PRECISIONS |= dict.fromkeys(["highest", "float32"], "tf32x3")

_MOST_LAYERS = 4
_MOST_WEIGHTS = 160_000  # With more, they are most of the bytes, and a matmul library is faster.
_LARGEST_LAYER = 128 * 256  # weights between two hidden layers, which must fit in shared memory
_WIDEST = 512
_TILE_SIZE = 8192  # a tile's activations in one layer
_BLOCK_SIZE = 4096  # the weights of the first or last layer that are taken at once
_PROGRAMS = 256  # enough to fill a card


class Layout(NamedTuple):
    widths: tuple[int, ...]  # of the inputs, each hidden layer and the outputs
    activation: str
    layer_norm: bool
    precision: str | None  # JAX's

    @property
    def shapes(self) -> tuple[tuple[tuple[int, ...], ...], ...]:
        """Of each layer's kernel and bias, and its LayerNorm's scale and bias."""
        *hidden, head = (((a, b), (b,)) for a, b in itertools.pairwise(self.widths))
        return *(each + (each[1],) * 2 * self.layer_norm for each in hidden), head

    def layers(self, weights: Sequence[Any]) -> tuple[tuple[Any, ...], ...]:
        flat = iter(weights)
        return tuple(tuple(next(flat) for _ in layer) for layer in self.shapes)

    @property
    def blocks(self) -> tuple[int, ...]:
        first, *hidden, last = map(padded, self.widths)

        def edge(width: int, beside: int) -> int:
            return max(16, min(width, 64, _BLOCK_SIZE // beside))

        return edge(first, hidden[0]), *hidden, edge(last, hidden[-1])

    @property
    def obstacle(self) -> str | None:
        """What rules out a kernel on any card."""
        if self.precision not in PRECISIONS:
            return f"the matmul precision is {self.precision!r}"
        if not 1 <= len(self.widths) - 2 <= _MOST_LAYERS:
            return f"it does not have 1 to {_MOST_LAYERS} hidden layers"
        hidden = self.blocks[1:-1]
        largest = max((a * b for a, b in itertools.pairwise(hidden)), default=0)
        if max(hidden) > _WIDEST or largest > _LARGEST_LAYER:
            return "its hidden layers are too wide"
        if 0 in self.widths or sum(np.prod(x[0]) for x in self.shapes) > _MOST_WEIGHTS:
            return f"it does not have 1 to {_MOST_WEIGHTS:,} weights"
        return None

    @property
    def beats_xla(self) -> bool:
        """As timed on an H100. Wider layers, inputs or outputs make the kernels slower."""
        inputs, *hidden, outputs = self.widths
        return max(inputs, outputs) <= 64 and (len(hidden) == 1 or max(hidden) <= 64)

    def apply(self, x: Any, weights: Sequence[Any]) -> tuple[jax.Array, list[jax.Array]]:
        """The outputs, and the input of each activation."""
        *hidden, head = self.layers(weights)
        found = []
        for kernel, bias, *norm in hidden:
            x = jnp.matmul(x, kernel, precision=self.precision) + bias[None]
            if norm:
                x = jax.nn.standardize(x, epsilon=1e-6) * norm[0][None] + norm[1][None]
            found.append(x)
            x = ACTIVATIONS[self.activation](x)
        return jnp.matmul(x, head[0], precision=self.precision) + head[1][None], found


@dataclasses.dataclass(frozen=True)
class Forward(Operation):
    """From `(x, *weights)` to the outputs."""

    layout: Layout
    tile: int  # rows
    tallest: ClassVar[int] = 128

    @classmethod
    def of(cls, layout: Layout, rows: int, **more: Any) -> Self:
        widest = max(layout.blocks[1:-1])
        return cls(layout, min(padded(rows), cls.tallest, _TILE_SIZE // widest), **more)

    def variants(self) -> Iterator[Self]:
        yield from (dataclasses.replace(self, tile=n) for n in (128, 64, 32, 16) if n <= self.tile)

    @property
    def tolerance(self) -> float:
        return 2e-2 if PRECISIONS[self.layout.precision] == "tf32" else 1e-4

    def reference(self, x: Any, *weights: Any) -> list[Any]:
        return [self.layout.apply(x, weights)[0]]

    def launch(self, x: Any, *weights: Any) -> Launch:
        from jaxrl._kernels.triton_mlp import forward

        members, rows, _ = x.shape
        y = _floats(members, rows, self.layout.widths[-1])
        reads = x, self.layout.layers(weights), (rows,)
        return self._launch(forward, members * -(-rows // self.tile), reads, (y,))

    @property
    def _blocks(self) -> tuple[int, ...]:
        *others, outputs = self.layout.blocks
        return *others, self._last_block(outputs)

    def _last_block(self, block: int) -> int:
        """Triton shares all matmuls among its warps by rows, unless the last is wider than tall.

        A small tile has too few rows for that, so each warp would do all the work.
        """
        return max(block, 2 * self.tile) if self.tile < 64 else block

    def _launch(self, kernel: Any, programs: int, reads: Any, writes: Any, **more: Any) -> Launch:
        constants = {
            "WIDTHS": self.layout.widths,
            "BLOCKS": self._blocks,
            "TILE": self.tile,
            "ACTIVATION": self.layout.activation,
            "PRECISION": PRECISIONS[self.layout.precision],
        }
        # Few warps wait less for each other, and leave registers for other programs.
        warps = 2 if self.tile < 64 else 4
        if max(self.layout.blocks[1:-1]) > 64:
            warps = 8 if self.layout.layer_norm else 4
        return Launch(kernel, programs, warps, constants | more, reads, writes=writes)

    def example(self, rng: np.random.Generator) -> list[np.ndarray]:
        shapes = [shape for layer in self.layout.shapes for shape in layer]
        weights = [
            rng.normal(size=s) / np.sqrt(s[0]) if s[1:] else rng.normal(size=s) for s in shapes
        ]
        x = rng.normal(size=(2 * self.tile + 5, self.layout.widths[0]))
        return [each.astype(np.float32) for each in (x, *weights)]


@dataclasses.dataclass(frozen=True)
class Backward(Forward):
    """From `(x, *weights, the outputs' gradient)` to that of `x`, of the weights, or both."""

    tallest = 64
    of_inputs: bool
    of_weights: bool
    fewest_rows: int = 256  # of a program. With fewer, its sums are more bytes than it saves.

    def for_the_check(self) -> Self:
        return dataclasses.replace(self, fewest_rows=2 * self.tile)

    @property
    def _blocks(self) -> tuple[int, ...]:
        inputs, *others = self.layout.blocks
        return self._last_block(inputs) if self.of_inputs else inputs, *others

    def selected(self, of_x: Any, *of_weights: Any) -> list[Any]:
        return [of_x] * self.of_inputs + list(of_weights) * self.of_weights

    def reference(self, *arrays: Any) -> list[Any]:
        _, pull_back = jax.vjp(super().reference, *arrays[:-1])
        return self.selected(*pull_back([arrays[-1]]))

    def launch(self, x: Any, *more: Any) -> Launch:
        from jaxrl._kernels.triton_mlp import backward

        *weights, g = more
        members, rows, _ = x.shape
        shares = max(1, min(_PROGRAMS // members, rows // self.fewest_rows))
        share = -(-rows // (shares * self.tile)) * self.tile
        programs = members * -(-rows // share)
        sums: list[Any] = [()] * (4 * _MOST_LAYERS + 2)
        for i, layer in enumerate(self.layout.shapes if self.of_weights else ()):
            sums[4 * i : 4 * i + len(layer)] = (_floats(programs, *shape) for shape in layer)
        reads = x, self.layout.layers(weights), g, (rows, share)
        writes = _floats(*x.shape) if self.of_inputs else (), *sums
        flags = {"OF_INPUTS": self.of_inputs, "OF_WEIGHTS": self.of_weights}
        return self._launch(backward, programs, reads, writes, **flags)

    def results(self, written: list[Any], x: Any, *_: Any) -> list[Any]:
        dx = written[: self.of_inputs]
        sums = written[self.of_inputs :]
        by_member = (each.reshape(len(x), -1, *each.shape[1:]) for each in sums)
        return [*dx, *(each.sum(axis=1) for each in by_member)]

    def example(self, rng: np.random.Generator) -> list[np.ndarray]:
        x, *weights = super().example(rng)
        g = rng.normal(size=(len(x), self.layout.widths[-1])).astype(np.float32)
        return [x, *weights, g]

    def examples(self, members: int) -> Sequence[np.ndarray]:
        """Rounding can move an input across a ReLU's kink, so these rows are far from any."""
        x, *weights, g = super().examples(members)
        shape = members, 64 * x.shape[1], x.shape[2]
        rows = np.random.default_rng(1).normal(size=shape).astype(np.float32)
        inputs = run_once(jax.vmap(self.layout.apply), rows, weights)[1]
        margin = np.abs(np.concatenate(inputs, axis=2)).min(axis=2)
        furthest = np.argsort(-margin, axis=1)[:, : x.shape[1], None]
        return [np.take_along_axis(rows, furthest, axis=1), *weights, g]


def _floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def apply(layout: Layout, card: Card, x: jax.Array, weights: Sequence[jax.Array]) -> Any:
    """The outputs for a batch, or None if the network has no kernel."""
    if reason := layout.obstacle:
        return _explain(layout, reason)
    if not (layout.beats_xla or choice.insists(card)):
        return None
    if (forward := choice.approved(Forward.of(layout, len(x)), card)) is None:
        return _explain(layout, "its kernel would spill registers")
    return primitive.call(_forward_p, forward, card, [x, *weights])[0]


def _explain(layout: Layout, reason: str) -> None:
    choice.explain(f"the MLP of widths {layout.widths} runs on XLA, as {reason}")


def _batch(arrays: Any, axes: Any, operation: Forward, card: Card) -> Any:
    """Where only the inputs have the axis, it adds rows to the same members."""
    if any(axis is not None for axis in axes[1:]):
        return primitive.over_members(_forward_p, arrays, axes, operation=operation, card=card)
    x = jnp.moveaxis(arrays[0], axes[0], 1)
    rows = jax.lax.collapse(x, 1, 3)
    operation = choice.approved(Forward.of(operation.layout, rows.shape[1]), card) or operation
    (y,) = _forward_p.bind(rows, *arrays[1:], operation=operation, card=card)
    return [y.reshape(*x.shape[:3], y.shape[2])], [1]


def _jvp(arrays: Any, tangents: Any, operation: Forward, card: Card) -> Any:
    """The tangent is XLA's, unless it is transposed: that gives the backward kernel."""
    layout = operation.layout
    of_inputs, *of_each = (not isinstance(each, ad.Zero) for each in tangents)
    backward = Backward.of(layout, arrays[0].shape[1], of_inputs=of_inputs, of_weights=any(of_each))
    tangents = list(map(ad.instantiate_zeros, tangents))
    if (approved := choice.approved(backward, card)) is None:
        _explain(layout, "the kernel of its gradient would spill registers")
        return jax.jvp(operation.on_xla, list(arrays), tangents)
    results = _forward_p.bind(*arrays, operation=operation, card=card)
    moved = approved.selected(*tangents)
    return results, _tangent_p.bind(*arrays, *moved, operation=approved, card=card)


def _operands(given: Any, operation: Backward) -> tuple[Any, Any]:
    """The forward pass's arrays, and the tangents of those that have one."""
    count = 1 + sum(map(len, operation.layout.shapes))
    return given[:count], given[count:]


def _tangent(*given: Any, operation: Backward, card: Card) -> list[Any]:
    arrays, moved = _operands(given, operation)
    tangents = [jnp.zeros_like(x) for x in arrays]
    for place, tangent in zip(operation.selected(*range(len(arrays))), moved, strict=True):
        tangents[place] = tangent
    forward = jax.vmap(functools.partial(Forward.reference, operation))
    return list(jax.jvp(forward, list(arrays), tangents)[1])


def _transpose(cotangents: Any, *given: Any, operation: Backward, card: Card) -> list[Any]:
    arrays, moved = _operands(given, operation)
    if isinstance(cotangents[0], ad.Zero):
        return [None] * len(given)
    grads = _backward_p.bind(*arrays, *cotangents, operation=operation, card=card)
    pairs = zip(moved, grads, strict=True)
    return [None] * len(arrays) + [g if ad.is_undefined_primal(x) else None for x, g in pairs]


_forward_p = primitive.fused("fused_mlp")
_backward_p = primitive.fused("fused_mlp_gradient")
_tangent_p = primitive.on_xla("mlp_tangent", _tangent)
batching.primitive_batchers[_forward_p] = _batch
ad.primitive_jvps[_forward_p] = _jvp
ad.primitive_transposes[_tangent_p] = _transpose
