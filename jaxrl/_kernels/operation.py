"""What a fused kernel has to say of itself."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import jax
import numpy as np

from jaxrl._kernels import launch
from jaxrl._kernels.launch import Card, Launch, Usage


@dataclasses.dataclass(frozen=True)
class Operation:
    """From arrays to a list of arrays, by a kernel or by XLA. Its fields decide the kernel."""

    def reference(self, *arrays: Any) -> list[Any]:
        """For one member, in plain JAX."""
        raise NotImplementedError

    def launch(self, *arrays: Any) -> Launch:
        """For arrays with a leading axis of members."""
        raise NotImplementedError

    def results(self, written: list[Any], *arrays: Any) -> list[Any]:
        """Those of `reference`, from what the kernel wrote."""
        return written

    def example(self, rng: np.random.Generator) -> list[np.ndarray]:
        """One member's arrays, which take the kernel through all its code."""
        raise NotImplementedError

    def variants(self) -> Iterator[Self]:
        """Ways to lay it out on a card, from the fastest to the one with the fewest registers."""
        raise NotImplementedError

    def for_the_check(self) -> Self:
        """With the same compiled kernel."""
        return self

    @property
    def tolerance(self) -> float:
        """Of the norm of a result's error, relative to that of the result."""
        return 1e-4

    def on_xla(self, *arrays: Any) -> list[Any]:
        return jax.vmap(self.reference)(*arrays)

    def on_card(self, card: Card, *arrays: Any) -> list[Any]:
        return self.results(launch.run(self.launch(*arrays), card), *arrays)

    def examples(self, members: int) -> Sequence[np.ndarray]:
        rng = np.random.default_rng(0)
        each = [self.example(rng) for _ in range(members)]
        return [np.stack(arrays) for arrays in zip(*each, strict=True)]

    def usage(self, card: Card) -> Usage:
        found = []
        arrays = [x[None] for x in self.example(np.random.default_rng(0))]
        jax.eval_shape(lambda *x: found.append(launch.usage(self.launch(*x), card)), *arrays)
        return found[0]


def run_once(function: Callable[..., Any], *arrays: Any) -> Any:
    """Without XLA's search for the fastest matmuls, which takes seconds for each on a GPU."""
    options = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
    return jax.jit(function, compiler_options=options)(*arrays)


def padded(size: int, least: int = 16) -> int:
    """Triton's blocks have powers of two for sides, and those of a matmul at least 16."""
    return max(least, 1 << (size - 1).bit_length())
