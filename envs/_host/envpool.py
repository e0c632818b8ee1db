"""EnvPool's envs, which step in C++ threads."""

import contextlib
import os
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxrl._core import Box, HostEnv, map_spaces
from jaxrl._core.host_env import Simulators
from jaxrl._utils.errors import ConfigError, import_extra, unknown
from jaxrl.envs._host import atari
from jaxrl.envs._host.gymnasium import GymnasiumEnv, Recipe, spaces_of
from jaxrl.envs._host.vector import VectorSimulators, seeds_of

PREFIX = "envpool/"
_NOT_TAKEN = "num_envs", "batch_size", "seed", "env_seed", "max_num_players"


class EnvPoolEnv(GymnasiumEnv):
    def _open(self, count: int, seeds: Sequence[int], most_processes: int) -> Simulators:
        return _Pool(_open(self.name, self._options, seeds_of(count, seeds)), self, None)

    def _for_scoring(self) -> HostEnv:
        options = {n: x for n, x in self.recipe.options.items() if n not in atari.ENVPOOL_EASINGS}
        return self.replace(recipe=Recipe.of(self.name, options))


class _Pool(VectorSimulators):
    def _reset(self, seed: int | None) -> Any:
        return self._vector.reset()  # it was seeded when it was built

    def _reset_some(self, done: np.ndarray) -> Any:
        if self._vector.config.get("episodic_life"):
            return None  # Its own reset goes on with the next life, where ours would end the game.
        fresh, info = self._vector.reset(np.flatnonzero(done).astype(np.int32))
        obs = jax.tree.map(np.copy, self.obs)
        for array, rows in zip(*map(jax.tree.leaves, (obs, self._converted(fresh))), strict=True):
            array[info["env_id"]] = rows
        return obs

    def _converted(self, obs: Any) -> Any:
        def turned(space: Any, x: np.ndarray) -> np.ndarray:
            return x if x.shape[1:] == space.shape else np.moveaxis(x, 1, -1)

        return super()._converted(map_spaces(turned, self._space, obs))


def make(name: str, options: dict[str, Any]) -> EnvPoolEnv:
    if taken := [key for key in options if key in _NOT_TAKEN]:
        raise ConfigError(f"{name} takes no {taken[0]}: the agent and the run's seed set that.")
    with contextlib.closing(_open(name, options, [0])) as pool:
        spaces = spaces_of(pool.observation_space, pool.action_space, name)
        return EnvPoolEnv(
            recipe=Recipe.of(name, options),
            max_episode_steps=pool.config["max_episode_steps"],
            observation_space=map_spaces(_channels_last, spaces["observation_space"]),
            action_space=spaces["action_space"],
        )


def _open(name: str, options: dict[str, Any], seeds: list[int]) -> Any:
    backend = os.environ.get("MPLBACKEND")
    envpool = import_extra("envpool", "envpool", f"{PREFIX} envs")
    if backend is None:  # Importing it chooses one that shows no figures.
        os.environ.pop("MPLBACKEND", None)
    if (task := name.removeprefix(PREFIX)) not in envpool.list_all_envs():
        raise unknown("env", name, [PREFIX + each for each in envpool.list_all_envs()])
    try:
        with warnings.catch_warnings(action="ignore"):  # about float64 bounds
            pool = envpool.make_gymnasium(task, num_envs=len(seeds), seed=seeds, **options)
            _ = pool.observation_space, pool.action_space  # built on first use
            return pool
    except (AssertionError, TypeError, ValueError) as error:
        raise ConfigError(f"{name} cannot be built with {options}: {error}") from error


def _channels_last(space: Any) -> Any:
    """EnvPool's pictures have their channels first."""
    shape = space.shape
    if len(shape) != 3 or space.dtype != np.uint8 or shape[0] >= min(shape[1:]):
        return space
    return Box(space.low.min(), space.high.max(), (*shape[1:], shape[0]), np.uint8)
