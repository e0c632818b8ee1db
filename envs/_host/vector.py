"""Steps a Gymnasium vector env, in any of its ways of resetting, and keeps final observations."""

import contextlib
import copy
import functools
import weakref
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from jaxrl._core import HostEnv, masks
from jaxrl._core.env import no_reward
from jaxrl._core.host_env import REPORTED, HostStep, Simulators
from jaxrl._core.masks import MASK
from jaxrl._utils.errors import ConfigError
from jaxrl.envs._host import host_masks

# Whose episodes each vector env is running. One that the user lends serves training and evaluation.
_users: weakref.WeakValueDictionary[int, "VectorSimulators"] = weakref.WeakValueDictionary()


class VectorSimulators:
    obs: Any  # to act on next
    _resetting: np.ndarray  # which envs will spend their next step on that

    def __init__(self, vector: Any, env: HostEnv, seed: Any, owned: bool = True) -> None:
        self._vector = vector
        self._env = env
        self._owned = owned
        self._space = env._without_masks().observation_space
        self._masks = env.masks_from
        # Vector envs of one kind share their metadata, so their own attribute comes first.
        mode = getattr(vector.unwrapped, "autoreset_mode", vector.metadata.get("autoreset_mode"))
        self._mode = getattr(mode, "value", mode) or "NextStep"
        self._guards = _guarded(vector, env.name)
        self._begin(seed)

    def step(self, action: np.ndarray) -> HostStep:
        if _users.get(id(self._vector)) is not self:
            self._begin(None)
            return HostStep.of_a_start(self.obs, self._env.info_keys)
        obs, reward, terminated, truncated, info = self._vector.step(self._fitted(action))
        real = ~self._resetting
        self._resetting = np.zeros(len(action), bool)
        terminated, truncated = (np.asarray(flag, bool) & real for flag in (terminated, truncated))
        next_obs = self.obs = self._observed(obs, info)
        done = terminated | truncated
        kept, reported = self._read(info, done)
        if done.any():
            if self._mode == "SameStep":
                next_obs = self._with_finals(obs, info, done)
            elif (fresh := self._reset_some(done)) is not None:
                self.obs = fresh
            else:
                self._resetting = done
        reward = np.array(reward, np.float32)
        return HostStep(real, reward, next_obs, terminated, truncated, self.obs, kept, reported)

    def close(self) -> None:
        self._guards.close()
        if self._owned:
            self._vector.close()

    def _read(self, info: Any, done: np.ndarray) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """The keys to keep, which are 0 at steps that lack them, and the columns of `REPORTED`."""
        kept = {}
        reported = np.full((len(done), len(REPORTED)), np.nan, np.float32)
        for name in self._env.info_keys:
            values, present = self._column(info, (name,), done)
            if (done & ~present).any():
                ending = _of_one(info, int((done & ~present).argmax()))
                names = sorted(ending.get("final_info", ending))
                raise ConfigError(
                    f"The info of {self._env.name} has no {name!r} at the end of an episode, only "
                    f"{names}. A key to keep must be there at every episode's last step."
                )
            kept[name] = values
        for column, path in enumerate(REPORTED.values() if done.any() else ()):
            with contextlib.suppress(ConfigError):  # It has another meaning here.
                values, present = self._column(info, path, done)
                reported[present & done, column] = values[present & done]
        for name, values in zip(REPORTED, reported.T, strict=True):
            if name in kept and REPORTED[name] != (name,) and not np.isnan(values).all():
                raise ConfigError(
                    f"The info {name!r} of {self._env.name} would overwrite final_{name}, which "
                    "RecordEpisodeStatistics gives. Rename that key, or leave it out of info=."
                )
        return kept, reported

    def _column(self, info: Any, path: tuple[str, ...], done: np.ndarray) -> tuple[Any, Any]:
        """One number of each env's step, and where it is there."""
        values = np.zeros(len(done), np.float32)
        present = np.zeros(len(done), bool)
        # Where an env resets in the same step, only a vector wrapper's keys are of that step.
        for way in ([("final_info", *path)] if done.any() else []) + [path]:
            try:
                found, is_there = _lookup(info, way, len(done))
                if way is path and self._mode == "SameStep" and path[0] != "episode":
                    is_there = is_there & ~done
                values[is_there & ~present] = np.asarray(found)[is_there & ~present]
            except (TypeError, ValueError, IndexError) as error:
                raise ConfigError(
                    f"The info {path[0]!r} of {self._env.name} is no single number, so it cannot "
                    "be kept."
                ) from error
            present |= is_there
        return values, present

    def _begin(self, seed: Any) -> None:
        _users[id(self._vector)] = self
        self.obs = self._observed(*self._reset(seed))
        self._resetting = np.zeros(self._vector.num_envs, bool)

    def _reset(self, seed: Any) -> Any:
        # Each env takes the next seed, unless it is a list. ALE's vector env keeps them as int32.
        return self._vector.reset(seed=seed % 2**30 if isinstance(seed, int) else seed)

    def _reset_some(self, done: np.ndarray) -> Any:
        """All observations after resetting some, or None if that takes the env a step.

        An env that is vectorised natively, or a vector wrapper, may ignore the mask and reset all.
        """
        from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

        kind = type(self._vector)
        can = kind is SyncVectorEnv or (kind is AsyncVectorEnv and self._vector.shared_memory)
        return self._reset_masked(done) if can or self._mode == "Disabled" else None

    def _reset_masked(self, done: np.ndarray) -> Any:
        obs, info = self._vector.reset(options={"reset_mask": done})
        return self._observed(obs, info, done)

    def _fitted(self, action: np.ndarray) -> np.ndarray:
        """In the env's own type and within its own bounds, which float32 may have rounded."""
        space = self._vector.single_action_space
        action = np.reshape(action, (len(action), *space.shape))
        if hasattr(space, "low"):
            action = action if space.dtype.kind == "f" else np.rint(action)
            action = np.clip(action, space.low, space.high)
        return action.astype(space.dtype)

    def _converted(self, obs: Any) -> Any:
        return _copied(self._space, obs)

    def _observed(self, obs: Any, info: Any, among: np.ndarray | None = None) -> Any:
        """With the masks, if there are any. Only those `among` the envs have a new one."""
        if self._env.expects_no_masks:
            host_masks.check_none(self._env.name, info)
        if self._masks is None:
            return self._converted(obs)
        shape = self._vector.num_envs, *self._env.observation_space[MASK].shape
        otherwise = np.ones(shape, bool)
        if among is not None:
            otherwise[~among] = self.obs[MASK][~among]
        mask = host_masks.read(self._masks, self._vector, info, otherwise)
        return masks.put_in(self._converted(obs), mask)

    def _with_finals(self, obs: Any, info: Any, done: np.ndarray) -> Any:
        """The true successors, where the envs that are `done` have been reset in the same step."""
        listed = isinstance(info, list)  # as by DictInfoToList
        obs = self._converted(obs)
        for i in np.flatnonzero(done):
            final = self._converted(info[i].get("final_obs") if listed else info["final_obs"][i])
            for array, row in zip(jax.tree.leaves(obs), jax.tree.leaves(final), strict=True):
                array[i] = row[0]
        if self._masks is None:
            return obs
        last = [x.get("final_info", {}) for x in info] if listed else info["final_info"]
        otherwise = self.obs[MASK].copy()
        otherwise[done] = True
        mask = host_masks.read(host_masks.INFO, self._vector, last, otherwise)
        return masks.put_in(obs, mask)


