"""Ways to choose actions: Flax modules around a torso, and their distributions.

Their torsos get no privileged entry of an observation. A critic's does. Their distributions give
no probability to an action that the observation's "action_mask" forbids.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxrl._core import Box, Discrete, Space, masks
from jaxrl.parts.networks import Network, dense, features_of, flat, per_action, unprivileged

if TYPE_CHECKING:
    import distrax

__all__ = [
    "Actor",
    "ActorCritic",
    "BoundedActor",
    "DeterministicActor",
    "PolicyHead",
    "SoftActor",
    "SquashedNormal",
    "epsilon_greedy",
    "masked",
]


def _distributions() -> Any:
    """distrax imports all of TensorFlow Probability, which SAC and DQN can do without."""
    from jaxrl.parts._layers import distributions

    return distributions


def _outputs(features: Any, *shape: int) -> jax.Array:
    # Small weights make the first policy nearly uniform, or centred.
    return per_action(features, math.prod(shape), 0.01).reshape(-1, *shape)


def masked(values: jax.Array, allowed: jax.Array | None) -> jax.Array:
    """Logits or values, with a very low number for each action that is not `allowed`.

    >>> print(actors.masked(jnp.array([[1.0, 2.0]]), jnp.array([[True, False]])).argmax(axis=1))
    [0]
    """
    if allowed is None:
        return values
    return jnp.where(jnp.broadcast_to(allowed, values.shape), values, masks.FLOOR)


class PolicyHead(nn.Module):
    """Features to a distribution over actions: categorical, or Gaussian with a learned log std.

    With `squash`, box actions have a `SquashedNormal`, whose std depends on the state as in Brax.

    >>> head, features = actors.PolicyHead(spec.action), jnp.ones((8, 16))
    >>> entropy = head.apply(head.init(key, features), features).entropy()
    """

    action_space: Space
    squash: bool = dataclasses.field(default=False, kw_only=True)

    @nn.compact
    def __call__(
        self, features: jax.Array, mask: jax.Array | None = None
    ) -> "distrax.Distribution":
        space = self.action_space
        if isinstance(space, Box) and self.squash:
            mean, raw_std = jnp.unstack(_outputs(features, 2, *space.shape), axis=1)
            return SquashedNormal(mean, jnp.log(nn.softplus(raw_std) + 1e-3))
        if isinstance(space, Box):
            mean = _outputs(features, *space.shape)
            log_std = self.param(
                "log_std", nn.initializers.constant(-0.5), space.shape, jnp.float32
            )
            return _distributions().normal(mean, jnp.exp(log_std))
        if isinstance(space, Discrete):
            return _distributions().categorical(masked(_outputs(features, space.n), mask))
        exists = jnp.arange(max(space.sizes))[None] < jnp.array(space.sizes)[:, None]
        logits = masked(_outputs(features, *exists.shape), exists[None] if mask is None else mask)
        return _distributions().categoricals(logits)


class Actor(Network):
    """Maps a batch to the distribution of a `PolicyHead`.

    >>> model = actors.Actor(spec.action, networks.MLP())
    >>> action = model.apply(model.init(key, obs), obs).sample(seed=key)
    """

    action_space: Space
    torso: nn.Module
    squash: bool = dataclasses.field(default=False, kw_only=True)

    @nn.compact
    def __call__(self, obs: Any) -> "distrax.Distribution":
        head = PolicyHead(self.action_space, squash=self.squash, name="policy")
        features = features_of(self.torso, unprivileged(obs))
        return head(features, masks.of_inputs(self.action_space, obs))


class ActorCritic(Network):
    """Maps a batch to `(distribution, value)`. With no `critic`, both heads share the `actor`.

    Under `jit`, the half whose result goes unused costs nothing.

    >>> model = actors.ActorCritic(spec.action, actor=networks.MLP(), critic=networks.MLP())
    >>> policy, value = model.apply(model.init(key, obs), obs)
    """

    action_space: Space
    actor: nn.Module
    critic: nn.Module | None = None
    squash: bool = dataclasses.field(default=False, kw_only=True)

    @nn.compact
    def __call__(self, obs: Any) -> tuple["distrax.Distribution", jax.Array]:
        policy, features = self.policy_and_features(obs)
        return policy, dense(1, 1.0, name="value")(features)[:, 0]

    @nn.nowrap
    def policy_and_features(self, obs: Any) -> tuple["distrax.Distribution", jax.Array]:
        """The distribution and the critic's features, for a subclass with other value heads."""
        head = PolicyHead(self.action_space, squash=self.squash, name="policy")
        features = features_of(self.actor, unprivileged(obs))
        policy = head(features, masks.of_inputs(self.action_space, obs))
        if self.critic is not None:
            features = features_of(self.critic, obs)
        return policy, flat(features)


