"""Twin Delayed DDPG (Fujimoto et al., 2018, arXiv:1802.09477).

DDPG is `TD3(num_critics=1, policy_delay=1, target_noise=0)`.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl import Box, Clock, Spec
from jaxrl.agents.base import ActOutput, AgentState, ReplayAgent, check_choice, q_ensemble, shared
from jaxrl.parts import actors, critics, losses, networks, targets
from jaxrl.parts.updates import Metrics, Obs, Params, every, minimize
from jaxrl.sources import Transitions

__all__ = ["TD3"]


class TD3State(AgentState):
    target_params: Params  # "actor" and "critic", like `params`


class TD3(ReplayAgent):
    """TD3: a deterministic actor, clipped double Q-learning and target policy smoothing.

    >>> run = jaxrl.train(agents.TD3(), envs.make("Pendulum-v1"), steps=5_000)
    """

    exploration_noise: float = shared("exploration_noise", 0.1)
    noise: str = shared("noise", "white")
    target_noise: float = shared("target_noise", 0.2)
    target_noise_clip: float = shared("target_noise_clip", 0.5)
    policy_delay: int = shared("policy_delay", 2)

    num_critics: int = shared("num_critics", 2)
    critic_network: networks.Torso | None = shared("critic_network", None)
    critic_sizes: tuple[int, ...] | None = shared("critic_sizes", None)

    action_spaces = (Box,)
    needs_bounds = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice(self, "noise", "white", "pink", "repeated")

    @property
    def pink_noise(self) -> bool:  # which `Replay.of` reads
        return self.noise == "pink"

    @property
    def repeated_noise(self) -> bool:
        return self.noise == "repeated"

    def actor(self, spec: Spec) -> actors.DeterministicActor:
        return actors.DeterministicActor(spec.action, self.make_torso(spec))

    def critic(self, spec: Spec) -> critics.Ensemble:
        return q_ensemble(self, spec)

    def init(self, key: jax.Array, spec: Spec) -> TD3State:
        actor_key, critic_key = jax.random.split(key)
        params = {
            "actor": networks.init(self.actor(spec), actor_key, spec),
            "critic": critics.init(self.critic(spec), critic_key, spec),
        }
        opt_state = self.init_optimizers(params)
        return TD3State.init(self, key, spec, params, opt_state=opt_state, target_params=params)

    def act(self, state: TD3State, memory: Any, obs: Obs, key: jax.Array | None) -> ActOutput:
        action = self.actor(state.spec).apply(state.params["actor"], self.inputs(state, obs))
        if key is not None:
            action += self.exploration_noise * jax.random.normal(key, action.shape, action.dtype)
        return jnp.clip(action, -1, 1), memory, ()

    def explore(self, state: TD3State, obs: Obs, noise: jax.Array) -> jax.Array:
        return jnp.clip(self.act(state, (), obs, None)[0] + self.exploration_noise * noise, -1, 1)

    def state_value(self, state: TD3State, memory: Any, obs: Obs) -> jax.Array:
        inputs = self.inputs(state, obs), self.act(state, memory, obs, None)[0]
        return self.critic(state.spec).apply(state.params["critic"], *inputs).mean(axis=0)

    def learn(
        self, state: TD3State, batch: Transitions, key: jax.Array, clock: Clock
    ) -> tuple[TD3State, Metrics]:
        def actor_loss(params: Params, state: TD3State) -> tuple[jax.Array, Metrics]:
            loss = self.actor_loss(params, state, batch)
            obs = self.inputs(state, batch.obs)
            policy = functools.partial(self.actor(state.spec).apply, params, obs)
            return self.with_extension_loss(loss, {"actor_loss": loss}, policy, batch.obs)

        def update_actor(state: TD3State) -> tuple[TD3State, Metrics]:
            state, metrics = minimize(optimizer, actor_loss, state, part="actor", key=key)
            target = targets.follow(state.target_params, state.params, self.tau, clock)
            return state.replace(target_params=target), metrics

        optimizer = self.make_optimizer(self.learning_rate_at(state, clock))
        state, metrics = minimize(
            optimizer, self.critic_loss, state, batch, key, part="critic", key=key
        )
        state, actor_metrics = every(clock, self.policy_delay, update_actor, state)
        return state, metrics | actor_metrics

    def critic_loss(
        self, params: Params, state: TD3State, batch: Transitions, key: jax.Array
    ) -> tuple[jax.Array, Metrics]:
        actor = self.actor(state.spec).apply
        critic = self.critic(state.spec).apply
        next_obs = self.inputs(state, batch.next_obs)
        noise = self.target_noise * jax.random.normal(key, batch.action.shape, batch.action.dtype)
        noise = jnp.clip(noise, -self.target_noise_clip, self.target_noise_clip)
        next_action = jnp.clip(actor(state.target_params["actor"], next_obs) + noise, -1, 1)
        next_q = critic(state.target_params["critic"], next_obs, next_action).min(axis=0)
        q = critic(params, self.inputs(state, batch.obs), batch.action)
        error = q - (batch.reward + batch.discount * next_q)[None]
        loss = losses.td_loss(error, batch.weight)
        return loss, {"critic_loss": loss, "q_value": q.mean(), "td_error": jnp.abs(error).mean(0)}

    def actor_loss(self, params: Params, state: TD3State, batch: Transitions) -> jax.Array:
        obs = self.inputs(state, batch.obs)
        action = self.actor(state.spec).apply(params, obs)
        first_critic = jax.tree.map(lambda weights: weights[:1], state.params["critic"])
        return -self.critic(state.spec).clone(size=1).apply(first_critic, obs, action).mean()
