"""Soft Actor-Critic (Haarnoja et al., 2018, arXiv:1812.05905), also with discrete actions."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxrl import Agent, Box, Clock, Discrete, Mean, Spec, Struct, field
from jaxrl.parts import actors, critics, losses, networks, optimizers, schedules, targets
from jaxrl.parts.networks import Activation, Torso
from jaxrl.parts.normalizers import ObsNormalizer, RewardUnit
from jaxrl.parts.optimizers import Optimizer
from jaxrl.parts.schedules import Scheduled
from jaxrl.sources import Replay, Rollout, Transitions

__all__ = ["SAC", "SACState"]

Metrics = dict[str, Any]


class SACState(Struct):
    """What SAC and its kin carry from one update to the next.

    >>> weights = agents.SAC().init(key, spec).params["actor"]
    """

    params: dict[str, Any]  # "actor", "critic", and "temperature": the log of a factor on it
    target_params: Any  # the critic's
    opt_state: dict[str, optax.OptState]
    obs_normalizer: ObsNormalizer
    reward_unit: RewardUnit  # 1, unless the weights come from an offline run
    updates: jax.Array  # gradient steps so far
    spec: Spec = field(static=True)


class SAC(Agent):
    """SAC with a learned temperature and an ensemble of critics.

    >>> run = jaxrl.train(agents.SAC(), envs.make("Pendulum-v1"), steps=5_000)
    """

    learning_rate: float | Scheduled = field(default=1e-3, min=0, help="Optimiser step size.")
    learning_rate_decay: float = field(
        default=0.0, min=0, max=1, help="Share of a plain rate lost by the end."
    )
    gamma: float = field(default=0.99, min=0, max=1, help="Discount factor.")
    tau: float = field(default=0.005, min=0, max=1, help="How far the target moves per update.")
    temperature: float = field(default=0.2, min=0, help="First weight of the entropy.")
    target_entropy: float | None = field(
        default=None, help="If None: -dimensions, or 0.5 log(actions)."
    )
    reward_scale: float = field(default=1.0, help="Factor on rewards.")
    reward_shift: float = field(default=0.0, help="Added to rewards after that.")
    max_grad_norm: float | None = field(default=None, min=1e-9, help="Cap on a network's gradient.")
    priority_exponent: float = field(default=0.6, min=0, max=1, help="Power of a TD error.")
    importance_exponent: float = field(default=0.4, min=0, max=1, help="First bias correction.")

    num_envs: int = field(default=1, static=True, min=1, help="Envs stepped side by side.")
    buffer_size: int = field(default=100_000, static=True, min=1, help="Transitions kept.")
    batch_size: int = field(default=128, static=True, min=1, help="Samples per update.")
    warmup_steps: int = field(default=1000, static=True, min=0, help="Steps before any update.")
    random_warmup: bool = field(default=True, static=True, help="Take those at random.")
    updates_per_step: float = field(default=1.0, static=True, help="Updates per step of all envs.")
    policy_delay: int = field(default=1, static=True, min=1, help="Updates per actor step.")
    n_step: int = field(default=1, static=True, min=1, help="Steps of reward in a target.")
    prioritized: bool = field(default=False, static=True, help="Replay large errors more often.")
    learn_temperature: bool = field(default=True, static=True, help="Steer to the target entropy.")
    normalize_obs: bool = field(default=False, static=True, help="Standardise vector observations.")

    num_critics: int = field(default=2, static=True, min=1, help="Size of the ensemble.")
    num_min_critics: int = field(
        default=2, static=True, min=1, help="How many a target is the least of."
    )
    layer_norm: bool = field(default=False, static=True, help="LayerNorm in the critics.")
    network: Torso = field(default="auto", static=True, help="Torso: auto, mlp, cnn or a module.")
    critic_network: Torso | None = field(default=None, static=True, help="If unlike the actor's.")
    hidden_sizes: tuple[int, ...] = field(default=(64, 64), static=True, min=1, help="Widths.")
    activation: Activation = field(default="relu", static=True, help="Hidden layers' activation.")
    dtype: str = field(default="float32", static=True, help="Of hidden layers: or bfloat16.")
    optimizer: Optimizer = field(default="adam", static=True, help="Name, or optax optimiser.")

    action_spaces = (Box, Discrete)
    needs_bounds = True
    weights = ("params", "target_params", "obs_normalizer", "reward_unit")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.source()  # checks the buffer's sizes
        optimizers.check(self.optimizer, self.learning_rate, default=type(self).learning_rate)
        networks.check(self.network, self.activation, self.dtype)
        networks.check(self.critic_network or self.network, self.activation, self.dtype)

    def source(self) -> Replay:
        return Replay.of(self)

    def actor(self, spec: Spec) -> actors.SoftActor:
        layers = self.hidden_sizes, self.activation
        torso = networks.torso(self.network, spec.observation, *layers, dtype=self.dtype)
        return actors.SoftActor(spec.action, torso)

    def critic(self, spec: Spec) -> critics.Ensemble:
        layers = self.hidden_sizes, self.activation, self.layer_norm, self.dtype
        torso = networks.torso(self.critic_network or self.network, spec.observation, *layers)
        return critics.Ensemble(spec.action, self.num_critics, torso, networks.MLP(*layers))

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
        return SACState(
            params=params,
            target_params=params["critic"],
            opt_state={name: self.optimizer_of(name, 0.0).init(p) for name, p in params.items()},
            obs_normalizer=ObsNormalizer.init(spec.observation, self.normalize_obs, epsilon=1e-3),
            reward_unit=RewardUnit.init(),
            updates=jnp.int32(0),
            spec=spec,
        )

    def inputs(self, state: SACState, obs: Any) -> Any:
        """Raw observations as the networks take them."""
        return networks.encode(state.spec.observation, state.obs_normalizer(obs))

    def act(self, state: SACState, memory: Any, obs: Any, key: jax.Array | None) -> tuple[Any, ...]:
        policy: Any = self.actor(state.spec).apply(state.params["actor"], self.inputs(state, obs))
        return policy.mode() if key is None else policy.sample(seed=key), memory, ()

    def observe(self, state: SACState, rollout: Rollout, clock: Clock) -> SACState:
        return state.replace(obs_normalizer=state.obs_normalizer.update(rollout.obs))

    def update(
        self, state: SACState, batch: Transitions, key: jax.Array, clock: Clock
    ) -> tuple[SACState, Metrics]:
        now, keys = (clock.progress, state.updates), jax.random.split(key, 3)
        rate = schedules.value(self.learning_rate, *now, decay=self.learning_rate_decay)

        def descend(names: tuple[str, ...], grads: dict[str, Any]) -> dict[str, Any]:
            params, opt = state.params, state.opt_state
            return {
                n: optimizers.step(self.optimizer_of(n, rate), params[n], grads[n], opt[n])
                for n in names
            }

        def improve_actor(key: jax.Array) -> tuple[dict[str, Any], Metrics]:
            grads, more = jax.grad(self.actor_loss, has_aux=True)(state.params, state, batch, key)
            return descend(steered, grads), jax.tree.map(Mean.of, more)

        def wait(_: jax.Array) -> tuple[dict[str, Any], Metrics]:
            nothing = dict.fromkeys(("actor_loss", "entropy"), Mean(jnp.float32(0), jnp.float32(0)))
            return {n: (state.params[n], state.opt_state[n]) for n in steered}, nothing

        steered = ("actor", "temperature") if self.learn_temperature else ("actor",)
        if self.policy_delay == 1:
            moved, more = improve_actor(keys[2])
        else:
            moved, more = jax.lax.cond(clock.every(self.policy_delay), improve_actor, wait, keys[2])
        grads, metrics = jax.grad(self.critic_loss, has_aux=True)(
            state.params, state, batch, keys[:2]
        )
        moved |= descend(("critic",), grads)
        return state.replace(
            params=state.params | {name: part for name, (part, _) in moved.items()},
            target_params=targets.follow(state.target_params, moved["critic"][0], self.tau, clock),
            opt_state=state.opt_state | {name: opt for name, (_, opt) in moved.items()},
            updates=optax.safe_increment(state.updates),
        ), metrics | more

    def critic_loss(
        self, params: dict[str, Any], state: SACState, batch: Transitions, keys: jax.Array
    ) -> tuple[jax.Array, Metrics]:
        spec, fixed, next_obs = state.spec, state.params, self.inputs(state, batch.next_obs)
        temperature = self.temperature * jnp.exp(fixed["temperature"])
        ahead, entropy = self.outlook(spec, fixed["actor"], state.target_params, next_obs, keys)
        reward = state.reward_unit(batch.reward, self.reward_scale, self.reward_shift)
        target = reward + batch.discount * (ahead + temperature * entropy)
        obs = self.inputs(state, batch.obs)
        q: Any = self.critic(spec).apply(params["critic"], obs, batch.action)
        q = critics.chosen(q, batch.action) if isinstance(spec.action, Discrete) else q
        error = q - target[None]
        loss = losses.td_loss(error, batch.weight)
        return loss, {
            "critic_loss": loss,
            "q_value": q.mean(),
            "temperature": temperature,
            "td_error": jnp.abs(error).mean(axis=0),
        }

    def actor_loss(
        self, params: dict[str, Any], state: SACState, batch: Transitions, key: jax.Array
    ) -> tuple[jax.Array, Metrics]:
        """With the temperature's. Each takes its own part from `params`, the rest from `state`."""
        spec, fixed, obs = state.spec, state.params, self.inputs(state, batch.obs)
        value, entropy = self.outlook(spec, params["actor"], fixed["critic"], obs, key[None])
        loss = -(value + self.temperature * jnp.exp(fixed["temperature"]) * entropy).mean()
        surplus = jax.lax.stop_gradient(entropy.mean()) - self.wanted_entropy(spec)
        metrics = {"actor_loss": loss, "entropy": entropy.mean()}
        return loss + params["temperature"] * surplus, metrics

    def outlook(
        self, spec: Spec, actor: Any, critic: Any, obs: Any, keys: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The policy's Q and entropy in each state: exact if discrete, else from one sample.

        Q is the least of the critics. Of a larger ensemble, it is the least of a few drawn with
        the second key, or without one the mean.
        """
        policy: Any = self.actor(spec).apply(actor, obs)
        discrete = isinstance(spec.action, Discrete)
        action, log_prob = (
            (None, -policy.entropy()) if discrete else policy.sample_and_log_prob(seed=keys[0])
        )
        q: Any = self.critic(spec).apply(critic, obs, action)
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
