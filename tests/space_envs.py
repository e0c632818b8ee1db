"""Envs that format 1 read in another way. The runs of `tests/stored/readings-*` trained there."""

from typing import ClassVar, NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

import jaxrl
from jaxrl import Box, agents, envs

LARGEST = float(np.finfo(np.float32).max)


class Obs(NamedTuple):
    position: object
    goal: object


class Drawn(jaxrl.Env):
    """Observes whole numbers from 0 to `top`, whatever its spaces are."""

    max_episode_steps = 3
    top: ClassVar = 1
    action_space = Box(-2, 2, (2,))

    def reset(self, key):
        def draw(space):
            return jax.random.randint(key, space.shape, 0, self.top + 1).astype(space.dtype)

        return jax.tree.map(draw, self.observation_space, is_leaf=lambda s: type(s) is Box), ()

    def step(self, key, state, action):
        return *self.reset(key), jnp.tanh(action).sum(), False, False


class Pictures(Drawn):
    observation_space: ClassVar = {
        "first": Box(0, 1, (3, 8, 8), np.uint8),
        "floats": Box(0, 255, (4, 4, 1)),
        "stack": Box(0, 1, (2, 3, 3, 1), np.uint8),
        "grey": Box(0, 1, (2, 3), np.uint8),
    }


class Flags(Drawn):
    observation_space = Obs(Box(0, 1, (3,), bool), Box(0, 9, (2,), np.int32))
    action_space = Box([-LARGEST, 0], [LARGEST, 4])


class Sampled(gymnasium.Env):
    """Observes samples of its space, and takes only what lies in its action space."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**30)))
        self.steps = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.steps += 1
        return self.observation_space.sample(), self.np_random.random(), self.steps == 3, False, {}


def sampled(observation_space, action_space):
    return envs.from_gymnasium(
        lambda count: gymnasium.vector.SyncVectorEnv(
            [lambda: Sampled(observation_space, action_space)] * count
        )
    )


GRIDS = spaces.Dict(
    grid=spaces.MultiDiscrete([[2, 3], [4, 2]]),
    ids=spaces.Box(0, 9, (2,), np.int64),
    bits=spaces.MultiBinary(2),
)
PPO = agents.PPO(num_envs=2, rollout_length=4, num_minibatches=1, epochs=1, hidden_sizes=(4,))
SAC = agents.SAC(
    num_envs=2, batch_size=4, buffer_size=16, warmup_steps=4, hidden_sizes=(4,), normalize_obs=True
)
#: By name: the agent, and a function that makes the env.
READINGS = {
    "pictures": (PPO, Pictures),
    "flags": (PPO, Flags),
    "whole-numbers": (SAC, lambda: sampled(GRIDS, spaces.Box(0, 6, (2,), np.int64))),
    "grids": (PPO, lambda: sampled(GRIDS, spaces.MultiBinary([2, 3]))),
}


def observations(policy):
    """A batch of 0s and 1s, the same for a grid and for its vector."""
    rng = np.random.default_rng(0)
    return jax.tree.map(
        lambda x: rng.integers(2, size=x.shape).astype(x.dtype), policy.spec.zeros(8)
    )
