"""From an env's declared spaces to what an agent sees, and from its actions back to the env's."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._core import images, masks
from jaxrl._core.spaces import (
    Box,
    Discrete,
    MultiDiscrete,
    Space,
    box_dtype,
    is_bounded,
    is_space,
    map_spaces,
    sizes_of,
)
from jaxrl._utils.errors import ConfigError

_FEW = 8  # choices, for each of which a one-hot of its own is quicker than one gather


@dataclasses.dataclass(frozen=True)
class Spec:
    """An env's spaces as an agent sees them: constant, with box actions in [-1, 1].

    `observation` is a space, or a dict or tuple of spaces. Keep a `Spec` in a static field of
    the agent's state to have it at hand in `act` and `update`.

    >>> jaxrl.Spec.of(pendulum).action
    Box(-1.0, 1.0, (1,), float32)
    """

    observation: Any
    action: Space
    num_agents: int = dataclasses.field(default=1, repr=False)  # a batch has a row for each

    @classmethod
    def of(cls, env: Any) -> "Spec":
        """The spec of anything that has an `observation_space` and an `action_space`."""
        spaces = env.observation_space
        if any(images.is_image(s) and _is_traced(s) for s in jax.tree.leaves(spaces, is_space)):
            with jax.ensure_compile_time_eval():  # Under `jit`, even `jnp.zeros` is a tracer.
                spaces = env.observation_space
        spaces = map_spaces(observed, spaces)
        action = _chosen_from(env.action_space)
        if masks.fits(spaces, action):
            spaces = masks.with_entry(spaces, Box(shape=masks.entry(spaces).shape, dtype=bool))
        return cls(spaces, action, getattr(env, "_agents", None) or 1)

    @property
    def has_mask(self) -> bool:
        """Whether observations say which actions are allowed."""
        return masks.fits(self.observation, self.action)

    def allowed(self, obs: Any) -> jax.Array | None:
        """The action masks of a batch of observations, or None if they have none.

        They are shaped (batch, action), or for `MultiDiscrete` actions (batch, choice, action).
        One that allows nothing, as an episode's last may, counts as allowing everything.
        """
        return masks.allowed(self.action, masks.entry(obs)) if self.has_mask else None

    def zeros(self, batch_size: int = 1) -> Any:
        """A batch of blank observations, for initialising networks."""
        return map_spaces(lambda s: jnp.zeros((batch_size, *s.shape), s.dtype), self.observation)

    def __hash__(self) -> int:
        return hash((*jax.tree.leaves(self.observation, is_space), self.action))


def _is_traced(space: Space) -> bool:
    return any(isinstance(bound, jax.core.Tracer) for bound in jax.tree.leaves(space))


def observed(space: Space) -> Space:
    """A box keeps its bounds only where they bear on how it is read."""
    if not isinstance(space, Box):
        return space
    bounds: list[Any] = [-math.inf, math.inf]
    is_bytes = space.dtype == np.uint8
    if not _is_traced(space) and space.dtype != bool and (is_bytes or images.is_image(space)):
        bounds = [b.flat[0] if (b == b.flat[0]).all() else b for b in (space.low, space.high)]
    return type(space)(bounds[0], bounds[1], space.shape, space.dtype)


def _chosen_from(space: Space) -> Space:
    if isinstance(space, Discrete):
        return Discrete(space.n)
    if isinstance(space, MultiDiscrete):
        return MultiDiscrete(np.ravel(space.sizes).tolist())
    is_wide = space.dtype in (np.float32, np.float64)
    return type(space)(-1, 1, space.shape, space.dtype if is_wide else np.float32)


def fits(first: Spec, second: Spec) -> bool:
    """Whether a policy for the first can act in the second."""

    def fit(ours: Space, theirs: Space) -> bool:
        if isinstance(ours, Box) and isinstance(theirs, Box):
            types = theirs.dtype, box_dtype(theirs.dtype)
            return ours.shape == theirs.shape and ours.dtype in types
        if isinstance(ours, Box) or isinstance(theirs, Box) or type(ours) is not type(theirs):
            return False
        return choices(ours) == choices(theirs)

    def choices(space: Discrete | MultiDiscrete) -> list[Any]:
        return list(np.broadcast(sizes_of(space), space.start))

    def named(spec: Spec) -> dict[str, Space]:
        found = jax.tree.leaves_with_path(spec.observation, is_space)
        return {jax.tree_util.keystr(path): space for path, space in found}

    entries = [masks.entry(spec.observation) for spec in (first, second)]
    if first.has_mask != second.has_mask and None not in entries:  # To one it is a plain entry.
        second = Spec(masks.with_entry(second.observation, entries[0]), second.action)
    ours, theirs = named(first), named(second)
    if ours.keys() != theirs.keys() or not all(fit(ours[name], theirs[name]) for name in ours):
        return False
    if isinstance(first.action, Box) and isinstance(second.action, Box):
        return first.action.shape == second.action.shape
    return first.action == second.action


@functools.singledispatch
def holds_quantities(space: Space) -> bool:
    """Whether a normaliser is for it: floats and raw bytes, but not images, flags or ids."""
    if not isinstance(space, Box) or len(space.shape) > 2:
        return False
    is_bytes = space.dtype == np.uint8 and (_is_traced(space) or np.all(space.high >= 255))
    return not images.is_image(space) and bool(
        is_bytes or jnp.issubdtype(space.dtype, jnp.floating)
    )


def encode(observation_space: Any, obs: Any) -> Any:
    """A batch as floats, in its own structure: one-hot if discrete, and in [0, 1] if an image.

    Ids, which are the integers of any other box, stay integers. An action mask stays boolean.

    >>> print(networks.encode(jaxrl.Discrete(3), jnp.array([2])))
    [[0. 0. 1.]]
    """

    def leaf(space: Space, x: jax.Array) -> jax.Array:
        if isinstance(space, Box):
            return x.astype(jnp.int32) if holds_ids(space) else images.scaled(space, x)
        x = _from_zero(space, x)
        if isinstance(space, Discrete):
            return jax.nn.one_hot(x, space.n, dtype=jnp.float32)
        if (sizes := np.ravel(space.sizes)).size > _FEW:
            entry, value = np.nonzero(np.arange(sizes.max())[None] < sizes[:, None])
            x = jnp.take(x, entry, axis=-1, mode="clip")
            return (x == jnp.broadcast_to(value, x.shape)).astype(jnp.float32)
        parts = [leaf(Discrete(n), x[..., i]) for i, n in enumerate(np.ravel(space.sizes))]
        return jnp.concatenate(parts, axis=-1)

    encoded = map_spaces(leaf, observation_space, obs)
    if masks.holds_flags(masks.entry(observation_space)):
        return masks.with_entry(encoded, masks.entry(obs).astype(bool))
    return encoded


@functools.singledispatch
def holds_ids(space: Box) -> bool:
    if space.dtype.kind not in "iu" or space.dtype == np.uint32:
        return False
    if images.is_image(space):
        return space.dtype != np.uint8 and not (_is_traced(space) or np.any(is_bounded(space)))
    return not holds_quantities(space)


def _from_zero(space: Discrete | MultiDiscrete, x: jax.Array) -> jax.Array:
    """Choices that count from 0, with a grid of them as a vector."""
    if space.start != 0:
        x = x.astype(jnp.int32) - jnp.broadcast_to(jnp.array(space.start, jnp.int32), x.shape)
    if len(space.shape) > 1:
        x = x.reshape(*x.shape[: -len(space.shape)], math.prod(space.shape))
    return x if space.dtype == np.int32 else x.astype(jnp.int32)


def to_env_action(space: Space, action: jax.Array) -> jax.Array:
    """Map agent actions to the env's units: [-1, 1] spans a `Box`, and beyond it is clipped.

    Entries that lack a bound are clipped but not scaled. A box of integers gets the nearest.
    """
    if not isinstance(space, Box):
        if len(space.shape) > 1:
            action = action.reshape(*action.shape[:-1], *space.shape)
        if space.start != 0:
            action += jnp.broadcast_to(jnp.array(space.start, jnp.int32), action.shape)
        return action if space.dtype == np.int32 else action.astype(space.dtype)
    low, high, centre, radius = _extent(space, action.shape)
    action = jnp.clip(centre + radius * action, low, high)
    is_whole = not jnp.issubdtype(space.dtype, jnp.floating)
    return (jnp.round(action) if is_whole else action).astype(space.dtype)


def to_agent_action(space: Space, action: jax.Array) -> jax.Array:
    """The inverse of `to_env_action`. It too clips to the bounds."""
    if not isinstance(space, Box):
        return _from_zero(space, action)
    low, high, centre, radius = _extent(space, action.shape)
    return (jnp.clip(action, low, high) - centre) / jnp.where(radius > 0, radius, 1)


def cast_action(space: Space, action: Any) -> Any:
    """What a function chose for one observation, in the env's shape, type and bounds."""
    if action.size != math.prod(space.shape):
        raise ConfigError(
            f"The policy returned shape {action.shape} for one observation, but the env takes "
            f"{space.shape}."
        )
    action = action.reshape(space.shape)
    if isinstance(space, Box) and action.dtype != bool:
        action = action if jnp.issubdtype(space.dtype, jnp.floating) else action.round()
        arrays: Any = np if isinstance(action, np.ndarray) else jnp
        action = arrays.clip(action, space.low, space.high)
    return action.astype(space.dtype)


