"""`train` and `sweep`: check the input, drive the loop, and hand back the results."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxrl._core.agent import Agent
from jaxrl._core.env import Env
from jaxrl._core.errors import whole
from jaxrl._training import grid as grids
from jaxrl._training import inputs, loop, runtime, warm_start
from jaxrl._training.driver import drive
from jaxrl._training.plan import Plan
from jaxrl._training.population import Population
from jaxrl._training.progress import Progress
from jaxrl._training.results import Run, Sweep
from jaxrl._training.task import Task


def train(
    agent: Agent,
    env: Env | None = None,
    *,
    steps: int,
    seed: int = 0,
    data: Any = None,
    init: Run | None = None,
    num_evals: int = 10,
    eval_episodes: int = 32,
    eval_env: Env | None = None,
    num_logs: int = 100,
    progress: bool | None = None,
) -> Run:
    """Train one agent. Another seed, budget or traced value reuses the compiled program.

        run = jaxrl.train(PPO(), envs.make("CartPole-v1"), steps=100_000)
        run.returns[-1]

    Args:
        env: An offline agent is only evaluated in it. Without one it reports held-out metrics.
        steps: Env steps, rounded down to whole iterations, or an offline agent's updates.
            `run.steps[-1]` is the count.
        seed: Stands for `jax.random.key(seed)`.
        data: A `Dataset`, for an offline agent. It is an argument of the compiled program.
        init: An earlier run, whose weights and normalisers this one starts from.
        num_evals: Greedy evaluations, evenly spaced, the last at the end of training.
        eval_episodes: Episodes per evaluation.
        eval_env: Where to evaluate, if not in `env`.
        num_logs: Values per metric, each a mean since the one before.
        progress: Whether to show a bar. By default, in terminals and notebooks.
    """
    seed, episodes = inputs.check_seed(seed), whole("eval_episodes", eval_episodes)
    task = _task(agent, env, eval_env, data)
    plan = Plan.make(agent.source(), steps, num_evals, num_logs)
    weights = warm_start.weights_of(init, agent)
    task.check_memory(1, jax.local_devices()[:1])
    with Progress(progress, task.label, plan.steps) as bar:
        outcome = drive(Population.single(task, seed), [task], plan, weights, episodes, bar)
    return Run(
        returns=outcome.returns,
        steps=plan.eval_steps,
        metrics=outcome.metrics,
        log_steps=plan.log_steps,
        policy=loop.policy(task, outcome.state),
        state=outcome.state,
        timing=outcome.timing,
        agent=agent,
        env=task.simulator,
        seed=seed,
    )


def sweep(
    agent: Agent,
    env: Env | None = None,
    *,
    steps: int,
    grid: Mapping[str, Sequence[Any]] | None = None,
    configs: Sequence[Mapping[str, Any]] | None = None,
    seeds: int | Sequence[int] = 1,
    data: Any = None,
    init: Run | None = None,
    num_evals: int = 10,
    eval_episodes: int = 32,
    eval_env: Env | None = None,
    num_logs: int = 100,
    progress: bool | None = None,
) -> Sweep:
    """Train every configuration with every seed, as one program spread over all devices.

        sweep = jaxrl.sweep(PPO(), env, steps=100_000, seeds=4, grid={"gamma": [0.9, 0.99]})
        sweep.best().policy

    Args:
        grid: Values to cross, by name: a traced field of the agent, or `env.<parameter>`.
        configs: Explicit settings, each a dict with such names. Each is crossed with `grid`.
        seeds: A count, for seeds 0 to n - 1, or a list.

    The other arguments are those of `train`, and each member uses the keys of its solo run.
    """
    seeds, episodes = grids.seed_list(seeds), whole("eval_episodes", eval_episodes)
    settings = grids.expand(grid, configs)
    tasks = grids.tasks(_task(agent, env, eval_env, data), settings)
    plan = Plan.make(tasks[0].agent.source(), steps, num_evals, num_logs)
    weights = warm_start.weights_of(init, agent)
    members = [task for task in tasks for _ in seeds]
    population = Population.of(members, seeds * len(tasks), runtime.sweep_devices(len(members)))
    tasks[0].check_memory(len(population.seeds), population.devices)
    with Progress(progress, f"{tasks[0].label} x{len(members)}", plan.steps, len(members)) as bar:
        outcome = drive(population, members, plan, weights, episodes, bar)

    def by_config(values: np.ndarray) -> np.ndarray:
        return values[: len(members)].reshape(len(tasks), len(seeds), -1)

    return Sweep(
        configs=settings,
        seeds=seeds,
        returns=by_config(outcome.returns),
        steps=np.tile(plan.eval_steps, (len(tasks), 1)),
        metrics={name: by_config(values) for name, values in outcome.metrics.items()},
        log_steps=np.tile(plan.log_steps, (len(tasks), 1)),
        timing=outcome.timing,
        _tasks=tasks,
        _state=outcome.state,
    )


def _task(agent: Agent, env: Env | None, eval_env: Env | None, data: Any) -> Task:
    inputs.check_envs(env, eval_env)
    return Task.make(agent, env, eval_env, data)
