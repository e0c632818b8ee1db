"""A task that needs memory."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl._core import Box, Discrete, Env, field


class Recall(Env):
    """The first observation shows one of `cues`. `delay` steps later, naming it pays 1.

    Between them all is blank, and the last entry of an observation says when to answer. Without
    memory, the expected return is 1 / cues.
    """

    cues: int = field(default=4, static=True, min=2, help="How many there are to tell apart.")
    delay: int = field(default=10, static=True, min=1, help="Steps from the cue to the answer.")

    @property  # type: ignore[misc]
    def max_episode_steps(self) -> int:
        return self.delay + 1

    @property
    def observation_space(self) -> Box:
        return Box(0, 1, (self.cues + 1,))

    @property
    def action_space(self) -> Discrete:
        return Discrete(self.cues)

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        cue = jax.random.randint(key, (), 0, self.cues, jnp.int32)
        return jax.nn.one_hot(cue, self.cues + 1), (cue, jnp.int32(0))

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> tuple[Any, Any, Any, Any, Any]:
        cue, time = state
        obs = jax.nn.one_hot(self.cues, self.cues + 1) * (time + 1 == self.delay)
        asked = time == self.delay
        return obs, (cue, time + 1), jnp.float32(asked & (action == cue)), asked, False

    def _recipe(self) -> tuple[dict[str, Any], dict[str, Any]] | None:
        return ({}, {"cues": self.cues, "delay": self.delay}) if type(self) is Recall else None
