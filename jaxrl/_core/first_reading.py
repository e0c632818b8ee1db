"""How format 1 read spaces, which its runs and policies keep. See docs/stored-formats.md."""

from typing import Any

import jax
import numpy as np

from jaxrl._core import images, masks
from jaxrl._core.env import Env
from jaxrl._core.host_env import HostEnv
from jaxrl._core.spaces import (
    READING,
    Box,
    Discrete,
    MultiDiscrete,
    Space,
    box_dtype,
    is_bounded,
    is_space,
    map_spaces,
)
from jaxrl._core.spec import Spec, is_scaled, observed


@jax.tree_util.register_pytree_node_class
class _FirstBox(Box):
    _reading = 1


def marked(box: Any, dtype: Any = None) -> Box:
    return _FirstBox(box.low, box.high, box.shape, dtype or box.dtype)


def reading_of(spec: Any) -> int:
    if not isinstance(spec, Spec):
        return READING
    spaces = jax.tree.leaves((spec.observation, spec.action), is_space)
    return min([spec._reading, *(space._reading for space in spaces if isinstance(space, Box))])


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
    reading = READING
    if spec.has_mask:  # which was an entry like any other
        spaces = masks.with_entry(spaces, observed(masks.entry(env.observation_space)))
        reading = 1
    return Spec(map_spaces(as_read, spaces), chosen, spec.num_agents, reading)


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
        return env._as_first_read() if isinstance(env, Env) else env
    spaces = map_spaces(kept, env.observation_space)
    return env.replace(observation_space=spaces, action_space=outside(env.action_space, np.float32))


def reading_of_run(run: Any) -> int:
    """That of an earlier run, or of none. A run that starts from its weights keeps it."""
    return reading_of(getattr(getattr(run, "policy", None), "spec", None))


def action_space(space: Space, spec: Spec) -> Space:
    """`space`, read as in `spec`."""
    return marked(space) if isinstance(spec.action, _FirstBox) else space


class _Marked:
    """Stands for an env while a source is traced."""

    def __init__(self, env: Any) -> None:
        self._env = env
        self.action_space = marked(env.action_space)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)

    def with_carry(self, carry: Any) -> "_Marked":
        return _Marked(self._env.with_carry(carry))


def acting(env: Any, spec: Spec) -> Any:
    """`env`, with its action space read as in `spec`."""
    return _Marked(env) if isinstance(spec.action, _FirstBox) else env
