"""Deep Q-Networks (Mnih et al., 2015), with double targets, dueling heads and priorities."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxrl import Agent, Clock, Discrete, Spec, Struct, field
from jaxrl.parts import actors, critics, losses, networks, optimizers, schedules, targets
from jaxrl.parts.networks import Activation, Torso
from jaxrl.parts.normalizers import ObsNormalizer
from jaxrl.parts.optimizers import Optimizer
from jaxrl.parts.schedules import Scheduled
from jaxrl.sources import Replay, Rollout, Transitions

__all__ = ["DQN"]

Metrics = dict[str, jax.Array]


class DQNState(Struct):
    params: Any
    target_params: Any
    opt_state: optax.OptState
    obs_normalizer: ObsNormalizer
    progress: jax.Array  # of training, from 0 to 1, for epsilon
    updates: jax.Array  # gradient steps so far
    spec: Spec = field(static=True)


class DQN(Agent):
    """DQN with double, dueling, n-step and prioritised variants.

    >>> run = jaxrl.train(agents.DQN(dueling=True), envs.make("CartPole-v1"), steps=50_000)
    """

    learning_rate: float | Scheduled = field(default=1e-3, min=0, help="Optimiser step size.")
    learning_rate_decay: float = field(
        default=1.0, min=0, max=1, help="Share of a plain rate lost by the end."
    )
    gamma: float = field(default=0.99, min=0, max=1, help="Discount factor.")
    tau: float = field(default=1.0, min=0, max=1, help="How far the target moves: 1 is a copy.")
    epsilon_start: float = field(default=1.0, min=0, max=1, help="First share of random actions.")
    epsilon_end: float = field(default=0.05, min=0, max=1, help="Last share of random actions.")
    epsilon_fraction: float = field(default=0.2, min=1e-9, help="Share of the run spent between.")
    huber_delta: float | None = field(default=None, min=1e-9, help="Where the loss turns linear.")
    max_grad_norm: float | None = field(default=10.0, min=1e-9, help="Cap on the gradient norm.")
    priority_exponent: float = field(default=0.6, min=0, max=1, help="Power of a TD error.")
    importance_exponent: float = field(default=0.4, min=0, max=1, help="First bias correction.")

    num_envs: int = field(default=8, static=True, min=1, help="Envs stepped side by side.")
    buffer_size: int = field(default=100_000, static=True, min=1, help="Transitions kept.")
    batch_size: int = field(default=64, static=True, min=1, help="Samples per update.")
    warmup_steps: int = field(default=1000, static=True, min=0, help="Random steps at the start.")
    updates_per_step: float = field(default=1.0, static=True, help="Updates per step of all envs.")
    target_period: int = field(default=100, static=True, min=1, help="Updates per target move.")
    n_step: int = field(default=3, static=True, min=1, help="Steps of reward in a target.")
    prioritized: bool = field(default=False, static=True, help="Replay large errors more often.")
    double: bool = field(default=True, static=True, help="The online net picks the next action.")
    normalize_obs: bool = field(default=False, static=True, help="Standardise vector observations.")

    dueling: bool = field(default=False, static=True, help="Separate value and advantage heads.")
    layer_norm: bool = field(default=False, static=True, help="LayerNorm in the default torsos.")
    network: Torso = field(default="auto", static=True, help="Torso: auto, mlp, cnn or a module.")
    hidden_sizes: tuple[int, ...] = field(default=(64, 64), static=True, min=1, help="Widths.")
    activation: Activation = field(default="relu", static=True, help="Hidden layers' activation.")
    dtype: str = field(default="float32", static=True, help="Of hidden layers: or bfloat16.")
    optimizer: Optimizer = field(default="adam", static=True, help="Name, or optax optimiser.")

    action_spaces = (Discrete,)
    weights = ("params", "target_params", "obs_normalizer")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.source()  # checks the buffer's sizes
        optimizers.check(self.optimizer, self.learning_rate, default=type(self).learning_rate)
        networks.check(self.network, self.activation, self.dtype)

    def source(self) -> Replay:
        return Replay.of(self)

    def model(self, spec: Spec) -> critics.QNetwork:
        layers = self.hidden_sizes, self.activation, self.layer_norm, self.dtype
        torso = networks.torso(self.network, spec.observation, *layers)
        return critics.QNetwork(spec.action, torso, self.dueling)

    def values(self, params: Any, state: DQNState, obs: Any) -> Any:
        """Each action's value, for a batch of raw observations."""
        inputs = networks.encode(state.spec.observation, state.obs_normalizer(obs))
        return self.model(state.spec).apply(params, inputs)

    def epsilon(self, progress: jax.Array) -> jax.Array:
        return schedules.Linear(
            start=self.epsilon_start, end=self.epsilon_end, fraction=self.epsilon_fraction
        )(progress)

    def init(self, key: jax.Array, spec: Spec) -> DQNState:
        params = networks.init(self.model(spec), key, spec)
        return DQNState(
            params=params,
            target_params=params,
            opt_state=optimizers.build(self.optimizer, 0.0, self.max_grad_norm).init(params),
            obs_normalizer=ObsNormalizer.init(spec.observation, self.normalize_obs),
            progress=jnp.float32(0),
            updates=jnp.int32(0),
            spec=spec,
        )

    def act(self, state: DQNState, memory: Any, obs: Any, key: jax.Array | None) -> tuple[Any, ...]:
        values = self.values(state.params, state, obs)
        return actors.epsilon_greedy(values, self.epsilon(state.progress), key), memory, ()

    def observe(self, state: DQNState, rollout: Rollout, clock: Clock) -> DQNState:
        normalizer = state.obs_normalizer.update(rollout.obs)
        return state.replace(obs_normalizer=normalizer, progress=clock.progress)

    def update(
        self, state: DQNState, batch: Transitions, key: jax.Array, clock: Clock
    ) -> tuple[DQNState, Metrics]:
        grads, metrics = jax.grad(self.loss, has_aux=True)(state.params, state, batch)
        now = clock.progress, state.updates
        rate = schedules.value(self.learning_rate, *now, decay=self.learning_rate_decay)
        optimizer = optimizers.build(self.optimizer, rate, self.max_grad_norm)
        params, opt_state = optimizers.step(optimizer, state.params, grads, state.opt_state)
        target = targets.follow(state.target_params, params, self.tau, clock, self.target_period)
        return state.replace(
            params=params,
            target_params=target,
            opt_state=opt_state,
            updates=optax.safe_increment(state.updates),
        ), {**metrics, "epsilon": self.epsilon(state.progress)}

    def loss(self, params: Any, state: DQNState, batch: Transitions) -> tuple[jax.Array, Metrics]:
        ahead = self.values(state.target_params, state, batch.next_obs)
        judge = self.values(state.params, state, batch.next_obs) if self.double else ahead
        target = batch.reward + batch.discount * critics.chosen(ahead, judge.argmax(axis=1))
        q = critics.chosen(self.values(params, state, batch.obs), batch.action)
        loss = losses.td_loss(q - target, batch.weight, self.huber_delta)
        return loss, {"critic_loss": loss, "q_value": q.mean(), "td_error": q - target}
