"""Steps a Gymnasium vector env, in any of its ways of resetting, and keeps final observations."""

import weakref
from typing import Any

import jax
import numpy as np

from jaxrl._core.host_env import HostStep
from jaxrl._core.spaces import map_spaces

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
        space = self._vector.single_action_space
        action = np.array(action, space.dtype).reshape(len(action), *space.shape)
        obs, reward, terminated, truncated, info = self._vector.step(action)
        real, self._resetting = ~self._resetting, np.zeros(len(action), bool)
        terminated, truncated = (np.asarray(flag, bool) & real for flag in (terminated, truncated))
        next_obs = self.obs = self._converted(obs)
        if (done := terminated | truncated).any():
            if self._mode == "SameStep":
                next_obs = self._with_rows(next_obs, done, info["final_obs"][done])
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
        return self._vector.reset(seed=seed)[0]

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

    def _converted(self, obs: Any) -> Any:
        """A copy, since some envs write every step into one array."""
        if isinstance(obs, dict):
            obs = dict(obs)
        return map_spaces(lambda s, x: np.array(x, s.dtype).reshape(-1, *s.shape), self._space, obs)

    def _with_rows(self, batch: Any, chosen: np.ndarray, rows: Any) -> Any:
        batch = jax.tree.map(np.copy, batch)
        for i, row in zip(np.flatnonzero(chosen), rows, strict=True):
            for array, new in zip(
                *map(jax.tree.leaves, (batch, self._converted(row))), strict=True
            ):
                array[i] = new[0]
        return batch
