"""Reach-Aware Value Learning (Sims et al., 2024, arXiv:2402.12527): offline, model-based SAC.

MOPO (Yu et al., 2020) is `RAVL(num_critics=2, uncertainty_penalty=1)`.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl import Box, Clock, Spec, field
from jaxrl.agents.base import ActorCriticState, ActOutput, OfflineAgent, shared
from jaxrl.parts import actors, batches, critics, dynamics, losses, networks, targets
from jaxrl.parts.normalizers import Moments
from jaxrl.parts.updates import Metrics, Obs, Params, apply_gradients, minimize
from jaxrl.sources import Offline, Transitions

__all__ = ["RAVL"]


class RAVLState(ActorCriticState):
    """Its `params` are "actor", "critic", "model", and the log of a factor on "temperature"."""

    outcomes: Moments  # of what the model predicts


class _Ruled(Offline):
    termination: Any = field(default=None, static=True)

    def check(self, env: Any, data: Any) -> None:
        super().check(env, data)
        dynamics.check_termination(self.termination, data)


class RAVL(OfflineAgent):
    """RAVL, offline: SAC on short rollouts of a learned model, with the minimum of many critics.

    >>> run = jaxrl.train(agents.RAVL(num_critics=4), pendulum, data=data, steps=100)
    """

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
    num_critics: int = 10

    action_spaces = (Box,)
    weights = ("params", "target_params", "obs_normalizer", "reward_unit", "outcomes")

    def __post_init__(self) -> None:
        super().__post_init__()
        dynamics.check_termination(self.termination)

    def source(self) -> Offline:
        return _Ruled.of(self)

    def actor(self, spec: Spec) -> actors.SoftActor:
        return actors.SoftActor(spec.action, self.make_torso(spec))

    def model(self, spec: Spec) -> dynamics.Ensemble:
        torso = networks.MLP(self.model_sizes, "silu", dtype=self.dtype)
        return dynamics.Ensemble(spec=spec, size=self.num_models, torso=torso)

    def init(self, key: jax.Array, spec: Spec) -> RAVLState:
        actor_key, critic_key, model_key = jax.random.split(key, 3)
        model, outcomes = self.model(spec).init(model_key)
        params = {
            "actor": networks.init(self.actor(spec), actor_key, spec),
            "critic": critics.init(self.critic(spec), critic_key, spec),
            "model": model,
            "temperature": jnp.float32(0),
        }
        return RAVLState.init(self, key, spec, params, outcomes=outcomes)

    def act(self, state: RAVLState, memory: Any, obs: Obs, key: jax.Array | None) -> ActOutput:
        policy = self.actor(state.spec).apply(state.params["actor"], self.inputs(state, obs))
        return policy.mode() if key is None else policy.sample(seed=key), memory, ()

    def predict(
        self, state: RAVLState, obs: Obs, action: jax.Array, key: jax.Array
    ) -> dynamics.Prediction:
        """One step from the networks' inputs, with a raw reward. Override it for known dynamics."""
        step = self.model(state.spec).step(state.params["model"], state.outcomes, obs, action, key)
        if self.termination == "learned":
            return step
        done = dynamics.terminated(self.termination, state.obs_normalizer.invert(step.next_obs))
        return step._replace(termination=done.astype(jnp.float32))

    def rollouts(self, state: RAVLState, obs: Obs, key: jax.Array) -> Transitions:
        """A step's weight is the probability that its episode has not ended before it."""

        def step(
            carry: tuple[Obs, jax.Array], keys: jax.Array
        ) -> tuple[tuple[Obs, jax.Array], Transitions]:
            obs, alive = carry
            action = self.actor(state.spec).apply(state.params["actor"], obs).sample(seed=keys[0])
            next_obs, reward, termination, uncertainty = self.predict(state, obs, action, keys[1])
            reward -= self.uncertainty_penalty * uncertainty
            row = Transitions(
                obs=obs,
                action=action,
                reward=reward,
                next_obs=next_obs,
                discount=self.gamma * (1 - termination),
                weight=alive,
            )
            return (next_obs, alive * (1 - termination)), row

        start = obs, jnp.ones(len(jax.tree.leaves(obs)[0]), jnp.float32)
        steps = jax.lax.scan(step, start, jax.random.split(key, (self.horizon, 2)))[1]
        return batches.flatten(steps)

    def learn(
        self, state: RAVLState, batch: Transitions, key: jax.Array, clock: Clock
    ) -> tuple[RAVLState, Metrics]:
        def model_loss(params: Params, state: RAVLState) -> tuple[jax.Array, Metrics]:
            return model.loss(params, state.outcomes, obs, batch.action, outcomes, terminated)

        def actor_loss(params: Params, state: RAVLState) -> tuple[jax.Array, Metrics]:
            policy = functools.partial(self.actor(state.spec).apply, params, obs)
            loss, metrics = self.actor_loss(params, state, mixed, keys[2])
            return self.with_extension_loss(loss, metrics, policy, batch.obs)

        def step(part: str, loss: Any, state: RAVLState, *args: Any) -> tuple[RAVLState, Metrics]:
            return minimize(self.optimizer_of(part, rate), loss, state, *args, part=part, key=key)

        model = self.model(state.spec)
        rate = self.learning_rate_at(state, clock)
        obs, next_obs = self.inputs(state, batch.obs), self.inputs(state, batch.next_obs)
        outcomes = model.outcomes(obs, batch.reward, next_obs)
        terminated = batch.discount == 0
        state = state.replace(outcomes=state.outcomes.update(outcomes))
        state, metrics = step("model", model_loss, state)

        keys = jax.random.split(key, 3)
        size = len(batch.reward)
        real = round(self.real_ratio * size)
        starts = jax.tree.map(lambda x: x[: max(1, (size - real) // self.horizon)], obs)
        mixed = jax.tree.map(
            lambda synthetic, data: jnp.concatenate([synthetic, data[size - real :]]),
            self.rollouts(state, starts, keys[0]),
            batch.replace(obs=obs, next_obs=next_obs, info=()),
        )
        state, critic_metrics = step("critic", self.critic_loss, state, mixed, keys[1])
        state, actor_metrics = step("actor", actor_loss, state)
        excess = actor_metrics["entropy"] + math.prod(state.spec.action.shape)
        state = apply_gradients(
            self.optimizer_of("temperature", rate), state, excess, "temperature"
        )
        target = targets.follow(state.target_params, state.params["critic"], self.tau, clock)
        error = losses.action_error(self.act(state, (), batch.obs, None)[0], batch.action)
        metrics |= critic_metrics | actor_metrics | {"action_error": error}
        return state.replace(target_params=target), metrics

    def soft_value(
        self, state: RAVLState, actor: Params, critic: Params, obs: Obs, key: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The minimum Q of a sampled action plus the entropy bonus, and that entropy."""
        action, log_prob = self.actor(state.spec).apply(actor, obs).sample_and_log_prob(seed=key)
        q = self.critic(state.spec).apply(critic, obs, action).min(axis=0)
        return q - self.temperature * jnp.exp(state.params["temperature"]) * log_prob, -log_prob

    def critic_loss(
        self, params: Params, state: RAVLState, batch: Transitions, key: jax.Array
    ) -> tuple[jax.Array, Metrics]:
        critic = self.critic(state.spec)
        actor = state.params["actor"]
        next_value, _ = self.soft_value(state, actor, state.target_params, batch.next_obs, key)
        target = self.scaled_td_target(state, batch, next_value)
        q = critic.apply(params, batch.obs, batch.action)
        loss = losses.td_loss(q - target[None], batch.weight)
        metrics = {"critic_loss": loss, "q_value": jnp.average(q.mean(0), weights=batch.weight)}
        if self.diversity_weight is None:
            return loss, metrics

        def direction(member: Params) -> jax.Array:  # of one critic's gradient in each action
            member = jax.tree.map(lambda x: x[None], member)
            q_of = functools.partial(critic.clone(size=1).apply, member, batch.obs)
            gradient = networks.flat(jax.grad(lambda action: q_of(action).sum())(batch.action))
            return gradient * jax.lax.rsqrt(jnp.square(gradient).sum(axis=1, keepdims=True) + 1e-12)

        directions = jax.vmap(direction)(params)
        cosines = (jnp.square(directions.sum(0)) - jnp.square(directions).sum(0)).sum(axis=1)
        similarity = (batch.weight * cosines).mean() / max(self.num_critics - 1, 1)
        return loss + self.diversity_weight * similarity / 2, metrics  # as `td_loss` is halved

    def actor_loss(
        self, params: Params, state: RAVLState, batch: Transitions, key: jax.Array
    ) -> tuple[jax.Array, Metrics]:
        value, entropy = self.soft_value(state, params, state.params["critic"], batch.obs, key)
        loss = -jnp.average(value, weights=batch.weight)
        return loss, {"actor_loss": loss, "entropy": jnp.average(entropy, weights=batch.weight)}
