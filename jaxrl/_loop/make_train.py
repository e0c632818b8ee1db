"""Training as one pure function, for a user's own `jit`, `vmap` and `scan`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._compile import platforms, rows, tracing
from jaxrl._core import Agent, Env, HostEnv, Struct, checks, field
from jaxrl._core.conventions import Conventions
from jaxrl._data.dataset import Dataset
from jaxrl._loop import loop, metrics, warm_start
from jaxrl._loop.eval_schedule import EvalSchedule
from jaxrl._loop.loop import TrainState
from jaxrl._loop.metrics import Totals
from jaxrl._loop.problem import Problem
from jaxrl._policy.policy import Policy
from jaxrl._utils.errors import ConfigError, whole


class TrainResult(Struct):
    """What the function from `make_train` returns: a pytree with the fields of a `Run`."""

    returns: jax.Array
    metrics: dict[str, jax.Array]
    policy: Policy
    best_policy: Policy | None = None  # that of the highest of `returns`, if there is an env
    returns_by_env: dict[str, jax.Array] = dataclasses.field(default_factory=dict)
    state: TrainState
    _schedule: EvalSchedule = field(static=True)

    @property
    def steps(self) -> np.ndarray:
        """The step at which each of `returns` was taken."""
        return self._schedule.eval_steps

    @property
    def log_steps(self) -> np.ndarray:
        """The step at which each value of a metric was logged."""
        return self._schedule.log_steps


@dataclasses.dataclass(frozen=True, eq=False)
class TrainFunction:
    """What `make_train` returns. Call it, or drive `init` and `advance` from a loop of your own."""

    _env: Env | None
    _eval_env: checks.EvalEnv
    _steps: int
    _num_evals: int
    _num_logs: int
    _eval_episodes: int
    _eval_at_start: bool
    _stop_at: float | None
    _version: int  # of the code, which is traced once, as by `jax.jit`
    _last: list[Any] = dataclasses.field(default_factory=list)  # see `_with_data`

    def __call__(
        self, agent: Agent, key: jax.Array, data: Any = None, init: Any = None
    ) -> TrainResult:
        """Train from `key`. `jax.random.key(s)` gives the run of `train(seed=s)`.

        `init` is as in `train`, or an earlier result of such a function.
        """
        problem, schedule, weights = self._begin(agent, data, init)
        return _train(
            problem,
            key,
            weights,
            schedule=schedule,
            episodes=self._eval_episodes,
            version=self._version,
        )

    def init(self, agent: Agent, key: jax.Array, data: Any = None, init: Any = None) -> TrainState:
        """The state before the first iteration. Schedules span the `steps` of `make_train`."""
        problem, schedule, weights = self._begin(agent, data, init)
        return _init(problem, key, schedule.horizon, weights, version=self._version)

    def advance(
        self, agent: Agent, state: TrainState, iterations: Any, data: Any = None
    ) -> tuple[TrainState, dict[str, jax.Array]]:
        """Train for `iterations` more. Returns the state, and each metric's mean over them."""
        problem, _ = self._prepare(agent, data, Conventions.of(getattr(state.agent, "spec", None)))
        most = None
        if not isinstance(iterations, jax.core.Tracer):
            iterations = whole("iterations", iterations, minimum=0)
            most = iterations if tracing.are_transformed(jax.tree.leaves((agent, state))) else None
        return _advance(problem, state, iterations, most=most, version=self._version)

    def _begin(self, agent: Agent, data: Any, init: Any) -> tuple[Problem, EvalSchedule, Any]:
        init = warm_start.opened(init, agent, self._env)
        problem, schedule = self._prepare(agent, data, warm_start.conventions_of(init))
        problem.check_training()
        problem.check_memory(jax.local_devices()[:1])
        return problem, schedule, warm_start.weights_for(init, [problem])

    def _prepare(
        self, agent: Agent, data: Any, conventions: Conventions
    ) -> tuple[Problem, EvalSchedule]:
        problem = Problem.unprepared(agent, self._env, self._eval_env, data, conventions)
        problem = self._with_data(problem, data)
        if problem.acts_on_host:
            raise ConfigError(f"{problem.env.name} steps in Python, which is not pure. Use train.")
        return problem, EvalSchedule.make(
            problem.source,
            [self._steps],
            self._num_evals,
            self._num_logs,
            self._eval_at_start,
            self._stop_at,
        )

    def _with_data(self, problem: Problem, data: Any) -> Problem:
        """Preparing reads every row, which a loop over `advance` is not to do at each call."""
        source = jax.tree.structure(problem.source)
        if self._last and self._last[0] is data and self._last[1] == source:
            return problem.replace(data=self._last[2])
        problem = problem.prepared(data)
        if isinstance(data, Dataset) and not any(
            isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((data, problem.data))
        ):
            self._last[:] = data, source, problem.data
        return problem


