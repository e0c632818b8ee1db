"""A task for a language model that takes several turns."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._core import Box, Env, MultiDiscrete

_MAP = [
    "   # ",
    " #   ",
    " # # ",
    " ### ",
    "     ",
]
_SIDE = len(_MAP)
_GOAL = 2, 2
_WALLS = np.pad([[cell == "#" for cell in row] for row in _MAP], 1, constant_values=True)
_STARTS = np.array([x for x in np.argwhere(~_WALLS) - 1 if tuple(x) != _GOAL], np.int32)
_MOVES = np.array([(0, 0)] * _SIDE + [(-1, 0), (1, 0), (0, -1), (0, 1)], np.int32)  # by token


class TokenMaze(Env):
    """A walk from a random cell of a 5x5 maze to its centre, which pays 1.

    Each turn's prompt is the row and the column, as tokens 0 to 4. Its completion is one token: 5
    to 8 move up, down, left and right, and any other does nothing.
    """

    max_episode_steps: int | None = 20

    action_space = MultiDiscrete([len(_MOVES)])

    @property
    def name(self) -> str:
        return "tokens/maze"

    @property
    def observation_space(self) -> dict[str, Box]:
        shapes = {"prompt": (2,), "eos_token": ()}
        return {name: Box(-1, len(_MOVES) - 1, shape, np.int32) for name, shape in shapes.items()}

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        place = jax.random.choice(key, _STARTS)
        return _observed(place), place

    def step(self, key: jax.Array, place: Any, action: jax.Array) -> tuple[Any, Any, Any, Any, Any]:
        moved = place + jnp.asarray(_MOVES)[action[0]]
        place = jnp.where(jnp.asarray(_WALLS)[*(moved + 1)], place, moved)
        is_there = (place == jnp.array(_GOAL)).all()
        return _observed(place), place, jnp.float32(is_there), is_there, False

    def _recipe(self) -> tuple[dict[str, Any], dict[str, Any]] | None:
        static = {"max_episode_steps": self.max_episode_steps}
        return ({}, static) if type(self) is TokenMaze else None


def _observed(place: jax.Array) -> dict[str, Any]:
    return {"prompt": place, "eos_token": jnp.int32(-1)}
