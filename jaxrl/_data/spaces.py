"""The spaces of a data set: inferred from its values, or imposed on them."""

import math
import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._core import Box, Discrete, MultiDiscrete, Space, is_space, map_spaces
from jaxrl._core.spaces import box_dtype, is_bounded, like, sizes_of
from jaxrl._data.arrays import copy_rows, extremes
from jaxrl._data.origin import Origin
from jaxrl._utils.errors import ConfigError

_SLACK = 0.1  # of a box's width: an action this far outside is clipped, and one further is refused
_MOST_CHOICES = 10_000  # whole numbers beyond this are taken for quantities
_EITHER = (
    "If they are ids, pass {} with {}, or number them from 0. If quantities, with a Box of floats."
)
NAMED_ACTIONS = "Actions are numbered from 0, in the alphabet's order"


def check_given(observation_space: Any, action_space: Any) -> None:
    if not all(map(is_space, jax.tree.leaves(observation_space, is_space))):
        raise ConfigError(f"observation_space={observation_space!r} must be made of jaxrl spaces.")
    if action_space is not None and not is_space(action_space):
        raise ConfigError(f"action_space={action_space!r} must be a jaxrl Box or Discrete.")


def infer_observation(obs: Any, origin: Origin) -> Any:
    for x in jax.tree.leaves(obs):
        how = _EITHER.format("observation_space=", "a Box of int32")
        require_exact(x, box_dtype(x.dtype), "obs", origin, how)
    return jax.tree.map(lambda x: Box(shape=x.shape[1:] or (1,), dtype=box_dtype(x.dtype)), obs)


def infer_action(action: np.ndarray, discrete: bool | None, origin: Origin) -> tuple[Space, str]:
    """A space that holds `action`, and a note that says so."""
    low, high = extremes(action)
    space: Space
    if discrete is None:
        countable = action.ndim <= 2 and np.min(low) >= 0 and np.max(high) < _MOST_CHOICES
        discrete = bool(countable and _whole(action[:100]).all() and _whole(action).all())
    if discrete:
        sizes = [max(int(top) + 1, 1) for top in np.ravel(high)]
        space = Discrete(sizes[0]) if len(sizes) == 1 else MultiDiscrete(sizes)
        seen = "choices, up to the highest that was made"
    else:
        how = _EITHER.format("action_space=", "Discrete(n, start=)")
        require_exact(action, np.float32, "action", origin, how)
        low, high = np.float32(low), np.float32(high)
        margin = np.where(low == high, np.maximum(np.abs(low), 1), 0)
        space = Box(low - margin, high + margin, action.shape[1:] or (1,))
        seen = "quantities, bounded by the range that was taken"
    return space, f"Actions are taken for {seen}. An env, or action_space=, overrides that."


def require_exact(x: np.ndarray, dtype: Any, role: str, origin: Origin, how: str) -> None:
    """Raise if `dtype` would change a column of whole numbers."""
    if x.dtype != dtype and x.dtype.itemsize >= 4 and max(-float(x.min()), x.max()) > 2**24:
        is_other = ~_whole(x).all(axis=0, keepdims=True)
        problem = f"is a whole number that loses digits in {np.dtype(dtype)}. {how}"
        origin.require(
            role, x, lambda x: is_other | (x.astype(dtype).astype(x.dtype) == x), problem
        )


def side_by_side(keys: Sequence[str], parts: list[Any]) -> Any:
    """Several arrays as one, or as a dict where their axes do not allow it, as for a picture."""
    if len(parts) == 1:
        return parts[0]
    if len({np.shape(part)[2:] for part in parts}) == 1:
        return np.column_stack(jax.tree.leaves(parts))
    return {re.sub("^(obs|states)/", "", key): x for key, x in zip(keys, parts, strict=True)}


def flattened(arrays: Any) -> np.ndarray:
    """The arrays of a tree side by side, as one vector for each row."""
    return np.column_stack([x.reshape(len(x), -1) for x in jax.tree.leaves(arrays)])


