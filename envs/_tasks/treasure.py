"""A task with two objectives."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl._core import Discrete, Env

_SIDE = 11
_DEPTHS = 1, 2, 3, 4, 4, 4, 7, 7, 9, 10, 11  # of the sea floor, by column. The last has none.
_TREASURES = 0.7, 8.2, 11.5, 14.0, 15.1, 16.1, 19.6, 20.3, 22.4, 23.7, 0.0
_MOVES = (-1, 0), (1, 0), (0, -1), (0, 1)


class DeepSeaTreasure(Env):
    """A submarine dives for one of ten treasures, of which the further are worth more.

    `info["objectives"]` is the treasure, and -1 for each step. The reward is their mean. The map is
    that of Vamplew et al. (2011), with the convex front of Yang et al. (2019).
    """

    max_episode_steps: int | None = 50

    observation_space = Discrete(_SIDE**2)
    action_space = Discrete(4)

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        return jnp.int32(0), jnp.zeros(2, jnp.int32)

    def step(self, key: jax.Array, place: Any, action: jax.Array) -> tuple[Any, Any, Any, Any, Any]:
        moved = jnp.clip(place + jnp.array(_MOVES, jnp.int32)[action], 0, _SIDE - 1)
        place = jnp.where(moved[0] > jnp.array(_DEPTHS)[moved[1]], place, moved)
        objectives = _objectives(place)
        return place[0] * _SIDE + place[1], place, objectives.mean(), objectives[0] > 0, False

    def info(self, state: Any, action: jax.Array, next_state: Any) -> dict[str, Any]:
        return {"objectives": _objectives(next_state)}

    def _recipe(self) -> tuple[dict[str, Any], dict[str, Any]] | None:
        static = {"max_episode_steps": self.max_episode_steps}
        return ({}, static) if type(self) is DeepSeaTreasure else None


def _objectives(place: jax.Array) -> jax.Array:
    row, column = place
    found = jnp.where(row == jnp.array(_DEPTHS)[column], jnp.array(_TREASURES)[column], 0)
    return jnp.array([found, -1], jnp.float32)
