"""Keeps some of a wrapped simulator's own info."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl._core import Env, field
from jaxrl._utils.errors import ConfigError, unknown
from jaxrl.envs._wrappers.wrapper import Step, Wrapper


def checked_keys(keys: Any) -> tuple[str, ...]:
    keys = (keys,) if isinstance(keys, str) else keys
    if not isinstance(keys, Sequence) or not all(isinstance(key, str) for key in keys):
        raise ConfigError(f"info={keys!r} must name the keys to keep, as in ('is_success',).")
    return tuple(dict.fromkeys(keys))


def keep_info(env: Env, keys: Any) -> Env:
    """`env` with these keys of its simulator's info. None stands for all of its scalars."""
    if keys is not None and not (keys := checked_keys(keys)):
        return env
    known = _shapes(env)
    if keys is None:
        keys = tuple(name for name, x in known.items() if x.shape == () and name != "discount")
    for key in keys:
        if key not in known:
            raise unknown(f"info key of {env.name}", key, known)
    shapes = tuple((key, known[key].shape, known[key].dtype.name) for key in keys)
    return KeptInfo(env=env, shapes=shapes) if keys else env


class KeptInfo(Wrapper):
    """A simulator gives its info with a step, so that of the last step is part of the state."""

    shapes: tuple[tuple[str, tuple[int, ...], str], ...] = field(static=True)

    _has_info = True

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        obs, state = self.env.reset(key)
        return obs, (state, jax.tree.map(jnp.zeros_like, self._info_shapes))

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> Step:
        (obs, inner, reward, terminated, truncated), info = self.env._step_with_info(
            key, state[0], action
        )
        info = _flat(info)
        kept = {name: jnp.asarray(info[name], dtype) for name, _, dtype in self.shapes}
        return obs, (inner, kept), reward, terminated, truncated

    def inner_state(self, state: Any) -> Any:
        return state[0]

    def info(self, state: Any, action: jax.Array, next_state: Any) -> dict[str, Any]:
        return dict(next_state[1])

    @property
    def _info_shapes(self) -> dict[str, Any]:
        return {name: jax.ShapeDtypeStruct(shape, dtype) for name, shape, dtype in self.shapes}

    def _recipe(self) -> tuple[dict[str, Any], dict[str, Any]] | None:
        if (recipe := self.env._recipe()) is None:
            return None
        return recipe[0], recipe[1] | {"info": tuple(self._info_shapes)}


def _shapes(env: Env) -> dict[str, Any]:
    def first(key: jax.Array) -> dict[str, Any]:
        action = jnp.zeros(env._action_shape, env.action_space.dtype)
        return _flat(env._step_with_info(key, env.reset(key)[1], action)[1])

    return dict(jax.eval_shape(first, jax.eval_shape(jax.random.key, 0)))


def _flat(info: Any, prefix: str = "") -> dict[str, Any]:
    """The arrays in nested dicts, with a slash between names."""
    found: dict[str, Any] = {}
    for name, value in (info or {}).items():
        if isinstance(value, Mapping):
            found |= _flat(value, f"{prefix}{name}/")
        elif isinstance(value, int | float) or hasattr(value, "dtype"):
            found[f"{prefix}{name}"] = value
    return found
