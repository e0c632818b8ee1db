"""Parallelised Q-Network (Gallici et al., 2024, arXiv:2407.04811)."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxrl import Agent, Clock, Discrete, Spec, Struct, field
from jaxrl.parts import actors, batches, critics, losses, networks, optimizers, schedules
from jaxrl.parts.networks import Activation, Torso
from jaxrl.parts.normalizers import ObsNormalizer
from jaxrl.parts.optimizers import Optimizer
from jaxrl.parts.schedules import Scheduled
from jaxrl.sources import Rollout, Rollouts

__all__ = ["PQN"]

Metrics = dict[str, jax.Array]


class PQNState(Struct):
    params: Any
    opt_state: optax.OptState
    obs_normalizer: ObsNormalizer
    progress: jax.Array  # of training, from 0 to 1, for epsilon
    updates: jax.Array  # gradient steps so far
    spec: Spec = field(static=True)


class PQN(Agent):
    """Q-learning from fresh rollouts, with LayerNorm and no buffer or target network.

    >>> run = jaxrl.train(agents.PQN(), envs.make("CartPole-v1"), steps=100_000)
    """

    learning_rate: float | Scheduled = field(default=1e-3, min=0, help="Optimiser step size.")
    learning_rate_decay: float = field(
        default=1.0, min=0, max=1, help="Share of a plain rate lost by the end."
    )
    gamma: float = field(default=0.99, min=0, max=1, help="Discount factor.")
    q_lambda: float = field(default=0.9, min=0, max=1, help="Trace decay of the targets.")
    epsilon_start: float = field(default=1.0, min=0, max=1, help="First share of random actions.")
    epsilon_end: float = field(default=0.05, min=0, max=1, help="Last share of random actions.")
    epsilon_fraction: float = field(default=0.2, min=1e-9, help="Share of the run spent between.")
    max_grad_norm: float | None = field(default=10.0, min=1e-9, help="Cap on the gradient norm.")

    num_envs: int = field(default=32, static=True, min=1, help="Envs stepped side by side.")
    rollout_length: int = field(default=32, static=True, min=1, help="Steps per env per iteration.")
    epochs: int = field(default=4, static=True, min=1, help="Passes over each rollout.")
    num_minibatches: int = field(default=8, static=True, min=1, help="Gradient steps per pass.")
    normalize_obs: bool = field(default=True, static=True, help="Standardise vector observations.")

    layer_norm: bool = field(default=True, static=True, help="LayerNorm in the default torsos.")
    network: Torso = field(default="auto", static=True, help="Torso: auto, mlp, cnn or a module.")
    hidden_sizes: tuple[int, ...] = field(default=(64, 64), static=True, min=1, help="Widths.")
    activation: Activation = field(default="relu", static=True, help="Hidden layers' activation.")
    dtype: str = field(default="float32", static=True, help="Of hidden layers: or bfloat16.")
    optimizer: Optimizer = field(default="adam", static=True, help="Name, or optax optimiser.")

    action_spaces = (Discrete,)
    weights = ("params", "obs_normalizer")

    def __post_init__(self) -> None:
        super().__post_init__()
        batches.check_minibatches(self.num_minibatches, self.num_envs, self.rollout_length)
        optimizers.check(self.optimizer, self.learning_rate, default=type(self).learning_rate)
        networks.check(self.network, self.activation, self.dtype)

    def source(self) -> Rollouts:
        return Rollouts(num_envs=self.num_envs, rollout_length=self.rollout_length)

    def model(self, spec: Spec) -> critics.QNetwork:
        layers = self.hidden_sizes, self.activation, self.layer_norm, self.dtype
        return critics.QNetwork(
            spec.action, networks.torso(self.network, spec.observation, *layers)
        )

    def values(self, params: Any, state: PQNState, obs: Any) -> Any:
        """Each action's value, for a batch of raw observations."""
        inputs = networks.encode(state.spec.observation, state.obs_normalizer(obs))
        return self.model(state.spec).apply(params, inputs)

    def epsilon(self, progress: jax.Array) -> jax.Array:
        return schedules.Linear(
            start=self.epsilon_start, end=self.epsilon_end, fraction=self.epsilon_fraction
        )(progress)

    def init(self, key: jax.Array, spec: Spec) -> PQNState:
        params = networks.init(self.model(spec), key, spec)
        return PQNState(
            params=params,
            opt_state=optimizers.build(self.optimizer, 0.0, self.max_grad_norm).init(params),
            obs_normalizer=ObsNormalizer.init(spec.observation, self.normalize_obs),
            progress=jnp.float32(0),
            updates=jnp.int32(0),
            spec=spec,
        )

    def act(self, state: PQNState, memory: Any, obs: Any, key: jax.Array | None) -> tuple[Any, ...]:
        values = self.values(state.params, state, obs)
        action = actors.epsilon_greedy(values, self.epsilon(state.progress), key)
        return action, memory, values.max(axis=1)

    def update(
        self, state: PQNState, batch: Rollout, key: jax.Array, clock: Clock
    ) -> tuple[PQNState, Metrics]:
        ahead = batch.next_values(
            batch.extras, lambda obs: self.values(state.params, state, obs).max(axis=1)
        )
        target = losses.q_lambda(
            batch.reward, ahead, batch.terminated, batch.truncated, self.gamma, self.q_lambda
        )
        samples = batches.flatten((batch.obs, batch.action, target))

        def step(state: PQNState, sample: Any) -> tuple[PQNState, Metrics]:
            grads, metrics = jax.grad(self.loss, has_aux=True)(state.params, state, *sample)
            now = clock.progress, state.updates
            rate = schedules.value(self.learning_rate, *now, decay=self.learning_rate_decay)
            optimizer = optimizers.build(self.optimizer, rate, self.max_grad_norm)
            params, opt_state = optimizers.step(optimizer, state.params, grads, state.opt_state)
            updates = optax.safe_increment(state.updates)
            return state.replace(params=params, opt_state=opt_state, updates=updates), metrics

        # The statistics move first, so that the network is fitted to the inputs it will act on.
        state = state.replace(obs_normalizer=state.obs_normalizer.update(batch.obs))
        state, metrics = batches.epochs(
            key, step, state, samples, self.num_minibatches, self.epochs
        )
        metrics |= {"epsilon": self.epsilon(state.progress)}
        next_progress = clock._replace(iteration=clock.iteration + 1).progress
        return state.replace(progress=next_progress), metrics

    def loss(
        self, params: Any, state: PQNState, obs: Any, action: jax.Array, target: jax.Array
    ) -> tuple[jax.Array, Metrics]:
        q = critics.chosen(self.values(params, state, obs), action)
        loss = losses.value_loss(q, target)
        return loss, {"critic_loss": loss, "q_value": q.mean()}
