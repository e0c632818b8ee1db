"""Flow matching (Lipman et al., 2023), for policies with several modes.

A velocity is any function of `(x, time)`, for a batch `x` and a `time` shaped (batch,).
"""

import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrl.parts import critics, networks

__all__ = ["VectorField", "integrate", "matching_loss"]

_Velocity = Callable[[jax.Array, jax.Array], jax.Array]


class VectorField(networks.Network):
    """Maps `(obs, x, time)` to an array shaped like `x`. With no time, it is a one-step policy.

    `x` reaches the torso as an action reaches that of a `critics.Ensemble`. The torso gets no
    privileged entry of the observation.

    >>> model, x = flows.VectorField(networks.MLP()), jnp.zeros((8, 3))
    >>> model.apply(model.init(key, obs, x, jnp.zeros(8)), obs, x, jnp.zeros(8)).shape
    (8, 3)
    """

    torso: nn.Module
    joint: nn.Module = networks.MLP()

    @nn.compact
    def __call__(self, obs: Any, x: jax.Array, time: jax.Array | None = None) -> jax.Array:
        given = networks.flat(x) if time is None else jnp.column_stack([networks.flat(x), time])
        features = critics.joint_features(self.torso, self.joint, networks.unprivileged(obs), given)
        return networks.dense(math.prod(x.shape[1:]), 0.1)(features).reshape(x.shape)


def matching_loss(velocity: _Velocity, samples: jax.Array, key: jax.Array) -> jax.Array:
    """The mean squared error of `velocity` on straight paths from Gaussian noise to `samples`.

    >>> loss = flows.matching_loss(lambda x, time: -x, jnp.zeros((8, 2)), key)
    """
    noise_key, time_key = jax.random.split(key)
    noise = jax.random.normal(noise_key, samples.shape, samples.dtype)
    time = jax.random.uniform(time_key, samples.shape[:1], samples.dtype)
    x = noise + time.reshape(-1, *[1] * (samples.ndim - 1)) * (samples - noise)
    return jnp.square(velocity(x, time) - (samples - noise)).mean()


def integrate(velocity: _Velocity, noise: jax.Array, steps: int = 10) -> jax.Array:
    """The samples to which Euler's method carries standard normal `noise`, from time 0 to 1.

    >>> print(flows.integrate(lambda x, time: x, jnp.ones((1, 1)), steps=2))
    [[2.25]]
    """

    def step(x: jax.Array, time: jax.Array) -> tuple[jax.Array, None]:
        return x + velocity(x, jnp.full(len(x), time)) / steps, None

    return jax.lax.scan(step, noise, jnp.arange(steps, dtype=noise.dtype) / steps)[0]
