"""What observations and actions look like."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._utils.errors import ConfigError, whole

PRIVILEGED = "privileged"

_INT = np.dtype("int32")


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, repr=False)
class Discrete:
    """One of the `n` integers from `start` on. An agent's actions always count from 0.

    >>> env.action_space == jaxrl.Discrete(2)
    True
    """

    n: int
    start: int = 0
    dtype: Any = _INT
    shape = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "n", whole("n", self.n))
        _check_choices(self, self.n)

    def __repr__(self) -> str:
        return _repr(self)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, repr=False)
class MultiDiscrete:
    """An array whose entry `i` is one of the `sizes[i]` integers from `start[i]` on.

    An agent's actions are always a vector, and count from 0.

    >>> jaxrl.MultiDiscrete([3, 2]).shape
    (2,)
    """

    sizes: Sequence[Any]
    start: Any = 0
    dtype: Any = _INT

    def __post_init__(self) -> None:
        sizes = np.array(self.sizes, object)
        if sizes.ndim == 0 or sizes.size == 0:
            raise ConfigError(f"sizes={self.sizes!r} must be a list such as [3, 2].")
        object.__setattr__(self, "sizes", _tuples("sizes", sizes, 1))
        _check_choices(self, self.sizes)

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        return np.shape(self.sizes)

    def __repr__(self) -> str:
        return _repr(self)


def _tuples(name: str, values: Any, minimum: int) -> Any:
    if isinstance(values, np.ndarray) and values.ndim:
        return tuple(_tuples(name, each, minimum) for each in values)
    return whole(name, values, minimum)


def _check_choices(space: Discrete | MultiDiscrete, sizes: Any) -> None:
    start = np.asarray(space.start)
    dtype = np.dtype(space.dtype)
    if start.shape not in ((), space.shape) or start.dtype.kind not in "iu":
        raise ConfigError(f"start={space.start!r} must be whole numbers of shape {space.shape}.")
    limits = np.iinfo(dtype if dtype.kind in "iu" and dtype.itemsize < 4 else _INT)
    last = start.astype(float) + np.asarray(sizes, float) - 1
    if dtype.kind not in "iu" or start.min() < limits.min or last.max() > limits.max:
        raise ConfigError(
            f"Choices from {start.min()} to {last.max():.0f} need an integer dtype that holds them "
            f"in 32 bits or fewer, but got {dtype}."
        )
    start = start.flat[0] if np.ptp(start) == 0 else start
    object.__setattr__(space, "start", _tuples("start", start, limits.min))
    object.__setattr__(space, "dtype", narrow(dtype))


def arguments(space: Discrete | MultiDiscrete) -> dict[str, Any]:
    """Those that make it, without the ones at their defaults."""
    found = {"n": space.n} if isinstance(space, Discrete) else {"sizes": space.sizes}
    start = {} if space.start == 0 else {"start": space.start}
    return {**found, **start, **({} if space.dtype == _INT else {"dtype": space.dtype.name})}


def _repr(space: Discrete | MultiDiscrete) -> str:
    return f"{type(space).__name__}({', '.join(f'{n}={x}' for n, x in arguments(space).items())})"


def sizes_of(space: Discrete | MultiDiscrete) -> np.ndarray:
    return np.asarray(space.n if isinstance(space, Discrete) else space.sizes)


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
        box.low, box.high = bounds
        box.shape, box.dtype = constants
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


def like(spaces: Any, values: Any) -> Any:
    """`values` in the containers of `spaces`. Any mapping or named tuple of the same names fits."""
    if isinstance(spaces, dict) and isinstance(values, Mapping) and set(values) == set(spaces):
        return type(spaces)((name, like(each, values[name])) for name, each in spaces.items())
    if isinstance(spaces, tuple):
        names = getattr(spaces, "_fields", ())
        if names and all(hasattr(values, name) for name in names):
            values = [getattr(values, name) for name in names]
        if isinstance(values, tuple | list) and len(values) == len(spaces):
            return getattr(spaces, "_make", tuple)(map(like, spaces, values))
    return values


def is_bounded(space: Box) -> Any:
    """For each entry. The largest number of a type is a common way to write no bound."""
    largest = 2.0**31 - 128  # the last float32 that an int32 holds
    if jnp.issubdtype(space.dtype, jnp.floating):
        largest = min(1e30, float(jnp.finfo(space.dtype).max))
    low, high = jax.tree.leaves(space)
    return (abs(low) < largest) & (abs(high) < largest)


def narrow(dtype: Any) -> np.dtype[Any]:
    """With 32 bits at most."""
    dtype = np.dtype(dtype)
    return np.dtype(f"{dtype.kind}{min(dtype.itemsize, 4)}")


def outside_box(low: Any, high: Any, shape: Sequence[int], dtype: Any, acts: bool = False) -> Box:
    """Gymnasium's or Minari's box in 32 bits. If it `acts`, no value of it lies outside theirs."""
    low = np.asarray(low, np.float64)
    high = np.asarray(high, np.float64)
    dtype = narrow(dtype)
    if dtype.kind in "iu" and not acts:
        fits = np.all((np.iinfo(dtype).min <= low) & (high <= np.iinfo(dtype).max))
        dtype = dtype if fits else np.dtype(np.float32)
    with np.errstate(over="ignore"):  # a bound beyond float32 is none
        bottom, top = low.astype(np.float32), high.astype(np.float32)
        above = np.where(bottom < low, np.nextafter(bottom, np.float32(np.inf)), bottom)
        below = np.where(top > high, np.nextafter(top, np.float32(-np.inf)), top)
    if acts:
        inward = above <= below
        bottom = np.where(inward & np.isfinite(bottom), above, bottom)
        top = np.where(inward & np.isfinite(top), below, top)
    return Box(bottom, top, shape, dtype)


def box_dtype(dtype: Any) -> np.dtype[Any]:
    """The type for values that come with no space: float32, unless they are pixels or flags."""
    return np.dtype(dtype if np.dtype(dtype) in (np.uint8, np.bool_) else np.float32)
