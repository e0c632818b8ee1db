"""Tiny envs with known answers. Each isolates one thing that an agent or a loop must get right."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl._core import Box, Discrete, Env, Space, field

__all__ = ["Bandit", "Constant", "Counter", "Match"]

_Step = tuple[Any, Any, Any, Any, Any]


class Constant(Env):
    """A constant observation and a reward of 1, cut off by the time limit alone.

    The true value is 1 / (1 - gamma). Taking the limit for an ending gives less.

    >>> float(jaxrl.evaluate(lambda obs: 0, envs.probes.Constant()).mean())
    5.0
    """

    max_episode_steps: int | None = 5
    action_space: Space = field(default=Discrete(2), static=True)
    observation_space = Box(shape=(1,))

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        return jnp.ones(1), jnp.int32(0)

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> _Step:
        limit = self.max_episode_steps or jnp.inf
        return jnp.ones(1), state + 1, 1.0, False, state + 1 >= limit


class Counter(Constant):
    """The observation is the number of steps taken, which shows a lost final observation.

    >>> jaxrl.data.collect("random", envs.probes.Counter(), steps=4).next_obs[:, 0].tolist()
    [1.0, 2.0, 3.0, 1.0]
    """

    max_episode_steps: int | None = 3

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        return jnp.zeros(1), jnp.int32(0)

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> _Step:
        _, state, reward, terminated, truncated = super().step(key, state, action)
        return jnp.full(1, state, jnp.float32), state, reward, terminated, truncated


class Bandit(Env):
    """One step, rewarded by minus the squared distance of the action from `best`.

    By default the bounds are [2, 6] and the best action is 5, which shows ignored bounds.

    >>> float(jaxrl.evaluate(lambda obs: jnp.array([4.0]), envs.probes.Bandit()).mean())
    -1.0
    """

    best: Any = 5.0
    max_episode_steps: int | None = 1
    action_space: Space = field(default=Box(2, 6, (1,)), static=True)
    observation_space = Box(shape=(1,))

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        return jnp.ones(1), ()

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> _Step:
        error = action - jnp.broadcast_to(jnp.asarray(self.best), action.shape)
        return jnp.ones(1), state, -jnp.sum(error**2), True, False


class Match(Env):
    """One step with a dict observation. The reward is 1 for the action that `cue` asks for.

    A cue of 0 asks for action 0, or a negative one in a box; 1 for action 1, or a positive one.

    >>> float(jaxrl.evaluate(lambda obs: obs["cue"], envs.probes.Match()).mean())
    1.0
    """

    max_episode_steps: int | None = 1
    action_space: Space = field(default=Discrete(2), static=True)

    @property
    def observation_space(self) -> dict[str, Space]:
        return {"cue": Discrete(2), "noise": Box(shape=(2,))}

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        cue_key, noise_key = jax.random.split(key)
        obs = {
            "cue": jax.random.randint(cue_key, (), 0, 2),
            "noise": jax.random.normal(noise_key, (2,)),
        }
        return obs, obs

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> _Step:
        choice = action > 0 if isinstance(self.action_space, Box) else action
        return state, state, jnp.mean(choice == state["cue"]), True, False
