"""Running statistics for observations and rewards. They are pytrees: keep them in a state."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxrl._compile import scans
from jaxrl._core import Space, Struct, field, map_spaces
from jaxrl._core.spec import holds_quantities
from jaxrl._utils.errors import unknown
from jaxrl.parts import replicas

__all__ = ["Moments", "ObsNormalizer", "ReturnScaler", "RewardScaler", "RewardUnit", "standardize"]

_CLIP = 10.0  # standard deviations
_UNITS = ("rms", "returns", "raw")


def standardize(x: jax.Array, at_least: jax.Array | None = None) -> jax.Array:
    """`x` with a mean of 0 and a standard deviation of 1, over all its entries and replicas.

    If the array `at_least` has a larger standard deviation, that is the divisor.

    >>> print(normalizers.standardize(jnp.array([1.0, 3.0])))
    [-1.  1.]
    """
    mean, var = _mean_and_variance(x.ravel())
    if at_least is not None:
        var = jnp.maximum(var, _mean_and_variance(at_least.ravel())[1])
    return (x - mean) / (jnp.sqrt(var) + 1e-8)


def _mean_and_variance(batch: jax.Array) -> tuple[jax.Array, jax.Array]:
    mean = replicas.mean(batch.mean(0))
    return mean, replicas.mean(jnp.square(batch - mean[None]).mean(0))


class Moments(Struct):
    """A running mean and variance. Batches merge by their deviations, which float32 can hold.

    >>> print(normalizers.Moments.init().update(jnp.array([10000.0, 10001.0, 10002.0])).std)
    0.816...
    """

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
        """Take in samples with any number of leading axes: every replica's, if data-parallel."""
        batch = batch.reshape(-1, *self.mean.shape).astype(jnp.float32)
        size = len(batch) * replicas.count()
        mean, var = _mean_and_variance(batch)
        count = self.count + size
        share = size / count
        shift = mean - self.mean
        var = (1 - share) * self.var + share * var + share * (1 - share) * shift**2
        return Moments(mean=self.mean + share * shift, var=var, count=count)

    def normalize(self, x: jax.Array, epsilon: float = 0.0) -> jax.Array:
        """Standardise `x` by `std + epsilon`, and clip it to ten standard deviations."""
        mean, std = jnp.broadcast_to(self.mean, x.shape), jnp.broadcast_to(self.std, x.shape)
        return jnp.clip((x - mean) / (std + epsilon), -_CLIP, _CLIP)


class ObsNormalizer(Struct):
    """Standardises an observation. Images, booleans, ids and discrete entries pass unchanged.

    >>> normalizer = normalizers.ObsNormalizer.init(spec.observation).update(obs)
    >>> inputs = normalizer(obs)
    """

    moments: Any  # shaped like the observation, with None for what passes
    epsilon: float = field(default=0.0, static=True)  # added to each standard deviation

    @classmethod
    def init(
        cls, observation_space: Any, enabled: bool = True, epsilon: float = 0.0
    ) -> "ObsNormalizer":
        def moments(space: Space) -> Moments | None:
            return Moments.init(space.shape) if enabled and holds_quantities(space) else None

        return cls(moments=map_spaces(moments, observation_space), epsilon=epsilon)

    def update(self, obs: Any) -> "ObsNormalizer":
        """Take in observations with any number of leading axes."""
        updated = jax.tree.map(lambda x, m: None if m is None else m.update(x), obs, self.moments)
        return self.replace(moments=updated)

    def __call__(self, obs: Any) -> Any:
        return jax.tree.map(
            lambda x, m: x if m is None else m.normalize(x, self.epsilon), obs, self.moments
        )

    def invert(self, obs: Any) -> Any:
        """Standardised observations in their own units again."""

        def leaf(x: jax.Array, m: Moments | None) -> jax.Array:
            if m is None:
                return x
            mean, std = jnp.broadcast_to(m.mean, x.shape), jnp.broadcast_to(m.std, x.shape)
            return mean + x * (std + self.epsilon)

        return jax.tree.map(leaf, obs, self.moments)


