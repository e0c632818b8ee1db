"""Critic Regularized Regression (Wang et al., 2020, arXiv:2006.15134), also with discrete actions.

AWAC (Nair et al., 2020) is `CRR(num_actions=1, inverse_temperature=3, max_weight=100)`.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl import Box, Clock, Discrete, Spec, field
from jaxrl.agents.base import AgentState, GradientAgent, check_choice, q_ensemble, shared
from jaxrl.data import Dataset
from jaxrl.parts import actors, critics, losses, networks, targets
from jaxrl.parts.normalizers import RewardUnit
from jaxrl.parts.updates import minimize
from jaxrl.sources import Mixed, Offline, Transitions

__all__ = ["CRR"]


class CRRState(AgentState):
    target_params: Any  # the critic's
    reward_unit: RewardUnit


class CRR(GradientAgent):
    """CRR, offline: cloning, weighted by each action's advantage over the policy's own.

    >>> run = jaxrl.train(agents.CRR(weighting="binary"), pendulum, data=data, steps=1_000)
    """

    gamma: float = shared("gamma", 0.99)
    tau: float = shared("tau", 0.005)
    target_period: int = shared("target_period", 1)
    weighting: str = field(default="exp", static=True, help="Advantage weights: exp or binary.")
    inverse_temperature: float = shared("inverse_temperature", 1.0)
    max_weight: float = shared("max_weight", 20.0)
    num_actions: int = field(
        default=4, static=True, min=1, help="Sampled for a baseline. Box only."
    )

    batch_size: int = shared("batch_size", 256)
    held_out: float = shared("held_out", 0.1)
    reward_unit: str = shared("reward_unit", "rms")
    reward_scale: float = shared("reward_scale", 1.0)
    reward_shift: float = shared("reward_shift", 0.0)

    online: bool = shared("online", False)
    offline_share: float = shared("offline_share", 0.5)
    num_envs: int = shared("num_envs", 1)
    buffer_size: int = shared("buffer_size", 100_000)
    warmup_steps: int = shared("warmup_steps", 1000)
    updates_per_step: float = shared("updates_per_step", 1.0)

    num_critics: int = shared("num_critics", 2)
    layer_norm: bool = shared("layer_norm", False)
    critic_network: networks.Torso | None = shared("critic_network", None)

    action_spaces = (Box, Discrete)
    needs_bounds = True
    weights = ("params", "target_params", "obs_normalizer", "reward_unit")

    def __post_init__(self) -> None:
        super().__post_init__()
        RewardUnit.check(self.reward_unit)
        check_choice(self, "weighting", "exp", "binary")

    def source(self) -> Offline | Mixed:
        return Mixed.of(self).replace(random_warmup=False) if self.online else Offline.of(self)

    def actor(self, spec: Spec) -> Any:
        return actors.BoundedActor(spec.action, self.make_torso(spec))

    def critic(self, spec: Spec) -> Any:
        return q_ensemble(self, spec)

    def init(self, key: jax.Array, spec: Spec) -> CRRState:
        actor_key, critic_key = jax.random.split(key)
        action = jnp.zeros((1, *spec.action.shape), spec.action.dtype)
        params = {
            "actor": networks.init(self.actor(spec), actor_key, spec),
            "critic": networks.init(self.critic(spec), critic_key, spec, action),
        }
        opt_state = {name: self.make_optimizer().init(part) for name, part in params.items()}
        own = {"target_params": params["critic"], "reward_unit": RewardUnit.init()}
        return CRRState.create(
            self,
            spec,
            params,
            opt_state,
            obs_epsilon=1e-3,
            extensions=self.init_extensions(key, spec),
            **own,
        )

    def observe_data(self, state: CRRState, data: Dataset) -> CRRState:
        unit = RewardUnit.of(data, self.reward_unit)
        return state.replace(obs_normalizer=state.obs_normalizer.update(data.obs), reward_unit=unit)

    def act(self, state: CRRState, memory: Any, obs: Any, key: jax.Array | None) -> Any:
        policy = self.actor(state.spec).apply(state.params["actor"], self.inputs(state, obs))
        return policy.mode() if key is None else policy.sample(seed=key), memory, ()

    def q_values(self, params: Any, spec: Spec, obs: Any, action: jax.Array) -> jax.Array:
        q = self.critic(spec).apply(params, obs, action)
        return critics.chosen(q, action) if isinstance(spec.action, Discrete) else q

    def value(self, params: Any, state: CRRState, obs: Any, key: jax.Array, count: int) -> Any:
        """The policy's least Q in each state: exact if discrete, else a mean of `count` samples."""
        spec = state.spec
        policy = self.actor(state.spec).apply(state.params["actor"], obs)
        if isinstance(spec.action, Discrete):
            return (jnp.exp(policy.logits) * self.critic(spec).apply(params, obs).min(0)).sum(1)
        actions = jnp.clip(policy.sample(seed=key, sample_shape=count), -1, 1)
        tiled = jax.tree.map(lambda x: jnp.concatenate([x] * count), obs)
        q = self.q_values(params, spec, tiled, actions.reshape(-1, *spec.action.shape))
        return q.min(axis=0).reshape(count, -1).mean(axis=0)

    def learn(self, state: CRRState, batch: Transitions, key: jax.Array, clock: Clock) -> Any:
        spec = state.spec
        keys = jax.random.split(key, 4)
        obs, next_obs = self.inputs(state, batch.obs), self.inputs(state, batch.next_obs)

        def critic_loss(params: Any, state: CRRState) -> Any:
            reward = state.reward_unit(batch.reward, self.reward_scale, self.reward_shift)
            next_value = self.value(state.target_params, state, next_obs, keys[0], 1)
            q = self.q_values(params, spec, obs, batch.action)
            loss = losses.td_loss(q - (reward + batch.discount * next_value)[None], batch.weight)
            return loss, {"critic_loss": loss, "q_value": q.mean()}

        def actor_loss(params: Any, state: CRRState) -> Any:
            critic = state.params["critic"]
            advantage = self.q_values(critic, spec, obs, batch.action).min(axis=0)
            advantage -= self.value(critic, state, obs, keys[1], self.num_actions)
            log_weight = (self.inverse_temperature * advantage).clip(max=jnp.log(self.max_weight))
            weight = advantage > 0 if self.weighting == "binary" else jnp.exp(log_weight)
            policy = self.actor(spec).apply(params, obs)
            loss = -(weight * policy.log_prob(batch.action)).mean()
            error = losses.action_error(policy.mode(), batch.action)
            return self.with_extension_loss(
                loss, {"actor_loss": loss, "action_error": error}, lambda: policy, batch.obs
            )

        optimizer = self.make_optimizer(self.learning_rate_at(state, clock))
        state, of_critic = minimize(optimizer, critic_loss, state, part="critic", key=keys[2])
        state, of_actor = minimize(optimizer, actor_loss, state, part="actor", key=keys[3])
        moving = state.target_params, state.params["critic"], self.tau, clock, self.target_period
        return state.replace(target_params=targets.follow(*moving)), of_critic | of_actor
