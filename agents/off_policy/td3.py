"""Twin Delayed DDPG (Fujimoto et al., 2018, arXiv:1802.09477).

DDPG is `TD3(num_critics=1, policy_delay=1, target_noise=0)`.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl import Box, Clock, Spec
from jaxrl.agents.base import AgentState, GradientAgent, check_choice, q_ensemble, shared
from jaxrl.parts import actors, losses, networks, targets
from jaxrl.parts.updates import every, minimize
from jaxrl.sources import Replay, Rollout, Transitions

__all__ = ["TD3"]


class TD3State(AgentState):
    target_params: dict[str, Any]  # "actor" and "critic", like `params`


class TD3(GradientAgent):
    """TD3: a deterministic actor, clipped double Q-learning and target policy smoothing.

    >>> run = jaxrl.train(agents.TD3(), envs.make("Pendulum-v1"), steps=5_000)
    """

    gamma: float = shared("gamma", 0.99)
    tau: float = shared("tau", 0.005)
    exploration_noise: float = shared("exploration_noise", 0.1)
    noise: str = shared("noise", "white")
    target_noise: float = shared("target_noise", 0.2)
    target_noise_clip: float = shared("target_noise_clip", 0.5)
    policy_delay: int = shared("policy_delay", 2)

    num_envs: int = shared("num_envs", 1)
    buffer_size: int = shared("buffer_size", 100_000)
    batch_size: int = shared("batch_size", 128)
    warmup_steps: int = shared("warmup_steps", 1000)
    updates_per_step: float = shared("updates_per_step", 1.0)
    n_step: int = shared("n_step", 1)
    hindsight: bool = shared("hindsight", False)
    prioritized: bool = shared("prioritized", False)
    priority_exponent: float = shared("priority_exponent", 0.6)
    importance_exponent: float = shared("importance_exponent", 0.4)

    num_critics: int = shared("num_critics", 2)
    layer_norm: bool = shared("layer_norm", False)
    critic_network: networks.Torso | None = shared("critic_network", None)
    critic_sizes: tuple[int, ...] | None = shared("critic_sizes", None)
    normalize_obs: bool = False

    action_spaces = (Box,)
    needs_bounds = True
    weights = ("params", "target_params", "obs_normalizer")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice(self, "noise", "white", "pink")

    @property
    def pink_noise(self) -> bool:  # which `Replay.of` reads
        return self.noise == "pink"

    def source(self) -> Replay:
        return self.extension_source(Replay.of(self))

    def actor(self, spec: Spec) -> Any:
        return actors.DeterministicActor(spec.action, self.make_torso(spec))

    def critic(self, spec: Spec) -> Any:
        return q_ensemble(self, spec)

    def init(self, key: jax.Array, spec: Spec) -> TD3State:
        actor_key, critic_key = jax.random.split(key)
        action = jnp.zeros((1, *spec.action.shape), spec.action.dtype)
        params = {
            "actor": networks.init(self.actor(spec), actor_key, spec),
            "critic": networks.init(self.critic(spec), critic_key, spec, action),
        }
        opt_state = {name: self.make_optimizer().init(part) for name, part in params.items()}
        return TD3State.create(
            self,
            spec,
            params,
            opt_state,
            target_params=params,
            extensions=self.init_extensions(key, spec),
        )

    def act(self, state: TD3State, memory: Any, obs: Any, key: jax.Array | None) -> Any:
        action = self.actor(state.spec).apply(state.params["actor"], self.inputs(state, obs))
        if key is not None:
            action += self.exploration_noise * jax.random.normal(key, action.shape, action.dtype)
        return jnp.clip(action, -1, 1), memory, ()

    def explore(self, state: TD3State, obs: Any, noise: jax.Array) -> jax.Array:
        return jnp.clip(self.act(state, (), obs, None)[0] + self.exploration_noise * noise, -1, 1)

    def observe(self, state: TD3State, rollout: Rollout, clock: Clock) -> TD3State:
        state = super().observe(state, rollout, clock)
        return state.replace(obs_normalizer=state.obs_normalizer.update(rollout.obs))

    def learn(self, state: TD3State, batch: Transitions, key: jax.Array, clock: Clock) -> Any:
        def loss(params: Any, state: TD3State) -> Any:
            value = self.actor_loss(params, state, batch)
            policy = functools.partial(
                self.actor(state.spec).apply, params, self.inputs(state, batch.obs)
            )
            return self.with_extension_loss(value, {"actor_loss": value}, policy, batch.obs)

        def update_actor(state: TD3State) -> Any:
            state, metrics = minimize(optimizer, loss, state, part="actor", key=key)
            target = targets.follow(state.target_params, state.params, self.tau, clock)
            return state.replace(target_params=target), metrics

        optimizer = self.make_optimizer(self.learning_rate_at(state, clock))
        step = optimizer, self.critic_loss, state, batch, key
        state, metrics = minimize(*step, part="critic", key=key)
        state, more = every(clock, self.policy_delay, update_actor, state)
        return state, metrics | more

    def critic_loss(self, params: Any, state: TD3State, batch: Transitions, key: jax.Array) -> Any:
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

    def actor_loss(self, params: Any, state: TD3State, batch: Transitions) -> jax.Array:
        obs = self.inputs(state, batch.obs)
        action = self.actor(state.spec).apply(params, obs)
        first = jax.tree.map(lambda weights: weights[:1], state.params["critic"])
        return -self.critic(state.spec).clone(size=1).apply(first, obs, action).mean()
