"""Learned models of an env: PETS's ensemble of Gaussians (Chua et al., 2018), and a latent one."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxrl._core import Box, Spec, Struct, field
from jaxrl._core.spec import encode
from jaxrl._utils.errors import ConfigError, unknown
from jaxrl.parts import critics, networks
from jaxrl.parts.normalizers import Moments

__all__ = [
    "Ensemble",
    "LatentEncoder",
    "LatentModel",
    "Prediction",
    "Termination",
    "check_termination",
    "terminated",
]

#: When a model's rollout ends. None is never, as in `RAVL(termination=None)`. Otherwise "learned",
#: "hopper", "walker2d", "ant", or a JAX function from one raw observation to a boolean.
Termination = str | Callable[[Any], jax.Array] | None

# Gymnasium's own, for its default observations, which begin with a height and an angle.
_RULES: dict[str, Callable[[Any], jax.Array]] = {
    "hopper": lambda x: (x[0] <= 0.7) | (jnp.abs(x[1]) >= 0.2) | (jnp.abs(x[1:]).max() >= 100),
    "walker2d": lambda x: (x[0] <= 0.8) | (x[0] >= 2) | (jnp.abs(x[1]) >= 1),
    "ant": lambda x: (x[0] < 0.2) | (x[0] > 1),
}


class Prediction(NamedTuple):
    """One step of a model, for a batch.

    >>> zeros = jnp.zeros(8)
    >>> step = dynamics.Prediction(obs, reward=zeros, termination=zeros, uncertainty=zeros)
    """

    next_obs: Any
    reward: jax.Array
    termination: jax.Array  # its probability
    uncertainty: jax.Array  # MOPO's: the largest norm of any model's standard deviations


class Ensemble(Struct):
    """`size` models of the change in an observation, the reward, and whether the episode ends.

    Observations are as networks take them, and actions are of a `Box`. Each model predicts a mean
    and a standard deviation, in the units of `scale`: the `Moments` of the `outcomes` so far.

    >>> model = dynamics.Ensemble(spec=jaxrl.Spec.of(pendulum), size=3, torso=networks.MLP())
    >>> params, scale = model.init(key)
    >>> now, action, reward, next_obs = data.obs, data.action / 2, data.reward, data.next_obs
    >>> outcomes = model.outcomes(now, reward, next_obs)
    >>> scale = scale.update(outcomes)
    >>> loss, metrics = model.loss(params, scale, now, action, outcomes, data.terminated)
    >>> model.step(params, scale, now, action, key).next_obs.shape
    (2000, 3)
    """

    spec: Spec = field(static=True)
    size: int = field(default=5, static=True, min=1)
    torso: nn.Module = field(default=networks.MLP((200,) * 4, "silu"), static=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.spec.action, Box):
            raise ConfigError(f"A dynamics model needs Box actions, not {self.spec.action}.")
        if any(not jnp.issubdtype(x.dtype, jnp.floating) for x in self._entries):
            raise ConfigError(
                f"A Gaussian dynamics model cannot predict the ids in {self.spec.observation}. "
                "Declare them as Discrete or as floats, or choose a model-free agent."
            )

    def init(self, key: jax.Array) -> tuple[Any, Moments]:
        """The params, and a `scale` that has seen nothing."""
        action = jnp.zeros((1, *self.spec.action.shape), jnp.float32)
        return networks.init(self._network, key, self.spec, action), Moments.init((self._width,))

    def outcomes(self, obs: Any, reward: jax.Array, next_obs: Any) -> jax.Array:
        """What is predicted, shaped (batch, feature): the observation's change, then the reward."""
        changes = jax.tree.map(lambda now, then: networks.flat(then - now), obs, next_obs)
        return jnp.column_stack([*jax.tree.leaves(changes), reward])

    def loss(
        self,
        params: Any,
        scale: Moments,
        obs: Any,
        action: jax.Array,
        outcomes: jax.Array,
        terminated: jax.Array,
    ) -> tuple[jax.Array, dict[str, jax.Array]]:
        """Beta-NLL (Seitzer et al., 2022), with the metrics "model_loss" and "model_error".

        Each term of the negative log-likelihood is weighted by its standard deviation. Otherwise
        the features that are easy to predict would take nearly all of the gradient.
        """
        mean, log_std, logit = self._predict(params, obs, action)
        error = mean - ((outcomes - scale.mean[None]) / scale.std[None])[None]
        ending = optax.sigmoid_binary_cross_entropy(logit, terminated[None].astype(jnp.float32))
        nll = jnp.square(error * jnp.exp(-log_std)) / 2 + log_std
        loss = (jax.lax.stop_gradient(jnp.exp(log_std)) * nll).mean() + ending.mean()
        return loss, {"model_loss": nll.mean(), "model_error": jnp.square(error).mean()}

    def step(
        self, params: Any, scale: Moments, obs: Any, action: jax.Array, key: jax.Array
    ) -> Prediction:
        """A sample for each row, from a model that is drawn for that row."""
        model_key, noise_key = jax.random.split(key)
        mean, log_std, logit = self._predict(params, obs, action)
        std = jnp.exp(log_std)
        rows = jnp.arange(len(action))
        which = jax.random.randint(model_key, rows.shape, 0, self.size)
        noise = jax.random.normal(noise_key, mean.shape[1:], mean.dtype)
        drawn = scale.mean[None] + scale.std[None] * (mean[which, rows] + std[which, rows] * noise)
        entries, structure = jax.tree.flatten(obs)
        *changes, reward = jnp.split(drawn, np.cumsum([x[0].size for x in entries]), axis=1)
        moved = [x + change.reshape(x.shape) for x, change in zip(entries, changes, strict=True)]
        return Prediction(
            next_obs=jax.tree.unflatten(structure, moved),
            reward=reward[:, 0],
            termination=jax.nn.sigmoid(logit[which, rows]),
            uncertainty=jnp.linalg.norm(std * scale.std[None, None], axis=2).max(axis=0),
        )

    def _predict(self, params: Any, obs: Any, action: jax.Array) -> tuple[jax.Array, ...]:
        outputs = self._network.apply(params, obs, action)
        mean, raw_std = jnp.split(outputs[..., :-1], 2, axis=2)
        # A smooth bound to [-5, 1], since a clip would lose the gradient. It starts near 0.
        return mean, -5 + 6 * nn.sigmoid(raw_std + 1.6), outputs[..., -1]

    @property
    def _network(self) -> critics.Ensemble:
        return critics.Ensemble(self.spec.action, self.size, self.torso, atoms=2 * self._width + 1)

    @property
    def _entries(self) -> list[Any]:
        shapes = jax.eval_shape(lambda: encode(self.spec.observation, self.spec.zeros()))
        return jax.tree.leaves(shapes)

    @property
    def _width(self) -> int:
        return sum(math.prod(x.shape) for x in self._entries) + 1


