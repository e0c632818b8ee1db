"""Soft Actor-Critic (Haarnoja et al., 2018, arXiv:1812.05905), also with discrete actions."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxrl import Box, Clock, ConfigError, Discrete, Spec, field
from jaxrl.agents.base import AgentState, GradientAgent, check_choice, q_ensemble, shared
from jaxrl.parts import actors, critics, losses, networks, optimizers, targets
from jaxrl.parts.normalizers import RewardUnit
from jaxrl.parts.updates import apply_gradients, every, gradient
from jaxrl.sources import Replay, Rollout, Transitions

__all__ = ["SAC", "SACState"]


class SACState(AgentState):
    """Its `params` are "actor", "critic", and "temperature": the log of a factor on that field.

    >>> weights = agents.SAC().init(key, spec).params["actor"]
    """

    target_params: Any  # the critic's
    reward_unit: RewardUnit  # 1, unless the weights come from an offline run


class SAC(GradientAgent):
    """SAC with automatic entropy tuning and an ensemble of critics.

    >>> run = jaxrl.train(agents.SAC(), envs.make("Pendulum-v1"), steps=5_000)
    """

    gamma: float = shared("gamma", 0.99)
    tau: float = shared("tau", 0.005)
    temperature: float = shared("temperature", 0.2)
    learn_temperature: bool = field(default=True, static=True, help="Automatic entropy tuning.")
    target_entropy: float | None = field(default=None, help="If None: -dim(A), or 0.5 log|A|.")
    reward_scale: float = shared("reward_scale", 1.0)
    reward_shift: float = shared("reward_shift", 0.0)
    policy_delay: int = shared("policy_delay", 1)
    noise: str = shared("noise", "white")

    num_envs: int = shared("num_envs", 1)
    buffer_size: int = shared("buffer_size", 100_000)
    batch_size: int = shared("batch_size", 128)
    warmup_steps: int = shared("warmup_steps", 1000)
    random_warmup: bool = field(default=True, static=True, help="Act at random in the warm-up.")
    updates_per_step: float = shared("updates_per_step", 1.0)
    n_step: int = shared("n_step", 1)
    hindsight: bool = shared("hindsight", False)
    prioritized: bool = shared("prioritized", False)
    priority_exponent: float = shared("priority_exponent", 0.6)
    importance_exponent: float = shared("importance_exponent", 0.4)

    num_critics: int = shared("num_critics", 2)
    num_min_critics: int = field(
        default=2, static=True, min=1, help="Critics in the target's minimum: REDQ's random subset."
    )
    layer_norm: bool = shared("layer_norm", False)
    critic_network: networks.Torso | None = shared("critic_network", None)
    critic_sizes: tuple[int, ...] | None = shared("critic_sizes", None)
    normalize_obs: bool = False

    action_spaces = (Box, Discrete)
    needs_bounds = True
    weights = ("params", "target_params", "obs_normalizer", "reward_unit")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice(self, "noise", "white", "pink")

    @property
    def pink_noise(self) -> bool:  # which `Replay.of` reads
        return self.noise == "pink"

    def check(self, action_space: Any) -> None:
        super().check(action_space)
        if self.pink_noise and not isinstance(action_space, Box):
            raise ConfigError(f"noise='pink' needs Box actions, but these are {action_space}.")

    def source(self) -> Replay:
        return self.extension_source(Replay.of(self))

    def actor(self, spec: Spec) -> Any:
        return actors.SoftActor(spec.action, self.make_torso(spec))

    def critic(self, spec: Spec) -> Any:
        return q_ensemble(self, spec)

    def optimizer_of(self, part: str, rate: Any) -> optax.GradientTransformation:
        # Clipped, the temperature's gradient would be little more than a sign.
        cap = None if part == "temperature" else self.max_grad_norm
        return optimizers.build(self.optimizer, rate, cap)

    def init(self, key: jax.Array, spec: Spec) -> SACState:
        actor_key, critic_key = jax.random.split(key)
        action = jnp.zeros((1, *spec.action.shape), spec.action.dtype)
        params = {
            "actor": networks.init(self.actor(spec), actor_key, spec),
            "critic": networks.init(self.critic(spec), critic_key, spec, action),
            "temperature": jnp.float32(0),
        }
        opt_state = {name: self.optimizer_of(name, 0.0).init(p) for name, p in params.items()}
        own = {"target_params": params["critic"], "reward_unit": RewardUnit.init()}
        return SACState.create(
            self,
            spec,
            params,
            opt_state,
            obs_epsilon=1e-3,
            extensions=self.init_extensions(key, spec),
            **own,
        )

    def act(self, state: SACState, memory: Any, obs: Any, key: jax.Array | None) -> Any:
        policy = self.actor(state.spec).apply(state.params["actor"], self.inputs(state, obs))
        return policy.mode() if key is None else policy.sample(seed=key), memory, ()

    def explore(self, state: SACState, obs: Any, noise: jax.Array) -> Any:
        policy = self.actor(state.spec).apply(state.params["actor"], self.inputs(state, obs))
        return policy.from_noise(noise)

    def observe(self, state: SACState, rollout: Rollout, clock: Clock) -> SACState:
        state = super().observe(state, rollout, clock)
        return state.replace(obs_normalizer=state.obs_normalizer.update(rollout.obs))

    def learn(self, state: SACState, batch: Transitions, key: jax.Array, clock: Clock) -> Any:
        def update_actor(state: SACState) -> Any:
            grads, more = gradient(self.actor_loss, last)(state.params, state, batch, last)
            for part in ("actor", "temperature") if self.learn_temperature else ("actor",):
                state = apply_gradients(self.optimizer_of(part, rate), state, grads[part], part)
            return state, more

        keys = jax.random.split(key, 3)
        rate = self.learning_rate_at(state, clock)
        last = keys[2]
        keys = keys[:2]
        # Both gradients are taken at the weights from before this update.
        grads, metrics = gradient(self.critic_loss, key)(state.params, state, batch, keys)
        state, more = every(clock, self.policy_delay, update_actor, state)
        state = apply_gradients(self.optimizer_of("critic", rate), state, grads["critic"], "critic")
        return self.move_targets(state, clock), metrics | more

    def move_targets(self, state: SACState, clock: Clock) -> SACState:
        target = targets.follow(state.target_params, state.params["critic"], self.tau, clock)
        return state.replace(target_params=target)

    def tuned_temperature(self, state: SACState) -> jax.Array:
        return self.temperature * jnp.exp(state.params["temperature"])

    def critic_loss(self, params: Any, state: SACState, batch: Transitions, keys: jax.Array) -> Any:
        actor = state.params["actor"]
        next_obs = self.inputs(state, batch.next_obs)
        next_value, _ = self.value_with_bonus(state, actor, state.target_params, next_obs, keys)
        obs = self.inputs(state, batch.obs)
        q = self.critic(state.spec).apply(params["critic"], obs, batch.action)
        q = critics.chosen(q, batch.action) if isinstance(state.spec.action, Discrete) else q
        return self.squared_td_loss(
            state, batch, q, self.scaled_td_target(state, batch, next_value)
        )

    def scaled_td_target(
        self, state: SACState, batch: Transitions, next_value: jax.Array
    ) -> jax.Array:
        reward = state.reward_unit(batch.reward, self.reward_scale, self.reward_shift)
        return reward + batch.discount * next_value

    def squared_td_loss(
        self, state: SACState, batch: Transitions, q: Any, target: jax.Array
    ) -> Any:
        error = q - target[None]
        loss = losses.td_loss(error, batch.weight)
        return loss, {
            "critic_loss": loss,
            "q_value": q.mean(),
            "temperature": self.tuned_temperature(state),
            "td_error": jnp.abs(error).mean(axis=0),
        }

    def actor_loss(self, params: Any, state: SACState, batch: Transitions, key: jax.Array) -> Any:
        """With the temperature's. Each takes its own part from `params`, the rest from `state`."""
        spec = state.spec
        fixed = state.params
        obs = self.inputs(state, batch.obs)
        value, entropy = self.value_with_bonus(
            state, params["actor"], fixed["critic"], obs, key[None]
        )
        loss = -value.mean()
        wanted: Any = self.wanted_entropy(spec)
        if (mask := spec.allowed(obs)) is not None:  # Fewer actions allow less entropy.
            wanted *= jnp.log(mask.sum(axis=1)).mean() / math.log(max(mask.shape[1], 2))
        temperature_loss = params["temperature"] * jax.lax.stop_gradient(entropy.mean() - wanted)
        metrics = {"actor_loss": loss, "entropy": entropy.mean()}
        policy = functools.partial(self.actor(spec).apply, params["actor"], obs)
        return self.with_extension_loss(loss + temperature_loss, metrics, policy, batch.obs)

    def value_with_bonus(
        self, state: SACState, actor: Any, critic: Any, obs: Any, keys: Any
    ) -> Any:
        """What the policy maximises in each state, and its entropy there."""
        q, entropy = self.outlook(state.spec, actor, critic, obs, keys)
        return q + self.tuned_temperature(state) * entropy, entropy

    def outlook(self, spec: Spec, actor: Any, critic: Any, obs: Any, keys: jax.Array) -> Any:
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
        return -math.prod(spec.action.shape)
