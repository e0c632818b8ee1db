"""Traces and compiles the loop's programs for a population."""

import collections
import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl import _xla_cpu
from jaxrl._compile import jaxprs, platforms, tracing
from jaxrl._core import memory
from jaxrl._kernels import choice
from jaxrl._kernels.primitive import operations_in
from jaxrl._loop import health, loop, metrics
from jaxrl._loop.blocks import Block
from jaxrl._loop.health import Health
from jaxrl._loop.loop import TrainState
from jaxrl._loop.metrics import Totals
from jaxrl._loop.problem import Problem
from jaxrl._loop.warm_start import Weights
from jaxrl._parallel.population import Population, join, split
from jaxrl._utils import leaves

_THREADS = "jaxrl-compiler"
# On CPU, a device's 33rd queued program holds a thread that a replica may need, and XLA aborts.
_MOST_QUEUED = 24
#: Most of our kernels fill little of a GPU, so those that share no array had best run side by side.
_GPU_OPTIONS = {"xla_gpu_command_buffer_scheduling_mode": "CONCURRENT"}


class CompiledLoop:
    """Seeds, leaves and the horizon are arguments, so one program serves any other values.

    On CPU one program advances by any number of iterations. An accelerator gets one for each kind
    of `Block`, and the host starts those in turn without waiting for any.
    """

    def __init__(
        self, population: Population, horizon: int, weights: Weights | None, episodes: int
    ) -> None:
        """Traces, which raises what is wrong with a problem."""
        self.population = population.on_devices()
        self.episodes = episodes
        _, self._start = population.put(None, (np.int32(horizon), jax.device_get(weights)))
        self._chunks: dict[tuple[int, bool], Any] = {}
        self._queued: collections.deque[jax.Array] = collections.deque()  # a result of each
        self._platform = platforms.default()
        with self._tracing():
            self._traced_init = _init.trace(self.population, self._start)
            self._blocks = loop.blocks_of(problem := population.first_problem)
        self._agent = problem.agent
        self._replicas = problem.replicas
        self._shapes = join(*population.put(*split(self._traced_init.out_info)))
        self.metric_names = list(self._shapes.totals)
        self.size = np.size(population.seeds)
        self.members_per_device = self.size // len(population.devices)
        self.state_bytes = leaves.size_in_bytes(self._shapes)
        # Each device has a copy of the data, and of the env's arrays.
        self.shared_bytes = leaves.size_in_bytes(population.replicated) * len(population.devices)

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[None]:
        members = np.size(self.population.seeds) // len(self.population.devices)
        with (
            tracing.current(),
            platforms.tracing_for(self._platform),
            choice.for_members(members),
            jax.disable_jit(False),
        ):
            yield

    def traced_advances(self) -> Iterator[tuple[Block | None, Any]]:
        """Each program that trains, under its block, or under None if it takes a count."""
        arguments = self._arguments_of_advance
        for block in self._blocks.kinds if self._blocks else [None]:
            with self._tracing():
                traced = _advance.trace(*arguments, block)
            yield block, traced

    @property
    def is_fused(self) -> bool:
        """Whether it trains with any fused kernel."""
        return choice.may_fuse() and bool(
            operations_in(next(self.traced_advances())[1].jaxpr.jaxpr)
        )

    @property
    def _arguments_of_advance(self) -> tuple[Any, ...]:
        return self.population, self._shapes, self._healthy, self._chunk(0, False)

    def traced_others(self) -> Iterator[Any]:
        """The programs that initialise and evaluate."""
        yield self._traced_init
        with self._tracing():
            traced = _evaluate.trace(self.population, self._shapes, self.episodes)
        yield traced

    def check_fits(self, is_compiled: bool = False) -> None:
        """Raise a `ConfigError` if one member cannot fit: by its trace, or as the compiler says."""
        agent = self._agent
        options = {"eval_episodes": self.episodes}
        training = next(self.traced_advances())[1].jaxpr.jaxpr
        if not is_compiled:
            memory.check_program(agent, training, self.size, **options)
        elif self.size == 1:
            programs = [training, *(each.jaxpr.jaxpr for each in self.traced_others())]
            if not all(map(memory.is_small, programs)):  # The compiler is slow to say.
                memory.check_peak(agent, self.peak_bytes - self.shared_bytes, programs, **options)

    def _interpret(self) -> None:
        """Under `jax.disable_jit`, each operation runs as Python reaches it."""

        def eagerly(function: Any, *static: Any) -> Any:
            def call(*arguments: Any) -> Any:
                with platforms.tracing_for(self._platform):
                    return function(*arguments, *static)

            return call

        kinds = self._blocks.kinds if self._blocks else [None]
        self._advances = {block: eagerly(_advance, block) for block in kinds}
        self._init = eagerly(_init)
        self._evaluate = eagerly(_evaluate, self.episodes)

    def compile(self) -> None:
        """Returns once it can train. The program that evaluates may still be compiling."""
        self._executables: list[Any] = []
        self._evaluation: Future[Any] | None = None
        if getattr(jax.config, "jax_disable_jit"):  # noqa: B009
            return self._interpret()
        devices = self.population.devices
        here = sum(each.process_index == jax.process_index() for each in devices)
        # XLA releases the GIL, so each program compiles while the next is traced.
        pool = ThreadPoolExecutor(thread_name_prefix=_THREADS)

        def start(traced: Any, options: dict[str, Any] | None, *args: Any) -> tuple[Any, Any]:
            given = jax.tree.leaves(args)
            places = tuple(getattr(leaf, "sharding", None) for leaf in given)
            key = jaxprs.key(traced.jaxpr), places, repr(options), _xla_cpu.is_on()
            found = tracing.training.get(key)  # which may still be compiling
            if found is not None and not (found.done() and found.exception()):
                return traced, found
            tracing.make_room()
            donated = [i for i, x in enumerate(jax.tree.leaves(traced.args_info)) if x.donated]
            flat = tracing.of_leaves(traced, donated).trace(*given)
            program = pool.submit(self._build, flat, _xla_cpu.lower(flat), options)
            return traced, tracing.training.put(key, program)

        def finish(traced: Any, program: Future[Any]) -> Any:
            self._executables.append(program.result())
            return tracing.on_trees(program.result(), traced)

        try:
            others = self.traced_others()
            traced = next(others)
            init = start(traced, _xla_cpu.options_to_run_once(traced), self.population, self._start)
            advances = {}
            options = None
            for block, traced in self.traced_advances():
                options = options or _xla_cpu.compiler_options(
                    traced, here, self.members_per_device
                )
                advances[block] = start(traced, options, self._arguments_of_advance)
            traced, evaluation = start(next(others), options, self.population, self._shapes)
            self._advances = {block: finish(*each) for block, each in advances.items()}
            self._init = finish(*init)
            self._evaluate = tracing.on_trees(lambda *x: evaluation.result()(*x), traced)
            self._evaluation = evaluation
            if not memory.is_small(traced.jaxpr.jaxpr):  # so `peak_bytes` must count it
                finish(traced, evaluation)
        finally:
            pool.shutdown(wait=False)  # Ctrl-C is not to wait for the compiler

    def wait_for_evaluation(self) -> None:
        if self._evaluation is not None:
            self._evaluation.result()

    def _build(self, traced: Any, lowered: Any, cpu_options: dict[str, Any] | None) -> Any:
        # Replicas must begin their collectives in one order.
        if self.population.devices[0].platform != "gpu" or self._replicas > 1:
            return _xla_cpu.build(traced, lowered, cpu_options)
        user_flags = os.environ.get("XLA_FLAGS", "")
        return lowered.compile(
            {name: x for name, x in _GPU_OPTIONS.items() if name not in user_flags}
        )

    @functools.cached_property
    def _healthy(self) -> Health:
        """The health of members in which nothing has gone wrong."""
        found = health.healthy(
            self._shapes.agent, self._shapes.totals, np.shape(self.population.seeds)
        )
        healthy: Health = self.population.put(found, None)[0]
        return healthy

    @property
    def peak_bytes(self) -> int:
        """What the most demanding of the compiled programs takes, on all devices together."""
        found = filter(None, (each.memory_analysis() for each in self._executables))
        return max(map(peak_of, found), default=0) * len(self.population.devices)

    def init(self) -> TrainState:
        state: TrainState = self._init(self.population, self._start)
        return state

    def restore(self, arrays: dict[str, Any]) -> TrainState:
        """The state from `Population.arrays`, which any devices may have made.

        Of a lazy array, each process reads its own rows.
        """
        arrays = self.population.padded(arrays)
        expected = leaves.named(self._shapes)
        # Sums of metrics do not bear on learning, so an agent may have gained or lost some.
        sums = {
            n: np.zeros(x.shape, x.dtype) for n, x in leaves.under(expected, ["totals"]).items()
        }
        stale = leaves.under(arrays, ["totals"]).keys() - sums.keys()
        arrays = sums | {name: x for name, x in arrays.items() if name not in stale}
        state = leaves.fill(self._shapes, arrays, "the checkpoint")
        return join(*self.population.put(*split(state)))

    def advance(
        self, state: TrainState, count: int, new_log: bool, done: int
    ) -> tuple[TrainState, Health, jax.Array]:
        """`count` iterations after the `done` that the state has had. It only queues them.

        The state is donated, so its metric totals are also returned apart, stacked.
        """
        found = self._healthy
        for block in self._blocks.split(done, done + count) if self._blocks else [None]:
            chunk = self._chunk(0 if block else count, new_log)
            state, found, sums = self._advances[block](self.population, state, found, chunk)
            new_log = False
            self._queued.append(sums)
            if len(self._queued) > _MOST_QUEUED:
                self._queued.popleft().block_until_ready()
        return state, found, sums

    def by_member(self, found: Health) -> Health:
        """On the host, with the worst of the replicas."""
        merged: Health = jax.tree.map(
            lambda x: self.population.by_member(x, np.max if x.dtype == bool else np.min), found
        )
        return merged

    def texts(self) -> list[str]:
        """Of the compiled programs, in HLO."""
        evaluation = [self._evaluation.result()] if self._evaluation else []
        return [each.as_text() for each in [*self._executables, *evaluation]]

    @property
    def block_length(self) -> int:
        return self._blocks.kinds[0].length if self._blocks else 1

    def in_blocks(self, iterations: float) -> int:
        """About so many, and at least one: in whole blocks, if there is room for any."""
        length = self.block_length
        return max(1, int(iterations // length * length or iterations))

    def evaluate(self, state: TrainState) -> jax.Array:
        returns: jax.Array = self._evaluate(self.population, state)
        return returns

    def _chunk(self, count: int, new_log: bool) -> Any:
        if (count, new_log) not in self._chunks:  # Most calls are alike, and a transfer is slow.
            arguments = np.int32(count), np.bool_(new_log)
            self._chunks[count, new_log] = self.population.put(None, arguments)[1]
        return self._chunks[count, new_log]


def peak_of(analysis: Any) -> int:
    """The bytes on one device, from a program's `memory_analysis`."""
    new = analysis.output_size_in_bytes - analysis.alias_size_in_bytes
    return int(analysis.argument_size_in_bytes + new + analysis.temp_size_in_bytes)


def is_compiling() -> bool:
    return any(thread.name.startswith(_THREADS) for thread in threading.enumerate())


@jax.jit
def _init(population: Population, start: tuple[jax.Array, Any]) -> TrainState:
    def member(
        problem: Problem, batched: tuple[jax.Array, Any], start: tuple[jax.Array, Any]
    ) -> Any:
        seed, replica = batched
        return split(loop.init(problem, jax.random.key(seed), *start, replica=replica))

    # Each replica sees the whole data set here, so they have nothing to add up.
    batched = population.seeds, population.replica
    return join(*population.map(member, batched, start, together=False))


@functools.partial(jax.jit, donate_argnums=1, static_argnums=4)
def _advance(
    population: Population, state: TrainState, found: Health, chunk: Any, block: Block | None
) -> tuple[TrainState, Health, jax.Array]:
    def record(records: tuple[Any, Any], iteration: jax.Array, totals: Totals) -> tuple[Any, Any]:
        return records[0] + metrics.stacked(totals), health.note(records[1], totals, iteration + 1)

    def member(problem: Problem, batched: tuple[TrainState, Health], shared: Any) -> Any:
        state, found = batched
        (clock, (count, new_log)) = shared
        names = health.watched(state.totals)
        sums = jnp.where(new_log, 0, metrics.stacked(state.totals))
        records = sums, jnp.full(len(names), health.NEVER, jnp.int32)
        state, (sums, first) = loop.advance(
            problem, join(state, clock), block or count, record, records
        )
        state, clock = split(state.replace(totals=metrics.unstacked(state.totals, sums)))
        first = dict(zip(names, first, strict=True))
        now = health.examine(problem.agent, state.agent, first, clock.iteration)
        return (state, health.merged(found, now), sums), clock

    batched, clock = split(state)
    (batched, found, sums), clock = population.map(member, (batched, found), (clock, chunk))
    return join(batched, clock), found, sums


@functools.partial(jax.jit, static_argnums=2)
def _evaluate(population: Population, state: TrainState, episodes: int) -> jax.Array:
    def member(problem: Problem, batched: TrainState, clock: Any) -> Any:
        return loop.evaluate(problem, join(batched, clock), -(-episodes // problem.replicas)), None

    return population.map(member, *split(state))[0]
