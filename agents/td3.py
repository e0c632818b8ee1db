"""Twin Delayed DDPG (Fujimoto et al., 2018, arXiv:1802.09477).

DDPG is `TD3(num_critics=1, policy_delay=1, target_noise=0)`.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxrl import Agent, Box, Clock, Mean, Spec, Struct, field
from jaxrl.parts import actors, critics, losses, networks, optimizers, schedules, targets
from jaxrl.parts.networks import Activation, Torso
from jaxrl.parts.normalizers import ObsNormalizer
from jaxrl.parts.optimizers import Optimizer
from jaxrl.parts.schedules import Scheduled
from jaxrl.sources import Replay, Rollout, Transitions

__all__ = ["TD3"]


class TD3State(Struct):
    params: dict[str, Any]  # "actor" and "critic"
    target_params: dict[str, Any]
    opt_state: dict[str, optax.OptState]
    obs_normalizer: ObsNormalizer
    updates: jax.Array  # the critic's gradient steps so far
    spec: Spec = field(static=True)


class TD3(Agent):
    """TD3: a deterministic actor, twin critics and smoothed targets.

    >>> run = jaxrl.train(agents.TD3(), envs.make("Pendulum-v1"), steps=5_000)
    """

    learning_rate: float | Scheduled = field(default=1e-3, min=0, help="Optimiser step size.")
    learning_rate_decay: float = field(
        default=0.0, min=0, max=1, help="Share of a plain rate lost by the end."
    )
    gamma: float = field(default=0.99, min=0, max=1, help="Discount factor.")
    tau: float = field(default=0.005, min=0, max=1, help="How far targets move per actor step.")
    exploration_noise: float = field(default=0.1, min=0, help="Spread of the noise on actions.")
    target_noise: float = field(default=0.2, min=0, help="Spread of the noise on target actions.")
    target_noise_clip: float = field(default=0.5, min=0, help="Cap on that noise.")
    max_grad_norm: float | None = field(default=None, min=1e-9, help="Cap on each gradient norm.")
    priority_exponent: float = field(default=0.6, min=0, max=1, help="Power of a TD error.")
    importance_exponent: float = field(default=0.4, min=0, max=1, help="First bias correction.")

    num_envs: int = field(default=1, static=True, min=1, help="Envs stepped side by side.")
    buffer_size: int = field(default=100_000, static=True, min=1, help="Transitions kept.")
    batch_size: int = field(default=128, static=True, min=1, help="Samples per update.")
    warmup_steps: int = field(default=1000, static=True, min=0, help="Random steps at the start.")
    updates_per_step: float = field(default=1.0, static=True, help="Updates per step of all envs.")
    n_step: int = field(default=1, static=True, min=1, help="Steps of reward in a target.")
    prioritized: bool = field(default=False, static=True, help="Replay large errors more often.")
    policy_delay: int = field(default=2, static=True, min=1, help="Updates per actor step.")
    normalize_obs: bool = field(default=False, static=True, help="Standardise vector observations.")

    num_critics: int = field(default=2, static=True, min=1, help="A target is the least of them.")
    layer_norm: bool = field(default=False, static=True, help="LayerNorm in the critics.")
    network: Torso = field(default="auto", static=True, help="Torso: auto, mlp, cnn or a module.")
    critic_network: Torso | None = field(default=None, static=True, help="If unlike the actor's.")
    hidden_sizes: tuple[int, ...] = field(default=(64, 64), static=True, min=1, help="Widths.")
    activation: Activation = field(default="relu", static=True, help="Hidden layers' activation.")
    dtype: str = field(default="float32", static=True, help="Of hidden layers: or bfloat16.")
    optimizer: Optimizer = field(default="adam", static=True, help="Name, or optax optimiser.")

    action_spaces = (Box,)
    needs_bounds = True
    weights = ("params", "target_params", "obs_normalizer")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.source()  # checks the buffer's sizes
        optimizers.check(self.optimizer, self.learning_rate, default=type(self).learning_rate)
        networks.check(self.network, self.activation, self.dtype)
        networks.check(self.critic_network or self.network, self.activation, self.dtype)

    def source(self) -> Replay:
        return Replay.of(self)

    def actor(self, spec: Spec) -> actors.DeterministicActor:
        layers = self.hidden_sizes, self.activation
        torso = networks.torso(self.network, spec.observation, *layers, dtype=self.dtype)
        return actors.DeterministicActor(spec.action, torso)

    def critic(self, spec: Spec) -> critics.Ensemble:
        layers = self.hidden_sizes, self.activation, self.layer_norm, self.dtype
        torso = networks.torso(self.critic_network or self.network, spec.observation, *layers)
        return critics.Ensemble(spec.action, self.num_critics, torso, networks.MLP(*layers))

    def init(self, key: jax.Array, spec: Spec) -> TD3State:
        actor_key, critic_key = jax.random.split(key)
        action = jnp.zeros((1, *spec.action.shape), spec.action.dtype)
        params = {
            "actor": networks.init(self.actor(spec), actor_key, spec),
            "critic": networks.init(self.critic(spec), critic_key, spec, action),
        }
        optimizer = optimizers.build(self.optimizer, 0.0, self.max_grad_norm)
        return TD3State(
            params=params,
            target_params=params,
            opt_state={name: optimizer.init(part) for name, part in params.items()},
            obs_normalizer=ObsNormalizer.init(spec.observation, self.normalize_obs),
            updates=jnp.int32(0),
            spec=spec,
        )

    def inputs(self, state: TD3State, obs: Any) -> Any:
        """Raw observations as the networks take them."""
        return networks.encode(state.spec.observation, state.obs_normalizer(obs))

    def act(self, state: TD3State, memory: Any, obs: Any, key: jax.Array | None) -> tuple[Any, ...]:
        action: Any = self.actor(state.spec).apply(state.params["actor"], self.inputs(state, obs))
        if key is not None:
            action += self.exploration_noise * jax.random.normal(key, action.shape, action.dtype)
        return jnp.clip(action, -1, 1), memory, ()

    def observe(self, state: TD3State, rollout: Rollout, clock: Clock) -> TD3State:
        return state.replace(obs_normalizer=state.obs_normalizer.update(rollout.obs))

    def update(
        self, state: TD3State, batch: Transitions, key: jax.Array, clock: Clock
    ) -> tuple[TD3State, dict[str, Any]]:
        now = clock.progress, state.updates
        rate = schedules.value(self.learning_rate, *now, decay=self.learning_rate_decay)
        optimizer = optimizers.build(self.optimizer, rate, self.max_grad_norm)

        def descend(state: TD3State, name: str, grads: Any) -> TD3State:
            part, opt = optimizers.step(optimizer, state.params[name], grads, state.opt_state[name])
            return state.replace(
                params=state.params | {name: part}, opt_state=state.opt_state | {name: opt}
            )

        def improve_actor(state: TD3State) -> tuple[TD3State, Mean]:
            loss, grads = jax.value_and_grad(self.actor_loss)(state.params["actor"], state, batch)
            state = descend(state, "actor", grads)
            moved = targets.follow(state.target_params, state.params, self.tau, clock)
            return state.replace(target_params=moved), Mean.of(loss)

        def wait(state: TD3State) -> tuple[TD3State, Mean]:
            return state, Mean(jnp.float32(0), jnp.float32(0))

        critic = state.params["critic"]
        grads, metrics = jax.grad(self.critic_loss, has_aux=True)(critic, state, batch, key)
        state = descend(state, "critic", grads).replace(updates=optax.safe_increment(state.updates))
        state, actor_loss = jax.lax.cond(clock.every(self.policy_delay), improve_actor, wait, state)
        return state, {**metrics, "actor_loss": actor_loss}

    def critic_loss(
        self, params: Any, state: TD3State, batch: Transitions, key: jax.Array
    ) -> tuple[jax.Array, dict[str, jax.Array]]:
        actor: Any = self.actor(state.spec).apply
        critic: Any = self.critic(state.spec).apply
        next_obs = self.inputs(state, batch.next_obs)
        noise = self.target_noise * jax.random.normal(key, batch.action.shape, batch.action.dtype)
        noise = jnp.clip(noise, -self.target_noise_clip, self.target_noise_clip)
        next_action = jnp.clip(actor(state.target_params["actor"], next_obs) + noise, -1, 1)
        ahead = critic(state.target_params["critic"], next_obs, next_action).min(axis=0)
        q = critic(params, self.inputs(state, batch.obs), batch.action)
        error = q - (batch.reward + batch.discount * ahead)[None]
        loss = losses.td_loss(error, batch.weight)
        return loss, {"critic_loss": loss, "q_value": q.mean(), "td_error": jnp.abs(error).mean(0)}

    def actor_loss(self, params: Any, state: TD3State, batch: Transitions) -> jax.Array:
        obs = self.inputs(state, batch.obs)
        action = self.actor(state.spec).apply(params, obs)
        first = jax.tree.map(lambda weights: weights[:1], state.params["critic"])
        q: Any = self.critic(state.spec).clone(size=1).apply(first, obs, action)
        return -q.mean()
