"""A task with goals that lie behind walls."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._core import Box, Env, field

_MAP = [
    "#############",
    "#     #     #",
    "#     #     #",
    "#           #",
    "#     #     #",
    "#     #     #",
    "## ####     #",
    "#     ### ###",
    "#     #     #",
    "#     #     #",
    "#           #",
    "#     #     #",
    "#############",
]
WALLS = np.array([[cell == "#" for cell in row] for row in _MAP])
_CENTRES = np.argwhere(~WALLS).astype(np.float32) + np.float32(0.5)
_SPEED = 0.5  # cells a step, along each axis
_REACH = 0.5  # within which a goal counts


class PointMaze(Env):
    """A point in the four rooms of Sutton et al. (1999), which earns 1 by reaching its goal.

    Places are measured in cells, of which a side has 13.
    """

    min_distance: float = field(default=1.0, min=0, max=7, help="From the start to the goal.")
    continuing: bool = field(default=False, static=True, help="A new goal follows each.")
    max_episode_steps: int | None = 100

    action_space = Box(-1, 1, (2,))

    @property
    def observation_space(self) -> dict[str, Box]:
        return dict.fromkeys(("achieved_goal", "desired_goal"), Box(0, len(WALLS), (2,)))

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        start_key, goal_key = jax.random.split(key)
        start = jax.random.choice(start_key, _CENTRES)
        obs = {"achieved_goal": start, "desired_goal": self._goal(goal_key, start)}
        return obs, obs

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> tuple[Any, Any, Any, Any, Any]:
        place = state["achieved_goal"]
        for axis in np.eye(2, dtype=np.float32):  # in turn, so that it slides along a wall
            moved = place + _SPEED * action * axis
            place = jnp.where(jnp.asarray(WALLS)[*moved.astype(jnp.int32)], place, moved)
        goal = state["desired_goal"]
        reward, terminated = self.goal_reward(place, goal)
        if self.continuing:
            goal = jnp.where(reward > 0, self._goal(key, place), goal)
        obs = {"achieved_goal": place, "desired_goal": goal}
        return obs, obs, reward, terminated, False

    def goal_reward(self, achieved: Any, desired: Any) -> tuple[Any, Any]:
        reached = jnp.square(achieved - desired).sum() <= _REACH**2
        return jnp.float32(reached), reached & (not self.continuing)

    def _goal(self, key: jax.Array, place: jax.Array) -> jax.Array:
        rank = jnp.cumsum(jnp.square(_CENTRES - place[None]).sum(axis=1) >= self.min_distance**2)
        return jnp.asarray(_CENTRES)[jnp.argmax(rank > jax.random.uniform(key) * rank[-1])]

    def _recipe(self) -> tuple[dict[str, Any], dict[str, Any]] | None:
        static = {"continuing": self.continuing, "max_episode_steps": self.max_episode_steps}
        return ({"min_distance": self.min_distance}, static) if type(self) is PointMaze else None
