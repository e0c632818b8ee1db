"""Running statistics for observations and rewards. They are pytrees: keep them in a state."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxrl._core.spaces import Box, Space, map_spaces
from jaxrl._core.struct import Struct

__all__ = ["Moments", "ObsNormalizer", "RewardScaler"]

_CLIP = 10.0  # standard deviations


class Moments(Struct):
    """A running mean and variance. Batches merge by their deviations, which float32 can hold."""

    mean: jax.Array
    var: jax.Array
    count: jax.Array  # a float, so that it cannot wrap

    @classmethod
    def init(cls, shape: tuple[int, ...] = ()) -> "Moments":
        """Mean 0 and variance 1, which the first batch replaces."""
        zeros = jnp.zeros(shape, jnp.float32)
        return cls(mean=zeros, var=zeros + 1, count=jnp.float32(0))

    @property
    def std(self) -> jax.Array:
        return jnp.sqrt(self.var + 1e-8)

    def update(self, batch: jax.Array) -> "Moments":
        """Take in samples with any number of leading axes."""
        batch = batch.reshape(-1, *self.mean.shape).astype(jnp.float32)
        count = self.count + len(batch)
        share = len(batch) / count
        shift = batch.mean(0) - self.mean
        var = (1 - share) * self.var + share * batch.var(0) + share * (1 - share) * shift**2
        return Moments(mean=self.mean + share * shift, var=var, count=count)

    def normalize(self, x: jax.Array) -> jax.Array:
        """Standardise `x`, and clip it to ten standard deviations."""
        mean, std = jnp.broadcast_to(self.mean, x.shape), jnp.broadcast_to(self.std, x.shape)
        return jnp.clip((x - mean) / std, -_CLIP, _CLIP)


class ObsNormalizer(Struct):
    """Standardises the boxes of an observation. Images and discrete entries pass unchanged."""

    moments: Any  # shaped like the observation, with None for what passes

    @classmethod
    def init(cls, observation_space: Any, enabled: bool = True) -> "ObsNormalizer":
        def moments(space: Space) -> Moments | None:
            wanted = enabled and isinstance(space, Box) and len(space.shape) < 3
            return Moments.init(space.shape) if wanted else None

        return cls(moments=map_spaces(moments, observation_space))

    def update(self, obs: Any) -> "ObsNormalizer":
        """Take in observations with any number of leading axes."""
        updated = jax.tree.map(lambda x, m: None if m is None else m.update(x), obs, self.moments)
        return ObsNormalizer(moments=updated)

    def __call__(self, obs: Any) -> Any:
        return jax.tree.map(lambda x, m: x if m is None else m.normalize(x), obs, self.moments)


class RewardScaler(Struct):
    """Divides rewards by the spread of the discounted return, so that values stay near 1."""

    moments: Moments
    discounted: jax.Array  # each env's discounted return so far

    @classmethod
    def init(cls, num_envs: int) -> "RewardScaler":
        return cls(moments=Moments.init(), discounted=jnp.zeros(num_envs, jnp.float32))

    def update(self, reward: jax.Array, done: jax.Array, gamma: ArrayLike) -> "RewardScaler":
        """Take in a rollout's rewards, shaped (time, env)."""

        def step(
            before: jax.Array, now: tuple[jax.Array, jax.Array]
        ) -> tuple[jax.Array, jax.Array]:
            discounted = gamma * before + now[0]
            return jnp.where(now[1], 0, discounted), discounted

        discounted, history = jax.lax.scan(step, self.discounted, (reward, done))
        return RewardScaler(moments=self.moments.update(history), discounted=discounted)

    def __call__(self, reward: jax.Array) -> jax.Array:
        return jnp.clip(reward / self.moments.std, -_CLIP, _CLIP)
