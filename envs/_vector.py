"""Steps a Gymnasium vector env, in any of its ways of resetting, and keeps final observations."""

import weakref
from typing import Any

import jax
import numpy as np

from jaxrl._core.host_env import HostStep

# Whose episodes each vector env is running. One that the user lends serves training and evaluation.
_users: weakref.WeakValueDictionary[int, "VectorSimulators"] = weakref.WeakValueDictionary()


class VectorSimulators:
    obs: Any  # to act on next
    _resetting: np.ndarray  # which envs will spend their next step on that

    def __init__(self, vector: Any, space: Any, seed: int, owned: bool = True) -> None:
        self._vector, self._space, self._owned = vector, space, owned
        # Vector envs of one kind share their metadata, so their own attribute comes first.
        mode = getattr(vector.unwrapped, "autoreset_mode", vector.metadata.get("autoreset_mode"))
        self._mode = getattr(mode, "value", mode) or "NextStep"
        self._begin(seed)

    def step(self, action: np.ndarray) -> HostStep:
        if _users.get(id(self._vector)) is not self:
            self._begin(None)
            return HostStep.of_a_start(self.obs)
        obs, reward, terminated, truncated, info = self._vector.step(self._fitted(action))
        real, self._resetting = ~self._resetting, np.zeros(len(action), bool)
        terminated, truncated = (np.asarray(flag, bool) & real for flag in (terminated, truncated))
        next_obs = self.obs = self._converted(obs)
        if (done := terminated | truncated).any():
            if self._mode == "SameStep":
                listed = isinstance(info, list)  # as by DictInfoToList
                finals = [x.get("final_obs") for x in info] if listed else info["final_obs"]
                next_obs = self._with_rows(next_obs, done, finals)
            elif (fresh := self._reset_some(done)) is not None:
                self.obs = fresh
            else:
                self._resetting = done
        reward = np.array(reward, np.float32)
        return HostStep(real, reward, next_obs, terminated, truncated, self.obs)

    def close(self) -> None:
        if self._owned:
            self._vector.close()

    def _begin(self, seed: int | None) -> None:
        _users[id(self._vector)] = self
        self.obs = self._converted(self._reset(seed))
        self._resetting = np.zeros(self._vector.num_envs, bool)

    def _reset(self, seed: int | None) -> Any:
        # Each env takes the next seed, and ALE's vector env keeps them as int32.
        return self._vector.reset(seed=None if seed is None else seed % 2**30)[0]

    def _reset_some(self, done: np.ndarray) -> Any:
        """All observations after resetting some, or None if that takes the env a step.

        An env that is vectorised natively, or a vector wrapper, may ignore the mask and reset all.
        """
        from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

        kind = type(self._vector)
        can = kind is SyncVectorEnv or (kind is AsyncVectorEnv and self._vector.shared_memory)
        if can or self._mode == "Disabled":
            return self._converted(self._vector.reset(options={"reset_mask": done})[0])
        return None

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

    def _with_rows(self, batch: Any, chosen: np.ndarray, rows: Any) -> Any:
        batch = jax.tree.map(np.copy, batch)
        for i in np.flatnonzero(chosen):
            pairs = zip(*map(jax.tree.leaves, (batch, self._converted(rows[i]))), strict=True)
            for array, new in pairs:
                array[i] = new[0]
        return batch


def _copied(space: Any, obs: Any) -> Any:
    """A batch in plain containers. A copy, since some envs write every step into one array."""
    if isinstance(space, dict):
        return {key: _copied(each, obs[key]) for key, each in space.items()}
    if isinstance(space, tuple):
        return tuple(map(_copied, space, obs))
    return np.array(obs, space.dtype).reshape(-1, *space.shape)