@jax.tree_util.register_pytree_node_class
class SquashedNormal:
    """tanh of independent Gaussians, for a batch: `mean` and `log_std` are shaped (batch, ...).

    It is a pytree of those two.

    >>> zeros = jnp.zeros((1, 1))
    >>> print(actors.SquashedNormal(zeros, zeros).log_prob(zeros))
    [-0.9189...]
    """

    def __init__(self, mean: jax.Array, log_std: jax.Array) -> None:
        self._mean = mean
        self._log_std = log_std

    def tree_flatten(self) -> tuple[tuple[jax.Array, jax.Array], None]:
        return (self._mean, self._log_std), None

    @classmethod
    def tree_unflatten(cls, _: None, arrays: tuple[jax.Array, jax.Array]) -> "SquashedNormal":
        return cls(*arrays)

    def mode(self) -> jax.Array:
        """The squashed mean, which serves as the greedy action."""
        return jnp.tanh(self._mean)

    def sample(self, *, seed: jax.Array) -> jax.Array:
        return self.sample_and_log_prob(seed=seed)[0]

    def from_noise(self, noise: jax.Array) -> jax.Array:
        """The sample that this standard normal `noise` gives."""
        return jnp.tanh(self._mean + jnp.exp(self._log_std) * noise)

    def sample_and_log_prob(self, *, seed: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Finite even where tanh rounds to ±1, since it never inverts tanh."""
        noise = jax.random.normal(seed, self._mean.shape, self._mean.dtype)
        raw = self._mean + jnp.exp(self._log_std) * noise
        return jnp.tanh(raw), self._log_prob(noise, raw)

    def log_prob(self, action: jax.Array) -> jax.Array:
        """Actions of exactly ±1, which data sets hold, count as lying just inside."""
        return self.log_prob_before_tanh(jnp.arctanh(jnp.clip(action, -1 + 1e-6, 1 - 1e-6)))

    def entropy(self) -> jax.Array:
        """By Gauss-Hermite quadrature, as it has no closed form."""
        points, weights = map(jnp.float32, np.polynomial.hermite_e.hermegauss(32))
        std = jnp.exp(self._log_std)
        log_probs = jax.vmap(lambda x: self._log_prob(jnp.full_like(std, x), self._mean + std * x))
        return -(weights / weights.sum()) @ log_probs(points)

    def kl_divergence(self, other: "SquashedNormal") -> jax.Array:
        """KL(self || other), exactly: tanh is invertible, so it is that of the Gaussians."""
        log_ratio = self._log_std - other._log_std
        gap = (self._mean - other._mean) * jnp.exp(-other._log_std)
        return flat((jnp.expm1(2 * log_ratio) + jnp.square(gap)) / 2 - log_ratio).sum(axis=1)

    def log_prob_before_tanh(self, raw: jax.Array) -> jax.Array:
        """The log-probability of the action `tanh(raw)`."""
        return self._log_prob((raw - self._mean) * jnp.exp(-self._log_std), raw)

    def _log_prob(self, noise: jax.Array, raw: jax.Array) -> jax.Array:
        log_prob = jax.scipy.stats.norm.logpdf(noise) - self._log_std
        return flat(log_prob - log_tanh_slope(raw)).sum(axis=1)


def log_tanh_slope(raw: jax.Array) -> jax.Array:
    return 2 * (math.log(2) - raw - nn.softplus(-2 * raw))


def _bounded(raw: jax.Array) -> jax.Array:
    """Smoothly to [-5, 2], since a clip would lose the gradient. It starts near -0.6."""
    return -5 + 7 * nn.sigmoid(raw + 0.5)


class SoftActor(Network):
    """Maps a batch to a `SquashedNormal` whose std depends on the state, or to a categorical.

    `log_std` maps the head's outputs to the log of that std.

    >>> model = actors.SoftActor(jaxrl.Box(-1, 1, (2,)), networks.MLP())
    >>> action, log_prob = model.apply(model.init(key, obs), obs).sample_and_log_prob(seed=key)
    """

    action_space: Space
    torso: nn.Module
    log_std: Callable[[jax.Array], jax.Array] = dataclasses.field(default=_bounded, kw_only=True)

    @nn.compact
    def __call__(self, obs: Any) -> "SquashedNormal | distrax.Distribution":
        space = self.action_space
        features = features_of(self.torso, unprivileged(obs))
        if isinstance(space, Discrete):
            logits = masked(_outputs(features, space.n), masks.of_inputs(space, obs))
            return _distributions().categorical(logits)
        mean, raw_std = jnp.unstack(_outputs(features, 2, *space.shape), axis=1)
        return SquashedNormal(mean, self.log_std(raw_std))


class BoundedActor(Network):
    """Maps a batch to a categorical, or to a Gaussian whose mean is in [-1, 1].

    The Gaussian is not squashed, so actions at the bounds have an ordinary likelihood. Its std
    is learned, and the same in every state.

    >>> model = actors.BoundedActor(jaxrl.Box(-1, 1, (2,)), networks.MLP())
    >>> log_prob = model.apply(model.init(key, obs), obs).log_prob(jnp.ones((8, 2)))
    """

    action_space: Space
    torso: nn.Module

    @nn.compact
    def __call__(self, obs: Any) -> "distrax.Distribution":
        space = self.action_space
        features = features_of(self.torso, unprivileged(obs))
        if not isinstance(space, Box):
            return PolicyHead(space)(features, masks.of_inputs(space, obs))
        mean = jnp.tanh(_outputs(features, *space.shape))
        log_std = self.param("log_std", nn.initializers.zeros, space.shape, jnp.float32)
        return _distributions().normal(mean, jnp.exp(jnp.clip(log_std, -5, 2)))


class DeterministicActor(Network):
    """Maps a batch to box actions in [-1, 1].

    >>> model = actors.DeterministicActor(jaxrl.Box(-1, 1, (2,)), networks.MLP())
    >>> model.apply(model.init(key, obs), obs).shape
    (8, 2)
    """

    action_space: Space
    torso: nn.Module

    @nn.compact
    def __call__(self, obs: Any) -> jax.Array:
        features = features_of(self.torso, unprivileged(obs))
        return jnp.tanh(_outputs(features, *self.action_space.shape))


def epsilon_greedy(
    values: jax.Array, epsilon: ArrayLike, key: jax.Array | None, mask: jax.Array | None = None
) -> jax.Array:
    """The best action of each row, or with probability `epsilon` any. Greedy without a key.

    With a `mask`, as from `spec.allowed(obs)`, only the actions that it allows are chosen.

    >>> print(actors.epsilon_greedy(jnp.array([[1.0, 2.0], [4.0, 3.0]]), 0.1, None))
    [1 0]
    """
    values = values if mask is None else jnp.where(mask, values, -jnp.inf)
    best = values.argmax(axis=1).astype(jnp.int32)
    if key is None:
        return best
    explore, which = jax.random.uniform(key, (2, len(values)), jnp.float32)
    if mask is None:
        return jnp.where(explore < epsilon, (which * values.shape[1]).astype(jnp.int32), best)
    rank = jnp.cumsum(mask, axis=1)
    drawn = (rank > (which * rank[:, -1])[:, None]).argmax(axis=1).astype(jnp.int32)
    return jnp.where(explore < epsilon, drawn, best)
