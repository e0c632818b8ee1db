"""The protocol of envs that step in Python."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from jaxrl._core import masks
from jaxrl._core.env import Env
from jaxrl._core.struct import field

#: What a simulator may report at an episode's end, and gives `final_<name>` without being asked:
#: its "is_success", and the entries of the "episode" that `RecordEpisodeStatistics` adds.
REPORTED = {
    "is_success": ("is_success",),
    "episode_r": ("episode", "r"),
    "episode_l": ("episode", "l"),
}


class HostEnv(Env):
    """An env that steps in Python: for training in a callback, for evaluation between chunks."""

    info_keys: tuple[str, ...] = field(default=(), static=True)  # the scalars to keep
    masks_from: str | None = field(default=None, static=True)  # if not from the observation
    observes_dict: bool = field(default=False, static=True)  # before those masks are put in
    expects_no_masks: bool = field(default=False, static=True)  # as none came with a reset

    @property
    def width(self) -> int | None:
        """How many episodes it runs side by side, if that is fixed."""
        return None

    @property
    def identity(self) -> Hashable:
        """Equal for envs that share a compiled program."""
        raise NotImplementedError

    def open(self, count: int, seeds: Sequence[int]) -> "Simulators":
        """`count` running episodes for each seed, as one batch. No seed's depend on the others'."""
        raise NotImplementedError

    def open_for_training(self, count: int, seeds: Sequence[int]) -> "Simulators":
        """`open`, for so long a time that a slow start pays."""
        return self.open(count, seeds)

    def _for_scoring(self) -> "HostEnv":
        """Without what eases training but would change a score, such as Atari's clipped rewards.

        If that cannot be undone, it raises a `ConfigError`.
        """
        return self

    def _without_masks(self) -> "HostEnv":
        if self.masks_from is None:
            return self.replace(expects_no_masks=False) if self.expects_no_masks else self
        space = masks.taken_out(self.observation_space, self.observes_dict)
        return self.replace(observation_space=space, masks_from=None, observes_dict=False)

    @property
    def _info_shapes(self) -> dict[str, Any]:
        return dict.fromkeys(self.info_keys, jax.ShapeDtypeStruct((), np.float32))


class HostStep(NamedTuple):
    """One step of a batch of simulators."""

    real: Any  # False for one that started an episode instead, and ignored its action
    reward: Any
    next_obs: Any  # the true successor
    terminated: Any
    truncated: Any
    obs: Any  # to act on next
    info: dict[str, Any]  # the env's `info_keys`
    reported: Any  # a column for each of `REPORTED`, with NaN where there is none

    @classmethod
    def of_a_start(cls, obs: Any, info_keys: Sequence[str]) -> "HostStep":
        no = np.zeros(len(jax.tree.leaves(obs)[0]), bool)
        zeros = no.astype(np.float32)
        none = np.full((len(no), len(REPORTED)), np.nan, np.float32)
        return cls(no, zeros, obs, no, no, obs, dict.fromkeys(info_keys, zeros), none)


class Simulators(Protocol):
    obs: Any  # to act on next

    def step(self, action: np.ndarray) -> HostStep: ...

    def close(self) -> None: ...
