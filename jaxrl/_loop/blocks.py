"""Cuts any stretch of iterations into blocks of known length, for an accelerator.

At a branch, and at each turn of a loop of unknown length, the host waits for the device to finish.
A block has neither: each of its iterations is compiled for its phase (warm-up or not, how many
updates, which of them delayed). What no whole block covers runs an iteration at a time, as the same
code, so results do not depend on where a stretch begins and ends.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._compile import draws, scans
from jaxrl._core import Phases

_DEFAULT_LENGTH = 50  # iterations in a block
_LONGEST = 128
_MOST_COPIES = 8  # of an iteration in a block. More would take too long to compile.
_NEVER = 2**31 - 1

Step = Callable[[Hashable, jax.Array, Any], Any]  # (phase, iteration, carry) -> carry


class Block(NamedTuple):
    cycle: tuple[Hashable, ...]  # phases
    times: int = 1
    draws_ahead: bool = False

    @property
    def length(self) -> int:
        return len(self.cycle) * self.times

    def run(self, step: Step, iteration: jax.Array, carry: Any) -> Any:
        scan = draws.exact_scan if self.draws_ahead else draws.kept_scan
        return scans.follow(scans.pattern(self.cycle, self.length), step, carry, iteration, scan)


class _Stage(NamedTuple):
    """The warm-up, or all that follows it."""

    start: int
    end: int
    singles: tuple[Block, ...]  # of one iteration, for each place in the cycle
    block: Block | None  # of whole cycles

    def split(self, start: int, end: int) -> Iterator[Block]:
        start, end = max(start, self.start), min(end, self.end)
        while start < end:
            place = (start - self.start) % len(self.singles)
            block = self.singles[place]
            if self.block and place == 0 and start + self.block.length <= end:
                block = self.block
            yield block
            start += block.length

    def advance(self, step: Step, iteration: jax.Array, end: jax.Array, carry: Any) -> Any:
        """`split`, for traced numbers. `iteration` is not before this stage, unless `end` is."""
        end = jnp.minimum(end, self.end)
        period = len(self.singles)
        kinds = list(dict.fromkeys(self.singles))

        def single(iteration: jax.Array, carry: Any) -> Any:
            index = jnp.array(list(map(kinds.index, self.singles)))
            branches = [functools.partial(each.run, step, iteration) for each in kinds]
            return jax.lax.switch(index[(iteration - self.start) % period], branches, carry)

        def repeat(run: Any, length: int, end: jax.Array, state: tuple[Any, Any]) -> Any:
            return jax.lax.while_loop(
                lambda state: state[0] <= end - length,
                lambda state: (state[0] + length, run(*state)),
                state,
            )

        if self.block is None:
            return repeat(single, 1, end, (iteration, carry))
        run = functools.partial(self.block.run, step)
        blocks = functools.partial(repeat, run, self.block.length, end)
        if period == 1:
            return repeat(single, 1, end, blocks((iteration, carry)))

        def singles_then_blocks(state: tuple[Any, Any], until: jax.Array) -> tuple[Any, None]:
            return blocks(repeat(single, 1, until, state)), None

        aligned = jnp.minimum(iteration + (self.start - iteration) % period, end)
        return jax.lax.scan(singles_then_blocks, (iteration, carry), jnp.stack([aligned, end]))[0]


@dataclasses.dataclass(frozen=True)
class Blocks:
    stages: tuple[_Stage, ...]

    @classmethod
    def of(cls, phases: Phases, idle: int, stops: Sequence[int] = ()) -> "Blocks | None":
        """None if the cycle is too intricate. If the `stops` are known, blocks are cut to fit."""
        if scans.copies(scans.pattern(phases.cycle, len(phases.cycle))) > _MOST_COPIES:
            return None

        def stage(start: int, end: int, cycle: tuple[Hashable, ...]) -> _Stage:
            times = -(-min(_DEFAULT_LENGTH, end - start) // len(cycle)) if phases.are_short else 1
            if stops:
                gaps = np.diff(np.clip([start, *stops], start, end))
                choices = range(1, max(_LONGEST // len(cycle), 1) + 1)
                times = min(choices, key=lambda n: np.sum(np.divmod(gaps, n * len(cycle))))
            draws_ahead = phases.are_short and not phases.wait
            singles = tuple(Block((phase,), 1, draws_ahead) for phase in cycle)
            block = Block(cycle, times, draws_ahead)
            return _Stage(start, end, singles, None if phases.wait or block.length == 1 else block)

        idle = 0 if phases.warm_up is None else idle
        warm_up = (stage(0, idle, (phases.warm_up,)),) if idle else ()
        return cls((*warm_up, stage(idle, _NEVER, phases.cycle)))

    @property
    def kinds(self) -> list[Block]:
        """All that `split` can give. The first is what most of a long run is made of."""
        found = (block for stage in self.stages[::-1] for block in (stage.block, *stage.singles))
        return list(dict.fromkeys(filter(None, found)))

    def split(self, start: int, end: int) -> Iterator[Block]:
        """For a host that knows the iterations, and starts the blocks one after another."""
        for stage in self.stages:
            yield from stage.split(start, end)

    def advance(self, step: Step, start: jax.Array, end: jax.Array, carry: Any) -> Any:
        """The same inside a program, which looks at the count once for each block."""
        for stage in self.stages:
            start, carry = stage.advance(step, start, end, carry)
        return carry
