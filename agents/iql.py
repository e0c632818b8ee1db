"""Implicit Q-Learning (Kostrikov et al., 2021, arXiv:2110.06169), also with discrete actions."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl import Clock, Discrete, Spec, field
from jaxrl.agents.base import ActorCriticState, ActOutput, FineTuningAgent, check_choice, shared
from jaxrl.parts import actors, critics, losses, networks, schedules, targets
from jaxrl.parts.updates import Metrics, Obs, Params, minimize
from jaxrl.sources import Transitions

__all__ = ["IQL"]


class IQL(FineTuningAgent):
    """IQL, offline: expectile regression of V, and advantage-weighted regression of the policy.

    >>> run = jaxrl.train(agents.IQL(expectile=0.9), pendulum, data=data, steps=1_000)
    """

    expectile: float = field(default=0.7, min=0, max=1, help="Expectile of Q that V fits.")
    inverse_temperature: float = shared("inverse_temperature", 3.0)
    max_weight: float = shared("max_weight", 100.0)
    actor_rate_decay: float = field(default=1.0, min=0, max=1, help="Actor's cosine annealing.")
    value_objective: str = field(
        default="expectile", static=True, help="expectile, or dual (f-DVL)."
    )
    dual_lambda: float = field(
        default=0.7, min=0.5, max=0.99, help="f-DVL's weight on the divergence. Higher raises V."
    )
    dual_divergence: str = field(default="chi2", static=True, help="chi2 or total_variation.")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice(self, "value_objective", "expectile", "dual")
        check_choice(self, "dual_divergence", "chi2", "total_variation")

    def actor(self, spec: Spec) -> actors.BoundedActor:
        return actors.BoundedActor(spec.action, self.make_torso(spec))

    def value(self, spec: Spec) -> critics.StateValue:
        return critics.StateValue(self.make_torso(spec, layer_norm=self.layer_norm))

    def init(self, key: jax.Array, spec: Spec) -> ActorCriticState:
        actor_key, critic_key, value_key = jax.random.split(key, 3)
        params = {
            "actor": networks.init(self.actor(spec), actor_key, spec),
            "critic": critics.init(self.critic(spec), critic_key, spec),
            "value": networks.init(self.value(spec), value_key, spec),
        }
        return ActorCriticState.init(self, key, spec, params)

    def act(
        self, state: ActorCriticState, memory: Any, obs: Obs, key: jax.Array | None
    ) -> ActOutput:
        policy = self.actor(state.spec).apply(state.params["actor"], self.inputs(state, obs))
        return policy.mode() if key is None else policy.sample(seed=key), memory, ()

    def learn(
        self, state: ActorCriticState, batch: Transitions, key: jax.Array, clock: Clock
    ) -> tuple[ActorCriticState, Metrics]:
        value = self.value(state.spec).apply
        obs = self.inputs(state, batch.obs)

        def value_loss(params: Params, state: ActorCriticState) -> tuple[jax.Array, Metrics]:
            error = target_q - value(params, obs)
            if self.value_objective == "dual":
                loss = losses.dual_value_loss(error, self.dual_lambda, self.dual_divergence)
            else:
                loss = losses.expectile_loss(error, self.expectile)
            return loss, {"value_loss": loss}

        def actor_loss(params: Params, state: ActorCriticState) -> tuple[jax.Array, Metrics]:
            advantage = target_q - value(state.params["value"], obs)
            log_weight = (self.inverse_temperature * advantage).clip(max=jnp.log(self.max_weight))
            policy = self.actor(state.spec).apply(params, obs)
            loss = -(jnp.exp(log_weight) * policy.log_prob(batch.action)).mean()
            error = losses.action_error(policy.mode(), batch.action)
            metrics = {"actor_loss": loss, "action_error": error}
            return self.with_extension_loss(loss, metrics, lambda: policy, batch.obs)

        target_q = self.q_values(state.target_params, state, batch).min(axis=0)
        rate = self.learning_rate_at(state, clock)
        cosine = schedules.Cosine(start=1.0, end=1 - self.actor_rate_decay)(clock.progress)
        optimizer = self.make_optimizer(rate)
        annealed = self.make_optimizer(rate * cosine)
        keys = jax.random.split(key, 3)
        # V goes first, and the other two learn from the new V.
        state, value_metrics = minimize(optimizer, value_loss, state, part="value", key=keys[0])
        state, actor_metrics = minimize(annealed, actor_loss, state, part="actor", key=keys[1])
        state, critic_metrics = minimize(
            optimizer, self.critic_loss, state, batch, part="critic", key=keys[2]
        )
        target = targets.follow(state.target_params, state.params["critic"], self.tau, clock)
        return state.replace(target_params=target), value_metrics | actor_metrics | critic_metrics

    def q_values(self, params: Params, state: ActorCriticState, batch: Transitions) -> jax.Array:
        q = self.critic(state.spec).apply(params, self.inputs(state, batch.obs), batch.action)
        return critics.chosen(q, batch.action) if isinstance(state.spec.action, Discrete) else q

    def discounted_next_value(self, state: ActorCriticState, batch: Transitions) -> jax.Array:
        next_obs = self.inputs(state, batch.next_obs)
        return batch.discount * self.value(state.spec).apply(state.params["value"], next_obs)

    def critic_loss(
        self, params: Params, state: ActorCriticState, batch: Transitions
    ) -> tuple[jax.Array, Metrics]:
        reward = state.reward_unit(batch.reward, self.reward_scale, self.reward_shift)
        q = self.q_values(params, state, batch)
        target = reward + self.discounted_next_value(state, batch)
        loss = losses.td_loss(q - target[None], batch.weight)
        return loss, {"critic_loss": loss, "q_value": q.mean()}
