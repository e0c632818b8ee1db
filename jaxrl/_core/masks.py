"""Action masks: the entry "action_mask" of an observation, True where an action is allowed."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._core.spaces import Box, Discrete, Space
from jaxrl._utils.errors import ConfigError

MASK = "action_mask"
EMPTY = "empty_action_mask"  # the metric: the share of steps at which nothing was allowed
EMPTY_ADVICE = "End the episode there, or allow an action that does nothing."
FLOOR = -1e9  # Unlike minus infinity, it gives 0 when a probability of 0 multiplies it.


@functools.singledispatch
def holds_flags(space: Any) -> bool:
    return isinstance(space, Box) and space.dtype == bool


def entry(obs: Any) -> Any:
    """That of a dict or a named tuple, or None."""
    if isinstance(obs, dict):
        return obs.get(MASK)
    return getattr(obs, MASK, None) if isinstance(obs, tuple) else None


def with_entry(obs: Any, value: Any) -> Any:
    return obs | {MASK: value} if isinstance(obs, dict) else obs._replace(**{MASK: value})


def put_in(obs: Any, mask: Any) -> dict[str, Any]:
    """An observation, or its space, with a mask that came apart from it."""
    return (obs if isinstance(obs, dict) else {"observation": obs}) | {MASK: mask}


def taken_out(obs: dict[str, Any], was_dict: bool) -> Any:
    return {name: x for name, x in obs.items() if name != MASK} if was_dict else obs["observation"]


def shapes(space: Space) -> list[tuple[int, ...]]:
    """Those that a mask may have. Several choices get a row each, or are joined end to end."""
    if isinstance(space, Box):
        return []
    if isinstance(space, Discrete):
        return [(space.n,)]
    sizes = np.ravel(space.sizes).tolist()
    return [(len(sizes), max(sizes)), (sum(sizes),)]


def fits(observation_space: Any, action_space: Space) -> bool:
    """Whether there is a mask for these actions."""
    return getattr(entry(observation_space), "shape", None) in shapes(action_space)


def check(env: Any) -> None:
    mask = entry(env.observation_space)
    space = env.action_space
    if mask is not None and shapes(space) and not fits(env.observation_space, space):
        raise ConfigError(
            f"{env.name} has an {MASK} of shape {getattr(mask, 'shape', mask)}, but for {space} it "
            f"must be booleans of shape {' or '.join(map(str, shapes(space)))}."
        )


def as_rows(space: Any, mask: Any) -> Any:
    """A batch as (batch, action), or for several choices as (batch, choice, action)."""
    mask = mask.astype(bool)
    if isinstance(space, Discrete):
        return mask
    sizes = np.ravel(space.sizes)
    exists = np.arange(sizes.max())[None] < sizes[:, None]
    if mask.ndim == 2:
        mask = mask[:, np.cumsum(exists).reshape(exists.shape) - 1]
    return mask & exists[None]


def allowed(space: Space, mask: Any) -> jax.Array:
    """`as_rows`. An episode's last observation may allow nothing, which counts as everything."""
    rows = as_rows(space, mask)
    everything = as_rows(space, jnp.ones_like(mask))
    return jnp.where(rows.any(axis=-1, keepdims=True), rows, everything)


def of_inputs(space: Space, inputs: Any) -> jax.Array | None:
    """What a network's inputs allow. `encode` leaves nothing boolean but a mask."""
    mask = entry(inputs)
    is_mask = getattr(mask, "dtype", None) == bool and mask.shape[1:] in shapes(space)  # noqa: E721
    return allowed(space, mask) if is_mask else None


def is_empty(space: Space, mask: Any) -> Any:
    """For each of a batch, whether some choice has nothing to choose from."""
    return ~as_rows(space, mask).any(axis=-1).reshape(len(mask), -1).all(axis=1)


def permits(space: Space, mask: Any, action: jax.Array) -> jax.Array:
    """For each choice of a batch of actions, which count from 0, whether it is allowed."""
    rows = as_rows(space, mask)
    return jnp.take_along_axis(rows, action.reshape(*rows.shape[:-1], 1), axis=-1)[..., 0]


def check_none_empty(env: Any, empty: Any) -> None:
    if np.any(empty):
        raise ConfigError(
            f"The {MASK} of {env.name} allowed no action in a running episode. {EMPTY_ADVICE}"
        )


def check_actions(space: Any, mask: Any, action: Any) -> None:
    """Raise a `ConfigError` if a data set's own masks forbid some of its actions."""
    rows = as_rows(space, np.asarray(mask))
    index = (np.asarray(action) - np.asarray(space.start)[None]).reshape(*rows.shape[:-1], 1)
    if len(bad := np.argwhere(~np.take_along_axis(rows, index, axis=-1))):
        raise ConfigError(
            f"The data's {MASK} forbids the action that was taken, first in row {bad[0, 0]}. It "
            "must be True where an action is allowed."
        )
