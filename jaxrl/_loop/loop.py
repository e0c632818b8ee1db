"""The one training loop: pure `init`, `advance` and `evaluate`, for a single member."""

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._compile import derivatives, platforms
from jaxrl._core import Agent, Clock, Env, HostEnv, NoEnv, Source, Struct, field, memory
from jaxrl._describe.labels import RETURN
from jaxrl._evaluation.evaluate import run_episodes
from jaxrl._loop import warm_start
from jaxrl._loop.blocks import Block, Blocks
from jaxrl._loop.fusing import fused_kernels
from jaxrl._loop.metrics import Totals, as_totals
from jaxrl._loop.problem import Problem
from jaxrl._loop.warm_start import Weights
from jaxrl._policy.policy import Policy
from jaxrl._utils.errors import no_value
from jaxrl._xla_cpu import layers
from jaxrl.parts import _norms, optimizers

# Each stream of keys is folded from the run's key, and then by iteration. So neither the size of a
# chunk nor the number of evaluations can change what is learned.
_AGENT, _SOURCE, _TRAIN, _EVALUATE, _REPLICA = range(5)


class TrainState(Struct):
    """Everything that a run carries from one iteration to the next.

    >>> weights = run.state.agent.params
    >>> int(run.state.steps)
    9216
    """

    agent: Any  # the agent's state: weights, optimiser and normalisers
    source: Any  # the source's state: running episodes
    key: jax.Array  # never advanced
    clock: Clock
    totals: Totals  # metrics summed since the last log
    steps_per_iteration: int = field(static=True)

    @property
    def steps(self) -> Any:
        """The steps taken so far, as an int64 on the host."""
        return np.asarray(self.clock.iteration, np.int64) * self.steps_per_iteration


def init(
    problem: Problem, key: jax.Array, horizon: Any, weights: Weights | None, replica: Any = None
) -> TrainState:
    """Replicas start from the same weights, and then draw from keys of their own."""
    agent = _learner(problem)
    agent_state = agent.init(jax.random.fold_in(key, _AGENT), problem.spec)
    agent_state = _source(problem).introduce(agent, agent_state, problem.data)
    if weights is not None:
        agent_state = warm_start.apply(agent, agent_state, weights)
    if replica is not None:
        key = jax.random.fold_in(jax.random.fold_in(key, _REPLICA), replica)
    state = _around(problem, agent_state, key, horizon)
    memory.check_state(agent, state)
    blocks = blocks_of(problem)
    phase = blocks and blocks.kinds[0].cycle[0]  # `advance` reuses this trace
    totals = iterate.eval_shape(phase, problem, agent_state, state.source, key, state.clock)[2]
    return state.replace(totals=_cleared(totals))


def abstract_state(metric_names: Iterable[str], problem: Problem) -> TrainState:
    """A state of the right shapes, to fill from a checkpoint. It traces no update."""
    agent_state = _learner(problem).init(jax.random.key(0), problem.spec)
    return _around(problem, agent_state, jax.random.key(0), 0).replace(
        totals=_cleared(metric_names)
    )


def _around(problem: Problem, agent_state: Any, key: jax.Array, horizon: Any) -> TrainState:
    agent = _learner(problem)
    source_key = jax.random.fold_in(key, _SOURCE)
    return TrainState(
        agent=agent_state,
        source=_source(problem).init(agent, agent_state, problem.env, problem.data, source_key),
        key=key,
        clock=Clock(jnp.int32(0), jnp.asarray(horizon, jnp.int32)),
        totals={},
        steps_per_iteration=_source(problem).steps_per_iteration * problem.replicas,
    )


def _cleared(names: Iterable[str]) -> Totals:
    return {name: jnp.zeros(2, jnp.float32) for name in names}


