"""How format 1 read spaces, which its runs and policies keep."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._core import (
    Box,
    Discrete,
    HostEnv,
    MultiDiscrete,
    Space,
    Spec,
    images,
    is_space,
    map_spaces,
    masks,
)
from jaxrl._core.conventions import Conventions
from jaxrl._core.spaces import box_dtype, is_bounded
from jaxrl._core.spec import holds_ids, holds_quantities, is_scaled, observed


@jax.tree_util.register_pytree_node_class
class _FirstBox(Box):
    """A box that is read by the rules below."""

    __hash__ = Box.__hash__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _FirstBox) and super().__eq__(other)


@images.scaled.register
def _(space: _FirstBox, x: jax.Array) -> jax.Array:
    is_pixels = x.dtype == np.uint8 and len(space.shape) > 1
    return x.astype(jnp.float32) / 255 if is_pixels else x.astype(jnp.float32)


@is_scaled.register
def _(space: _FirstBox) -> Any:
    low, high = jax.tree.leaves(space)
    return (abs(low) < math.inf) & (abs(high) < math.inf)


holds_quantities.register(_FirstBox, lambda space: len(space.shape) <= 2)
for _never in holds_ids, masks.holds_flags, images.has_channels:
    _never.register(_FirstBox, lambda space: False)


@dataclasses.dataclass(frozen=True)
class FirstConventions(Conventions):
    reading: int = 1

    def env(self, env: Any) -> Any:
        return env_of(env)

    def spec(self, env: Any) -> Spec:
        return spec_of(env)

    def action_space(self, space: Space, spec: Spec) -> Space:
        return marked(space) if isinstance(spec.action, _FirstBox) else space

    def acting(self, env: Any, spec: Spec) -> Any:
        return _Marked(env) if isinstance(spec.action, _FirstBox) else env


class _FirstSpec(Spec):
    """One that differs from today's. A run that starts from its weights keeps it."""

    _conventions = FirstConventions()
    has_mask = False


def marked(box: Any, dtype: Any = None) -> Box:
    return _FirstBox(box.low, box.high, box.shape, dtype or box.dtype)


def spec_of(env: Any) -> Spec:
    """`Spec.of(env)`, with a mark on each box that was read in another way than it is now."""

    def as_read(space: Space) -> Space:
        is_plain = space.dtype.kind == "f" and not images.is_image(space)
        return marked(space) if isinstance(space, Box) and not is_plain else space

    spec = Spec.of(env)
    action = env.action_space
    differs = isinstance(action, Box) and (
        action.dtype != spec.action.dtype
        or (
            not isinstance(now := is_bounded(action), jax.core.Tracer)
            and bool(np.any(now != is_scaled(marked(action))))
        )
    )
    chosen = marked(spec.action, action.dtype) if differs else spec.action
    spaces = spec.observation
    if spec.has_mask:  # which was an entry like any other
        spaces = masks.with_entry(spaces, observed(masks.entry(env.observation_space)))
    spaces = map_spaces(as_read, spaces)
    is_marked = any(isinstance(x, _FirstBox) for x in jax.tree.leaves((spaces, chosen), is_space))
    return _FirstSpec(spaces, chosen, spec.num_agents) if is_marked or spec.has_mask else spec


def outside(space: Space, dtype: Any) -> Space:
    """Gymnasium's and Minari's choices were a vector of int32, and their boxes had this type."""
    if isinstance(space, Box):
        return Box(space.low, space.high, space.shape, dtype)
    if space.start != 0:  # There was no such thing.
        return space
    if isinstance(space, Discrete):
        return Discrete(space.n)
    return MultiDiscrete(np.ravel(space.sizes).tolist())


def env_of(env: Any) -> Any:
    """`env`, with the spaces that it had."""

    def kept(space: Space) -> Space:
        before = outside(space, box_dtype(space.dtype))
        is_same = isinstance(space, Box) and space.dtype == before.dtype
        return space if is_same else marked(before) if isinstance(before, Box) else before

    if not isinstance(env, HostEnv):
        return _with_stacked_masks(env)
    spaces = map_spaces(kept, env.observation_space)
    return env.replace(observation_space=spaces, action_space=outside(env.action_space, np.float32))


def _with_stacked_masks(env: Any) -> Any:
    from jaxrl.envs._wrappers import wrappers

    if isinstance(env, wrappers.Wrapper) and (inner := _with_stacked_masks(env.env)) is not env.env:
        env = env.replace(env=inner)
    stacks_mask = isinstance(env, wrappers.FrameStack) and env._has_mask
    return env.replace(stacks_mask=True) if stacks_mask else env


class _Marked:
    """Stands for an env while a source is traced."""

    def __init__(self, env: Any) -> None:
        self._env = env
        self.action_space = marked(env.action_space)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)

    def with_carry(self, carry: Any) -> "_Marked":
        return _Marked(self._env.with_carry(carry))
