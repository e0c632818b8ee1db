"""How a row is added, and what several rows share."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import numpy as np

import jaxrl
from jaxrl import agents, envs
from width_rows.plain import Network, Side

Sides = tuple[Side, Side]  # jaxrl's, and the baseline
ROWS: dict[str, tuple[dict[str, Any], Callable[[], Sides]]] = {}

BRIEF: dict[str, Any] = {"num_evals": 1, "progress": False}
ATARI = Network(6, (512,), nn.relu, ((32, 8, 4), (64, 4, 2), (64, 3, 1)))


def row(name: str, what: str, baseline: str, *arguments: Any, target: float | None = None) -> Any:
    """Adds a row, whose sides the function makes from `arguments`. The lowest is added first."""

    def add(prepare: Callable[..., Sides]) -> Callable[..., Sides]:
        about = {"what": what, "baseline": baseline, "target": target}
        ROWS[name] = about, functools.partial(prepare, *arguments)
        return prepare

    return add


@functools.cache
def trained() -> jaxrl.Run:
    return jaxrl.train(agents.PPO(), envs.make("CartPole-v1"), steps=102_400, **BRIEF)


def untrained(agent: jaxrl.Agent, env: Any) -> jaxrl.Policy:
    state = jax.jit(lambda key: agent.init(key, jaxrl.Spec.of(env)))(jax.random.key(0))
    return jaxrl.Policy.of(agent, state, env)


@functools.cache
def of_images() -> jaxrl.Policy:
    class Screen:
        observation_space = jaxrl.Box(0, 255, (84, 84, 4), np.uint8)
        action_space = jaxrl.Discrete(6)

    return untrained(agents.PQN(hidden_sizes=(512,), layer_norm=False), Screen)


def columns(count: int, inputs: int = 11) -> dict[str, np.ndarray]:
    random = np.random.default_rng(0).random
    return {
        "observations": random((count, inputs), np.float32),
        "actions": 2 * random((count, 3), np.float32) - 1,
        "rewards": random(count, np.float32),
        "terminals": random(count) < 0.002,
        "timeouts": np.arange(count) % 1000 == 999,
    }
