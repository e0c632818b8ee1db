"""Critic Regularized Regression (Wang et al., 2020, arXiv:2006.15134), also with discrete actions.

AWAC (Nair et al., 2020) is `CRR(num_actions=1, inverse_temperature=3, max_weight=100)`.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl import Clock, Discrete, Spec, field
from jaxrl.agents.base import ActorCriticState, ActOutput, FineTuningAgent, check_choice, shared
from jaxrl.parts import actors, critics, losses, networks, targets
from jaxrl.parts.updates import Metrics, Obs, Params, minimize
from jaxrl.sources import Transitions

__all__ = ["CRR"]


class CRR(FineTuningAgent):
    """CRR, offline: cloning, weighted by each action's advantage over the policy's value.

    >>> run = jaxrl.train(agents.CRR(weighting="binary"), pendulum, data=data, steps=1_000)
    """

    target_period: int = shared("target_period", 1)
    weighting: str = field(default="exp", static=True, help="Advantage weights: exp or binary.")
    inverse_temperature: float = shared("inverse_temperature", 1.0)
    max_weight: float = shared("max_weight", 20.0)
    num_actions: int = field(
        default=4, static=True, min=1, help="Sampled for a baseline. Box only."
    )
    bounded_mean: bool = field(default=True, static=True, help="tanh on the mean. Box only.")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice(self, "weighting", "exp", "binary")

    def actor(self, spec: Spec) -> actors.BoundedActor | actors.Actor:
        kind = actors.BoundedActor if self.bounded_mean else actors.Actor
        return kind(spec.action, self.make_torso(spec))

    def init(self, key: jax.Array, spec: Spec) -> ActorCriticState:
        actor_key, critic_key = jax.random.split(key)
        params = {
            "actor": networks.init(self.actor(spec), actor_key, spec),
            "critic": critics.init(self.critic(spec), critic_key, spec),
        }
        return ActorCriticState.init(self, key, spec, params)

    def act(
        self, state: ActorCriticState, memory: Any, obs: Obs, key: jax.Array | None
    ) -> ActOutput:
        policy = self.actor(state.spec).apply(state.params["actor"], self.inputs(state, obs))
        return policy.mode() if key is None else policy.sample(seed=key), memory, ()

    def q_values(self, params: Params, spec: Spec, obs: Obs, action: jax.Array) -> jax.Array:
        q = self.critic(spec).apply(params, obs, action)
        return critics.chosen(q, action) if isinstance(spec.action, Discrete) else q

    def value(
        self, params: Params, state: ActorCriticState, obs: Obs, key: jax.Array, count: int
    ) -> jax.Array:
        """The policy's min Q in each state: exact if discrete, else a mean of `count` samples."""
        spec = state.spec
        policy = self.actor(state.spec).apply(state.params["actor"], obs)
        if isinstance(spec.action, Discrete):
            return (jnp.exp(policy.logits) * self.critic(spec).apply(params, obs).min(0)).sum(1)
        actions = jnp.clip(policy.sample(seed=key, sample_shape=count), -1, 1)
        tiled = jax.tree.map(lambda x: jnp.concatenate([x] * count), obs)
        q = self.q_values(params, spec, tiled, actions.reshape(-1, *spec.action.shape))
        return q.min(axis=0).reshape(count, -1).mean(axis=0)

    def learn(
        self, state: ActorCriticState, batch: Transitions, key: jax.Array, clock: Clock
    ) -> tuple[ActorCriticState, Metrics]:
        spec = state.spec
        keys = jax.random.split(key, 4)
        obs, next_obs = self.inputs(state, batch.obs), self.inputs(state, batch.next_obs)

        def critic_loss(params: Params, state: ActorCriticState) -> tuple[jax.Array, Metrics]:
            next_value = self.value(state.target_params, state, next_obs, keys[0], 1)
            target = self.scaled_td_target(state, batch, next_value)
            q = self.q_values(params, spec, obs, batch.action)
            loss = losses.td_loss(q - target[None], batch.weight)
            return loss, {"critic_loss": loss, "q_value": q.mean()}

        def actor_loss(params: Params, state: ActorCriticState) -> tuple[jax.Array, Metrics]:
            critic = state.params["critic"]
            advantage = self.q_values(critic, spec, obs, batch.action).min(axis=0)
            advantage -= self.value(critic, state, obs, keys[1], self.num_actions)
            log_weight = (self.inverse_temperature * advantage).clip(max=jnp.log(self.max_weight))
            weight = advantage > 0 if self.weighting == "binary" else jnp.exp(log_weight)
            policy = self.actor(spec).apply(params, obs)
            loss = -(weight * policy.log_prob(batch.action)).mean()
            error = losses.action_error(policy.mode(), batch.action)
            metrics = {"actor_loss": loss, "action_error": error}
            return self.with_extension_loss(loss, metrics, lambda: policy, batch.obs)

        optimizer = self.make_optimizer(self.learning_rate_at(state, clock))
        state, critic_metrics = minimize(optimizer, critic_loss, state, part="critic", key=keys[2])
        state, actor_metrics = minimize(optimizer, actor_loss, state, part="actor", key=keys[3])
        target = targets.follow(
            state.target_params, state.params["critic"], self.tau, clock, self.target_period
        )
        return state.replace(target_params=target), critic_metrics | actor_metrics
