"""What observations and actions look like."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._core.errors import ConfigError, whole

PRIVILEGED = "privileged"


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Discrete:
    """One of the integers 0 to `n - 1`.

    >>> env.action_space == jaxrl.Discrete(2)
    True
    """

    n: int
    shape = ()
    dtype = np.dtype("int32")

    def __post_init__(self) -> None:
        object.__setattr__(self, "n", whole("n", self.n))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class MultiDiscrete:
    """A vector whose entry `i` is one of the integers 0 to `sizes[i] - 1`.

    >>> jaxrl.MultiDiscrete([3, 2]).shape
    (2,)
    """

    sizes: Sequence[int]
    dtype = np.dtype("int32")

    def __post_init__(self) -> None:
        if np.ndim(self.sizes) != 1 or len(self.sizes) == 0:
            raise ConfigError(f"sizes={self.sizes!r} must be a list such as [3, 2].")
        object.__setattr__(self, "sizes", tuple(whole("sizes", n) for n in self.sizes))

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.sizes),)


@jax.tree_util.register_pytree_node_class
class Box:
    """An array with bounds, or as `Box(shape=(4,))` with none.

    The bounds are leaves, so they may follow an env's traced parameters.

    >>> jaxrl.Box(-2, 2, (1,))
    Box(-2.0, 2.0, (1,), float32)
    """

    def __init__(
        self,
        low: Any = -math.inf,
        high: Any = math.inf,
        shape: Sequence[int] | None = None,
        dtype: Any = np.float32,
    ) -> None:
        self.low, self.high = (
            bound if isinstance(bound, jax.core.Tracer) else np.asarray(bound, np.float32)
            for bound in (low, high)
        )
        self.dtype = np.dtype(dtype)
        bounds = np.shape(self.low), np.shape(self.high)
        try:
            self.shape = np.broadcast_shapes(*bounds, () if shape is None else shape)
            fits = shape is None or self.shape == np.broadcast_shapes(shape)
        except ValueError:
            fits = False
        if not fits:
            raise ConfigError(f"Box bounds of shapes {bounds} do not fit shape={shape}.")
        ordered = self.low <= self.high
        if not isinstance(ordered, jax.core.Tracer) and not np.all(ordered):
            raise ConfigError(f"Box needs low <= high, but got low={low} and high={high}.")

    def tree_flatten(self) -> tuple[tuple[Any, Any], tuple[Any, Any]]:
        return (self.low, self.high), (self.shape, self.dtype)

    @classmethod
    def tree_unflatten(cls, constants: tuple[Any, Any], bounds: tuple[Any, Any]) -> "Box":
        box = object.__new__(cls)
        (box.low, box.high), (box.shape, box.dtype) = bounds, constants
        return box

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Box)
            and (self.shape, self.dtype) == (other.shape, other.dtype)
            and bool(np.all(self.low == other.low) and np.all(self.high == other.high))
        )

    def __hash__(self) -> int:
        return hash((self.shape, self.dtype))

    def __repr__(self) -> str:
        return f"Box({self.low}, {self.high}, {self.shape}, {self.dtype})"


Space = Box | Discrete | MultiDiscrete


def is_space(node: object) -> bool:
    return isinstance(node, Space)


def map_spaces(function: Callable[..., Any], spaces: Any, *trees: Any) -> Any:
    """`jax.tree.map` over a space, or a dict or tuple of spaces, and trees of its structure."""
    return jax.tree.map(function, spaces, *trees, is_leaf=is_space)


def bytes_per_row(spaces: Any) -> int:
    """What one value of each of these spaces takes, together."""
    return sum(math.prod(s.shape) * s.dtype.itemsize for s in jax.tree.leaves(spaces, is_space))


def unprivileged(obs: Any) -> Any:
    """What an actor may see: all but the entries of a dict whose names start with "privileged".

    >>> networks.unprivileged({"state": 1, "privileged_state": 2})
    {'state': 1}
    """
    if not isinstance(obs, dict):
        return obs
    return {name: x for name, x in obs.items() if not str(name).startswith(PRIVILEGED)}


def to_env_action(space: Space, action: jax.Array) -> jax.Array:
    """Map agent actions to the env's units: [-1, 1] spans a `Box`, and beyond it is clipped.

    Entries that lack a bound are clipped but not scaled.
    """
    if not isinstance(space, Box):
        return action
    low, high, centre, radius = _extent(space, action.shape)
    return jnp.clip(centre + radius * action, low, high).astype(space.dtype)


def to_agent_action(space: Space, action: jax.Array) -> jax.Array:
    """The inverse of `to_env_action`. It too clips to the bounds."""
    if not isinstance(space, Box):
        return action
    low, high, centre, radius = _extent(space, action.shape)
    return (jnp.clip(action, low, high) - centre) / jnp.where(radius > 0, radius, 1)


def _extent(space: Box, shape: tuple[int, ...]) -> tuple[jax.Array, ...]:
    low, high = (jnp.broadcast_to(bound, shape) for bound in (space.low, space.high))
    bounded = jnp.isfinite(low) & jnp.isfinite(high)
    bottom, top = jnp.where(bounded, low, -1) / 2, jnp.where(bounded, high, 1) / 2
    return low, high, top + bottom, top - bottom


def random_actions(space: Space, key: jax.Array, count: int) -> jax.Array:
    """A uniformly random batch, in agent units."""
    shape = count, *space.shape
    if isinstance(space, Box):
        return jax.random.uniform(key, shape, space.dtype, -1, 1)
    sizes = space.n if isinstance(space, Discrete) else jnp.array([space.sizes])
    return jax.random.randint(key, shape, 0, sizes, space.dtype)


def box_dtype(dtype: Any) -> np.dtype[Any]:
    """The type in which outside values are kept: float32, unless they are pixels or flags."""
    return np.dtype(dtype if np.dtype(dtype) in (np.uint8, np.bool_) else np.float32)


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

    @classmethod
    def of(cls, env: Any) -> "Spec":
        """The spec of anything that has an `observation_space` and an `action_space`."""

        def bounded_by(limit: float) -> Callable[[Space], Space]:
            return lambda s: Box(-limit, limit, s.shape, s.dtype) if isinstance(s, Box) else s

        observation = map_spaces(bounded_by(math.inf), env.observation_space)
        return cls(observation, bounded_by(1)(env.action_space))

    def zeros(self, batch_size: int = 1) -> Any:
        """A batch of blank observations, for initialising networks."""
        return map_spaces(lambda s: jnp.zeros((batch_size, *s.shape), s.dtype), self.observation)

    def __hash__(self) -> int:
        return hash((*jax.tree.leaves(self.observation, is_space), self.action))
