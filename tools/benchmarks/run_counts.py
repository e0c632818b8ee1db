"""Compiles one side's program for an H100: `run_counts.py SIDE WORKLOAD` prints a line of JSON."""

import contextlib
import json
import sys
from collections.abc import Iterator
from typing import Any

import h100
import jax
import numpy as np
from workloads import UNRACED, WORKLOADS, Workload


@contextlib.contextmanager
def with_kernels(kernels: str = "fused", capability: int = 90) -> Iterator[Any]:
    """As on a card that has passed the kernels' checks."""
    from jaxrl._kernels import choice, launch

    card = launch.Card(capability, is_present=False)
    with choice.setting(kernels), choice.compiling_for(card):
        yield card


def on_the_card(problem: Any, members: int) -> Any:
    """The traced loop of a sweep."""
    from jaxrl._compile import platforms
    from jaxrl._parallel.compiled import CompiledLoop
    from jaxrl._parallel.population import Population

    class OnTheCard(Population):
        def put(self, own: Any, shared: Any) -> tuple[Any, Any]:  # where nothing can be put
            def shape(x: Any) -> jax.ShapeDtypeStruct:
                return jax.ShapeDtypeStruct(np.shape(x), jax.typeof(x).dtype)

            return super().put(*jax.tree.map(shape, (own, shared)))

    with platforms.tracing_for("gpu"):
        population = OnTheCard.of([problem] * members, range(members), [h100.card()])
        return CompiledLoop(population, 1000, None, 32)


def of_sweep(work: Workload, kernels: str = "fused") -> dict[str, float]:
    """The program that most of a `sweep` is spent in, and the one that starts it."""
    with with_kernels(kernels):
        programs = on_the_card(_problem(work)[0], work.seeds)
        block, traced = next(programs.traced_advances())
    advance, init = traced.lower().compile(), next(programs.traced_others()).lower().compile()
    found = h100.per_iteration(h100.Program(advance.as_text()).count(), block.length)
    start = h100.Program(init.as_text()).count().kernels
    return found | h100.memory(advance) | {"start_kernels": start}


def of_make_train(work: Workload) -> dict[str, float]:
    """A turn of the loop that most of the run is spent in. Like Rejax's, it returns its state."""
    import jaxrl
    from jaxrl._compile import platforms
    from jaxrl._loop import loop
    from jaxrl._loop.eval_schedule import EvalSchedule

    problem, data = _problem(work)
    train = jaxrl.make_train(problem.env, steps=work.steps)
    keys = jax.random.split(jax.random.key(0), work.seeds)
    with with_kernels():
        program = h100.compiled(jax.vmap(lambda key: train(problem.agent, key, data).state), keys)
    schedule = EvalSchedule.make(problem.source, [work.steps], num_evals=10, num_logs=100)
    with platforms.tracing_for("gpu"):
        blocks = loop.blocks_of(
            problem, [stop.iteration for stop in schedule.stops if stop.evaluate]
        )
    turn = max(h100.Program(program.as_text()).turns_of_unknown_loops())
    return h100.per_iteration(turn, blocks.kinds[0].length) | h100.memory(program)


def of_registers(work: Workload) -> dict[str, dict[str, float]]:
    """For each kind of card, the most that any of a sweep's fused kernels takes."""
    from jaxrl._kernels.primitive import operations_in

    found = {}
    for capability in 90, 80:
        with with_kernels(capability=capability) as card:
            traced = next(on_the_card(_problem(work)[0], work.seeds).traced_advances())[1]
        usages = [each.usage(card) for each in operations_in(traced.jaxpr.jaxpr)]
        most = {name: max(getattr(x, name) for x in usages) for name in usages[0]._fields}
        found[f"sm_{capability}"] = {"kernels": len(usages), **most}
    return found


def of_rejax(work: Workload) -> dict[str, float]:
    """The whole run, over its number of iterations."""
    from run_rejax import algorithm_of

    algorithm, keys = algorithm_of(work), jax.random.split(jax.random.PRNGKey(0), work.seeds)
    program = h100.compiled(jax.vmap(lambda key: algorithm.train(key)[0]), keys)
    size = work.fields["num_envs"] * work.fields.get("rollout_length", 1)
    count = h100.Program(program.as_text()).count()
    return h100.per_iteration(count, work.steps // size) | h100.memory(program)


def _problem(work: Workload) -> tuple[Any, Any]:
    from run_jaxrl import agent_of, env_and_data

    from jaxrl._loop.problem import Problem

    env, data = env_and_data(work)
    return Problem.unprepared(agent_of(work), env, None, data).prepared(data), data


if __name__ == "__main__":
    counts = {"sweep": of_sweep, "make_train": of_make_train, "rejax": of_rejax}
    counts |= {"xla": lambda work: of_sweep(work, "xla"), "registers": of_registers}
    print(json.dumps(counts[sys.argv[1]]((WORKLOADS | UNRACED)[sys.argv[2]])))
