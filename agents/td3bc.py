"""TD3+BC (Fujimoto and Gu, 2021, arXiv:2106.06860): TD3 whose actor stays near the data."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxrl import Agent, Box, Clock, Mean, Spec, Struct, field
from jaxrl.data import Dataset
from jaxrl.parts import actors, critics, losses, networks, optimizers, replicas, schedules, targets
from jaxrl.parts.networks import Activation, Torso
from jaxrl.parts.normalizers import ObsNormalizer, RewardUnit
from jaxrl.parts.optimizers import Optimizer
from jaxrl.parts.schedules import Scheduled
from jaxrl.sources import Offline, Transitions

__all__ = ["TD3BC"]

Metrics = dict[str, jax.Array]


class TD3BCState(Struct):
    params: dict[str, Any]  # "actor" and "critic"
    target_params: dict[str, Any]
    opt_state: dict[str, optax.OptState]
    obs_normalizer: ObsNormalizer
    reward_unit: RewardUnit
    least_error: jax.Array  # of the actor on a batch, which bounds the variance of the actions
    updates: jax.Array  # the critic's gradient steps so far
    spec: Spec = field(static=True)


class TD3BC(Agent):
    """TD3+BC, offline: TD3 with a cloning term in the actor's loss.

    >>> run = jaxrl.train(agents.TD3BC(), pendulum, data=data, steps=1_000)
    """

    learning_rate: float | Scheduled = field(default=1e-3, min=0, help="Optimiser step size.")
    learning_rate_decay: float = field(
        default=0.0, min=0, max=1, help="Share of a plain rate lost by the end."
    )
    gamma: float = field(default=0.99, min=0, max=1, help="Discount factor.")
    tau: float = field(default=0.005, min=0, max=1, help="How far targets move per actor step.")
    alpha: float = field(default=2.5, min=0, help="Weight of Q / mean|Q| beside cloning. 0 clones.")
    target_noise: float = field(default=0.2, min=0, help="Spread of the noise on actions.")
    target_noise_clip: float = field(default=0.5, min=0, help="Cap on that noise.")
    reward_scale: float = field(default=1.0, help="Factor on rewards, in their unit.")
    reward_shift: float = field(default=0.0, help="Added to rewards after that.")
    max_grad_norm: float | None = field(default=None, min=1e-9, help="Cap on each gradient norm.")

    batch_size: int = field(default=256, static=True, min=1, help="Samples per update.")
    held_out: float = field(default=0.1, static=True, help="Share of episodes, if there is no env.")
    policy_delay: int = field(default=2, static=True, min=1, help="Updates per actor step.")
    adaptive_alpha: bool = field(default=False, static=True, help="Lower alpha on narrow data.")
    normalize_obs: bool = field(default=True, static=True, help="Standardise vector observations.")
    reward_unit: str = field(default="rms", static=True, help="From the data: rms, returns or raw.")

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
    weights = ("params", "target_params", "obs_normalizer", "reward_unit")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.source()  # checks held_out
        RewardUnit.check(self.reward_unit)
        optimizers.check(self.optimizer, self.learning_rate, default=type(self).learning_rate)
        networks.check(self.network, self.activation, self.dtype)
        networks.check(self.critic_network or self.network, self.activation, self.dtype)

    def source(self) -> Offline:
        return Offline.of(self)

    def actor(self, spec: Spec) -> actors.DeterministicActor:
        layers = self.hidden_sizes, self.activation
        torso = networks.torso(self.network, spec.observation, *layers, dtype=self.dtype)
        return actors.DeterministicActor(spec.action, torso)

    def critic(self, spec: Spec) -> critics.Ensemble:
        layers = self.hidden_sizes, self.activation, self.layer_norm, self.dtype
        torso = networks.torso(self.critic_network or self.network, spec.observation, *layers)
        return critics.Ensemble(spec.action, self.num_critics, torso, networks.MLP(*layers))

    def init(self, key: jax.Array, spec: Spec) -> TD3BCState:
        actor_key, critic_key = jax.random.split(key)
        action = jnp.zeros((1, *spec.action.shape), spec.action.dtype)
        params = {
            "actor": networks.init(self.actor(spec), actor_key, spec),
            "critic": networks.init(self.critic(spec), critic_key, spec, action),
        }
        optimizer = optimizers.build(self.optimizer, 0.0, self.max_grad_norm)
        return TD3BCState(
            params=params,
            target_params=params,
            opt_state={name: optimizer.init(part) for name, part in params.items()},
            obs_normalizer=ObsNormalizer.init(spec.observation, self.normalize_obs, epsilon=1e-3),
            reward_unit=RewardUnit.init(),
            least_error=jnp.float32(1),
            updates=jnp.int32(0),
            spec=spec,
        )

    def observe_data(self, state: TD3BCState, data: Dataset) -> TD3BCState:
        return state.replace(
            obs_normalizer=state.obs_normalizer.update(data.obs),
            reward_unit=RewardUnit.of(data, self.reward_unit),
        )

    def inputs(self, state: TD3BCState, obs: Any) -> Any:
        """Raw observations as the networks take them."""
        return networks.encode(state.spec.observation, state.obs_normalizer(obs))

    def noisy(self, action: jax.Array, key: jax.Array) -> jax.Array:
        noise = self.target_noise * jax.random.normal(key, action.shape, action.dtype)
        return jnp.clip(
            action + jnp.clip(noise, -self.target_noise_clip, self.target_noise_clip), -1, 1
        )

    def act(
        self, state: TD3BCState, memory: Any, obs: Any, key: jax.Array | None
    ) -> tuple[Any, ...]:
        action: Any = self.actor(state.spec).apply(state.params["actor"], self.inputs(state, obs))
        return action if key is None else self.noisy(action, key), memory, ()

    def update(
        self, state: TD3BCState, batch: Transitions, key: jax.Array, clock: Clock
    ) -> tuple[TD3BCState, dict[str, Any]]:
        now = clock.progress, state.updates
        rate = schedules.value(self.learning_rate, *now, decay=self.learning_rate_decay)
        optimizer = optimizers.build(self.optimizer, rate, self.max_grad_norm)

        def descend(state: TD3BCState, name: str, loss: Any, *more: Any) -> tuple[TD3BCState, Any]:
            grads, metrics = jax.grad(loss, has_aux=True)(state.params[name], state, batch, *more)
            part, opt = optimizers.step(optimizer, state.params[name], grads, state.opt_state[name])
            return state.replace(
                params=state.params | {name: part}, opt_state=state.opt_state | {name: opt}
            ), {name: Mean.of(value) for name, value in metrics.items()}

        def improve_actor(state: TD3BCState) -> tuple[TD3BCState, dict[str, Mean]]:
            state, metrics = descend(state, "actor", self.actor_loss)
            moved = targets.follow(state.target_params, state.params, self.tau, clock)
            least = jnp.minimum(state.least_error, replicas.mean(metrics["action_error"].total))
            return state.replace(target_params=moved, least_error=least), metrics

        def wait(state: TD3BCState) -> tuple[TD3BCState, dict[str, Mean]]:
            nothing = Mean(jnp.float32(0), jnp.float32(0))
            return state, {"actor_loss": nothing, "action_error": nothing}

        state, metrics = descend(state, "critic", self.critic_loss, key)
        state, more = jax.lax.cond(clock.every(self.policy_delay), improve_actor, wait, state)
        return state.replace(updates=optax.safe_increment(state.updates)), metrics | more

    def critic_loss(
        self, params: Any, state: TD3BCState, batch: Transitions, key: jax.Array
    ) -> tuple[jax.Array, Metrics]:
        actor: Any = self.actor(state.spec).apply
        critic: Any = self.critic(state.spec).apply
        next_obs = self.inputs(state, batch.next_obs)
        next_action = self.noisy(actor(state.target_params["actor"], next_obs), key)
        ahead = critic(state.target_params["critic"], next_obs, next_action).min(axis=0)
        reward = state.reward_unit(batch.reward, self.reward_scale, self.reward_shift)
        q = critic(params, self.inputs(state, batch.obs), batch.action)
        loss = losses.td_loss(q - (reward + batch.discount * ahead)[None], batch.weight)
        return loss, {"critic_loss": loss, "q_value": q.mean()}

    def actor_loss(
        self, params: Any, state: TD3BCState, batch: Transitions
    ) -> tuple[jax.Array, Metrics]:
        obs = self.inputs(state, batch.obs)
        action: Any = self.actor(state.spec).apply(params, obs)
        first = jax.tree.map(lambda weights: weights[:1], state.params["critic"])
        q: Any = self.critic(state.spec).clone(size=1).apply(first, obs, action)
        size = replicas.mean(jax.lax.stop_gradient(jnp.abs(q).mean())) + 1e-6
        error = losses.action_error(action, batch.action)
        alpha = self.alpha * state.least_error if self.adaptive_alpha else self.alpha
        loss = error - alpha * q.mean() / size
        return loss, {"actor_loss": loss, "action_error": error}
