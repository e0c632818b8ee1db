"""The one training loop: pure `init`, `advance` and `score`, for a single member."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._core.agent import Agent, Clock
from jaxrl._core.env import HostEnv, NoEnv
from jaxrl._core.policy import Policy
from jaxrl._core.spaces import Spec
from jaxrl._core.struct import Struct, field
from jaxrl._training import warm_start
from jaxrl._training.evaluation import play
from jaxrl._training.metrics import Totals, as_totals
from jaxrl._training.task import Task

# Each stream of keys is folded from the run's key, and then by iteration. So neither the size of a
# chunk nor the number of evaluations can change what is learned.
_AGENT, _SOURCE, _TRAIN, _EVALUATE = range(4)


class TrainState(Struct):
    """Everything that a run carries from one iteration to the next."""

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


def init(task: Task, key: jax.Array, horizon: Any, weights: dict[str, Any] | None) -> TrainState:
    agent = _in_float32(task.agent)
    source = agent.source()
    agent_state = agent.init(jax.random.fold_in(key, _AGENT), Spec.of(task.env))
    agent_state = source.introduce(agent, agent_state, task.data)
    if weights is not None:
        agent_state = warm_start.apply(agent_state, weights)
    source_key = jax.random.fold_in(key, _SOURCE)
    source_state = source.init(agent, agent_state, task.env, task.data, source_key)
    clock = Clock(jnp.int32(0), jnp.asarray(horizon, jnp.int32))
    # `advance` reuses this trace.
    totals = _iterate.eval_shape(task, agent_state, source_state, key, clock)[2]
    return TrainState(
        agent=agent_state,
        source=source_state,
        key=key,
        clock=clock,
        totals={name: jnp.zeros(2, jnp.float32) for name in totals},
        steps_per_iteration=source.steps_per_iteration,
    )


@jax.jit
def _iterate(
    task: Task, agent_state: Any, source_state: Any, key: jax.Array, clock: Clock
) -> tuple[Any, Any, Totals]:
    key = jax.random.fold_in(jax.random.fold_in(key, _TRAIN), clock.iteration)
    agent = _in_float32(task.agent)
    agent_state, source_state, metrics = agent.source().iterate(
        agent, agent_state, source_state, task.env, task.data, key, clock
    )
    return agent_state, source_state, as_totals(metrics)


def _in_float32(agent: Agent) -> Agent:
    """With x64 on, a float64 hyperparameter would widen the state that it touches."""
    return jax.tree.map(lambda x: jnp.float32(x) if jnp.result_type(x) == np.float64 else x, agent)


def advance(task: Task, state: TrainState, iterations: Any, new_log: Any) -> TrainState:
    """Train for `iterations`, which may be traced. `new_log` first clears the metric totals."""

    def step(_: jax.Array, carry: tuple[Any, Any, Clock, Totals]) -> tuple[Any, Any, Clock, Totals]:
        agent_state, source_state, clock, totals = carry
        agent_state, source_state, more = _iterate(
            task, agent_state, source_state, state.key, clock
        )
        clock = clock._replace(iteration=clock.iteration + 1)
        return agent_state, source_state, clock, jax.tree.map(jnp.add, totals, more)

    totals = jax.tree.map(lambda total: jnp.where(new_log, 0, total), state.totals)
    start = state.agent, state.source, state.clock, totals
    agent_state, source_state, clock, totals = jax.lax.fori_loop(0, iterations, step, start)
    return state.replace(agent=agent_state, source=source_state, clock=clock, totals=totals)


def policy(task: Task, state: TrainState) -> Policy:
    return Policy.of(task.agent, state.agent, task.env)


def score(task: Task, state: TrainState, episodes: int) -> jax.Array:
    """The mean return of the greedy policy, or NaN if there is no JAX env to play in."""
    if isinstance(task.judge, HostEnv | NoEnv):
        return jnp.float32(jnp.nan)
    return play(policy(task, state), task.judge, evaluation_key(state), episodes).mean()


def evaluation_key(state: TrainState) -> jax.Array:
    return jax.random.fold_in(jax.random.fold_in(state.key, _EVALUATE), state.clock.iteration)
