"""Batch renormalisation."""

import flax.linen as nn
import jax
import jax.numpy as jnp


class BatchRenorm(nn.Module):
    """Batch renormalisation (Ioffe, 2017) of features shaped (batch, feature).

    In train mode it is BatchNorm for `warmup` steps. After them it corrects the result towards what
    the running statistics would give, by a ratio within [1/3, 3] and a shift within ±5.

    >>> layer = networks.BatchRenorm()
    >>> layer.apply(layer.init(key, obs), obs).shape
    (8, 4)
    """

    momentum: float = 0.99
    warmup: int = 100_000

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        row = (1, x.shape[1])
        x = x.astype(jnp.float32)
        mean = self.variable("batch_stats", "mean", jnp.zeros, row, jnp.float32)
        var = self.variable("batch_stats", "var", jnp.ones, row, jnp.float32)
        steps = self.variable("batch_stats", "steps", jnp.zeros, (), jnp.float32)
        scale = self.param("scale", nn.initializers.ones, row, jnp.float32)
        bias = self.param("bias", nn.initializers.zeros, row, jnp.float32)
        running = jax.lax.rsqrt(var.value + 1e-3)
        if not train:
            return (x - mean.value) * (running * scale) + bias
        batch_mean = x.mean(axis=0, keepdims=True)
        batch_var = jnp.square(x - batch_mean).mean(axis=0, keepdims=True)
        batch_scale = jax.lax.rsqrt(batch_var + 1e-3)
        is_warm = steps.value >= self.warmup
        ratio = jnp.where(is_warm, jnp.clip(running / batch_scale, 1 / 3, 3), 1)
        shift = jnp.where(is_warm, jnp.clip((batch_mean - mean.value) * running, -5, 5), 0)
        ratio, shift = jax.lax.stop_gradient((ratio, shift))
        mean.value += (1 - self.momentum) * (batch_mean - mean.value)
        var.value += (1 - self.momentum) * (batch_var - var.value)
        steps.value = jnp.minimum(steps.value + 1, self.warmup)
        return (x - batch_mean) * (batch_scale * ratio * scale) + (shift * scale + bias)
