"""Implicit Q-Learning (Kostrikov et al., 2021, arXiv:2110.06169), also with discrete actions."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxrl import Agent, Box, Clock, Discrete, Spec, Struct, field
from jaxrl.data import Dataset
from jaxrl.parts import actors, critics, losses, networks, optimizers, schedules, targets
from jaxrl.parts.networks import Activation, Torso
from jaxrl.parts.normalizers import ObsNormalizer, RewardUnit
from jaxrl.parts.optimizers import Optimizer
from jaxrl.parts.schedules import Scheduled
from jaxrl.sources import Mixed, Offline, Transitions

__all__ = ["IQL"]

Metrics = dict[str, jax.Array]


class IQLState(Struct):
    params: dict[str, Any]  # "actor", "critic" and "value"
    target_params: Any  # the critic's
    opt_state: dict[str, optax.OptState]
    obs_normalizer: ObsNormalizer
    reward_unit: RewardUnit
    updates: jax.Array  # gradient steps so far
    spec: Spec = field(static=True)


class IQL(Agent):
    """IQL, offline: values from the data's own actions, and cloning weighted by advantage.

    >>> run = jaxrl.train(agents.IQL(expectile=0.9), pendulum, data=data, steps=1_000)
    """

    learning_rate: float | Scheduled = field(default=1e-3, min=0, help="Optimiser step size.")
    learning_rate_decay: float = field(
        default=0.0, min=0, max=1, help="Share of a plain rate lost by the end."
    )
    actor_rate_decay: float = field(
        default=1.0, min=0, max=1, help="Share of the actor's rate also lost, along a cosine."
    )
    gamma: float = field(default=0.99, min=0, max=1, help="Discount factor.")
    tau: float = field(default=0.005, min=0, max=1, help="How far the target moves per update.")
    expectile: float = field(
        default=0.7, min=0, max=1, help="0.5 fits V to Q's mean, 1 to its top."
    )
    inverse_temperature: float = field(default=3.0, min=0, help="Factor on advantages. 0 clones.")
    max_weight: float = field(default=100.0, min=1e-9, help="Cap on a sample's weight.")
    reward_scale: float = field(default=1.0, help="Factor on rewards, in their unit.")
    reward_shift: float = field(default=0.0, help="Added to rewards after that.")
    max_grad_norm: float | None = field(default=None, min=1e-9, help="Cap on each gradient norm.")

    batch_size: int = field(default=256, static=True, min=1, help="Samples per update.")
    held_out: float = field(default=0.1, static=True, help="Share of episodes, if there is no env.")
    normalize_obs: bool = field(default=True, static=True, help="Standardise vector observations.")
    reward_unit: str = field(default="rms", static=True, help="From the data: rms, returns or raw.")

    online: bool = field(default=False, static=True, help="Also act, and learn from that.")
    offline_share: float = field(default=0.5, static=True, help="Of a batch, if online.")
    num_envs: int = field(default=1, static=True, min=1, help="Envs side by side, if online.")
    buffer_size: int = field(default=100_000, static=True, min=1, help="Steps kept, if online.")
    warmup_steps: int = field(default=1000, static=True, min=0, help="Before updates, if online.")
    updates_per_step: float = field(default=1.0, static=True, help="Of all envs, if online.")

    num_critics: int = field(default=2, static=True, min=1, help="Q is the least of them.")
    layer_norm: bool = field(default=False, static=True, help="LayerNorm in the critics and V.")
    network: Torso = field(default="auto", static=True, help="Torso: auto, mlp, cnn or a module.")
    critic_network: Torso | None = field(default=None, static=True, help="Q's, if unlike the rest.")
    hidden_sizes: tuple[int, ...] = field(default=(64, 64), static=True, min=1, help="Widths.")
    activation: Activation = field(default="relu", static=True, help="Hidden layers' activation.")
    dtype: str = field(default="float32", static=True, help="Of hidden layers: or bfloat16.")
    optimizer: Optimizer = field(default="adam", static=True, help="Name, or optax optimiser.")

    action_spaces = (Box, Discrete)
    needs_bounds = True
    weights = ("params", "target_params", "obs_normalizer", "reward_unit")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.source()  # checks its sizes
        RewardUnit.check(self.reward_unit)
        optimizers.check(self.optimizer, self.learning_rate, default=type(self).learning_rate)
        networks.check(self.network, self.activation, self.dtype)
        networks.check(self.critic_network or self.network, self.activation, self.dtype)

    def source(self) -> Offline | Mixed:
        return Mixed.of(self).replace(random_warmup=False) if self.online else Offline.of(self)

    def actor(self, spec: Spec) -> actors.BoundedActor:
        layers = self.hidden_sizes, self.activation
        torso = networks.torso(self.network, spec.observation, *layers, dtype=self.dtype)
        return actors.BoundedActor(spec.action, torso)

    def critic(self, spec: Spec) -> critics.Ensemble:
        layers = self.hidden_sizes, self.activation, self.layer_norm, self.dtype
        torso = networks.torso(self.critic_network or self.network, spec.observation, *layers)
        return critics.Ensemble(spec.action, self.num_critics, torso, networks.MLP(*layers))

    def value(self, spec: Spec) -> critics.StateValue:
        layers = self.hidden_sizes, self.activation, self.layer_norm, self.dtype
        return critics.StateValue(networks.torso(self.network, spec.observation, *layers))

    def init(self, key: jax.Array, spec: Spec) -> IQLState:
        actor_key, critic_key, value_key = jax.random.split(key, 3)
        action = jnp.zeros((1, *spec.action.shape), spec.action.dtype)
        params = {
            "actor": networks.init(self.actor(spec), actor_key, spec),
            "critic": networks.init(self.critic(spec), critic_key, spec, action),
            "value": networks.init(self.value(spec), value_key, spec),
        }
        optimizer = optimizers.build(self.optimizer, 0.0, self.max_grad_norm)
        return IQLState(
            params=params,
            target_params=params["critic"],
            opt_state={name: optimizer.init(part) for name, part in params.items()},
            obs_normalizer=ObsNormalizer.init(spec.observation, self.normalize_obs, epsilon=1e-3),
            reward_unit=RewardUnit.init(),
            updates=jnp.int32(0),
            spec=spec,
        )

    def observe_data(self, state: IQLState, data: Dataset) -> IQLState:
        return state.replace(
            obs_normalizer=state.obs_normalizer.update(data.obs),
            reward_unit=RewardUnit.of(data, self.reward_unit),
        )

    def inputs(self, state: IQLState, obs: Any) -> Any:
        """Raw observations as the networks take them."""
        return networks.encode(state.spec.observation, state.obs_normalizer(obs))

    def act(self, state: IQLState, memory: Any, obs: Any, key: jax.Array | None) -> tuple[Any, ...]:
        policy: Any = self.actor(state.spec).apply(state.params["actor"], self.inputs(state, obs))
        return policy.mode() if key is None else policy.sample(seed=key), memory, ()

    def update(
        self, state: IQLState, batch: Transitions, key: jax.Array, clock: Clock
    ) -> tuple[IQLState, Metrics]:
        spec, params, opt_state = state.spec, dict(state.params), dict(state.opt_state)
        obs, next_obs = self.inputs(state, batch.obs), self.inputs(state, batch.next_obs)
        value: Any = self.value(spec).apply
        now = clock.progress, state.updates
        rate = schedules.value(self.learning_rate, *now, decay=self.learning_rate_decay)

        def descend(name: str, loss: Any, rate: jax.Array) -> Metrics:
            (total, more), grads = jax.value_and_grad(loss, has_aux=True)(params[name])
            optimizer = optimizers.build(self.optimizer, rate, self.max_grad_norm)
            params[name], opt_state[name] = optimizers.step(
                optimizer, params[name], grads, opt_state[name]
            )
            return {f"{name}_loss": total, **more}

        def q_of(critic: Any) -> jax.Array:
            q: Any = self.critic(spec).apply(critic, obs, batch.action)
            return critics.chosen(q, batch.action) if isinstance(spec.action, Discrete) else q

        def value_loss(weights: Any) -> tuple[jax.Array, Metrics]:
            return losses.expectile_loss(q - value(weights, obs), self.expectile), {}

        def actor_loss(weights: Any) -> tuple[jax.Array, Metrics]:
            advantage = q - value(params["value"], obs)
            weight = losses.advantage_weight(advantage, self.inverse_temperature, self.max_weight)
            policy: Any = self.actor(spec).apply(weights, obs)
            error = losses.action_error(policy.mode(), batch.action)
            return -(weight * policy.log_prob(batch.action)).mean(), {"action_error": error}

        def critic_loss(weights: Any) -> tuple[jax.Array, Metrics]:
            reward = state.reward_unit(batch.reward, self.reward_scale, self.reward_shift)
            target = reward + batch.discount * value(params["value"], next_obs)
            estimates = q_of(weights)
            loss = losses.td_loss(estimates - target[None], batch.weight)
            return loss, {"q_value": estimates.mean()}

        # V goes first, and the other two learn from the new V.
        q = q_of(state.target_params).min(axis=0)
        cosine = schedules.Cosine(start=1.0, end=1 - self.actor_rate_decay)(clock.progress)
        metrics = descend("value", value_loss, rate)
        metrics |= descend("actor", actor_loss, rate * cosine)
        metrics |= descend("critic", critic_loss, rate)
        return state.replace(
            params=params,
            target_params=targets.follow(state.target_params, params["critic"], self.tau, clock),
            opt_state=opt_state,
            updates=optax.safe_increment(state.updates),
        ), metrics
