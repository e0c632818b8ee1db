"""Traces and compiles the loop's three programs for a population."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxrl._core import leaves
from jaxrl._training import compiler, health, loop
from jaxrl._training.health import Health
from jaxrl._training.loop import TrainState
from jaxrl._training.population import Population, join, split
from jaxrl._training.task import Task
from jaxrl._training.warm_start import Weights

_THREADS = "jaxrl-compiler"


class Programs:
    """Seeds, leaves and the horizon are arguments, so JAX's caches serve any other values."""

    def __init__(
        self, population: Population, horizon: int, weights: Weights | None, episodes: int
    ) -> None:
        """Traces, which raises what is wrong with a task."""
        self.population, self._episodes = population.on_devices(), episodes
        _, self._start = population.put(None, (np.int32(horizon), jax.device_get(weights)))
        self._traced_init = _init.trace(self.population, self._start)
        self._shapes = join(*population.put(*split(self._traced_init.out_info)))
        self.metric_names = list(self._shapes.totals)
        self.size, self.state_bytes = np.size(population.seeds), leaves.size_in_bytes(self._shapes)

    def compile(self) -> None:
        population, shapes = self.population, self._shapes
        # XLA releases the GIL, so each program compiles while the next is traced.
        pool = ThreadPoolExecutor(thread_name_prefix=_THREADS)

        def start(traced: Any, options: dict[str, Any] | None) -> Any:
            return pool.submit(compiler.build, compiler.lower(traced), options)

        try:
            advance = _advance.trace(population, shapes, self._chunk(0, False))
            here = sum(each.process_index == jax.process_index() for each in population.devices)
            options = compiler.options(advance, here, self.size // len(population.devices))
            jobs = [
                start(advance, options),
                start(self._traced_init, None),  # which may add up a whole data set
                start(_score.trace(population, shapes, self._episodes), options),
            ]
            self._advance, self._init, self._score = (job.result() for job in jobs)
        finally:
            pool.shutdown(wait=False)  # Ctrl-C is not to wait for the compiler

    @property
    def working_bytes(self) -> int:
        """What the most demanding of the compiled programs needs beside the state."""
        found = [each.memory_analysis() for each in (self._advance, self._init, self._score)]
        on_a_device = max(each.temp_size_in_bytes if each else 0 for each in found)
        return int(on_a_device) * len(self.population.devices)

    def init(self) -> TrainState:
        state: TrainState = self._init(self.population, self._start)
        return state

    def restore(self, arrays: leaves.Arrays) -> TrainState:
        """The state from `Population.arrays`, which any devices may have made."""
        arrays, wanted = self.population.padded(arrays), leaves.named(self._shapes)
        # Sums of metrics do not bear on learning, so an agent may have gained or lost some.
        sums = {n: np.zeros(x.shape, x.dtype) for n, x in leaves.under(wanted, ["totals"]).items()}
        stale = leaves.under(arrays, ["totals"]).keys() - sums.keys()
        arrays = sums | {name: x for name, x in arrays.items() if name not in stale}
        state = leaves.fill(self._shapes, arrays, "the checkpoint")
        return join(*self.population.put(*split(state)))

    def advance(self, state: TrainState, count: int, new_log: bool) -> tuple[TrainState, Health]:
        """Donates the state."""
        state, found = self._advance(self.population, state, self._chunk(count, new_log))
        return state, found

    def score(self, state: TrainState) -> jax.Array:
        scores: jax.Array = self._score(self.population, state)
        return scores

    def _chunk(self, count: int, new_log: bool) -> Any:
        return self.population.put(None, (np.int32(count), np.bool_(new_log)))[1]


def is_compiling() -> bool:
    return any(thread.name.startswith(_THREADS) for thread in threading.enumerate())


@jax.jit
def _init(population: Population, start: tuple[jax.Array, Any]) -> TrainState:
    def member(task: Task, own: tuple[jax.Array, Any], start: tuple[jax.Array, Any]) -> Any:
        seed, replica = own
        return split(loop.init(task, jax.random.key(seed), *start, replica=replica))

    # Each replica sees the whole data set here, so they have nothing to add up.
    own = population.seeds, population.replica
    return join(*population.map(member, own, start, together=False))


@functools.partial(jax.jit, donate_argnums=1)
def _advance(population: Population, state: TrainState, chunk: Any) -> tuple[TrainState, Health]:
    def member(task: Task, own: TrainState, shared: Any) -> Any:
        clock, chunk = shared
        state, first = loop.advance(task, join(own, clock), *chunk)
        own, clock = split(state)
        return (own, health.examine(task.agent, state.agent, first, clock.iteration)), clock

    own, clock = split(state)
    (own, found), clock = population.map(member, own, (clock, chunk))
    return join(own, clock), found


@functools.partial(jax.jit, static_argnums=2)
def _score(population: Population, state: TrainState, episodes: int) -> jax.Array:
    def member(task: Task, own: TrainState, clock: Any) -> Any:
        return loop.score(task, join(own, clock), -(-episodes // task.replicas)), None

    return population.map(member, *split(state))[0]
