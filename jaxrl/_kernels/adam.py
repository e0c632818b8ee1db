"""A step of Adam with its gradient clipping, as a fused operation.

It reads each gradient, weight and moment once, where XLA reads the gradients again for their norm,
and copies the small arrays to pack and unpack them.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxrl._kernels import choice, primitive
from jaxrl._kernels.launch import Card, Launch
from jaxrl._kernels.operation import Operation, padded

_PIECE = 4096  # numbers
_MOST_WEIGHTS = 50_000  # whose gradients fit in the registers of one block


@dataclasses.dataclass(frozen=True)
class Adam(Operation):
    """From `(rate, max_norm, *grads, *params, count, *mu, *nu)` to the new `params` and on.

    The moments have an array for each of the weights' that is not `packed`, and one for the rest.
    """

    shapes: tuple[tuple[int, ...], ...] = dataclasses.field(repr=False)
    packed: tuple[bool, ...] = dataclasses.field(repr=False)
    clips: bool
    b1: float
    b2: float
    eps: float
    eps_root: float
    #: The optimiser's own `(self, rate, max_norm, grads, params, state) -> (params, state)`.
    step: Callable[..., Any] = dataclasses.field(repr=False)
    warps: int = 8

    def variants(self) -> Iterator[Self]:
        yield from (dataclasses.replace(self, warps=warps) for warps in (8, 16))

    def _parts(self, arrays: Sequence[Any]) -> tuple[Any, ...]:
        size = len(self.shapes)
        rate, max_norm, *rest = arrays
        return rate, max_norm, rest[:size], rest[size : 2 * size], rest[2 * size :]

    def reference(self, *arrays: Any) -> list[Any]:
        return jax.tree.leaves(self.step(self, *self._parts(arrays)))

    def _pieces(self) -> dict[str, tuple[int, ...]]:
        """As the kernel takes them."""
        sizes = [math.prod(shape) for shape in self.shapes]
        in_weights: list[int] = []
        in_moments: list[int] = []
        counts = []
        for i, size in enumerate(sizes):
            array = self.packed[:i].count(False)
            total = size
            first = 0
            if self.packed[i]:
                array = self.packed.count(False)
                total = sum(itertools.compress(sizes, self.packed))
                first = sum(itertools.compress(sizes[:i], self.packed))
            for start in range(0, size, _PIECE):
                in_weights += i, size, start
                in_moments += array, total, first + start
                counts.append(min(_PIECE, size - start))
        return {
            "IN_WEIGHTS": tuple(in_weights),
            "IN_MOMENTS": tuple(in_moments),
            "SIZES": tuple(counts),
            "BLOCKS": tuple(padded(count, 1) for count in counts),
        }

    def launch(self, *arrays: Any) -> Launch:
        from jaxrl._kernels.triton_adam import step

        rate, max_norm, grads, params, (count, *moments) = self._parts(arrays)
        steps = count.astype(jnp.float32) + 1
        scalars = jnp.stack([rate, max_norm, 1 - self.b1**steps, 1 - self.b2**steps], axis=1)
        mu, nu = tuple(moments[: len(moments) // 2]), tuple(moments[len(moments) // 2 :])
        constants = {
            **self._pieces(),
            "B1": self.b1,
            "B2": self.b2,
            "EPS": self.eps,
            "EPS_ROOT": self.eps_root,
            "CLIPS": self.clips,
        }
        reads = scalars, tuple(grads)
        return Launch(step, len(rate), self.warps, constants, reads, (tuple(params), mu, nu))

    def results(self, written: list[Any], *arrays: Any) -> list[Any]:
        count = optax.safe_increment(self._parts(arrays)[-1][0])
        return [*written[: len(self.shapes)], count, *written[len(self.shapes) :]]

    def example(self, rng: np.random.Generator) -> list[np.ndarray]:
        def draw(shapes: Any) -> list[np.ndarray]:
            return [np.asarray(rng.normal(size=shape), np.float32) for shape in shapes]

        pairs = list(zip(self.shapes, self.packed, strict=True))
        moments = [shape for shape, packed in pairs if not packed]
        moments.append((sum(math.prod(shape) for shape, packed in pairs if packed),))
        scalars = np.float32(rng.uniform(0.5, 1)), np.float32(0)
        state = np.int32(rng.integers(100, 200)), *draw(moments), *map(np.abs, draw(moments))
        return list(map(np.asarray, [*scalars, *draw(self.shapes), *draw(self.shapes), *state]))

    def examples(self, members: int) -> Sequence[np.ndarray]:
        """The first member's gradients are clipped, and the last one's are not."""
        rate, _, *others = super().examples(members)
        norm = math.sqrt(sum(map(math.prod, self.shapes)))
        return [rate, norm * np.geomspace(0.1, 10, members, dtype=np.float32), *others]


def apply(operation: Adam, card: Card, arrays: Sequence[Any]) -> list[Any] | None:
    """Its results, or None if it has no kernel."""
    if sum(map(math.prod, operation.shapes)) > _MOST_WEIGHTS:
        return None
    approved = choice.approved(operation, card)
    return None if approved is None else list(primitive.call(_adam_p, approved, card, arrays))


_adam_p = primitive.fused("fused_adam")
