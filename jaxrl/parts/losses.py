"""Advantages, losses and diagnostics, as free functions of arrays."""

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

__all__ = ["approx_kl", "clipped_surrogate", "explained_variance", "gae", "value_loss"]


def gae(
    reward: jax.Array,
    value: jax.Array,
    next_value: jax.Array,
    terminated: jax.Array,
    truncated: jax.Array,
    gamma: ArrayLike,
    gae_lambda: ArrayLike,
) -> jax.Array:
    """Generalised advantage estimates (Schulman et al., 2016) for arrays shaped (time, ...).

    `next_value` is the value of the true next observation. It is bootstrapped from unless the
    episode terminated, and either flag cuts the trace:

        delta[t] = reward[t] + gamma * (1 - terminated[t]) * next_value[t] - value[t]
        A[t] = delta[t] + gamma * gae_lambda * (1 - done[t]) * A[t + 1]
    """
    chex.assert_equal_shape([reward, value, next_value, terminated, truncated])
    delta = reward + gamma * jnp.where(terminated, 0, next_value) - value
    decay = jnp.where(jnp.logical_or(terminated, truncated), 0, gamma * gae_lambda)

    def step(later: jax.Array, now: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        advantage = now[0] + now[1] * later
        return advantage, advantage

    return jax.lax.scan(step, jnp.zeros_like(delta[0]), (delta, decay), reverse=True)[1]


def clipped_surrogate(ratio: jax.Array, advantage: jax.Array, clip: ArrayLike) -> jax.Array:
    """PPO's policy loss (Schulman et al., 2017): -mean(min(r A, clip(r, 1 ± clip) A))."""
    chex.assert_equal_shape([ratio, advantage])
    clipped = jnp.clip(ratio, 1 - clip, 1 + clip)
    return -jnp.minimum(ratio * advantage, clipped * advantage).mean()


def value_loss(value: jax.Array, target: jax.Array) -> jax.Array:
    """Half the mean squared error. No gradient flows into `target`."""
    chex.assert_equal_shape([value, target])
    return 0.5 * jnp.square(value - jax.lax.stop_gradient(target)).mean()


def approx_kl(log_ratio: jax.Array) -> jax.Array:
    """KL(old || new) from the old policy's samples: mean(r - 1 - log r), with r = new / old."""
    return (jnp.expm1(log_ratio) - log_ratio).mean()


def explained_variance(value: jax.Array, target: jax.Array) -> jax.Array:
    """1 - Var(target - value) / Var(target): 1 for a perfect critic, 0 for constant targets."""
    chex.assert_equal_shape([value, target])
    varies = target.var() > 1e-12
    return jnp.where(varies, 1 - (target - value).var() / jnp.where(varies, target.var(), 1), 0)
