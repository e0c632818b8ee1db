"""Gymnasium's envs, by name or as a vector env. They step on the host."""

import contextlib
import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from jaxrl._core import Discrete, Env, HostEnv, MultiDiscrete, Space, field
from jaxrl._core.host_env import Simulators
from jaxrl._core.spaces import outside_box
from jaxrl._utils import resources
from jaxrl._utils.errors import ConfigError, import_extra
from jaxrl._utils.quiet import quiet_mujoco
from jaxrl.envs._host import atari, host_masks, workers
from jaxrl.envs._host.vector import Joined, VectorSimulators, seeds_of
from jaxrl.envs._wrappers.info import checked_keys

PREFIX = "gymnasium/"
_FEWEST = 8  # simulators that are worth a process


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Equal for an env that is made twice, which then shares one compiled program."""

    name: str
    key: Hashable
    options: dict[str, Any] = dataclasses.field(compare=False)

    @classmethod
    def of(cls, name: str, options: dict[str, Any]) -> "Recipe":
        return cls(name, _key(options), options)


def _key(value: Any) -> Hashable:
    """Anything but a plain value is equal only to itself: its text may leave out its data."""
    if isinstance(value, bool | int | float | str | None):
        return repr(value)
    if type(value) is dict:
        return frozenset((name, _key(x)) for name, x in value.items())
    return (type(value), *map(_key, value)) if type(value) in (list, tuple) else id(value)


class _Adapter(HostEnv):
    own_limit: int | None = field(default=None, static=True)  # ALE's, which needs no TimeLimit
    cannot_train: str = field(default="", static=True)  # why, if so
    cannot_score: str = field(default="", static=True)

    def _check_training(self) -> None:
        if self.cannot_train:
            raise ConfigError(self.cannot_train)

    def _for_scoring(self) -> HostEnv:
        if reason := self.cannot_score or self.cannot_train:
            raise ConfigError(reason)
        return self


class GymnasiumEnv(_Adapter):
    recipe: Recipe = field(static=True)
    observation_space: Any
    action_space: Space

    @property
    def name(self) -> str:
        return self.recipe.name

    @property
    def identity(self) -> Hashable:
        return self.recipe, self.max_episode_steps, self.info_keys, self.masks_from

    def open(self, count: int, seeds: Sequence[int]) -> Simulators:
        return self._open(count, seeds, most_processes=len(seeds))

    def open_for_training(self, count: int, seeds: Sequence[int]) -> Simulators:
        return self._open(count, seeds, most_processes=resources.cores())

    def _open(self, count: int, seeds: Sequence[int], most_processes: int) -> Simulators:
        from gymnasium.vector import SyncVectorEnv

        make = functools.partial(_open, self.name, self._options)

        def here(seeds: list[int]) -> Simulators:
            return VectorSimulators(SyncVectorEnv([make] * len(seeds)), self, seeds)

        each = seeds_of(count, seeds)
        if (processes := min(most_processes, resources.cores(), len(each) // _FEWEST)) > 1:
            with make() as sample:
                if workers.can_serve(sample):
                    return workers.pool(self, sample, each, processes, here)
        return here(each)

    @property
    def _options(self) -> dict[str, Any]:
        limit = None if self.max_episode_steps == self.own_limit else self.max_episode_steps
        return {**self.recipe.options, "max_episode_steps": limit or -1}

    def _recipe(self) -> tuple[dict[str, Any], dict[str, Any]]:
        return {}, self._options | ({"info": self.info_keys} if self.info_keys else {})


class GymnasiumVectorEnv(_Adapter):
    given: Any = field(static=True)  # a vector env, or a function from a count to one
    label: str = field(static=True)
    limit: int | None = field(static=True)
    is_eased: bool = field(default=False, static=True)  # by ALE, for training
    observation_space: Any
    action_space: Space

    @property
    def name(self) -> str:
        return self.label

    @property  # type: ignore[misc]
    def max_episode_steps(self) -> int | None:
        return self.limit or self.own_limit  # which only the vector env itself can change

    @property
    def width(self) -> int | None:
        return None if callable(self.given) else self.given.num_envs

    @property
    def identity(self) -> Hashable:
        return self.given, self.info_keys, self.masks_from

    def _for_scoring(self) -> HostEnv:
        env = super()._for_scoring()
        return self.replace(given=atari.WholeGames(self.given)) if self.is_eased else env

    def open(self, count: int, seeds: Sequence[int]) -> Simulators:
        def one(seed: int) -> Simulators:
            vector = _built(self.given, count)
            return VectorSimulators(vector, self, seed, owned=vector is not self.given)

        # A vector env for each member, so that no wrapper's statistics pass between them.
        return one(seeds[0]) if len(seeds) == 1 else Joined(map(one, seeds))


def from_gymnasium(vector: Any, *, info: Sequence[str] = (), masks: bool = True) -> Env:
    """Wrap a Gymnasium vector env, in any autoreset mode, or a function from a count to one.

    A function is better: evaluation and each member of a sweep then get envs of their own. With one
    vector env, `num_envs` must be its size, and each evaluation cuts the running episodes short.
    `info` names the scalars of its info to keep. Action masks, from `action_masks()` or from the
    info, become the observation's "action_mask" unless `masks` is False.

    >>> import gymnasium
    >>> env = envs.from_gymnasium(lambda count: gymnasium.make_vec("CartPole-v1", count))
    """
    sample = _built(vector, 1)
    if sample is vector and not getattr(vector.unwrapped, "shared_memory", True):
        raise ConfigError(
            "Without shared memory, an AsyncVectorEnv does not reset cleanly for a second use. "
            "Pass from_gymnasium a function from a count to one."
        )
    with contextlib.nullcontext() if sample is vector else contextlib.closing(sample):
        inner = getattr(sample.unwrapped, "envs", [None])[0]
        spec: Any = getattr(sample, "spec", None) or getattr(inner, "spec", None)
        label = PREFIX + spec.id if hasattr(spec, "id") else type(sample.unwrapped).__name__
        limit = getattr(spec, "kwargs", {}).get("max_episode_steps")
        limit = limit or getattr(spec, "max_episode_steps", None)
        spaces = spaces_of(sample.single_observation_space, sample.single_action_space, label)
        return GymnasiumVectorEnv(
            given=vector,
            info_keys=checked_keys(info),
            label=label,
            limit=None if limit == -1 else limit,
            own_limit=atari.limit(spec),
            # One that is lent has the same statistics in training and in evaluation.
            cannot_train="" if sample is vector else _statistics_fault(sample, label),
            cannot_score=_scores_fault(sample, label, is_lent=sample is vector),
            is_eased=atari.is_eased(sample),
            **(host_masks.find(sample, label, **spaces) if masks else spaces),
        )


def make(name: str, options: dict[str, Any]) -> GymnasiumEnv:
    with _open(name, options) as env:
        from gymnasium.vector import SyncVectorEnv

        sample = SyncVectorEnv([lambda: env])
        # Its `spec` is None if a keyword cannot be copied.
        limited = env.has_wrapper_attr("_max_episode_steps")
        own_limit = atari.limit(env.spec)
        spaces = spaces_of(env.observation_space, env.action_space, name)
        return GymnasiumEnv(
            recipe=Recipe.of(name, options),
            max_episode_steps=env.get_wrapper_attr("_max_episode_steps") if limited else own_limit,
            own_limit=own_limit,
            cannot_train=_statistics_fault(sample, name),
            cannot_score=_scores_fault(sample, name),
            **(host_masks.find(sample, name, **spaces) if options.get("masks", True) else spaces),
        )


def _updating(vector: Any, statistics: str) -> str | None:
    """The name of a wrapper, of the vector env or of its envs, that keeps these up to date."""
    layer = vector
    while layer is not None:
        if statistics in vars(layer) and getattr(layer, "update_running_mean", True):
            return type(layer).__name__
        if "parent_pipes" in vars(layer) and layer.call("has_wrapper_attr", statistics)[0]:
            name = "NormalizeObservation" if statistics == "obs_rms" else "NormalizeReward"
            return name if layer.call("update_running_mean")[0] else None
        layer = vars(layer).get("env", vars(layer).get("envs", [None])[0])
    return None


def _statistics_fault(vector: Any, name: str) -> str:
    if (wrapper := _updating(vector, "obs_rms")) is None:
        return ""
    return (
        f"{wrapper} keeps statistics of {name} that an evaluation, a checkpoint and a saved policy "
        "would all lack. Leave it out, and give the agent normalize_obs=True."
    )


def _scores_fault(sample: Any, name: str, is_lent: bool = False) -> str:
    if wrapper := _updating(sample, "return_rms"):
        return (
            f"{wrapper} scales the rewards of {name} by running statistics, so its returns are no "
            "scores. Leave it out, as PPO has normalize_reward, or pass an eval_env without it."
        )
    is_fixed = is_lent and (sample is not sample.unwrapped or sample.spec is None)
    if atari.is_eased(sample) and is_fixed:
        return (
            "ALE's vector env has reward_clipping on by default, so its returns are no scores, and "
            "this one cannot be made again without it. Pass from_gymnasium a function from a "
            "count to one, or an eval_env from make_vec with reward_clipping=False."
        )
    return ""


def spaces_of(observation: Any, action: Any, name: str) -> dict[str, Any]:
    if not isinstance(action_space := _space(action, name, acts=True), Space):
        raise ConfigError(f"{name} has actions of {action}, which jaxrl cannot take.")
    return {"observation_space": _space(observation, name), "action_space": action_space}


def _built(given: Any, count: int) -> Any:
    gymnasium = import_extra("gymnasium", "gymnasium", "Gymnasium envs")
    vector = given(count) if callable(given) else given
    if not isinstance(vector, gymnasium.vector.VectorEnv):
        raise ConfigError(
            "from_gymnasium takes a vector env, or a function from a count to one, but got "
            f"{type(vector).__name__}. Use gymnasium.make_vec or gymnasium.vector.SyncVectorEnv."
        )
    if vector is not given and vector.num_envs != count:
        vector.close()
        raise ConfigError(f"Asked for {count} envs, the function made {vector.num_envs}.")
    return vector


def _open(name: str, options: dict[str, Any]) -> Any:
    gymnasium = import_extra("gymnasium", "gymnasium", "Gymnasium envs")
    env_id = name.removeprefix(PREFIX)
    try:
        with quiet_mujoco():
            return gymnasium.make(env_id, **{n: x for n, x in options.items() if n != "masks"})
    except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
        raise ConfigError(
            f"{name} needs a package that is missing ({error}). The MuJoCo envs come "
            "with pip install 'jaxrl[gymnasium]'."
        ) from error
    except gymnasium.error.UnregisteredEnv as error:
        raise ConfigError(
            f"{error} Name another package's env as {PREFIX}package:{env_id}."
        ) from error
    except (gymnasium.error.Error, AssertionError, TypeError, ValueError) as error:
        raise ConfigError(f"{name} cannot be built with {options}: {error}") from error


def _space(space: Any, name: str, acts: bool = False) -> Any:
    from gymnasium import spaces

    if isinstance(space, spaces.Dict):
        return {key: _space(each, name) for key, each in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_space(each, name) for each in space)
    if isinstance(space, spaces.Box):
        return outside_box(space.low, space.high, space.shape, space.dtype, acts)
    if isinstance(space, spaces.Discrete):
        return Discrete(int(space.n), int(space.start), space.dtype)
    if isinstance(space, spaces.MultiDiscrete):
        return MultiDiscrete(space.nvec.tolist(), space.start, space.dtype)
    if isinstance(space, spaces.MultiBinary):
        return MultiDiscrete(np.full(space.shape, 2).tolist(), dtype=space.dtype)
    raise ConfigError(f"{name} has the space {space}, which jaxrl lacks. Register a wrapped env.")