def make_train(
    env: Env | None = None,
    *,
    steps: int,
    num_evals: int = 10,
    eval_episodes: int = 32,
    eval_env: checks.EvalEnv = None,
    num_logs: int = 100,
    eval_at_start: bool = False,
    stop_at: float | None = None,
) -> TrainFunction:
    """The training of `train` as a pure function `(agent, key, data=None, init=None)`.

    >>> train = jaxrl.make_train(env, steps=20_000)
    >>> returns = jax.jit(jax.vmap(lambda key: train(agent, key).returns))
    >>> returns(jax.random.split(key, 2)).shape
    (2, 10)

    Like a jitted function, it keeps the code that it first traced. After an edit, make another.
    `jax.grad` passes through it, in memory that grows with `steps`. Once `stop_at` is reached, the
    later values of each curve repeat.
    """
    version = tracing.afresh()
    checks.check_envs(env, eval_env)
    for each in (used := checks.eval_envs(eval_env) or checks.eval_envs(env)):
        if isinstance(each, HostEnv):
            raise ConfigError(
                f"{each.name} is not written in JAX, so a pure function cannot evaluate in it. Use "
                "train, or leave out the env and call evaluate on the policy afterwards."
            )
    return TrainFunction(
        env,
        eval_env,
        whole("steps", steps),
        whole("num_evals", num_evals),
        whole("num_logs", num_logs),
        whole("eval_episodes", eval_episodes),
        bool(eval_at_start),
        checks.check_stop_at(stop_at, bool(used)),
        version,
    )


def _for_the_platform(function: Callable[..., Any], *args: Any) -> Any:
    """Which one that is, the caller's own `jit` decides. So both forms are traced."""
    form = functools.partial(function, *args)
    return platforms.choose(cpu=form, accelerator=form)


@tracing.jit
def _init(problem: Problem, key: jax.Array, horizon: Any, weights: Any) -> TrainState:
    return _for_the_platform(loop.init, problem, key, horizon, weights)


@functools.partial(tracing.jit, static=["most"])
def _advance(
    problem: Problem, state: TrainState, iterations: Any, most: int | None
) -> tuple[TrainState, dict[str, Any]]:
    def add(sums: jax.Array, _: jax.Array, totals: Totals) -> jax.Array:
        return sums + metrics.stacked(totals)

    def advance() -> Any:
        zeros = jnp.zeros_like(metrics.stacked(state.totals))
        return loop.advance(problem, state, iterations, add, zeros, loop.blocks_of(problem), most)

    state, sums = _for_the_platform(advance)
    curves = metrics.curves(metrics.unstacked(state.totals, sums[None]))
    state = state.replace(totals=metrics.unstacked(state.totals, sums))
    return state, {name: curve[0] for name, curve in curves.items()}


@functools.partial(tracing.jit, static=["schedule", "episodes"])
def _train(
    problem: Problem, key: jax.Array, weights: Any, schedule: EvalSchedule, episodes: int
) -> TrainResult:
    state, logs, best, returns = _for_the_platform(
        _follow, problem, key, weights, schedule, episodes
    )
    return TrainResult(
        returns=returns[:, 0],
        returns_by_env=dict(zip(problem.eval_names, returns.T, strict=False)),
        best_policy=loop.policy(problem, state.replace(agent=best)) if problem.simulator else None,
        metrics=metrics.curves(metrics.unstacked(state.totals, logs)),
        policy=loop.policy(problem, state),
        state=state.replace(totals=metrics.unstacked(state.totals, logs[-1])),
        _schedule=schedule,
    )


def _follow(
    problem: Problem, key: jax.Array, weights: Any, schedule: EvalSchedule, episodes: int
) -> Any:
    """Stops only to evaluate. Each iteration adds its metrics to the log that it falls in."""
    log_ends = np.array([stop.iteration for stop in schedule.stops if stop.log], np.int32)
    eval_ends = [stop.iteration for stop in schedule.stops if stop.evaluate]
    blocks = loop.blocks_of(problem, eval_ends)

    def log(logs: jax.Array, iteration: jax.Array, totals: Totals) -> jax.Array:
        row = jnp.searchsorted(log_ends, iteration, side="right", method="scan_unrolled")
        sums = jax.lax.dynamic_index_in_dim(logs, row) + metrics.stacked(totals)[None]
        return rows.write(logs, sums, row)

    def to_next_evaluation(carry: Any, iterations: Any) -> Any:
        state, logs, best, highest = carry
        if schedule.stop_at is not None:
            iterations = jnp.where(highest >= schedule.stop_at, 0, iterations)
        state, logs = loop.advance(
            problem, state, iterations, log, logs, blocks, int(lengths.max())
        )
        returns = loop.evaluate(problem, state, episodes)
        now = state.agent, returns[0]
        best, highest = jax.tree.map(
            functools.partial(jnp.where, now[1] > highest), now, (best, highest)
        )
        return (state, logs, best, highest), returns

    state = loop.init(problem, key, schedule.horizon, weights)
    logs = jnp.zeros((len(log_ends), len(state.totals), 2), jnp.float32)
    lengths = np.diff(eval_ends, prepend=0).astype(np.int32)
    start = state, logs, state.agent, jnp.float32(-jnp.inf)
    (state, logs, best, _), returns = jax.lax.scan(to_next_evaluation, start, lengths)
    return state, logs, best, returns
