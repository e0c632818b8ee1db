"""Flow Q-Learning (Park et al., 2025, arXiv:2502.02538)."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl import Box, Clock, Spec, field
from jaxrl.agents.base import ActorCriticState, ActOutput, FineTuningAgent
from jaxrl.parts import critics, flows, losses, networks, replicas, targets
from jaxrl.parts.updates import Metrics, Obs, Params, minimize
from jaxrl.sources import Transitions

__all__ = ["FQL"]


class FQL(FineTuningAgent):
    """FQL, offline: a one-step policy that maximises Q, distilled from a flow that clones the data.

    >>> run = jaxrl.train(agents.FQL(), pendulum, data=data, steps=1_000)
    """

    distill_weight: float = field(
        default=0.1, min=0, help="Alpha: the weight of cloning, beside Q."
    )
    normalize_q: bool = field(default=True, static=True, help="Divide the actor's Q by mean|Q|.")
    flow_steps: int = field(default=10, static=True, min=1, help="Euler steps of the flow.")
    layer_norm: bool = True

    action_spaces = (Box,)

    def actor(self, spec: Spec) -> flows.VectorField:
        """From `(obs, noise)` to an action. The flow has the same form, and also takes a time."""
        joint = networks.MLP(self.hidden_sizes, self.activation, dtype=self.dtype)
        return flows.VectorField(self.make_torso(spec), joint)

    def init(self, key: jax.Array, spec: Spec) -> ActorCriticState:
        actor_key, flow_key, critic_key = jax.random.split(key, 3)
        action = critics.dummy_action(spec)
        params = {
            "actor": networks.init(self.actor(spec), actor_key, spec, action),
            "flow": networks.init(
                self.actor(spec), flow_key, spec, action, jnp.zeros(1, "float32")
            ),
            "critic": networks.init(self.critic(spec), critic_key, spec, action),
        }
        return ActorCriticState.init(self, key, spec, params)

    def act(
        self, state: ActorCriticState, memory: Any, obs: Obs, key: jax.Array | None
    ) -> ActOutput:
        """The greedy action is that of zero noise."""
        noise = jnp.zeros((len(jax.tree.leaves(obs)[0]), *state.spec.action.shape), jnp.float32)
        noise = noise if key is None else jax.random.normal(key, noise.shape, noise.dtype)
        action = self.actor(state.spec).apply(state.params["actor"], self.inputs(state, obs), noise)
        return jnp.clip(action, -1, 1), memory, ()

    def learn(
        self, state: ActorCriticState, batch: Transitions, key: jax.Array, clock: Clock
    ) -> tuple[ActorCriticState, Metrics]:
        actor = self.actor(state.spec).apply
        critic = self.critic(state.spec).apply
        obs = self.inputs(state, batch.obs)
        keys = jax.random.split(key, 6)

        def critic_loss(params: Params, state: ActorCriticState) -> tuple[jax.Array, Metrics]:
            next_action = self.act(state, (), batch.next_obs, keys[0])[0]
            next_q = critic(state.target_params, self.inputs(state, batch.next_obs), next_action)
            q = critic(params, obs, batch.action)
            target = self.scaled_td_target(state, batch, next_q.mean(0))
            loss = losses.td_loss(q - target[None], batch.weight)
            return loss, {"critic_loss": loss, "q_value": q.mean()}

        def flow_loss(params: Params, state: ActorCriticState) -> tuple[jax.Array, Metrics]:
            loss = flows.matching_loss(functools.partial(actor, params, obs), batch.action, keys[1])
            return loss, {"flow_loss": loss}

        def actor_loss(params: Params, state: ActorCriticState) -> tuple[jax.Array, Metrics]:
            def q_of(action: jax.Array) -> jax.Array:
                return critic(state.params["critic"], obs, jnp.clip(action, -1, 1)).mean(axis=0)

            noise = jax.random.normal(keys[2], batch.action.shape, batch.action.dtype)
            velocity = functools.partial(actor, state.params["flow"], obs)
            flow_action = jnp.clip(flows.integrate(velocity, noise, self.flow_steps), -1, 1)
            action = actor(params, obs, noise)
            detached = actor(state.params["actor"], obs, noise)
            scale = replicas.mean(jnp.abs(q_of(detached)).mean()) + 1e-6 if self.normalize_q else 1
            distill_loss = losses.action_error(action, flow_action)
            loss = self.distill_weight * distill_loss - q_of(action).mean() / scale
            error = losses.action_error(jnp.clip(action, -1, 1), batch.action)
            metrics = {"actor_loss": loss, "distill_loss": distill_loss, "action_error": error}
            return self.with_extension_loss(loss, metrics, lambda: action, batch.obs)

        optimizer = self.make_optimizer(self.learning_rate_at(state, clock))
        state, critic_metrics = minimize(optimizer, critic_loss, state, part="critic", key=keys[3])
        state, flow_metrics = minimize(optimizer, flow_loss, state, part="flow", key=keys[4])
        state, actor_metrics = minimize(optimizer, actor_loss, state, part="actor", key=keys[5])
        target = targets.follow(state.target_params, state.params["critic"], self.tau, clock)
        return state.replace(target_params=target), critic_metrics | flow_metrics | actor_metrics
