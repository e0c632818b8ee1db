"""What each piece of CPU tuning gains: training time without it, over that with it.

The two programs take turns in one process, and the figure is the median of their ratios.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import distrax
import flax.linen as nn
import jax
import numpy as np
from run_jaxrl import agent_of, env_and_data
from workloads import WORKLOADS, Workload

import jaxrl
from jaxrl import _xla_cpu
from jaxrl._compile import tracing
from jaxrl._loop.problem import Problem
from jaxrl._parallel.compiled import CompiledLoop
from jaxrl._parallel.population import Population
from jaxrl._xla_cpu import layers, options, outlining, small_matmul, threefry
from jaxrl.parts import batches, critics, networks, optimizers
from jaxrl.parts._layers import distributions

TURNS, SECONDS = 15, 0.15


class UsersCNN(nn.Module):
    @nn.compact
    def __call__(self, obs: jax.Array) -> jax.Array:
        features = nn.relu(nn.Conv(16, (3, 3), padding="VALID")(obs))
        return nn.relu(nn.Dense(128)(features.reshape(len(obs), -1)))


def with_network(name: str, network: Any) -> Any:
    return WORKLOADS[name]._replace(fields=WORKLOADS[name].fields | {"network": network})


WORK = WORKLOADS | {
    "ppo-breakout-cnn": with_network("ppo-breakout", "cnn"),
    "ppo-breakout-own-cnn": with_network("ppo-breakout", UsersCNN()),
    "ppo-snake-4-seeds": Workload("ppo", "Snake-misc", 0, {}, 4, has_defaults=True),
    "cql-2-seeds": WORKLOADS["cql"]._replace(seeds=2),
}


def without_option(word: str) -> Any:
    """Leaves out the option, or lets the pass run, that has this word in its name."""
    usual = options.choose

    def choose(*args: Any) -> dict[str, Any]:
        chosen = {name: value for name, value in usual(*args).items() if word not in name}
        passes = chosen["xla_disable_hlo_passes"].split(",")
        return chosen | {"xla_disable_hlo_passes": ",".join(p for p in passes if word not in p)}

    return swap(options, "choose", choose)


def swap(owner: Any, name: str, plain: Any) -> Callable[[], Any]:
    return lambda: mock.patch.object(owner, name, plain)


def permutations(key: jax.Array, size: int, num_minibatches: int, epochs: int) -> jax.Array:
    order = jax.vmap(lambda key: jax.random.permutation(key, size))(jax.random.split(key, epochs))
    return order.reshape(epochs * num_minibatches, -1)


#: How to do without each, and a workload on which it gains most.
PIECES: dict[str, tuple[Callable[[], Any], str]] = {
    "outlining": (swap(outlining, "outline", lambda _: None), "ppo sac ppo-32-seeds"),
    "threefry": (swap(threefry, "RULES", ()), "sac"),
    "small-matmuls": (swap(small_matmul, "RULES", ()), "sac-16-seeds"),
    "options": (swap(options, "choose", lambda *_: {}), "ppo sac iql ppo-32-seeds"),
    "schedule": (without_option("scheduler"), "ppo"),
    "one-thread": (without_option("parallel-task"), "ppo"),
    "whole-sums": (without_option("tree_reduction"), "ppo"),
    "wide-vectors": (without_option("vector_width"), "ppo-32-seeds"),
    "eigen": (without_option("ynn"), "iql"),
    "stored-transposes": (swap(layers, "_matmul", jax.numpy.matmul), "ppo-32-seeds"),
    "patches": (swap(networks, "convolve", jax.lax.conv_general_dilated), "ppo-breakout-cnn"),
    "batch-last": (swap(layers, "_LONG", 2**31), "ppo-snake-4-seeds"),
    "users-layers": (swap(layers, "_HOOKS", {}), "ppo-breakout-own-cnn"),
    "categorical": (swap(distributions, "categorical", distrax.Categorical), "ppo-32-seeds"),
    "pieces": (swap(batches, "_CACHED", 2**20), "cql-2-seeds"),
    "shuffle": (swap(batches, "minibatch_indices", permutations), "ppo-32-seeds"),
    "copied-inputs": (swap(critics, "_VECTORS", 0), "sac-16-seeds"),
    "packed-optimiser": (swap(optimizers, "_packed", lambda inner: inner), "sac"),
    "switch": (lambda: mock.patch.dict("os.environ", {_xla_cpu.SWITCH: "0"}), "ppo sac"),
}


def trainer(name: str) -> Callable[[int], float]:
    """A function that trains for some iterations, and returns the seconds that they took."""
    work = WORK[name]
    tracing.afresh()
    tracing.training.cache_clear()  # which does not know that a lowering rule has changed
    env, data = env_and_data(work)
    problem = Problem.unprepared(agent_of(work), env, None, data).prepared(data)
    population = Population.single(problem, 0)
    if work.seeds > 1:
        population = Population.of([problem] * work.seeds, range(work.seeds), jax.devices())
    loop = CompiledLoop(population, 10**6, None, 1)
    loop.compile()
    state = loop.init()

    def advance(iterations: int) -> float:
        nonlocal state
        start = time.perf_counter()
        state = jax.block_until_ready(loop.advance(state, iterations, False, 0)[0])
        return time.perf_counter() - start

    advance(problem.source.idle_iterations + 1)
    return advance


def gain(without: Callable[[], Any], name: str) -> str:
    tuned = trainer(name)
    with without():
        plain = trainer(name)
    count = 1
    while tuned(count) < SECONDS:
        count *= 2
    ratios = [plain(count) / tuned(count) for _ in range(TURNS)]
    return "{1:.2f} ({0:.2f} to {2:.2f})".format(*np.quantile(ratios, [0.25, 0.5, 0.75]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PIECES, default=list(PIECES))
    parser.add_argument("--workloads", nargs="+", choices=WORK)
    arguments = parser.parse_args()
    jaxrl.setup()
    print("| Piece | Workload | Gain (quartiles) |\n|---|---|---|")
    for piece in arguments.only:
        without, usual = PIECES[piece]
        for name in arguments.workloads or usual.split():
            print(f"| `{piece}` | `{name}` | {gain(without, name)} |", flush=True)
