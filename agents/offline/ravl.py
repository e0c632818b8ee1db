"""Reach-Aware Value Learning (Sims et al., 2024, arXiv:2402.12527): offline, model-based SAC.

MOPO (Yu et al., 2020) is `RAVL(num_critics=2, uncertainty_penalty=1)`.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxrl import Box, Clock, Spec, field
from jaxrl.agents.base import AgentState, GradientAgent, q_ensemble, shared
from jaxrl.data import Dataset
from jaxrl.parts import actors, batches, dynamics, losses, networks, optimizers, targets
from jaxrl.parts.normalizers import Moments, RewardUnit
from jaxrl.parts.updates import apply_gradients, minimize
from jaxrl.sources import Offline, Transitions

__all__ = ["RAVL"]


class RAVLState(AgentState):
    """Its `params` are "actor", "critic", "model", and the log of a factor on "temperature"."""

    target_params: Any  # the critic's
    reward_unit: RewardUnit
    outcomes: Moments  # of what the model predicts


class _Ruled(Offline):
    termination: Any = field(default=None, static=True)

    def check(self, env: Any, data: Any) -> None:
        super().check(env, data)
        dynamics.check_termination(self.termination, data)


class RAVL(GradientAgent):
    """RAVL, offline: SAC on short rollouts of a learned model, with the least of many critics.

    >>> run = jaxrl.train(agents.RAVL(num_critics=4), pendulum, data=data, steps=100)
    """

    gamma: float = shared("gamma", 0.99)
    tau: float = shared("tau", 0.005)
    temperature: float = shared("temperature", 0.2)
    diversity_weight: float | None = field(default=None, min=0, help="EDAC's eta, if set.")
    uncertainty_penalty: float = field(default=0.0, min=0, help="MOPO's lambda, on model rewards.")

    termination: dynamics.Termination = field(
        default=None,
        static=True,
        help="Where model rollouts end: hopper, walker2d, ant, learned, or a function of an obs.",
    )
    horizon: int = field(default=5, static=True, min=1, help="Steps of a model rollout.")
    real_ratio: float = field(
        default=0.05, static=True, min=0, max=1, help="Fraction of real data in a batch."
    )
    num_models: int = field(default=5, static=True, min=1, help="Size of the dynamics ensemble.")
    model_sizes: tuple[int, ...] = field(
        default=(64, 64), static=True, min=1, help="Widths of each model's hidden layers."
    )

    batch_size: int = shared("batch_size", 256)
    held_out: float = shared("held_out", 0.1)
    reward_unit: str = shared("reward_unit", "rms")
    reward_scale: float = shared("reward_scale", 1.0)
    reward_shift: float = shared("reward_shift", 0.0)

    num_critics: int = shared("num_critics", 10)
    layer_norm: bool = shared("layer_norm", False)
    critic_network: networks.Torso | None = shared("critic_network", None)

    action_spaces = (Box,)
    needs_bounds = True
    weights = ("params", "target_params", "obs_normalizer", "reward_unit", "outcomes")

    def __post_init__(self) -> None:
        super().__post_init__()
        RewardUnit.check(self.reward_unit)
        dynamics.check_termination(self.termination)

    def source(self) -> Offline:
        return _Ruled.of(self)

    def actor(self, spec: Spec) -> Any:
        return actors.SoftActor(spec.action, self.make_torso(spec))

    def critic(self, spec: Spec) -> Any:
        return q_ensemble(self, spec)

    def model(self, spec: Spec) -> dynamics.Ensemble:
        torso = networks.MLP(self.model_sizes, "silu", dtype=self.dtype)
        return dynamics.Ensemble(spec=spec, size=self.num_models, torso=torso)

    def optimizer_of(self, part: str, rate: Any) -> optax.GradientTransformation:
        cap = None if part == "temperature" else self.max_grad_norm
        return optimizers.build(self.optimizer, rate, cap)

    def init(self, key: jax.Array, spec: Spec) -> RAVLState:
        actor_key, critic_key, model_key = jax.random.split(key, 3)
        model, outcomes = self.model(spec).init(model_key)
        action = jnp.zeros((1, *spec.action.shape), spec.action.dtype)
        params = {
            "actor": networks.init(self.actor(spec), actor_key, spec),
            "critic": networks.init(self.critic(spec), critic_key, spec, action),
            "model": model,
            "temperature": jnp.float32(0),
        }
        opt_state = {name: self.optimizer_of(name, 0.0).init(p) for name, p in params.items()}
        own = {"target_params": params["critic"], "reward_unit": RewardUnit.init()}
        return RAVLState.create(
            self,
            spec,
            params,
            opt_state,
            1e-3,
            outcomes=outcomes,
            extensions=self.init_extensions(key, spec),
            **own,
        )

    def observe_data(self, state: RAVLState, data: Dataset) -> RAVLState:
        unit = RewardUnit.of(data, self.reward_unit)
        return state.replace(obs_normalizer=state.obs_normalizer.update(data.obs), reward_unit=unit)

    def act(self, state: RAVLState, memory: Any, obs: Any, key: jax.Array | None) -> Any:
        policy = self.actor(state.spec).apply(state.params["actor"], self.inputs(state, obs))
        return policy.mode() if key is None else policy.sample(seed=key), memory, ()

    def predict(self, state: RAVLState, obs: Any, action: Any, key: Any) -> dynamics.Prediction:
        """One step from the networks' inputs, with a raw reward. Override it for known dynamics."""
        step = self.model(state.spec).step(state.params["model"], state.outcomes, obs, action, key)
        if self.termination == "learned":
            return step
        ended = dynamics.terminated(self.termination, state.obs_normalizer.invert(step.next_obs))
        return step._replace(termination=ended.astype(jnp.float32))

    def rollouts(self, state: RAVLState, obs: Any, key: jax.Array) -> Transitions:
        """A step's weight is the probability that its episode has not ended before it."""

        def step(carry: Any, keys: jax.Array) -> Any:
            obs, alive = carry
            action = self.actor(state.spec).apply(state.params["actor"], obs).sample(seed=keys[0])
            next_obs, reward, ending, uncertainty = self.predict(state, obs, action, keys[1])
            reward -= self.uncertainty_penalty * uncertainty
            own = {"next_obs": next_obs, "discount": self.gamma * (1 - ending), "weight": alive}
            row = Transitions(obs=obs, action=action, reward=reward, **own)
            return (next_obs, alive * (1 - ending)), row

        start = obs, jnp.ones(len(jax.tree.leaves(obs)[0]), jnp.float32)
        steps = jax.lax.scan(step, start, jax.random.split(key, (self.horizon, 2)))[1]
        return batches.flatten(steps)  # type: ignore[no-any-return]

    def learn(self, state: RAVLState, batch: Transitions, key: jax.Array, clock: Clock) -> Any:
        def model_loss(params: Any, state: RAVLState) -> Any:
            return model.loss(params, state.outcomes, obs, batch.action, outcomes, ended)

        def actor_loss(params: Any, state: RAVLState) -> Any:
            policy = functools.partial(self.actor(state.spec).apply, params, obs)
            loss, metrics = self.actor_loss(params, state, mixed, keys[2])
            return self.with_extension_loss(loss, metrics, policy, batch.obs)

        def step(part: str, loss: Any, state: RAVLState, *args: Any) -> Any:
            return minimize(self.optimizer_of(part, rate), loss, state, *args, part=part, key=key)

        model = self.model(state.spec)
        rate = self.learning_rate_at(state, clock)
        obs, next_obs = self.inputs(state, batch.obs), self.inputs(state, batch.next_obs)
        outcomes = model.outcomes(obs, batch.reward, next_obs)
        ended = batch.discount == 0
        state = state.replace(outcomes=state.outcomes.update(outcomes))
        state, metrics = step("model", model_loss, state)

        keys = jax.random.split(key, 3)
        size = len(batch.reward)
        real = round(self.real_ratio * size)
        starts = jax.tree.map(lambda x: x[: max(1, (size - real) // self.horizon)], obs)
        mixed = jax.tree.map(
            lambda own, data: jnp.concatenate([own, data[size - real :]]),
            self.rollouts(state, starts, keys[0]),
            batch.replace(obs=obs, next_obs=next_obs, info=()),
        )
        state, of_critic = step("critic", self.critic_loss, state, mixed, keys[1])
        state, of_actor = step("actor", actor_loss, state)
        excess = of_actor["entropy"] + math.prod(state.spec.action.shape)
        state = apply_gradients(
            self.optimizer_of("temperature", rate), state, excess, "temperature"
        )
        target = targets.follow(state.target_params, state.params["critic"], self.tau, clock)
        error = losses.action_error(self.act(state, (), batch.obs, None)[0], batch.action)
        metrics |= of_critic | of_actor | {"action_error": error}
        return state.replace(target_params=target), metrics

    def soft_value(self, state: RAVLState, actor: Any, critic: Any, obs: Any, key: Any) -> Any:
        """The least Q of a sampled action plus the entropy bonus, and that entropy."""
        action, log_prob = self.actor(state.spec).apply(actor, obs).sample_and_log_prob(seed=key)
        q = self.critic(state.spec).apply(critic, obs, action).min(axis=0)
        return q - self.temperature * jnp.exp(state.params["temperature"]) * log_prob, -log_prob

    def critic_loss(self, params: Any, state: RAVLState, batch: Transitions, key: Any) -> Any:
        critic = self.critic(state.spec)
        actor = state.params["actor"]
        next_value, _ = self.soft_value(state, actor, state.target_params, batch.next_obs, key)
        reward = state.reward_unit(batch.reward, self.reward_scale, self.reward_shift)
        q = critic.apply(params, batch.obs, batch.action)
        loss = losses.td_loss(q - (reward + batch.discount * next_value)[None], batch.weight)
        metrics = {"critic_loss": loss, "q_value": jnp.average(q.mean(0), weights=batch.weight)}
        if self.diversity_weight is None:
            return loss, metrics

        def direction(own: Any) -> jax.Array:  # of one critic's gradient in each action
            one = critic.clone(size=1)
            own = jax.tree.map(lambda x: x[None], own)
            slope = networks.flat(
                jax.grad(lambda a: one.apply(own, batch.obs, a).sum())(batch.action)
            )
            return slope * jax.lax.rsqrt(jnp.square(slope).sum(axis=1, keepdims=True) + 1e-12)

        directions = jax.vmap(direction)(params)
        cosines = (jnp.square(directions.sum(0)) - jnp.square(directions).sum(0)).sum(axis=1)
        alike = (batch.weight * cosines).mean() / max(self.num_critics - 1, 1)
        return loss + self.diversity_weight * alike / 2, metrics  # as `td_loss` is halved

    def actor_loss(self, params: Any, state: RAVLState, batch: Transitions, key: Any) -> Any:
        value, entropy = self.soft_value(state, params, state.params["critic"], batch.obs, key)
        loss = -jnp.average(value, weights=batch.weight)
        return loss, {"actor_loss": loss, "entropy": jnp.average(entropy, weights=batch.weight)}
