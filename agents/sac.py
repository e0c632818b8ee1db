"""Soft Actor-Critic (Haarnoja et al., 2018, arXiv:1812.05905), also with discrete actions."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jaxrl import Box, Clock, ConfigError, Discrete, MultiDiscrete, Spec, field
from jaxrl.agents.base import (
    ActorCriticState,
    ActOutput,
    ReplayAgent,
    check_choice,
    q_ensemble,
    shared,
)
from jaxrl.parts import actors, critics, losses, networks, optimizers, targets
from jaxrl.parts.updates import Metrics, Obs, Params, apply_gradients, every, gradient
from jaxrl.sources import Transitions

__all__ = ["SAC", "SACState"]


class SACState(ActorCriticState):
    """Its `params` are "actor", "critic", and "temperature": the log of a factor on that field.

    >>> weights = agents.SAC().init(key, spec).params["actor"]
    """


class SAC(ReplayAgent):
    """SAC with automatic entropy tuning and an ensemble of critics.

    >>> run = jaxrl.train(agents.SAC(), envs.make("Pendulum-v1"), steps=5_000)
    """

    temperature: float = shared("temperature", 0.2)
    learn_temperature: bool = field(default=True, static=True, help="Automatic entropy tuning.")
    temperature_rate_factor: float = field(default=1.0, min=0, help="Factor on its learning rate.")
    target_entropy: float | None = field(
        default=None, help="If None: -dim(A) x target_entropy_scale, or 0.5 log|A|."
    )
    target_entropy_scale: float = field(default=1.0, help="For Box actions. Brax's is 0.5.")
    weight_decay: float | None = field(default=None, min=0, help="AdamW's, if not optax's 1e-4.")
    reward_scale: float = shared("reward_scale", 1.0)
    reward_shift: float = shared("reward_shift", 0.0)
    policy_delay: int = shared("policy_delay", 1)
    noise: str = shared("noise", "white")
    random_warmup: bool = field(default=True, static=True, help="Act at random in the warm-up.")

    num_critics: int = shared("num_critics", 2)
    num_min_critics: int = field(
        default=2, static=True, min=1, help="Critics in the target's minimum: REDQ's random subset."
    )
    critic_network: networks.Torso | None = shared("critic_network", None)
    critic_sizes: tuple[int, ...] | None = shared("critic_sizes", None)

    action_spaces = (Box, Discrete)
    needs_bounds = True
    weights = ("params", "target_params", "obs_normalizer", "reward_unit")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice(self, "noise", "white", "pink", "repeated")
        if self.weight_decay is not None and self.optimizer != "adamw":
            raise ConfigError("weight_decay is AdamW's. Set optimizer='adamw' too.")

    @property
    def pink_noise(self) -> bool:  # which `Replay.of` reads
        return self.noise == "pink"

    @property
    def repeated_noise(self) -> bool:
        return self.noise == "repeated"

    def check(self, action_space: Box | Discrete | MultiDiscrete) -> None:
        super().check(action_space)
        if self.noise != "white" and not isinstance(action_space, Box):
            raise ConfigError(
                f"noise={self.noise!r} needs Box actions, but these are {action_space}."
            )

    def actor(self, spec: Spec) -> actors.SoftActor:
        return actors.SoftActor(spec.action, self.make_torso(spec))

    def critic(self, spec: Spec) -> critics.Ensemble:
        return q_ensemble(self, spec)

    def optimizer_of(self, part: str, rate: ArrayLike) -> optax.GradientTransformation:
        if part == "temperature":
            return super().optimizer_of(part, rate * self.temperature_rate_factor)
        if self.weight_decay is None or part in self.unclipped:
            return super().optimizer_of(part, rate)
        return optimizers.build("adamw", rate, self.max_grad_norm, weight_decay=self.weight_decay)

    def init(self, key: jax.Array, spec: Spec) -> SACState:
        actor_key, critic_key = jax.random.split(key)
        params = {
            "actor": networks.init(self.actor(spec), actor_key, spec),
            "critic": critics.init(self.critic(spec), critic_key, spec),
            "temperature": jnp.float32(0),
        }
        return SACState.init(self, key, spec, params)

    def act(self, state: SACState, memory: Any, obs: Obs, key: jax.Array | None) -> ActOutput:
        policy = self.actor(state.spec).apply(state.params["actor"], self.inputs(state, obs))
        return policy.mode() if key is None else policy.sample(seed=key), memory, ()

    def explore(self, state: SACState, obs: Obs, noise: jax.Array) -> jax.Array:
        policy = self.actor(state.spec).apply(state.params["actor"], self.inputs(state, obs))
        return policy.from_noise(noise)

    def state_value(self, state: SACState, memory: Any, obs: Obs) -> jax.Array:
        """Q of the greedy action. It holds the later steps' entropy bonus, and `reward_shift`."""
        q = self.greedy_q(state, obs)
        q = q.max(axis=2) if isinstance(state.spec.action, Discrete) else q
        q = q.reshape(*q.shape[:2], -1).mean(axis=(0, 2))
        return q * state.reward_unit.size / self.reward_scale

    def greedy_q(self, state: SACState, obs: Obs) -> jax.Array:
        """The critics' outputs, for a batch of raw observations."""
        inputs = self.inputs(state, obs), self.act(state, (), obs, None)[0]
        return self.critic(state.spec).apply(state.params["critic"], *inputs)

    def learn(
        self, state: SACState, batch: Transitions, key: jax.Array, clock: Clock
    ) -> tuple[SACState, Metrics]:
        def update_actor(state: SACState) -> tuple[SACState, Metrics]:
            grad = gradient(self.actor_loss, actor_key)
            grads, metrics = grad(state.params, state, batch, actor_key)
            for part in ("actor", "temperature") if self.learn_temperature else ("actor",):
                state = apply_gradients(self.optimizer_of(part, rate), state, grads[part], part)
            return state, metrics

        keys = jax.random.split(key, 3)
        actor_key = keys[2]
        rate = self.learning_rate_at(state, clock)
        # Both gradients are taken at the weights from before this update.
        grads, metrics = gradient(self.critic_loss, key)(state.params, state, batch, keys[:2])
        state, actor_metrics = every(clock, self.policy_delay, update_actor, state)
        state = apply_gradients(self.optimizer_of("critic", rate), state, grads["critic"], "critic")
        return self.move_targets(state, clock), metrics | actor_metrics

    def move_targets(self, state: SACState, clock: Clock) -> SACState:
        target = targets.follow(state.target_params, state.params["critic"], self.tau, clock)
        return state.replace(target_params=target)

    def tuned_temperature(self, state: SACState) -> jax.Array:
        return self.temperature * jnp.exp(state.params["temperature"])

    def backup_temperature(self, state: SACState) -> ArrayLike:
        """The entropy's weight in the TD target."""
        return self.tuned_temperature(state)

    def critic_loss(
        self, params: Params, state: SACState, batch: Transitions, keys: jax.Array
    ) -> tuple[jax.Array, Metrics]:
        actor = state.params["actor"]
        next_obs = self.inputs(state, batch.next_obs)
        next_value, _ = self.value_with_bonus(state, actor, state.target_params, next_obs, keys)
        obs = self.inputs(state, batch.obs)
        q = self.critic(state.spec).apply(params["critic"], obs, batch.action)
        q = critics.chosen(q, batch.action) if isinstance(state.spec.action, Discrete) else q
        target = self.scaled_td_target(state, batch, next_value)
        return self.squared_td_loss(state, batch, q, target)

    def scaled_td_target(
        self, state: SACState, batch: Transitions, next_value: jax.Array
    ) -> jax.Array:
        reward = state.reward_unit(batch.reward, self.reward_scale, self.reward_shift)
        return reward + batch.discount * next_value

    def squared_td_loss(
        self, state: SACState, batch: Transitions, q: jax.Array, target: jax.Array
    ) -> tuple[jax.Array, Metrics]:
        error = q - target[None]
        loss = losses.td_loss(error, batch.weight)
        return loss, {
            "critic_loss": loss,
            "q_value": q.mean(),
            "temperature": self.tuned_temperature(state),
            "td_error": jnp.abs(error).mean(axis=0),
        }

    def actor_loss(
        self, params: Params, state: SACState, batch: Transitions, key: jax.Array
    ) -> tuple[jax.Array, Metrics]:
        """Plus the temperature's loss. The critic is that of `state`, and gets no gradient."""
        obs = self.inputs(state, batch.obs)
        critic = state.params["critic"]
        value, entropy = self.value_with_bonus(state, params["actor"], critic, obs, key[None])
        loss = -value.mean()
        target: ArrayLike = self.wanted_entropy(state.spec)
        if (mask := state.spec.allowed(obs)) is not None:  # Fewer actions allow less entropy.
            target *= jnp.log(mask.sum(axis=1)).mean() / math.log(max(mask.shape[1], 2))
        temperature_loss = params["temperature"] * jax.lax.stop_gradient(entropy.mean() - target)
        metrics = {"actor_loss": loss, "entropy": entropy.mean()}
        policy = functools.partial(self.actor(state.spec).apply, params["actor"], obs)
        return self.with_extension_loss(loss + temperature_loss, metrics, policy, batch.obs)

    def value_with_bonus(
        self, state: SACState, actor: Params, critic: Params, obs: Obs, keys: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """What the policy maximises in each state, and its entropy there."""
        q, entropy = self.q_and_entropy(state.spec, actor, critic, obs, keys)
        is_target = len(keys) > 1
        temperature = self.backup_temperature if is_target else self.tuned_temperature
        return q + temperature(state) * entropy, entropy

    def q_and_entropy(
        self, spec: Spec, actor: Params, critic: Params, obs: Obs, keys: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The policy's Q and entropy in each state: exact if discrete, else from one sample.

        Q is the minimum over the critics. Of a larger ensemble, it is that over a random subset
        drawn with the second key, as in REDQ, or without one the mean.
        """
        policy = self.actor(spec).apply(actor, obs)
        discrete = isinstance(spec.action, Discrete)
        action, log_prob = (
            (None, -policy.entropy()) if discrete else policy.sample_and_log_prob(seed=keys[0])
        )
        q = self.critic(spec).apply(critic, obs, action)
        if len(keys) > 1:
            q = critics.pessimistic(q, keys[1], self.num_min_critics)
        else:
            q = q.mean(axis=0) if self.num_critics > self.num_min_critics else q.min(axis=0)
        return (jnp.exp(policy.logits) * q).sum(axis=1) if discrete else q, -log_prob

    def wanted_entropy(self, spec: Spec) -> float:
        if self.target_entropy is not None:
            return self.target_entropy
        if isinstance(spec.action, Discrete):
            return 0.5 * math.log(spec.action.n)
        return -math.prod(spec.action.shape) * self.target_entropy_scale
