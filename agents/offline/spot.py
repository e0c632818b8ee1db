"""Supported Policy Optimization (Wu et al., 2022, arXiv:2202.06239)."""

import math
from typing import ClassVar

import jax
import jax.numpy as jnp

from jaxrl import Clock, ConfigError, Spec, field
from jaxrl.agents.base import FineTuningAgent
from jaxrl.agents.td3bc import TD3BC, TD3BCState
from jaxrl.parts import actors, critics, losses, networks
from jaxrl.parts.updates import Metrics, Obs, Params, minimize
from jaxrl.sources import Transitions

__all__ = ["SPOT"]


class SPOT(TD3BC, FineTuningAgent):
    """SPOT, offline: TD3 whose actor keeps to actions that a VAE of the data finds likely.

    >>> run = jaxrl.train(agents.SPOT(), pendulum, data=data, steps=1_000)
    """

    density_weight: float = field(default=0.1, min=0, help="Lambda: the ELBO, beside Q / mean|Q|.")
    density_decay: float = field(
        default=0.0, min=0, max=1, help="Linear annealing: the fraction of lambda lost by the end."
    )
    kl_weight: float = field(default=0.5, min=0, help="Weight of the KL in the VAE's loss.")
    vae_sizes: tuple[int, ...] | None = field(
        default=None, static=True, min=1, help="The VAE's hidden_sizes, if unlike the actor's."
    )
    vae_rate_factor: float = field(default=1.0, min=0, help="Factor on the VAE's rate.")
    vae_steps: int | None = field(
        default=None, static=True, min=0, help="If set, the VAE learns first, alone, for so long."
    )
    actor_dropout: float = field(
        default=0.0, static=True, min=0, max=0.99, help="After each layer of an MLP."
    )

    alpha: ClassVar[float] = 1.0  # type: ignore[misc]
    adaptive_alpha: ClassVar[bool] = False  # type: ignore[misc]

    def actor(self, spec: Spec) -> actors.DeterministicActor:
        actor = super().actor(spec)
        if not self.actor_dropout:
            return actor
        if not isinstance(actor.torso, networks.MLP):
            raise ConfigError(
                f"actor_dropout={self.actor_dropout} is for an MLP, but the torso is a "
                f"{type(actor.torso).__name__}. Set actor_dropout=0."
            )
        return actor.clone(torso=actor.torso.clone(dropout=self.actor_dropout))

    def learning_rate_at(self, state: TD3BCState, clock: Clock) -> jax.Array:
        """Actor and critics wait for the VAE at a rate of zero, since a branch would be slower."""
        return super().learning_rate_at(state, clock) * (state.updates >= (self.vae_steps or 0))

    def vae(self, spec: Spec) -> tuple[critics.Ensemble, critics.Ensemble]:
        """The encoder of `(obs, action)`, and the decoder of `(obs, latent)`, twice as long."""
        size = math.prod(spec.action.shape)
        sizes = self.vae_sizes or self.hidden_sizes
        joint = networks.MLP(sizes, self.activation, dtype=self.dtype)
        torso = self.make_torso(spec)
        torso = torso.clone(hidden_sizes=sizes) if isinstance(self.network, str) else torso
        encoder = critics.Ensemble(spec.action, 1, torso, joint, atoms=4 * size)
        return encoder, encoder.clone(atoms=size)

    def init(self, key: jax.Array, spec: Spec) -> TD3BCState:
        keys = jax.random.split(key, 3)
        encoder, decoder = self.vae(spec)
        state = super().init(keys[0], spec)
        latent = jnp.zeros((1, 2 * math.prod(spec.action.shape)), jnp.float32)
        vae = {
            "encoder": critics.init(encoder, keys[1], spec),
            "decoder": networks.init(decoder, keys[2], spec, latent),
        }
        params = state.params | {"vae": vae}
        opt_state = state.opt_state | self.init_optimizers({"vae": vae})
        return state.replace(params=params, target_params=params, opt_state=opt_state)

    def negative_elbo(
        self, vae: Params, spec: Spec, obs: Obs, action: jax.Array, key: jax.Array
    ) -> jax.Array:
        """Both its terms are means over their dimensions, as in the authors' code."""
        encoder, decoder = self.vae(spec)
        mean, log_std = jnp.split(encoder.apply(vae["encoder"], obs, action)[0], 2, axis=1)
        log_std = jnp.clip(log_std, -4, 4)
        latent = mean + jnp.exp(log_std) * jax.random.normal(key, mean.shape, mean.dtype)
        decoded = jnp.tanh(decoder.apply(vae["decoder"], obs, latent)[0])
        kl = (jnp.square(mean) + jnp.expm1(2 * log_std)) / 2 - log_std
        return jnp.square(decoded - networks.flat(action)).mean() + self.kl_weight * kl.mean()

    def learn(
        self, state: TD3BCState, batch: Transitions, key: jax.Array, clock: Clock
    ) -> tuple[TD3BCState, Metrics]:
        def vae_loss(params: Params, state: TD3BCState) -> tuple[jax.Array, Metrics]:
            obs = self.inputs(state, batch.obs)
            loss = self.negative_elbo(params, state.spec, obs, batch.action, keys[0])
            return loss, {"vae_loss": loss}

        keys = jax.random.split(key, 3)
        rate = self.vae_rate_factor * super().learning_rate_at(state, clock)
        rate *= self.vae_steps is None or state.updates < self.vae_steps
        state, metrics = minimize(self.make_optimizer(rate), vae_loss, state, part="vae", key=key)
        weight = self.density_weight * (1 - self.density_decay * clock.progress)
        batch = batch.replace(extras=(weight, keys[1]))  # for `actor_loss`
        state, td3_metrics = super().learn(state, batch, keys[2], clock)
        return state, metrics | td3_metrics

    def actor_loss(
        self, params: Params, state: TD3BCState, batch: Transitions
    ) -> tuple[jax.Array, Metrics]:
        obs = self.inputs(state, batch.obs)
        action = self.actor(state.spec).apply(params, obs)
        q = self.actor_q(state, obs, action)
        weight, key = batch.extras
        penalty = self.negative_elbo(state.params["vae"], state.spec, obs, action, key)
        loss = weight * penalty - q.mean() / self.q_scale(state, obs)
        metrics = {"actor_loss": loss, "action_error": losses.action_error(action, batch.action)}
        return self.with_extension_loss(loss, metrics, lambda: action, batch.obs)
