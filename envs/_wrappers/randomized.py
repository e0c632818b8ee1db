"""Domain randomisation."""

from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._core import Box, Env, field
from jaxrl._core import info as infos
from jaxrl._utils.errors import ConfigError
from jaxrl.envs._wrappers.wrapper import Step, Wrapper

_ENTRY = "privileged_parameters"


def randomize(env: Env, *, privileged: bool = False, **ranges: tuple[float, float]) -> Env:
    """`env` with traced parameters drawn anew for each episode, uniformly from `(low, high)`.

    With `privileged`, critics see the draws, in the order of their names: an observation gains the
    entry "privileged_parameters", and one that was no dict becomes the entry "state".

    >>> env = envs.randomize(envs.make("CartPole-v1"), length=(0.25, 2.0))
    """
    return Randomized(env=env, ranges=ranges, privileged=privileged)


class Randomized(Wrapper):
    ranges: dict[str, Any]
    privileged: bool = field(default=False, static=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.ranges, dict) or not self.ranges:
            raise ConfigError("randomize needs a parameter and its range, as in length=(0.25, 1).")
        ranges = {name: _checked(name, self.ranges[name]) for name in sorted(self.ranges)}
        object.__setattr__(self, "ranges", ranges)
        for name, ends in ranges.items():
            check_traced_range(self.env, name, *ends)

    def replace(self, **changes: Any) -> Self:
        """A parameter that is drawn takes a new range, or one value."""
        drawn = {name: changes.pop(name) for name in self.ranges if name in changes}
        drawn = {name: x if isinstance(x, Sequence) else (x, x) for name, x in drawn.items()}
        return super().replace(**{"ranges": self.ranges | drawn} | changes)

    @property
    def observation_space(self) -> Any:
        return self._beside(self.env.observation_space, Box(shape=(len(self.ranges),)))

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        draw_key, reset_key = jax.random.split(key)
        low, high = jnp.array([self.ranges[name] for name in sorted(self.ranges)], jnp.float32).T
        drawn = jax.random.uniform(draw_key, low.shape, jnp.float32, low, high)
        obs, state = self._with(drawn).reset(reset_key)
        return self._beside(obs, drawn), (drawn, state)

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> Step:
        drawn, inner = state
        obs, inner, reward, terminated, truncated = self._with(drawn).step(key, inner, action)
        return self._beside(obs, drawn), (drawn, inner), reward, terminated, truncated

    def info(self, state: Any, action: jax.Array, next_state: Any) -> dict[str, Any]:
        return infos.of(self._with(state[0]), state[1], action, next_state[1])

    def render(self, obs: Any, state: Any) -> Any:
        return self._with(state[0].tolist()).render(*self._within(obs, state))

    def _within(self, obs: Any, state: Any) -> tuple[Any, Any]:
        if self.privileged and not isinstance(self.env.observation_space, dict):
            obs = obs["state"]
        return obs, state[1]

    def _with(self, drawn: Any) -> Env:
        return self.env.replace(**dict(zip(sorted(self.ranges), drawn, strict=True)))

    def _beside(self, obs: Any, drawn: Any) -> Any:
        if not self.privileged:
            return obs
        if not isinstance(drawn, Box) and (agents := self.env._agents):
            drawn = jax.lax.broadcast(drawn, [agents])
        return (obs if isinstance(obs, dict) else {"state": obs}) | {_ENTRY: drawn}


def check_traced_range(env: Env, name: str, low: Any, high: Any) -> None:
    """Raise a `ConfigError` unless each episode can have its own value of the parameter."""
    env.replace(**{name: low}).replace(**{name: high})  # checks the name and the values
    try:
        jax.eval_shape(lambda x: env.replace(**{name: x}), low)
    except ConfigError as error:
        raise ConfigError(f"{name} is static, so it cannot be randomised.") from error


def _checked(name: str, ends: Any) -> tuple[Any, Any]:
    if any(isinstance(end, jax.core.Tracer) for end in jax.tree.leaves(ends)):
        return ends[0], ends[1]
    try:
        low, high = map(float, ends)
    except (TypeError, ValueError):
        low = high = np.nan
    if isinstance(ends, str) or not -np.inf < low <= high < np.inf:
        raise ConfigError(f"{name}={ends!r} must be a range (low, high) of finite numbers.")
    return low, high
