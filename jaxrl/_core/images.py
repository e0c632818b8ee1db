"""Which observations are images, the range of their pixels, and where their channels are."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._core.spaces import Box, Space

_WIDEST = 2**16  # Bounds further apart than this only say that there are none.


def is_image(space: Space) -> bool:
    """A box of three axes or more, or of two if it holds bytes: by its type, or by its bounds."""
    if not isinstance(space, Box) or len(space.shape) < 2:
        return False
    if len(space.shape) > 2 or space.dtype == np.uint8:
        return True
    bounds = (space.low, 0), (space.high, 255)
    return all(isinstance(bound, np.ndarray) and (bound == x).all() for bound, x in bounds)


@functools.singledispatch
def has_channels(space: Space) -> bool:
    """Whether a `CNN` is for it, and may move its channels."""
    return isinstance(space, Box) and len(space.shape) in (3, 4)


@functools.singledispatch
def scaled(space: Box, x: jax.Array) -> jax.Array:
    """As float32. An image's bounds become 0 and 1, and those of uint8 are 0 and 255 at most."""
    is_bytes = x.dtype == np.uint8
    x = x.astype(jnp.float32)
    if not is_image(space) or space.dtype == bool:
        return x / 255 if is_bytes and len(space.shape) > 1 else x
    low, high = space.low, space.high
    arrays: Any = np if isinstance(low, np.ndarray) and isinstance(high, np.ndarray) else jnp
    if is_bytes or space.dtype == np.uint8:
        low, high = arrays.maximum(low, 0), arrays.minimum(high, 255)
    known = (low < high) & (high / 2 - low / 2 <= _WIDEST / 2)
    low, high = arrays.where(known, low, 0), arrays.where(known, high, 1)
    if arrays is jnp or low.any():
        x -= jnp.broadcast_to(low, x.shape)
    return x / jnp.broadcast_to(high - low, x.shape)


def channels_of(shape: tuple[int, ...]) -> str | None:
    """Where the channels of an image are, "first" or "last", or None if its shape cannot tell.

    A fourth axis, in front, holds stacked frames.
    """
    first, middle, last = shape[-3:]
    if last < min(first, middle) or first == middle != last:
        return "last"
    side = min(middle, last)
    is_few = first <= 4 or side >= 36
    return "first" if first < middle == last or (2 * first <= side and is_few) else None


def channels_last(batch: jax.Array) -> jax.Array:
    """Images as (height, width, channels), where stacked frames count as channels, oldest first."""
    if batch.ndim not in (4, 5):
        return batch
    if channels_of(batch.shape) == "first":
        batch = jnp.moveaxis(batch, -3, -1)
    if batch.ndim == 5:
        batch = jnp.moveaxis(batch, 1, 3)
    return batch.reshape(*batch.shape[:3], -1)