@jax.jit(static_argnums=0)
def iterate(
    phase: Hashable,
    problem: Problem,
    agent_state: Any,
    source_state: Any,
    key: jax.Array,
    clock: Clock,
) -> tuple[Any, Any, Totals]:
    key = jax.random.fold_in(jax.random.fold_in(key, _TRAIN), clock.iteration)
    agent = _learner(problem)
    source = _source(problem)
    source = source if phase is None else source._in_phase(phase)
    env = problem.conventions.acting(problem.env, problem.spec)
    epsilon = problem.conventions.adam_epsilon

    def run() -> tuple[Any, Any, Totals]:
        with layers.fast_layers(), fused_kernels(), optimizers._epsilon(epsilon):
            after, rest, metrics = source.iterate(
                agent, agent_state, source_state, env, problem.data, key, clock
            )
        return after, rest, as_totals(metrics)

    if not problem.diagnostics:
        return run()
    (after, rest, totals), norms = _norms.measured(run, agent_state)
    if phase is not None:  # which may leave some networks as they are
        names = iterate.eval_shape(None, problem, agent_state, source_state, key, clock)[2]
        norms = _cleared(names.keys() - totals.keys()) | norms
    return after, rest, norms | totals


def _learner(problem: Problem) -> Agent:
    """With x64 on, a float64 hyperparameter would widen the state that it touches."""
    agent = problem.share_of_agent
    return jax.tree.map(lambda x: jnp.float32(x) if jnp.result_type(x) == np.float64 else x, agent)


def _source(problem: Problem) -> Source:
    return problem.share_of_source(_learner(problem))


def blocks_of(problem: Problem, stops: Sequence[int] = ()) -> Blocks | None:
    """None where one loop with branches is better: on CPU, or if each step calls Python anyway."""
    if platforms.default() == "cpu" or problem.acts_on_host:
        return None
    agent = problem.share_of_agent
    source = problem.share_of_source(agent)
    phases = source._phases(agent, problem.env)
    return None if phases is None else Blocks.of(phases, source.idle_iterations, stops)


def advance(
    problem: Problem,
    state: TrainState,
    iterations: jax.Array | Block,
    record: Callable[[Any, jax.Array, Totals], Any],
    records: Any,
    blocks: Blocks | None = None,
    most: int | None = None,
) -> tuple[TrainState, Any]:
    """Train for one `Block`, or for a traced number of iterations, in `blocks` if there are any.

    Each iteration's metrics go through `records = record(records, iteration, totals)`. With the
    `most` iterations that there may be, it has a reverse-mode derivative.
    """

    def step(phase: Hashable, iteration: jax.Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
        clock = state.clock._replace(iteration=iteration)
        *states, totals = iterate(phase, problem, carry[0], carry[1], state.key, clock)
        return *states, record(carry[2], iteration, totals)

    start = state.clock.iteration
    carry = (state.agent, state.source, records)
    if isinstance(iterations, Block):
        end = start + iterations.length
        carry = iterations.run(step, start, carry)
    else:
        end = start + jnp.maximum(jnp.asarray(iterations, jnp.int32), 0)
        first = carry
        turn = functools.partial(step, None)

        def fast() -> Any:
            if blocks is None:
                return jax.lax.fori_loop(start, end, turn, first)
            return blocks.advance(step, start, end, first)

        def plain() -> Any:
            with platforms.tracing_for("cpu"):  # whose iteration has been traced already
                return derivatives.bounded_loop(start, end, most or 0, turn, first)

        carry = fast() if most is None else derivatives.through(fast, plain)
    clock = state.clock._replace(iteration=end)
    return state.replace(agent=carry[0], source=carry[1], clock=clock), carry[2]


def policy(problem: Problem, state: TrainState) -> Policy:
    found = Policy._of(problem.agent, state.agent, problem.env, problem.spec)
    return found.replace(_columns=problem.columns)


def evaluate(problem: Problem, state: TrainState, episodes: int) -> jax.Array:
    """The greedy policy's mean return in each evaluation env. NaN where that is no JAX env."""

    def mean_return(env: Env) -> jax.Array:
        if isinstance(env, HostEnv | NoEnv):
            return jnp.float32(no_value())
        key = evaluation_key(state)
        cut_at = problem.conventions.evaluation_limit
        found = run_episodes(policy(problem, state), env, key, episodes, cut_at=cut_at)
        return found[RETURN].mean()

    with jax.named_scope("evaluate"):
        return jnp.stack([mean_return(env) for env in problem.evaluation_envs])


def evaluation_key(state: TrainState) -> jax.Array:
    return jax.random.fold_in(jax.random.fold_in(state.key, _EVALUATE), state.clock.iteration)
