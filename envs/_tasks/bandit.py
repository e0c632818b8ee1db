"""A task that has to be learned within an episode."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl._core import Box, Discrete, Env, field


class MultiArmedBandit(Env):
    """One pull of a Bernoulli bandit, whose arms' means are drawn uniformly at each reset.

    Nothing is observed, so it can be learned only over `envs.trials`. A random pull pays 1/2 on
    average, and the best arm arms / (arms + 1).
    """

    arms: int = field(default=5, static=True, min=2, help="How many there are to choose from.")

    @property  # type: ignore[misc]
    def max_episode_steps(self) -> int:
        return 1

    @property
    def observation_space(self) -> Box:
        return Box(0, 1, (1,))

    @property
    def action_space(self) -> Discrete:
        return Discrete(self.arms)

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        return jnp.zeros(1, jnp.float32), jax.random.uniform(key, (self.arms,), jnp.float32)

    def step(self, key: jax.Array, means: Any, action: jax.Array) -> tuple[Any, Any, Any, Any, Any]:
        pays = jax.random.bernoulli(key, means[action])
        return jnp.zeros(1, jnp.float32), means, jnp.float32(pays), True, False

    def _recipe(self) -> tuple[dict[str, Any], dict[str, Any]] | None:
        return ({}, {"arms": self.arms}) if type(self) is MultiArmedBandit else None
