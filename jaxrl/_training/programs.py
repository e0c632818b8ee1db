"""Compiles the loop's three programs for a population."""

import concurrent.futures
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl._training import loop
from jaxrl._training.loop import TrainState
from jaxrl._training.population import Population, join, split
from jaxrl._training.task import Task

# XLA's default CPU schedule hands independent operations to other threads, which costs more than a
# small network's operations take. This one keeps them in line; large ones still use every core.
_CPU_OPTIONS = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}


class Programs(NamedTuple):
    init: Callable[[], TrainState]
    advance: Callable[[TrainState, int, bool], TrainState]  # donates the state
    score: Callable[[TrainState], jax.Array]


def compile_all(population: Population, horizon: int, weights: Any, episodes: int) -> Programs:
    """Seeds, leaves and the horizon are arguments, so JAX's caches serve any other values."""
    init, advance, score = _jitted(jax.default_backend())
    population = population.on_devices()
    _, start = population.put(None, (np.int32(horizon), jax.device_get(weights)))

    # XLA releases the GIL, so each program compiles while the next is traced.
    with concurrent.futures.ThreadPoolExecutor() as pool:
        traced_init = init.trace(population, start)
        state = join(*population.put(*split(traced_init.out_info)))
        jobs = [
            pool.submit(advance.lower(population, state, (np.int32(0), np.False_)).compile),
            pool.submit(traced_init.lower().compile),
            pool.submit(score.lower(population, state, episodes).compile),
        ]
        advance, init, score = (job.result() for job in jobs)
    return Programs(
        init=lambda: init(population, start),
        advance=lambda state, n, new_log: advance(
            population, state, (np.int32(n), np.bool_(new_log))
        ),
        score=lambda state: score(population, state),
    )


@functools.cache
def _jitted(backend: str) -> tuple[Any, Any, Any]:
    jit = functools.partial(jax.jit, compiler_options=_CPU_OPTIONS if backend == "cpu" else None)
    return jit(_init), jit(_advance, donate_argnums=1), jit(_score, static_argnums=2)


def _init(population: Population, start: tuple[jax.Array, Any]) -> TrainState:
    def member(task: Task, seed: jax.Array, start: tuple[jax.Array, Any]) -> Any:
        return split(loop.init(task, jax.random.key(seed), *start))

    return join(*population.map(member, population.seeds, start))


def _advance(population: Population, state: TrainState, chunk: tuple[Any, Any]) -> TrainState:
    def member(task: Task, own: TrainState, shared: Any) -> Any:
        clock, chunk = shared
        return split(loop.advance(task, join(own, clock), *chunk))

    own, clock = split(state)
    return join(*population.map(member, own, (clock, chunk)))


def _score(population: Population, state: TrainState, episodes: int) -> jax.Array:
    def member(task: Task, own: TrainState, clock: Any) -> Any:
        return loop.score(task, join(own, clock), episodes), None

    return population.map(member, *split(state))[0]
