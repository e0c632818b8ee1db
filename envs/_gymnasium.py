"""Gymnasium's envs. They step on the host, so they serve evaluation and `data.collect`."""

import dataclasses
from typing import Any

import numpy as np

from jaxrl._core.env import HostEnv
from jaxrl._core.errors import ConfigError, import_extra
from jaxrl._core.spaces import Box, Discrete, MultiDiscrete, Space, box_dtype
from jaxrl._core.struct import field

PREFIX = "gymnasium/"


@dataclasses.dataclass(frozen=True)
class _Recipe:
    """Compared by its text, so that an env made twice shares one compiled program."""

    id: str
    text: str
    options: dict[str, Any] = dataclasses.field(compare=False)


class GymnasiumEnv(HostEnv):
    recipe: _Recipe = field(static=True)
    observation_space: Any
    action_space: Space

    @property
    def name(self) -> str:
        return PREFIX + self.recipe.id

    def open(self) -> Any:
        return _open(self.recipe.id, self._recipe()[1])

    def _recipe(self) -> tuple[dict[str, Any], dict[str, Any]]:
        return {}, {**self.recipe.options, "max_episode_steps": self.max_episode_steps}


def make(name: str, options: dict[str, Any]) -> GymnasiumEnv:
    env_id = name.removeprefix(PREFIX)
    with _open(env_id, options) as env:
        action_space = _space(env.action_space, name)
        if not isinstance(action_space, Space):
            raise ConfigError(f"{name} has actions of {env.action_space}, which jaxrl cannot take.")
        return GymnasiumEnv(
            recipe=_Recipe(env_id, repr(sorted(options.items())), options),
            observation_space=_space(env.observation_space, name),
            action_space=action_space,
            max_episode_steps=env.spec.max_episode_steps,
        )


def _open(env_id: str, options: dict[str, Any]) -> Any:
    gymnasium = import_extra("gymnasium", "gymnasium", "Gymnasium envs")
    try:
        return gymnasium.make(env_id, **options)
    except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
        raise ConfigError(
            f"{PREFIX}{env_id} needs a package that is missing ({error}). The MuJoCo envs come "
            "with pip install 'jaxrl[gymnasium]'."
        ) from error
    except gymnasium.error.UnregisteredEnv as error:
        raise ConfigError(
            f"{error} Name another package's env as {PREFIX}package:{env_id}."
        ) from error
    except (gymnasium.error.Error, AssertionError, TypeError, ValueError) as error:
        raise ConfigError(f"{PREFIX}{env_id} cannot be built with {options}: {error}") from error


def _space(space: Any, name: str) -> Any:
    from gymnasium import spaces

    counts_from_zero = not np.any(getattr(space, "start", 0))
    if isinstance(space, spaces.Dict):
        return {key: _space(each, name) for key, each in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_space(each, name) for each in space)
    if isinstance(space, spaces.Box):
        with np.errstate(over="ignore"):  # a bound beyond float32 is none
            return Box(space.low, space.high, space.shape, box_dtype(space.dtype))
    if isinstance(space, spaces.Discrete) and counts_from_zero:
        return Discrete(int(space.n))
    if isinstance(space, spaces.MultiDiscrete) and counts_from_zero:
        return MultiDiscrete(space.nvec.tolist())
    if isinstance(space, spaces.MultiBinary):
        return MultiDiscrete([2] * int(np.prod(space.shape)))
    raise ConfigError(f"{name} has the space {space}, which jaxrl lacks. Register a wrapped env.")
