"""TD3+BC (Fujimoto and Gu, 2021, arXiv:2106.06860): TD3 whose actor stays near the data."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl import Box, Clock, Spec, field
from jaxrl.agents.base import ActorCriticState, ActOutput, OfflineAgent, shared
from jaxrl.parts import actors, critics, losses, networks, replicas, targets
from jaxrl.parts.updates import Metrics, Obs, Params, every, minimize
from jaxrl.sources import Transitions

__all__ = ["TD3BC", "TD3BCState"]


class TD3BCState(ActorCriticState):
    """Its `target_params` are "actor" and "critic", like its `params`.

    >>> target_actor = agents.TD3BC().init(key, jaxrl.Spec.of(pendulum)).target_params["actor"]
    """

    least_error: jax.Array  # of the actor on a batch, which bounds the variance of the actions


class TD3BC(OfflineAgent):
    """TD3+BC, offline: TD3 with a behaviour cloning term in the actor's loss.

    >>> run = jaxrl.train(agents.TD3BC(), pendulum, data=data, steps=1_000)
    """

    alpha: float = field(default=2.5, min=0, help="Weight of Q / mean|Q| beside cloning. 0 clones.")
    adaptive_alpha: bool = field(default=False, static=True, help="Lower alpha on narrow data.")
    target_noise: float = shared("target_noise", 0.2)
    target_noise_clip: float = shared("target_noise_clip", 0.5)
    policy_delay: int = shared("policy_delay", 2)
    actor_rate_factor: float = field(default=1.0, min=0, help="Factor on the actor's rate.")

    action_spaces = (Box,)

    def actor(self, spec: Spec) -> actors.DeterministicActor:
        return actors.DeterministicActor(spec.action, self.make_torso(spec))

    def init(self, key: jax.Array, spec: Spec) -> TD3BCState:
        actor_key, critic_key = jax.random.split(key)
        params = {
            "actor": networks.init(self.actor(spec), actor_key, spec),
            "critic": critics.init(self.critic(spec), critic_key, spec),
        }
        return TD3BCState.init(
            self, key, spec, params, target_params=params, least_error=jnp.float32(1)
        )

    def noisy(self, action: jax.Array, key: jax.Array) -> jax.Array:
        noise = self.target_noise * jax.random.normal(key, action.shape, action.dtype)
        noise = jnp.clip(noise, -self.target_noise_clip, self.target_noise_clip)
        return jnp.clip(action + noise, -1, 1)

    def act(self, state: TD3BCState, memory: Any, obs: Obs, key: jax.Array | None) -> ActOutput:
        action = self.actor(state.spec).apply(state.params["actor"], self.inputs(state, obs))
        return action if key is None else self.noisy(action, key), memory, ()

    def learn(
        self, state: TD3BCState, batch: Transitions, key: jax.Array, clock: Clock
    ) -> tuple[TD3BCState, Metrics]:
        def update_actor(state: TD3BCState) -> tuple[TD3BCState, Metrics]:
            optimizer = self.make_optimizer(rate * self.actor_rate_factor)
            state, metrics = minimize(
                optimizer, self.actor_loss, state, batch, part="actor", key=key
            )
            target = targets.follow(state.target_params, state.params, self.tau, clock)
            least = jnp.minimum(state.least_error, replicas.mean(metrics["action_error"]))
            return state.replace(target_params=target, least_error=least), metrics

        rate = self.learning_rate_at(state, clock)
        state, metrics = minimize(
            self.make_optimizer(rate), self.critic_loss, state, batch, key, part="critic", key=key
        )
        state, actor_metrics = every(clock, self.policy_delay, update_actor, state)
        return state, metrics | actor_metrics

    def critic_loss(
        self, params: Params, state: TD3BCState, batch: Transitions, key: jax.Array
    ) -> tuple[jax.Array, Metrics]:
        critic = self.critic(state.spec).apply
        next_obs = self.inputs(state, batch.next_obs)
        next_action = self.actor(state.spec).apply(state.target_params["actor"], next_obs)
        next_action = self.noisy(next_action, key)
        next_q = critic(state.target_params["critic"], next_obs, next_action).min(axis=0)
        target = self.scaled_td_target(state, batch, self.penalized(next_q, next_action, batch))
        q = critic(params, self.inputs(state, batch.obs), batch.action)
        loss = losses.td_loss(q - target[None], batch.weight)
        return loss, {"critic_loss": loss, "q_value": q.mean()}

    def penalized(self, next_q: jax.Array, next_action: jax.Array, batch: Transitions) -> jax.Array:
        """TD3+BC has no penalty in the TD target. ReBRAC has one."""
        return next_q

    def actor_loss(
        self, params: Params, state: TD3BCState, batch: Transitions
    ) -> tuple[jax.Array, Metrics]:
        obs = self.inputs(state, batch.obs)
        action = self.actor(state.spec).apply(params, obs)
        q = self.actor_q(state, obs, action)
        error = losses.action_error(action, batch.action)
        alpha = self.alpha * state.least_error if self.adaptive_alpha else self.alpha
        loss = error - alpha * q.mean() / self.q_scale(state, obs)
        metrics = {"actor_loss": loss, "action_error": error}
        return self.with_extension_loss(loss, metrics, lambda: action, batch.obs)

    def actor_q(self, state: TD3BCState, obs: Obs, action: jax.Array) -> jax.Array:
        """The Q that the actor maximises: the first critic's."""
        first_critic = jax.tree.map(lambda weights: weights[:1], state.params["critic"])
        return self.critic(state.spec).clone(size=1).apply(first_critic, obs, action)

    def q_scale(self, state: TD3BCState, obs: Obs) -> jax.Array:
        """mean|Q| of the policy's actions. It has no gradient, since the weights are `state`'s."""
        action = self.actor(state.spec).apply(state.params["actor"], obs)
        return replicas.mean(jnp.abs(self.actor_q(state, obs, action)).mean()) + 1e-6
