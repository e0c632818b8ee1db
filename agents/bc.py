"""Behaviour cloning: the policy that makes a data set's actions most likely."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxrl import Agent, Clock, Spec, Struct, field
from jaxrl.data import Dataset
from jaxrl.parts import actors, losses, networks, optimizers, schedules
from jaxrl.parts.networks import Activation, Torso
from jaxrl.parts.normalizers import ObsNormalizer
from jaxrl.parts.optimizers import Optimizer
from jaxrl.parts.schedules import Scheduled
from jaxrl.sources import Offline, Transitions

__all__ = ["BC"]

Metrics = dict[str, jax.Array]


class BCState(Struct):
    params: Any
    opt_state: optax.OptState
    obs_normalizer: ObsNormalizer
    updates: jax.Array  # gradient steps so far
    spec: Spec = field(static=True)


class BC(Agent):
    """Behaviour cloning, offline. It ignores rewards.

    >>> run = jaxrl.train(agents.BC(), pendulum, data=data, steps=1_000)
    """

    learning_rate: float | Scheduled = field(default=1e-3, min=0, help="Optimiser step size.")
    learning_rate_decay: float = field(
        default=1.0, min=0, max=1, help="Share of a plain rate lost by the end."
    )
    max_grad_norm: float | None = field(default=None, min=1e-9, help="Cap on the gradient norm.")

    batch_size: int = field(default=256, static=True, min=1, help="Samples per update.")
    held_out: float = field(default=0.1, static=True, help="Share of episodes, if there is no env.")
    normalize_obs: bool = field(default=True, static=True, help="Standardise vector observations.")

    network: Torso = field(default="auto", static=True, help="Torso: auto, mlp, cnn or a module.")
    hidden_sizes: tuple[int, ...] = field(default=(64, 64), static=True, min=1, help="Widths.")
    activation: Activation = field(default="relu", static=True, help="Hidden layers' activation.")
    dtype: str = field(default="float32", static=True, help="Of hidden layers: or bfloat16.")
    optimizer: Optimizer = field(default="adam", static=True, help="Name, or optax optimiser.")

    needs_bounds = True
    weights = ("params", "obs_normalizer")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.source()  # checks held_out
        optimizers.check(self.optimizer, self.learning_rate, default=type(self).learning_rate)
        networks.check(self.network, self.activation, self.dtype)

    def source(self) -> Offline:
        return Offline.of(self, gamma=getattr(self, "gamma", 0.99))  # Cloning reads no discount.

    def actor(self, spec: Spec) -> actors.BoundedActor:
        layers = self.hidden_sizes, self.activation
        torso = networks.torso(self.network, spec.observation, *layers, dtype=self.dtype)
        return actors.BoundedActor(spec.action, torso)

    def policy(self, params: Any, state: BCState, obs: Any) -> Any:
        """The distribution over actions, for a batch of raw observations."""
        inputs = networks.encode(state.spec.observation, state.obs_normalizer(obs))
        return self.actor(state.spec).apply(params, inputs)

    def init(self, key: jax.Array, spec: Spec) -> BCState:
        params = networks.init(self.actor(spec), key, spec)
        return BCState(
            params=params,
            opt_state=optimizers.build(self.optimizer, 0.0, self.max_grad_norm).init(params),
            obs_normalizer=ObsNormalizer.init(spec.observation, self.normalize_obs, epsilon=1e-3),
            updates=jnp.int32(0),
            spec=spec,
        )

    def observe_data(self, state: BCState, data: Dataset) -> BCState:
        return state.replace(obs_normalizer=state.obs_normalizer.update(data.obs))

    def act(self, state: BCState, memory: Any, obs: Any, key: jax.Array | None) -> tuple[Any, ...]:
        policy = self.policy(state.params, state, obs)
        return policy.mode() if key is None else policy.sample(seed=key), memory, ()

    def update(
        self, state: BCState, batch: Transitions, key: jax.Array, clock: Clock
    ) -> tuple[BCState, Metrics]:
        grads, metrics = jax.grad(self.loss, has_aux=True)(state.params, state, batch)
        now = clock.progress, state.updates
        rate = schedules.value(self.learning_rate, *now, decay=self.learning_rate_decay)
        optimizer = optimizers.build(self.optimizer, rate, self.max_grad_norm)
        params, opt_state = optimizers.step(optimizer, state.params, grads, state.opt_state)
        updates = optax.safe_increment(state.updates)
        return state.replace(params=params, opt_state=opt_state, updates=updates), metrics

    def loss(self, params: Any, state: BCState, batch: Transitions) -> tuple[jax.Array, Metrics]:
        policy = self.policy(params, state, batch.obs)
        loss = -policy.log_prob(batch.action).mean()
        error = losses.action_error(policy.mode(), batch.action)
        return loss, {"actor_loss": loss, "action_error": error}
