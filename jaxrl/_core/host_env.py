"""The protocol of envs that step in Python."""

from collections.abc import Hashable
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from jaxrl._core.env import Env


class HostEnv(Env):
    """An env that steps in Python: for training in a callback, for evaluation between chunks."""

    @property
    def width(self) -> int | None:
        """How many episodes it runs side by side, if that is fixed."""
        return None

    @property
    def identity(self) -> Hashable:
        """Equal for envs that share a compiled program."""
        raise NotImplementedError

    def open(self, count: int, seed: int) -> "Simulators":
        """`count` running episodes."""
        raise NotImplementedError


class HostStep(NamedTuple):
    """One step of a batch of simulators."""

    real: Any  # False for one that started an episode instead, and ignored its action
    reward: Any
    next_obs: Any  # the true successor
    terminated: Any
    truncated: Any
    obs: Any  # to act on next

    @classmethod
    def of_a_start(cls, obs: Any) -> "HostStep":
        no = np.zeros(len(jax.tree.leaves(obs)[0]), bool)
        return cls(no, no.astype(np.float32), obs, no, no, obs)


class Simulators(Protocol):
    obs: Any  # to act on next

    def step(self, action: np.ndarray) -> HostStep: ...

    def close(self) -> None: ...
