"""Implicit Q-Learning (Kostrikov et al., 2021, arXiv:2110.06169), also with discrete actions."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl import Box, Clock, Discrete, Spec, field
from jaxrl.agents.base import AgentState, GradientAgent, check_choice, q_ensemble, shared
from jaxrl.data import Dataset
from jaxrl.parts import actors, critics, losses, networks, schedules, targets
from jaxrl.parts.normalizers import RewardUnit
from jaxrl.parts.updates import minimize
from jaxrl.sources import Mixed, Offline, Transitions

__all__ = ["IQL"]


class IQLState(AgentState):
    target_params: Any  # the critic's
    reward_unit: RewardUnit


class IQL(GradientAgent):
    """IQL, offline: expectile regression of V, and advantage-weighted regression of the policy.

    >>> run = jaxrl.train(agents.IQL(expectile=0.9), pendulum, data=data, steps=1_000)
    """

    gamma: float = shared("gamma", 0.99)
    tau: float = shared("tau", 0.005)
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
        check_choice(self, "value_objective", "expectile", "dual")
        check_choice(self, "dual_divergence", "chi2", "total_variation")

    def source(self) -> Offline | Mixed:
        return Mixed.of(self).replace(random_warmup=False) if self.online else Offline.of(self)

    def actor(self, spec: Spec) -> Any:
        return actors.BoundedActor(spec.action, self.make_torso(spec))

    def critic(self, spec: Spec) -> Any:
        return q_ensemble(self, spec)

    def value(self, spec: Spec) -> Any:
        return critics.StateValue(self.make_torso(spec, layer_norm=self.layer_norm))

    def init(self, key: jax.Array, spec: Spec) -> IQLState:
        actor_key, critic_key, value_key = jax.random.split(key, 3)
        action = jnp.zeros((1, *spec.action.shape), spec.action.dtype)
        params = {
            "actor": networks.init(self.actor(spec), actor_key, spec),
            "critic": networks.init(self.critic(spec), critic_key, spec, action),
            "value": networks.init(self.value(spec), value_key, spec),
        }
        opt_state = {name: self.make_optimizer().init(part) for name, part in params.items()}
        own = {"target_params": params["critic"], "reward_unit": RewardUnit.init()}
        return IQLState.create(
            self,
            spec,
            params,
            opt_state,
            obs_epsilon=1e-3,
            extensions=self.init_extensions(key, spec),
            **own,
        )

    def observe_data(self, state: IQLState, data: Dataset) -> IQLState:
        unit = RewardUnit.of(data, self.reward_unit)
        return state.replace(obs_normalizer=state.obs_normalizer.update(data.obs), reward_unit=unit)

    def act(self, state: IQLState, memory: Any, obs: Any, key: jax.Array | None) -> Any:
        policy = self.actor(state.spec).apply(state.params["actor"], self.inputs(state, obs))
        return policy.mode() if key is None else policy.sample(seed=key), memory, ()

    def learn(self, state: IQLState, batch: Transitions, key: jax.Array, clock: Clock) -> Any:
        spec = state.spec
        value = self.value(state.spec).apply
        obs = self.inputs(state, batch.obs)

        def value_loss(params: Any, state: IQLState) -> Any:
            error = target_q - value(params, obs)
            if self.value_objective == "dual":
                loss = losses.dual_value_loss(error, self.dual_lambda, self.dual_divergence)
            else:
                loss = losses.expectile_loss(error, self.expectile)
            return loss, {"value_loss": loss}

        def actor_loss(params: Any, state: IQLState) -> Any:
            advantage = target_q - value(state.params["value"], obs)
            weight = jnp.exp(
                (self.inverse_temperature * advantage).clip(max=jnp.log(self.max_weight))
            )
            policy = self.actor(spec).apply(params, obs)
            loss = -(weight * policy.log_prob(batch.action)).mean()
            error = losses.action_error(policy.mode(), batch.action)
            return self.with_extension_loss(
                loss, {"actor_loss": loss, "action_error": error}, lambda: policy, batch.obs
            )

        target_q = self.q_values(state.target_params, state, batch).min(axis=0)
        rate = self.learning_rate_at(state, clock)
        cosine = schedules.Cosine(start=1.0, end=1 - self.actor_rate_decay)(clock.progress)
        optimizer = self.make_optimizer(rate)
        annealed = self.make_optimizer(rate * cosine)
        keys = jax.random.split(key, 3)
        # V goes first, and the other two learn from the new V.
        state, of_value = minimize(optimizer, value_loss, state, part="value", key=keys[0])
        state, of_actor = minimize(annealed, actor_loss, state, part="actor", key=keys[1])
        state, of_critic = minimize(
            optimizer, self.critic_loss, state, batch, part="critic", key=keys[2]
        )
        target = targets.follow(state.target_params, state.params["critic"], self.tau, clock)
        return state.replace(target_params=target), of_value | of_actor | of_critic

    def q_values(self, params: Any, state: IQLState, batch: Transitions) -> jax.Array:
        q = self.critic(state.spec).apply(params, self.inputs(state, batch.obs), batch.action)
        return critics.chosen(q, batch.action) if isinstance(state.spec.action, Discrete) else q

    def discounted_next_value(self, state: IQLState, batch: Transitions) -> jax.Array:
        next_obs = self.inputs(state, batch.next_obs)
        return batch.discount * self.value(state.spec).apply(state.params["value"], next_obs)

    def critic_loss(self, params: Any, state: IQLState, batch: Transitions) -> Any:
        reward = state.reward_unit(batch.reward, self.reward_scale, self.reward_shift)
        q = self.q_values(params, state, batch)
        target = self.discounted_next_value(state, batch)
        loss = losses.td_loss(q - (reward + target)[None], batch.weight)
        return loss, {"critic_loss": loss, "q_value": q.mean()}