def in_env_units(space: Box, action: Any, is_sure: bool, origin: Origin) -> Any:
    """Actions for which -1 and 1 stand for the bounds, as their tool gave them to the env."""
    is_traced = any(isinstance(x, jax.core.Tracer) for x in (space.low, space.high))
    bounded = is_bounded(space)
    if not is_sure and (is_traced or np.any(bounded & ((space.low != -1) | (space.high != 1)))):
        raise origin.error(
            "its actions may be normalized, so that -1 and 1 stand for the bounds, as its tool has "
            "them by default, or they may be in the env's units. Load it with "
            "normalized_actions=True or False (--normalized-actions, --no-normalized-actions)."
        )
    xp: Any = np if isinstance(action, np.ndarray) and not is_traced else jnp
    action = action.reshape(len(action), *space.shape)
    low = xp.broadcast_to(xp.where(bounded, space.low, -1), (1, *space.shape)) / 2
    high = xp.broadcast_to(xp.where(bounded, space.high, 1), (1, *space.shape)) / 2
    mapped = high + low + (high - low) * xp.clip(action, -1, 1)
    return xp.where(xp.broadcast_to(bounded, action.shape), mapped, action)


def by_feature_id(values: Any) -> Any:
    """A dict whose keys are all numbers, as ReAgent's are, as one array in their order."""
    if not (isinstance(values, dict) and values and all(str(key).isdecimal() for key in values)):
        return values
    parts = jax.tree.leaves([values[key] for key in sorted(values, key=int)])
    return (np if isinstance(parts[0], np.ndarray) else jnp).column_stack(parts)


def arranged(spaces: Any, values: Any) -> Any:
    """`values` in the containers of `spaces`."""
    return like(spaces, by_feature_id(values) if is_space(spaces) else values)


def for_actions(space: Space, action: Any) -> Space:
    """A box of integers is one of floats for actions that were logged before their rounding."""
    if isinstance(space, Box) and space.dtype.kind in "bui" and action.dtype.kind == "f":
        return Box(space.low, space.high, space.shape)
    return space


def check_fit(spaces: Any, values: Any, role: str, origin: Origin, whose: str) -> None:
    """Raise unless the rows of `values` belong in `spaces`. Tracers have their shapes checked."""
    shapes = jax.tree.map(lambda x: x.shape[1:], values)
    misfit = origin.error(
        f"{origin.key(role)} has rows of shape {shapes}, but {whose} has "
        f"{map_spaces(lambda space: space.shape, spaces)}. Is it data for another env?"
    )
    expected: Any = jax.tree.structure(spaces, is_space)
    if expected != jax.tree.structure(values):
        raise misfit
    for space, x in zip(jax.tree.leaves(spaces, is_space), jax.tree.leaves(values), strict=True):
        # A table's flat rows may be folded. Any other change of shape could scramble axes.
        flat = x.ndim == 2 or isinstance(space, MultiDiscrete)
        flat &= math.prod(x.shape[1:]) == math.prod(space.shape)
        if not flat and _without_ones(x.shape[1:]) != _without_ones(space.shape):
            raise misfit
        if not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((space, x))):
            _check_values(space, np.asarray(x).reshape(len(x), *space.shape), role, origin, whose)


def _check_values(space: Space, x: np.ndarray, role: str, origin: Origin, whose: str) -> None:
    if not isinstance(space, Box):
        first = np.asarray(space.start)
        end = first + sizes_of(space)
        origin.require(
            role,
            x,
            lambda x: _whole(x) & (x >= first) & (x < end),
            f"is outside {space}, as {whose} has it. Choices are whole numbers from {space.start}.",
        )
    elif role == "action":
        with np.errstate(over="ignore"):
            slack = _SLACK * np.where(is_bounded(space), space.high - space.low, 0)
        low, high = space.low - slack, space.high + slack
        bounds = f"{np.min(space.low):g} to {np.max(space.high):g}"
        problem = (
            f"is far outside the bounds that {whose} has, {bounds}. Actions must be in the env's "
            "units: rescale them, or clip them if the env did."
        )
        origin.require(role, x, lambda x: (x >= low) & (x <= high), problem)
    if isinstance(space, Box) and space.dtype.kind in "bui" and x.dtype != space.dtype:
        origin.require(
            role,
            x,
            lambda x: x.astype(space.dtype) == x,
            f"is no {space.dtype}, as {whose} has them.",
        )


def cast(spaces: Any, values: Any) -> Any:
    """`values` with the shapes and types of `spaces`. They are copied only for another type."""

    def leaf(space: Space, x: Any) -> Any:
        if x.dtype != space.dtype:
            x = copy_rows(x, space.dtype) if isinstance(x, np.ndarray) else x.astype(space.dtype)
        return x.reshape(len(x), *space.shape)

    return map_spaces(leaf, spaces, values)


def _whole(x: np.ndarray) -> np.ndarray:
    return x == np.rint(x) if x.dtype.kind == "f" else np.ones(x.shape, bool)


def _without_ones(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