def _guarded(vector: Any, name: str) -> contextlib.ExitStack:
    """Until that is closed, the steps of a `SyncVectorEnv`'s own envs are looked at first.

    Gymnasium would turn a reward of None into NaN, and in the same-step mode keeps no copy of a
    final observation whose array the reset writes to.
    """

    def step(env_step: Any, action: Any) -> Any:
        obs, reward, terminated, truncated, info = env_step(action)
        if reward is None:
            raise no_reward(name)
        is_last = terminated or truncated
        return copy.deepcopy(obs) if is_last else obs, reward, terminated, truncated, info

    guards = contextlib.ExitStack()
    for each in getattr(vector.unwrapped, "envs", ()):
        if "step" not in vars(each):
            each.step = functools.partial(step, each.step)
            guards.callback(delattr, each, "step")
    return guards


class Joined:
    """Several batches of simulators as one. Those in other processes step at the same time."""

    def __init__(self, parts: Iterable[Simulators]) -> None:
        with contextlib.ExitStack() as opened:
            self._parts = [opened.enter_context(contextlib.closing(part)) for part in parts]
            self.close = opened.pop_all().close
        self.obs = _joined([part.obs for part in self._parts])
        self._ends = np.cumsum([len(jax.tree.leaves(part.obs)[0]) for part in self._parts])

    def step(self, action: np.ndarray) -> HostStep:
        shares: list[Any] = list(zip(self._parts, np.split(action, self._ends[:-1]), strict=True))
        for part, share in shares:
            if hasattr(part, "begin_step"):
                part.begin_step(share)
        got: HostStep = _joined([part.step(share) for part, share in shares])
        self.obs = got.obs
        return got


def seeds_of(count: int, seeds: Iterable[int]) -> list[int]:
    """One for each env of a pool: what a vector env of `count` would make of each of `seeds`."""
    return [seed % 2**30 + i for seed in seeds for i in range(count)]


def _joined(batches: list[Any]) -> Any:
    return jax.tree.map(lambda *xs: np.concatenate(xs), *batches)


def _lookup(info: Any, path: tuple[str, ...], count: int) -> tuple[Any, np.ndarray]:
    """The values at a path into a vector env's info, and which envs gave one."""
    if isinstance(info, list):  # as by DictInfoToList
        found = [_lookup(each, path, 1) for each in info]
        values = [x if is_there[0] else 0 for x, is_there in found]
        return values, np.concatenate([is_there for _, is_there in found])
    present = np.ones(count, bool)
    for name in path:
        if not isinstance(info, dict) or name not in info:
            return np.zeros(count), np.zeros(count, bool)
        present = present & info.get(f"_{name}", True)
        info = info[name]
    return info, present


def _of_one(info: Any, index: int) -> dict[str, Any]:
    """The keys that one env gave."""
    if isinstance(info, list):
        return dict(info[index])
    given = (
        n for n in info if not n.startswith("_") and (f"_{n}" not in info or info[f"_{n}"][index])
    )
    return {n: _of_one(info[n], index) if isinstance(info[n], dict) else None for n in given}


def _copied(space: Any, obs: Any) -> Any:
    """A batch in plain containers. A copy, since some envs write every step into one array."""
    if isinstance(space, dict):
        return {key: _copied(each, obs[key]) for key, each in space.items()}
    if isinstance(space, tuple):
        return tuple(map(_copied, space, obs))
    return np.array(obs, space.dtype).reshape(-1, *space.shape)
