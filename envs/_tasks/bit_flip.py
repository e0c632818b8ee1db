"""A task with goals, whose reward is too sparse to find without hindsight."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl._core import Box, Discrete, Env, field


class BitFlip(Env):
    """Flip one bit a step until all are as in the goal (Andrychowicz et al., 2017).

    Each step that does not get there costs 1, and there are as many steps as bits.
    """

    bits: int = field(default=20, static=True, min=1, help="How many there are.")

    @property  # type: ignore[misc]
    def max_episode_steps(self) -> int:
        return self.bits

    @property
    def observation_space(self) -> dict[str, Box]:
        return dict.fromkeys(("achieved_goal", "desired_goal"), Box(0, 1, (self.bits,), bool))

    @property
    def action_space(self) -> Discrete:
        return Discrete(self.bits)

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        start, change = jax.random.bernoulli(key, shape=(2, self.bits))
        change |= (jnp.arange(self.bits) == 0) & ~change.any()  # No episode starts at its goal.
        obs = {"achieved_goal": start, "desired_goal": start ^ change}
        return obs, obs

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> tuple[Any, Any, Any, Any, Any]:
        obs = state | {"achieved_goal": state["achieved_goal"] ^ (jnp.arange(self.bits) == action)}
        reward, reached = self.goal_reward(obs["achieved_goal"], obs["desired_goal"])
        return obs, obs, reward, reached, False

    def goal_reward(self, achieved: Any, desired: Any) -> tuple[Any, Any]:
        reached = (achieved == desired).all()
        return reached - jnp.float32(1), reached

    def info(self, state: Any, action: jax.Array, next_state: Any) -> dict[str, Any]:
        return {"is_success": (next_state["achieved_goal"] == next_state["desired_goal"]).all()}

    def _recipe(self) -> tuple[dict[str, Any], dict[str, Any]] | None:
        return ({}, {"bits": self.bits}) if type(self) is BitFlip else None
