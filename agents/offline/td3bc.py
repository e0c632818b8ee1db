"""TD3+BC (Fujimoto and Gu, 2021, arXiv:2106.06860): TD3 whose actor stays near the data."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl import Box, Clock, Spec, field
from jaxrl.agents.base import AgentState, GradientAgent, q_ensemble, shared
from jaxrl.data import Dataset
from jaxrl.parts import actors, losses, networks, replicas, targets
from jaxrl.parts.normalizers import RewardUnit
from jaxrl.parts.updates import every, minimize
from jaxrl.sources import Offline, Transitions

__all__ = ["TD3BC"]


class TD3BCState(AgentState):
    target_params: dict[str, Any]  # "actor" and "critic", like `params`
    reward_unit: RewardUnit
    least_error: jax.Array  # of the actor on a batch, which bounds the variance of the actions


class TD3BC(GradientAgent):
    """TD3+BC, offline: TD3 with a behaviour cloning term in the actor's loss.

    >>> run = jaxrl.train(agents.TD3BC(), pendulum, data=data, steps=1_000)
    """

    gamma: float = shared("gamma", 0.99)
    tau: float = shared("tau", 0.005)
    alpha: float = field(default=2.5, min=0, help="Weight of Q / mean|Q| beside cloning. 0 clones.")
    adaptive_alpha: bool = field(default=False, static=True, help="Lower alpha on narrow data.")
    target_noise: float = shared("target_noise", 0.2)
    target_noise_clip: float = shared("target_noise_clip", 0.5)
    policy_delay: int = shared("policy_delay", 2)

    batch_size: int = shared("batch_size", 256)
    held_out: float = shared("held_out", 0.1)
    reward_unit: str = shared("reward_unit", "rms")
    reward_scale: float = shared("reward_scale", 1.0)
    reward_shift: float = shared("reward_shift", 0.0)

    num_critics: int = shared("num_critics", 2)
    layer_norm: bool = shared("layer_norm", False)
    critic_network: networks.Torso | None = shared("critic_network", None)

    action_spaces = (Box,)
    needs_bounds = True
    weights = ("params", "target_params", "obs_normalizer", "reward_unit")

    def __post_init__(self) -> None:
        super().__post_init__()
        RewardUnit.check(self.reward_unit)

    def source(self) -> Offline:
        return Offline.of(self)

    def actor(self, spec: Spec) -> Any:
        return actors.DeterministicActor(spec.action, self.make_torso(spec))

    def critic(self, spec: Spec) -> Any:
        return q_ensemble(self, spec)

    def init(self, key: jax.Array, spec: Spec) -> TD3BCState:
        actor_key, critic_key = jax.random.split(key)
        action = jnp.zeros((1, *spec.action.shape), spec.action.dtype)
        params = {
            "actor": networks.init(self.actor(spec), actor_key, spec),
            "critic": networks.init(self.critic(spec), critic_key, spec, action),
        }
        opt_state = {name: self.make_optimizer().init(part) for name, part in params.items()}
        own = {"reward_unit": RewardUnit.init(), "least_error": jnp.float32(1), "obs_epsilon": 1e-3}
        return TD3BCState.create(
            self,
            spec,
            params,
            opt_state,
            target_params=params,
            extensions=self.init_extensions(key, spec),
            **own,
        )

    def observe_data(self, state: TD3BCState, data: Dataset) -> TD3BCState:
        unit = RewardUnit.of(data, self.reward_unit)
        return state.replace(obs_normalizer=state.obs_normalizer.update(data.obs), reward_unit=unit)

    def noisy(self, action: jax.Array, key: jax.Array) -> jax.Array:
        noise = self.target_noise * jax.random.normal(key, action.shape, action.dtype)
        noise = jnp.clip(noise, -self.target_noise_clip, self.target_noise_clip)
        return jnp.clip(action + noise, -1, 1)

    def act(self, state: TD3BCState, memory: Any, obs: Any, key: jax.Array | None) -> Any:
        action = self.actor(state.spec).apply(state.params["actor"], self.inputs(state, obs))
        return action if key is None else self.noisy(action, key), memory, ()

    def learn(self, state: TD3BCState, batch: Transitions, key: jax.Array, clock: Clock) -> Any:
        def update_actor(state: TD3BCState) -> Any:
            step = optimizer, self.actor_loss, state, batch
            state, metrics = minimize(*step, part="actor", key=key)
            target = targets.follow(state.target_params, state.params, self.tau, clock)
            least = jnp.minimum(state.least_error, replicas.mean(metrics["action_error"]))
            return state.replace(target_params=target, least_error=least), metrics

        optimizer = self.make_optimizer(self.learning_rate_at(state, clock))
        step = optimizer, self.critic_loss, state, batch, key
        state, metrics = minimize(*step, part="critic", key=key)
        state, more = every(clock, self.policy_delay, update_actor, state)
        return state, metrics | more

    def critic_loss(self, params: Any, state: TD3BCState, batch: Transitions, key: Any) -> Any:
        actor = self.actor(state.spec).apply
        critic = self.critic(state.spec).apply
        next_obs = self.inputs(state, batch.next_obs)
        next_action = self.noisy(actor(state.target_params["actor"], next_obs), key)
        next_q = critic(state.target_params["critic"], next_obs, next_action).min(axis=0)
        reward = state.reward_unit(batch.reward, self.reward_scale, self.reward_shift)
        q = critic(params, self.inputs(state, batch.obs), batch.action)
        loss = losses.td_loss(q - (reward + batch.discount * next_q)[None], batch.weight)
        return loss, {"critic_loss": loss, "q_value": q.mean()}

    def actor_loss(self, params: Any, state: TD3BCState, batch: Transitions) -> Any:
        obs = self.inputs(state, batch.obs)
        actor = self.actor(state.spec).apply
        critic = self.critic(state.spec).clone(size=1).apply
        action = actor(params, obs)
        first = jax.tree.map(lambda weights: weights[:1], state.params["critic"])
        q = critic(first, obs, action)
        fixed = critic(first, obs, actor(state.params["actor"], obs))
        size = replicas.mean(jnp.abs(fixed).mean()) + 1e-6
        error = losses.action_error(action, batch.action)
        alpha = self.alpha * state.least_error if self.adaptive_alpha else self.alpha
        loss = error - alpha * q.mean() / size
        return self.with_extension_loss(
            loss, {"actor_loss": loss, "action_error": error}, lambda: action, batch.obs
        )