def is_outside(space: Space, action: Any) -> Any:
    """For each of a batch, whether it is none of a discrete space's choices."""
    if isinstance(space, Box):
        return np.zeros(len(action), bool)
    sizes = np.ravel(sizes_of(space))[None]
    index = action.astype(np.int32).reshape(-1, sizes.size) - np.ravel(space.start)[None]
    return ((index < 0) | (index >= sizes)).reshape(len(action), -1).any(axis=1)


def check_inside(space: Space, outside: Any) -> None:
    if np.any(outside):
        raise ConfigError(f"The policy chose an action that is outside the env's {space}.")


@functools.singledispatch
def is_scaled(space: Box) -> Any:
    """Which entries of an action [-1, 1] spans."""
    return is_bounded(space)


def _extent(space: Box, shape: tuple[int, ...]) -> tuple[jax.Array, ...]:
    low, high = (jnp.broadcast_to(bound, shape) for bound in (space.low, space.high))
    bounded = is_scaled(space.tree_unflatten((shape, space.dtype), (low, high)))
    bottom, top = jnp.where(bounded, low, -1) / 2, jnp.where(bounded, high, 1) / 2
    return low, high, top + bottom, top - bottom


def random_actions(space: Space, key: jax.Array, count: int, allowed: Any = None) -> jax.Array:
    """A uniformly random batch, for the `action` of a `Spec` and of what it says is `allowed`."""
    if allowed is not None:
        return jax.random.categorical(key, jnp.where(allowed, 0, -jnp.inf)).astype(space.dtype)
    shape = count, *space.shape
    if isinstance(space, Box):
        return jax.random.uniform(key, shape, space.dtype, -1, 1)
    sizes = space.n if isinstance(space, Discrete) else jnp.array([space.sizes])
    return jax.random.randint(key, shape, 0, sizes, space.dtype)