def terminated(rule: Termination, obs: Any) -> jax.Array:
    """Whether each of a batch of raw observations ends its episode, by a rule that is not learned.

    >>> print(dynamics.terminated(lambda x: x[0] < 0, jnp.array([[1.0], [-1.0]])))
    [False  True]
    """
    if rule is None:
        return jnp.zeros(len(jax.tree.leaves(obs)[0]), bool)
    ended = jnp.asarray(jax.vmap(_RULES[rule] if isinstance(rule, str) else rule)(obs), bool)
    if ended.ndim != 1:
        raise ConfigError(f"termination must give one boolean, but gave shape {ended.shape[1:]}.")
    return ended


def check_termination(rule: Any, data: Any = None) -> None:
    """Raise a `ConfigError` unless `rule` is a `Termination` that agrees with the `data`.

    >>> dynamics.check_termination(None, data)
    """
    if not (rule is None or callable(rule) or rule in (*_RULES, "learned")):
        raise unknown("termination", rule, (*_RULES, "learned"))
    if rule == "learned" or not isinstance(getattr(data, "terminated", None), np.ndarray):
        return
    ends = np.flatnonzero(data.terminated)
    others = np.flatnonzero(~data.terminated)
    remedy = f"a function of one observation, one of {', '.join(_RULES)}, or 'learned'."
    if rule is None:
        if len(ends):
            raise ConfigError(
                f"The data has {len(ends):,} terminations, so model rollouts need a termination "
                f"rule. Set termination to {remedy}"
            )
        return
    if isinstance(rule, str) and not (isinstance(data.obs, np.ndarray) and data.obs.ndim == 2):
        raise ConfigError(f"termination={rule!r} needs observations that are vectors.")
    for rows, expected, most in (ends, True, 0.5), (others, False, 0.05):
        sample = rows[:: len(rows) // 1000 + 1]
        with jax.ensure_compile_time_eval():  # The data may be a constant of a traced function.
            found = terminated(rule, jax.tree.map(lambda x, i=sample: x[i], data.next_obs))
        if len(rows) and (wrong := np.mean(np.asarray(found) != expected)) > most:
            raise ConfigError(
                f"The termination rule is wrong on {wrong:.0%} of the data's steps that "
                f"{'do' if expected else 'do not'} terminate. Set termination to {remedy}"
            )


class LatentEncoder(networks.Network):
    """Maps a batch to TD-MPC2's latents: a softmax over each group of eight numbers (SimNorm).

    The torso gets no privileged entry of the observation.

    >>> model = dynamics.LatentEncoder(networks.MLP(), size=16)
    >>> print(model.apply(model.init(key, obs), obs)[0].sum().round())
    2.0
    """

    torso: nn.Module
    size: int

    @nn.compact
    def __call__(self, obs: Any) -> jax.Array:
        features = networks.flat(networks.features_of(self.torso, networks.unprivileged(obs)))
        x = nn.LayerNorm()(networks.dense(self.size, 1.0)(features))
        return jax.nn.softmax(x.reshape(len(x), -1, 8)).reshape(x.shape)


class LatentModel(networks.Network):
    """The dynamics, reward and termination on those latents, each with `layers` of its own.

    >>> model, z = dynamics.LatentModel(networks.MLP(), size=16), jnp.zeros((8, 16))
    >>> action = jnp.zeros((8, 1))
    >>> model.apply(model.init(key, z, action), z, action, method="next").shape
    (8, 16)
    """

    layers: nn.Module
    size: int
    atoms: int = 101

    def setup(self) -> None:
        self.dynamics = LatentEncoder(self.layers.clone(name=None), self.size)
        self.rewards = nn.Sequential([self.layers.clone(name=None), networks.dense(self.atoms, 0)])
        self.endings = nn.Sequential([self.layers.clone(name=None), networks.dense(1, 0)])

    def __call__(self, z: jax.Array, action: jax.Array) -> tuple[jax.Array, ...]:
        return self.next(z, action), self.reward(z, action), self.termination(z)

    def next(self, z: jax.Array, action: jax.Array) -> jax.Array:
        return self.dynamics((z, action))

    def reward(self, z: jax.Array, action: jax.Array) -> Any:
        """Logits, for a `distributional.SymlogHead`."""
        return self.rewards([z, action])

    def termination(self, z: jax.Array) -> Any:
        """The logit of the episode's having terminated there."""
        return self.endings(z)[:, 0]
