"""Flow policies: flow matching (Lipman et al., 2023), and SAC Flow's noisy, gated flow.

A velocity is any function of `(x, time)`, for a batch `x` and a `time` shaped (batch,).
"""

import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrl._core import Struct, field
from jaxrl.parts import actors, critics, networks

__all__ = ["FlowActor", "NoisyFlow", "VectorField", "integrate", "matching_loss"]

_Velocity = Callable[[jax.Array, jax.Array], jax.Array]
_OPEN = 5.0  # added to a gate's logit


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


class NoisyFlow(Struct):
    """The distribution of tanh(x), after x has taken noisy Euler steps from standard normal noise.

    >>> model = flows.FlowActor(jaxrl.Box(-1, 1, (2,)), networks.MLP())
    >>> model.apply(model.init(key, obs), obs).mode().shape
    (8, 2)
    """

    context: jax.Array  # (branch, batch, width): the observation's part in the hidden layers
    log_std: jax.Array  # of each step's noise
    weights: dict[str, jax.Array]
    shape: tuple[int, ...] = field(static=True)  # of an action

    def mode(self) -> jax.Array:
        """The end of the path with no noise."""
        return self._shaped(self._end(jnp.zeros(self._noise_shape, jnp.float32)))

    def sample(self, *, seed: jax.Array) -> jax.Array:
        return self.sample_and_log_prob(seed=seed)[0]

    def sample_and_log_prob(self, *, seed: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The log-density is that of the whole path, whose last point is squashed."""
        noise = jax.random.normal(seed, self._noise_shape, jnp.float32)
        x = self._end(noise)
        path = jax.scipy.stats.norm.logpdf(noise).sum(axis=0) - (len(noise) - 1) * self.log_std
        return self._shaped(x), (path - actors.log_tanh_slope(x)).sum(axis=1)

    @property
    def _noise_shape(self) -> tuple[int, ...]:
        return len(self.weights["time"]) + 1, *self.log_std.shape

    def _shaped(self, x: jax.Array) -> jax.Array:
        return jnp.tanh(x).reshape(len(x), *self.shape)

    def _end(self, noise: jax.Array) -> jax.Array:
        def step(x: jax.Array, now: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
            hidden = nn.swish(self.context + x[None] @ weights["input"] + now[0])
            velocity, *gate = hidden @ weights["output"] + weights["bias"]
            velocity = nn.sigmoid(gate[0] + _OPEN) * (velocity - x) if gate else velocity
            return x + velocity / len(weights["time"]) + jnp.exp(self.log_std) * now[1], None

        weights = self.weights
        return jax.lax.scan(step, noise[0], (weights["time"], noise[1:]), unroll=4)[0]


class FlowActor(networks.Network):
    """Maps a batch to a `NoisyFlow`, whose velocity has one hidden layer beyond the torso.

    If it is `gated`, the velocity is gate x (candidate - x), as in a GRU. Each has such a layer.

    >>> model = flows.FlowActor(jaxrl.Box(-1, 1, (2,)), networks.MLP())
    >>> action, log_prob = model.apply(model.init(key, obs), obs).sample_and_log_prob(seed=key)
    """

    action_space: Any  # a `Box`
    torso: nn.Module
    width: int = 64
    steps: int = 4
    gated: bool = True

    @nn.compact
    def __call__(self, obs: Any) -> NoisyFlow:
        features = networks.flat(networks.features_of(self.torso, networks.unprivileged(obs)))
        size = math.prod(self.action_space.shape)
        branches = 1 + self.gated
        context = networks.dense(branches * self.width, 1.0, name="context")(features)
        shapes = {  # with the standard deviation of each at the start
            "input": ((branches, size, self.width), size**-0.5),
            "time": ((self.steps, branches, 1, self.width), 0.1),
            "output": ((branches, self.width, size), 0.01),
            "bias": ((branches, 1, size), 0.0),
        }
        weights = {
            name: self.param(name, nn.initializers.normal(std), shape, jnp.float32)
            for name, (shape, std) in shapes.items()
        }
        raw_std = networks.dense(size, 0.01, name="log_std")(features)
        return NoisyFlow(
            context=context.reshape(-1, branches, self.width).swapaxes(0, 1),
            log_std=-1.5 + 3.5 * jnp.tanh(raw_std),
            weights=weights,
            shape=self.action_space.shape,
        )
