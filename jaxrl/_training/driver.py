"""Runs the compiled loop from the host, in chunks short enough to show progress and hear Ctrl-C."""

import time
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl._core.env import HostEnv
from jaxrl._training import hosted, loop, metrics, programs
from jaxrl._training.loop import TrainState
from jaxrl._training.plan import Plan
from jaxrl._training.population import Population, member_state
from jaxrl._training.progress import Progress
from jaxrl._training.task import Task

_CHUNK_SECONDS = 0.5


class Timing(NamedTuple):
    """Wall time in seconds. Compiling includes tracing; training includes initialisation."""

    compile_s: float
    train_s: float
    eval_s: float


class Outcome(NamedTuple):
    """For a population, arrays lead with the member axis."""

    state: TrainState
    returns: np.ndarray
    metrics: dict[str, np.ndarray]
    timing: Timing


def drive(
    population: Population,
    members: list[Task],
    plan: Plan,
    weights: Any,
    episodes: int,
    progress: Progress,
) -> Outcome:
    began = time.perf_counter()
    program = programs.compile_all(population, plan.iterations, weights, episodes)
    compiled = time.perf_counter()
    progress.start_training()

    state = program.init()
    returns, logs = [], []
    done, chunk, new_log, eval_s = 0, 1, True, 0.0
    for stop in plan.stops:
        while done < stop.iteration:
            count, start = min(chunk, stop.iteration - done), time.perf_counter()
            state = program.advance(state, count, new_log)
            jax.block_until_ready(state.totals or state)
            chunk = max(1, int(count * _CHUNK_SECONDS / (time.perf_counter() - start)))
            done, new_log = done + count, False
            progress.advance(count * plan.steps_per_iteration)
        if stop.log:
            # Copies: on CPU a view would pin a buffer that the next chunk is to reuse.
            logs.append({name: np.array(total) for name, total in state.totals.items()})
            new_log = True
        if stop.evaluate:
            start = time.perf_counter()
            if isinstance(members[0].judge, HostEnv):
                returns.append(_score_on_host(population, members, state, episodes))
            else:
                returns.append(np.array(program.score(state)))
            eval_s += time.perf_counter() - start
            progress.show_return(returns[-1])

    timing = Timing(compiled - began, time.perf_counter() - compiled - eval_s, eval_s)
    totals = {name: np.stack([log[name] for log in logs], axis=-2) for name in logs[0]}
    return Outcome(state, np.stack(returns, axis=-1), metrics.curves(totals), timing)


def _score_on_host(
    population: Population, members: list[Task], state: TrainState, episodes: int
) -> np.ndarray:
    def score(task: Any, state: TrainState) -> np.ndarray:
        policy, key = loop.policy(task, state), loop.evaluation_key(state)
        return np.asarray(hosted.play(policy, task.judge, key, episodes).mean())

    if population.mesh is None:
        return score(members[0], state)
    state = state.replace(source=())  # which may be a replay buffer
    return np.array([score(task, member_state(state, i)) for i, task in enumerate(members)])
