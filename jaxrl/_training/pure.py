"""Training as one pure function, for a user's own `jit`, `vmap` and `scan`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._core import first_reading, platforms, tracing
from jaxrl._core.agent import Agent
from jaxrl._core.env import Env
from jaxrl._core.errors import ConfigError, whole
from jaxrl._core.host_env import HostEnv
from jaxrl._core.policy import Policy
from jaxrl._core.struct import Struct, field
from jaxrl._data.dataset import Dataset
from jaxrl._training import inputs, loop, metrics, warm_start
from jaxrl._training.loop import TrainState
from jaxrl._training.metrics import Totals
from jaxrl._training.plan import Plan
from jaxrl._training.task import Task
from jaxrl.parts import _rows


class TrainResult(Struct):
    """What the function from `make_train` returns: a pytree with the fields of a `Run`."""

    returns: jax.Array
    metrics: dict[str, jax.Array]
    policy: Policy
    state: TrainState
    _plan: Plan = field(static=True)

    @property
    def steps(self) -> np.ndarray:
        """The step at which each of `returns` was taken."""
        return self._plan.eval_steps

    @property
    def log_steps(self) -> np.ndarray:
        """The step at which each value of a metric was logged."""
        return self._plan.log_steps


@dataclasses.dataclass(frozen=True, eq=False)
class TrainFunction:
    """What `make_train` returns. Call it, or drive `init` and `advance` from a loop of your own."""

    _env: Env | None
    _eval_env: Env | None
    _steps: int
    _num_evals: int
    _num_logs: int
    _eval_episodes: int
    _version: int  # of the code, which is traced once, as by `jax.jit`
    _last: list[Any] = dataclasses.field(default_factory=list)  # see `_with_data`

    def __call__(
        self, agent: Agent, key: jax.Array, data: Any = None, init: Any = None
    ) -> TrainResult:
        """Train from `key`. `jax.random.key(s)` gives the run of `train(seed=s)`."""
        task, plan = self._prepare(agent, data, first_reading.reading_of_run(init))
        task.check_memory(jax.local_devices()[:1])
        weights, episodes = warm_start.weights_of(init, agent), self._eval_episodes
        return _train(task, key, weights, plan=plan, episodes=episodes, version=self._version)

    def init(self, agent: Agent, key: jax.Array, data: Any = None, init: Any = None) -> TrainState:
        """The state before the first iteration. Schedules span the `steps` of `make_train`."""
        task, plan = self._prepare(agent, data, first_reading.reading_of_run(init))
        task.check_memory(jax.local_devices()[:1])
        weights = warm_start.weights_of(init, agent)
        return _init(task, key, plan.horizon, weights, version=self._version)

    def advance(
        self, agent: Agent, state: TrainState, iterations: Any, data: Any = None
    ) -> tuple[TrainState, dict[str, jax.Array]]:
        """Train for `iterations` more. Returns the state, and each metric's mean over them."""
        task, _ = self._prepare(
            agent, data, first_reading.reading_of(getattr(state.agent, "spec", None))
        )
        if not isinstance(iterations, jax.core.Tracer):
            iterations = whole("iterations", iterations, minimum=0)
        return _advance(task, state, iterations, version=self._version)

    def _prepare(self, agent: Agent, data: Any, reading: int) -> tuple[Task, Plan]:
        task = Task.unprepared(agent, self._env, self._eval_env, data, reading=reading)
        task = self._with_data(task, data)
        if task.acts_on_host:
            raise ConfigError(f"{task.env.name} steps in Python, which is not pure. Use train.")
        return task, Plan.make(task.source, [self._steps], self._num_evals, self._num_logs)

    def _with_data(self, task: Task, data: Any) -> Task:
        """Preparing reads every row, which a loop over `advance` is not to do at each call."""
        source = jax.tree.structure(task.source)
        if self._last and self._last[0] is data and self._last[1] == source:
            return task.replace(data=self._last[2])
        task = task.prepared(data)
        if isinstance(data, Dataset) and not any(
            isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((data, task.data))
        ):
            self._last[:] = data, source, task.data
        return task


