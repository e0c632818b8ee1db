"""Supported Policy Optimization (Wu et al., 2022, arXiv:2202.06239)."""

import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxrl import Clock, Spec, field
from jaxrl.agents.base import shared
from jaxrl.agents.offline.td3bc import TD3BC
from jaxrl.parts import critics, losses, networks, replicas
from jaxrl.parts.updates import minimize
from jaxrl.sources import Mixed, Offline, Transitions

__all__ = ["SPOT"]


class SPOT(TD3BC):
    """SPOT, offline: TD3 whose actor keeps to actions that a VAE of the data finds likely.

    >>> run = jaxrl.train(agents.SPOT(), pendulum, data=data, steps=1_000)
    """

    density_weight: float = field(default=0.1, min=0, help="Lambda: the ELBO, beside Q / mean|Q|.")
    density_decay: float = field(
        default=0.0, min=0, max=1, help="Linear annealing: the fraction of lambda lost by the end."
    )
    kl_weight: float = field(default=0.5, min=0, help="Weight of the KL in the VAE's loss.")

    online: bool = shared("online", False)
    offline_share: float = shared("offline_share", 0.5)
    num_envs: int = shared("num_envs", 1)
    buffer_size: int = shared("buffer_size", 100_000)
    warmup_steps: int = shared("warmup_steps", 1000)
    updates_per_step: float = shared("updates_per_step", 1.0)

    alpha: ClassVar[float] = 1.0  # type: ignore[misc]
    adaptive_alpha: ClassVar[bool] = False  # type: ignore[misc]

    def source(self) -> Any:
        return Mixed.of(self).replace(random_warmup=False) if self.online else Offline.of(self)

    def vae(self, spec: Spec) -> tuple[Any, Any]:
        """The encoder of `(obs, action)`, and the decoder of `(obs, latent)`, twice as long."""
        size = math.prod(spec.action.shape)
        joint = networks.MLP(self.hidden_sizes, self.activation, dtype=self.dtype)
        encoder = critics.Ensemble(spec.action, 1, self.make_torso(spec), joint, atoms=4 * size)
        return encoder, encoder.clone(atoms=size)

    def init(self, key: jax.Array, spec: Spec) -> Any:
        keys = jax.random.split(key, 3)
        (encoder, decoder) = self.vae(spec)
        state = super().init(keys[0], spec)
        latent = jnp.zeros((1, encoder.atoms // 2), jnp.float32)
        action = jnp.zeros((1, *spec.action.shape), spec.action.dtype)
        vae = {
            "encoder": networks.init(encoder, keys[1], spec, action),
            "decoder": networks.init(decoder, keys[2], spec, latent),
        }
        params = state.params | {"vae": vae}
        opt_state = state.opt_state | {"vae": self.make_optimizer().init(vae)}
        return state.replace(params=params, target_params=params, opt_state=opt_state)

    def negative_elbo(
        self, vae: Any, spec: Spec, obs: Any, action: jax.Array, key: jax.Array
    ) -> jax.Array:
        """Both its terms are means over their dimensions, as in the authors' code."""
        encoder, decoder = self.vae(spec)
        mean, log_std = jnp.split(encoder.apply(vae["encoder"], obs, action)[0], 2, axis=1)
        log_std = jnp.clip(log_std, -4, 4)
        latent = mean + jnp.exp(log_std) * jax.random.normal(key, mean.shape, mean.dtype)
        decoded = jnp.tanh(decoder.apply(vae["decoder"], obs, latent)[0])
        kl = (jnp.square(mean) + jnp.expm1(2 * log_std)) / 2 - log_std
        return jnp.square(decoded - networks.flat(action)).mean() + self.kl_weight * kl.mean()

    def learn(self, state: Any, batch: Transitions, key: jax.Array, clock: Clock) -> Any:
        def vae_loss(params: Any, state: Any) -> Any:
            obs = self.inputs(state, batch.obs)
            loss = self.negative_elbo(params, state.spec, obs, batch.action, keys[0])
            return loss, {"vae_loss": loss}

        keys = jax.random.split(key, 3)
        rate = self.learning_rate_at(state, clock)
        state, metrics = minimize(self.make_optimizer(rate), vae_loss, state, part="vae", key=key)
        weight = self.density_weight * (1 - self.density_decay * clock.progress)
        batch = batch.replace(extras=(weight, keys[1]))  # for `actor_loss`
        state, more = super().learn(state, batch, keys[2], clock)
        return state, metrics | more

    def actor_loss(self, params: Any, state: Any, batch: Transitions) -> Any:
        obs = self.inputs(state, batch.obs)
        actor = self.actor(state.spec).apply
        critic = self.critic(state.spec).clone(size=1).apply
        action = actor(params, obs)
        first = jax.tree.map(lambda weights: weights[:1], state.params["critic"])
        q = critic(first, obs, action)
        fixed = critic(first, obs, actor(state.params["actor"], obs))
        size = replicas.mean(jnp.abs(fixed).mean()) + 1e-6
        (weight, key) = batch.extras
        unlikely = self.negative_elbo(state.params["vae"], state.spec, obs, action, key)
        loss = weight * unlikely - q.mean() / size
        return self.with_extension_loss(
            loss,
            {"actor_loss": loss, "action_error": losses.action_error(action, batch.action)},
            lambda: action,
            batch.obs,
        )