class RewardScaler(Struct):
    """Divides rewards by the standard deviation of the discounted return, to keep values near 1.

    >>> reward, done = jnp.ones((5, 2)), jnp.zeros((5, 2), bool)
    >>> scaler = normalizers.RewardScaler.init(num_envs=2).update(reward, done, gamma=0.99)
    >>> scaled = scaler(reward)
    """

    moments: Moments
    discounted: jax.Array  # each env's discounted return so far

    @classmethod
    def init(cls, num_envs: int) -> "RewardScaler":
        return cls(moments=Moments.init(), discounted=jnp.zeros(num_envs, jnp.float32))

    def update(self, reward: jax.Array, done: jax.Array, gamma: ArrayLike) -> "RewardScaler":
        """Take in a rollout's rewards, shaped (time, env)."""
        discounted, history = _returns_so_far(self.discounted, reward, done, gamma)
        return RewardScaler(moments=self.moments.update(history), discounted=discounted)

    def __call__(self, reward: jax.Array) -> jax.Array:
        return jnp.clip(reward / self.moments.std, -_CLIP, _CLIP)


class ReturnScaler(Struct):
    """Scales rewards so that discounted returns lie within ±1, for a critic with a fixed support.

    As in FlashSAC, the divisor is the largest discounted return so far, or five of its standard
    deviations if that is more. No reward is clipped. A return runs on past a time limit, as the
    critic's values do.

    >>> reward, ends = jnp.ones((2, 1)), jnp.zeros((2, 1), bool)
    >>> print(normalizers.ReturnScaler.init(num_envs=1).update(reward, ends, gamma=0.25)(1.0))
    0.8
    """

    moments: Moments
    largest: jax.Array
    discounted: jax.Array  # each env's discounted return so far

    @classmethod
    def init(cls, num_envs: int) -> "ReturnScaler":
        zeros = jnp.zeros(num_envs, jnp.float32)
        return cls(moments=Moments.init(), largest=jnp.float32(0), discounted=zeros)

    def update(self, reward: jax.Array, terminated: jax.Array, gamma: ArrayLike) -> "ReturnScaler":
        """Take in a rollout's rewards, shaped (time, env)."""
        discounted, history = _returns_so_far(self.discounted, reward, terminated, gamma)
        largest = jnp.maximum(self.largest, replicas.maximum(jnp.abs(history).max()))
        moments = self.moments.update(history)
        return ReturnScaler(moments=moments, largest=largest, discounted=discounted)

    def __call__(self, reward: jax.Array) -> jax.Array:
        return reward / jnp.maximum(self.largest, 5 * self.moments.std)


def _returns_so_far(
    first: jax.Array, reward: jax.Array, done: jax.Array, gamma: ArrayLike
) -> tuple[jax.Array, jax.Array]:
    """What the next step goes on from, and each step's discounted sum of its episode's rewards."""

    def step(before: jax.Array, now: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        discounted = gamma * before + now[0]
        return jnp.where(now[1], 0, discounted), discounted

    last, history = scans.recurrence(step, first, (reward, done))
    return last, history


class RewardUnit(Struct):
    """A fixed size in which rewards are measured, taken from a data set.

    It is part of an agent's state and is applied to each batch, so a transition has the same reward
    whichever source it comes from, and in a run that starts from this one.

    >>> scaled = normalizers.RewardUnit.of(data, "rms")(data.reward)
    """

    size: jax.Array

    @classmethod
    def init(cls) -> "RewardUnit":
        return cls(size=jnp.float32(1))

    @classmethod
    def of(cls, data: Any, method: str) -> "RewardUnit":
        """The unit by `method`. A size of zero counts as 1.

        "rms" is the root mean square reward, "returns" a thousandth of the range of the episode
        returns, and "raw" 1.
        """
        cls.check(method)
        if method == "raw":
            return cls.init()
        if method == "rms":
            size = jnp.sqrt(jnp.square(data.reward).mean())
        else:
            size = jnp.ptp(data.episode_returns) / 1000
        return cls(size=jnp.where(size > 0, size, 1))

    @staticmethod
    def check(method: Any) -> None:
        """Raise a `ConfigError` unless `of` knows the method."""
        if method not in _UNITS:
            raise unknown("reward_unit", method, _UNITS)

    def __call__(
        self, reward: jax.Array, scale: ArrayLike = 1.0, shift: ArrayLike = 0.0
    ) -> jax.Array:
        return reward / self.size * scale + shift