def make_train(
    env: Env | None = None,
    *,
    steps: int,
    num_evals: int = 10,
    eval_episodes: int = 32,
    eval_env: Env | None = None,
    num_logs: int = 100,
) -> TrainFunction:
    """The training of `train` as a pure function `(agent, key, data=None, init=None)`.

    >>> train = jaxrl.make_train(env, steps=20_000)
    >>> returns = jax.jit(jax.vmap(lambda key: train(agent, key).returns))
    >>> returns(jax.random.split(key, 2)).shape
    (2, 10)

    Like a jitted function, it keeps the code that it first traced. After an edit, make another.
    """
    version = tracing.afresh()
    inputs.check_envs(env, eval_env)
    if isinstance(judge := env if eval_env is None else eval_env, HostEnv):
        raise ConfigError(
            f"{judge.name} is not written in JAX, so a pure function cannot evaluate in it. Use "
            "train, or leave out the env and call evaluate on the policy afterwards."
        )
    return TrainFunction(
        env,
        eval_env,
        whole("steps", steps),
        whole("num_evals", num_evals),
        whole("num_logs", num_logs),
        whole("eval_episodes", eval_episodes),
        version,
    )


def _for_the_platform(function: Callable[..., Any], *args: Any) -> Any:
    """Which one that is, the caller's own `jit` decides. So both forms are traced."""
    form = functools.partial(function, *args)
    return platforms.choose(cpu=form, accelerator=form)


@tracing.jit
def _init(task: Task, key: jax.Array, horizon: Any, weights: Any) -> TrainState:
    return _for_the_platform(loop.init, task, key, horizon, weights)


@tracing.jit
def _advance(task: Task, state: TrainState, iterations: Any) -> tuple[TrainState, dict[str, Any]]:
    def add(sums: jax.Array, _: jax.Array, totals: Totals) -> jax.Array:
        return sums + metrics.stacked(totals)

    def advance() -> Any:
        zeros = jnp.zeros_like(metrics.stacked(state.totals))
        return loop.advance(task, state, iterations, add, zeros, loop.blocks_of(task))

    state, sums = _for_the_platform(advance)
    curves = metrics.curves(metrics.unstacked(state.totals, sums[None]))
    state = state.replace(totals=metrics.unstacked(state.totals, sums))
    return state, {name: curve[0] for name, curve in curves.items()}


@functools.partial(tracing.jit, static=["plan", "episodes"])
def _train(task: Task, key: jax.Array, weights: Any, plan: Plan, episodes: int) -> TrainResult:
    state, logs, returns = _for_the_platform(_follow, task, key, weights, plan, episodes)
    return TrainResult(
        returns=returns,
        metrics=metrics.curves(metrics.unstacked(state.totals, logs)),
        policy=loop.policy(task, state),
        state=state.replace(totals=metrics.unstacked(state.totals, logs[-1])),
        _plan=plan,
    )


def _follow(task: Task, key: jax.Array, weights: Any, plan: Plan, episodes: int) -> Any:
    """Stops only to evaluate. Each iteration adds its metrics to the log that it falls in."""
    log_ends = np.array([stop.iteration for stop in plan.stops if stop.log], np.int32)
    eval_ends = [stop.iteration for stop in plan.stops if stop.evaluate]
    blocks = loop.blocks_of(task, eval_ends)

    def log(logs: jax.Array, iteration: jax.Array, totals: Totals) -> jax.Array:
        row = jnp.searchsorted(log_ends, iteration, side="right", method="scan_unrolled")
        sums = jax.lax.dynamic_index_in_dim(logs, row) + metrics.stacked(totals)[None]
        return _rows.write(logs, sums, row)

    def to_next_evaluation(carry: Any, iterations: Any) -> Any:
        state, logs = loop.advance(task, carry[0], iterations, log, carry[1], blocks)
        return (state, logs), loop.score(task, state, episodes)

    state = loop.init(task, key, plan.horizon, weights)
    logs = jnp.zeros((len(log_ends), len(state.totals), 2), jnp.float32)
    legs = np.diff(eval_ends, prepend=0).astype(np.int32)
    (state, logs), returns = jax.lax.scan(to_next_evaluation, (state, logs), legs)
    return state, logs, returns
