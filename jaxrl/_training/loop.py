"""The one training loop: pure `init`, `advance` and `score`, for a single member."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._core.agent import Agent, Clock
from jaxrl._core.env import NoEnv
from jaxrl._core.host_env import HostEnv
from jaxrl._core.policy import Policy
from jaxrl._core.source import Source
from jaxrl._core.spaces import Spec
from jaxrl._core.struct import Struct, field
from jaxrl._training import health, warm_start
from jaxrl._training.evaluation import play
from jaxrl._training.metrics import Totals, as_totals
from jaxrl._training.task import Task
from jaxrl._training.warm_start import Weights
from jaxrl.parts import _cpu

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
    task: Task, key: jax.Array, horizon: Any, weights: Weights | None, replica: Any = None
) -> TrainState:
    """Replicas start from the same weights, and then draw from keys of their own."""
    agent = _learner(task)
    agent_state = agent.init(jax.random.fold_in(key, _AGENT), Spec.of(task.env))
    agent_state = _source(task).introduce(agent, agent_state, task.data)
    if weights is not None:
        agent_state = warm_start.apply(agent, agent_state, weights)
    if replica is not None:
        key = jax.random.fold_in(jax.random.fold_in(key, _REPLICA), replica)
    state = _around(task, agent_state, key, horizon)
    # `advance` reuses this trace.
    totals = _iterate.eval_shape(task, agent_state, state.source, key, state.clock)[2]
    return state.replace(totals=_cleared(totals))


def blank(metric_names: Iterable[str], task: Task) -> TrainState:
    """A state of the right shapes, to fill from a checkpoint. It traces no update."""
    agent_state = _learner(task).init(jax.random.key(0), Spec.of(task.env))
    return _around(task, agent_state, jax.random.key(0), 0).replace(totals=_cleared(metric_names))


def _around(task: Task, agent_state: Any, key: jax.Array, horizon: Any) -> TrainState:
    agent, source_key = _learner(task), jax.random.fold_in(key, _SOURCE)
    return TrainState(
        agent=agent_state,
        source=_source(task).init(agent, agent_state, task.env, task.data, source_key),
        key=key,
        clock=Clock(jnp.int32(0), jnp.asarray(horizon, jnp.int32)),
        totals={},
        steps_per_iteration=_source(task).steps_per_iteration * task.replicas,
    )


def _cleared(names: Iterable[str]) -> Totals:
    return {name: jnp.zeros(2, jnp.float32) for name in names}


@jax.jit
def _iterate(
    task: Task, agent_state: Any, source_state: Any, key: jax.Array, clock: Clock
) -> tuple[Any, Any, Totals]:
    key = jax.random.fold_in(jax.random.fold_in(key, _TRAIN), clock.iteration)
    agent = _learner(task)
    with _cpu.fast_layers():
        agent_state, source_state, metrics = _source(task).iterate(
            agent, agent_state, source_state, task.env, task.data, key, clock
        )
    return agent_state, source_state, as_totals(metrics)


def _learner(task: Task) -> Agent:
    """With x64 on, a float64 hyperparameter would widen the state that it touches."""
    agent = task.share_of_agent
    return jax.tree.map(lambda x: jnp.float32(x) if jnp.result_type(x) == np.float64 else x, agent)


def _source(task: Task) -> Source:
    return _learner(task).source().for_env(task.env)


def advance(
    task: Task, state: TrainState, iterations: Any, new_log: Any
) -> tuple[TrainState, dict[str, jax.Array]]:
    """Train for `iterations`, which may be traced. `new_log` first clears the metric totals.

    Also returns when each loss was first not finite, as in `Health`.
    """

    def step(_: jax.Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
        agent_state, source_state, clock, totals, first = carry
        agent_state, source_state, more = _iterate(
            task, agent_state, source_state, state.key, clock
        )
        clock = clock._replace(iteration=clock.iteration + 1)
        first = health.note(first, more, clock.iteration)
        return agent_state, source_state, clock, jax.tree.map(jnp.add, totals, more), first

    totals = jax.tree.map(lambda total: jnp.where(new_log, 0, total), state.totals)
    watched = health.watched(totals)
    never = jnp.full(len(watched), health.NEVER, jnp.int32)
    start = state.agent, state.source, state.clock, totals, never
    agent_state, source_state, clock, totals, first = jax.lax.fori_loop(0, iterations, step, start)
    state = state.replace(agent=agent_state, source=source_state, clock=clock, totals=totals)
    return state, dict(zip(watched, first, strict=True))


def policy(task: Task, state: TrainState) -> Policy:
    return Policy.of(task.agent, state.agent, task.env)


def score(task: Task, state: TrainState, episodes: int) -> jax.Array:
    """The mean return of the greedy policy, or NaN if there is no JAX env to play in."""
    if isinstance(task.judge, HostEnv | NoEnv):
        return jnp.float32(jnp.nan)
    return play(policy(task, state), task.judge, evaluation_key(state), episodes).mean()


def evaluation_key(state: TrainState) -> jax.Array:
    return jax.random.fold_in(jax.random.fold_in(state.key, _EVALUATE), state.clock.iteration)
