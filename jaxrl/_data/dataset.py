"""Transitions that were gathered earlier."""

import dataclasses
import os
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrl._core import Box, Env, Space, map_spaces
from jaxrl._data import episodes, rows, scores, spaces
from jaxrl._data.formats import minari, stored
from jaxrl._data.origin import Origin
from jaxrl._describe import labels
from jaxrl._utils.errors import unknown

_WRITERS = {"jaxrl": stored.write, "minari": minari.write}


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Dataset:
    """Transitions in episode order, with actions in the env's units. It is a pytree.

    Get one from `data.load`, `data.collect` or `Dataset.from_arrays`, and print it for a summary.

    >>> len(data), data.obs.shape
    (2000, (2000, 3))
    """

    obs: Any
    action: Any
    reward: Any
    next_obs: Any
    terminated: Any
    truncated: Any
    episode_returns: Any  # with the rewards of rows that were left out for want of a successor
    observation_space: Any
    action_space: Space
    _last: Any  # where episodes end, which a termination need not do
    info: dict[str, Any] = dataclasses.field(default_factory=dict)  # more columns, by name
    reference_scores: tuple[float, float] | None = None  # the returns that score 0 and 100
    #: Whether actions are yet to be mapped from [-1, 1] to an env's bounds. None if they may be.
    _normalized: bool | None = False
    _origin: Origin = dataclasses.field(default_factory=Origin)

    @classmethod
    def from_arrays(
        cls,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any = None,
        terminated: Any = None,
        truncated: Any = None,
        *,
        observation_space: Any = None,
        action_space: Space | None = None,
        reference_scores: tuple[float, float] | None = None,
        info: Mapping[str, Any] | None = None,
    ) -> "Dataset":
        """A checked copy of arrays with a row per step. Observations may be dicts or tuples.

        Either flag ends an episode. Without `next_obs`, each row's successor is the next row, and
        a row that ends an episode without terminating it is left out. `info` has further columns by
        name, such as "cost", which agents get as `.info`.

        >>> arrays = data.obs, data.action, data.reward
        >>> len(jaxrl.data.Dataset.from_arrays(*arrays, truncated=data.truncated))
        1990
        """
        spaces.check_given(observation_space, action_space)
        optional = {
            "next_obs": next_obs,
            "terminated": terminated,
            "truncated": truncated,
            "info": info or None,
        }
        columns = {"obs": obs, "action": action, "reward": reward}
        columns |= {role: values for role, values in optional.items() if values is not None}
        found = rows.Rows(columns, Origin(), terminals_reset=True)
        fields = rows.assemble(found, episodes.Rules(), observation_space, action_space)
        return cls(**fields, reference_scores=scores.checked(reference_scores))

    def __len__(self) -> int:
        return len(self.reward)

    @property
    def notes(self) -> tuple[str, ...]:
        """What was assumed in reading it."""
        return self._origin.notes

    def save(self, path: str | os.PathLike[str], format: str = "jaxrl") -> None:
        """Write one versioned HDF5 file, or with `format="minari"` a new folder for Minari."""
        if format not in _WRITERS:
            raise unknown("format", format, _WRITERS)
        on_host = jax.device_get({name: getattr(self, name) for name in _LEAVES})
        _WRITERS[format](dataclasses.replace(self, **on_host), Path(path).expanduser())

    def to_frame(self) -> Any:
        """A pandas frame with a row per transition, and a column for each number, as in `obs_0`."""
        from jaxrl._data.formats import frames

        return frames.write(self)

    def __repr__(self) -> str:
        if not isinstance(self.reward, np.ndarray):  # traced, or mapped to something else
            return "Dataset(...)"
        title, pairs = self._summary()
        return "\n".join([title, *(f"  {name:<14}{text}" for name, text in pairs)])

    def _repr_html_(self) -> str | None:
        return labels.table(*self._summary()) if isinstance(self.reward, np.ndarray) else None

    def _summary(self) -> tuple[str, list[tuple[str, str]]]:
        returns = self.episode_returns
        ends = np.flatnonzero(self._last)
        lengths = np.diff(ends, prepend=-1)
        failures = self.terminated[ends].sum()
        lines = {
            "Format": self._origin.format,
            "Transitions": f"{len(self):,}",
            "Observations": str(map_spaces(_describe, self.observation_space)),
            "Actions": _describe(self.action_space, bounds=True),
            "Episodes": f"{len(returns):,}, of {lengths.min():,} to {lengths.max():,} transitions",
            "Endings": f"{failures:,} terminated, {len(returns) - failures:,} truncated",
            "Returns": (
                f"mean {returns.mean(dtype=float):.5g}, from {returns.min():.5g} to "
                f"{returns.max():.5g}"
            ),
        }
        if self.info:
            lines["Info"] = ", ".join(self.info)
        if self.reference_scores is not None:
            low, high = self.reference_scores
            lines["References"] = f"{low:.5g} scores 0, and {high:.5g} scores 100"
        title = "Dataset" if self._origin.name == Origin.name else f"Dataset {self._origin.name}"
        return title, [*lines.items(), *(("Assumed", note) for note in self.notes)]


def fitted(data: Dataset, env: Any) -> Dataset:
    """`data` in the spaces of `env`, or a `ConfigError` that says why it cannot be."""

    def fit(space: Any, values: Any, role: str) -> Any:
        values = spaces.arranged(space, values)
        spaces.check_fit(space, values, role, data._origin, env.name)
        return spaces.cast(space, values)

    observation_space = env.observation_space
    observed = {
        role: fit(observation_space, getattr(data, role), role) for role in ("obs", "next_obs")
    }
    if env.action_space is not data.action_space:
        data = dataclasses.replace(data, action=_for_env(data, env), _normalized=False)
    action_space = spaces.for_actions(env.action_space, data.action)
    return dataclasses.replace(
        data,
        **observed,
        action=fit(action_space, data.action, "action"),
        observation_space=observation_space,
        action_space=action_space,
    )


def in_spaces(
    data: Dataset, whose: str, observation_space: Any, action_space: Any = None
) -> Dataset:
    """`fitted`, for spaces that no env has. None keeps the data's own."""
    given = types.SimpleNamespace(
        name=whose,
        observation_space=observation_space or data.observation_space,
        action_space=action_space or data.action_space,
    )
    return fitted(data, given)


def _for_env(data: Dataset, env: Any) -> Any:
    """Its actions, as `env` takes them."""
    space = env.action_space
    if isinstance(env, Env) and any(x.startswith(spaces.NAMED_ACTIONS) for x in data.notes):
        raise data._origin.error(f"its actions are names. Number them as {env.name} does.")
    if data._normalized is False or not isinstance(space, Box):
        return data.action
    spaces.check_fit(Box(shape=space.shape), data.action, "action", data._origin, env.name)
    return spaces.in_env_units(space, data.action, bool(data._normalized), data._origin)


def _describe(space: Space, bounds: bool = False) -> str:
    if not isinstance(space, Box):
        return str(space)
    within = f" from {np.min(space.low):.4g} to {np.max(space.high):.4g}"
    return f"{space.dtype}{list(space.shape)}{within if bounds else ''}"


# The rest describes the file, and must not set one compiled program apart from another.
_DROPPED = ["reference_scores", "_origin"]
_LEAVES = [f.name for f in dataclasses.fields(Dataset) if f.name not in ("_normalized", *_DROPPED)]
jax.tree_util.register_dataclass(Dataset, _LEAVES, ["_normalized"], _DROPPED)
