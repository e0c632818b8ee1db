"""Deep Q-Networks (Mnih et al., 2015), with double targets, dueling heads and priorities."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxrl import Clock, ConfigError, Discrete, Spec, field
from jaxrl.agents.base import AgentState, GradientAgent, check_choice, shared
from jaxrl.parts import actors, critics, distributional, losses, networks, schedules, targets
from jaxrl.parts.updates import minimize
from jaxrl.sources import Replay, Rollout, Transitions

__all__ = ["DQN", "DQNState"]

_HEADS = "hl_gauss", "quantile"


class DQNState(AgentState):
    """What DQN and its subclasses carry between updates.

    >>> target = agents.DQN().init(key, spec).target_params
    """

    target_params: Any
    progress: jax.Array  # of training, from 0 to 1, for epsilon


class DQN(GradientAgent):
    """DQN with double, dueling, n-step, prioritised and distributional variants.

    >>> run = jaxrl.train(agents.DQN(dueling=True), envs.make("CartPole-v1"), steps=50_000)
    """

    gamma: float = shared("gamma", 0.99)
    tau: float = shared("tau", 1.0)
    target_period: int = shared("target_period", 100)
    double: bool = field(default=True, static=True, help="Double Q-learning.")
    huber_delta: float | None = field(default=None, min=1e-9, help="Huber loss, in place of MSE.")
    epsilon_start: float = shared("epsilon_start", 1.0)
    epsilon_end: float = shared("epsilon_end", 0.05)
    epsilon_fraction: float = shared("epsilon_fraction", 0.2)

    num_envs: int = shared("num_envs", 8)
    buffer_size: int = shared("buffer_size", 100_000)
    batch_size: int = shared("batch_size", 64)
    warmup_steps: int = shared("warmup_steps", 1000)
    updates_per_step: float = shared("updates_per_step", 1.0)
    n_step: int = shared("n_step", 3)
    hindsight: bool = shared("hindsight", False)
    prioritized: bool = shared("prioritized", False)
    priority_exponent: float = shared("priority_exponent", 0.6)
    importance_exponent: float = shared("importance_exponent", 0.4)

    dueling: bool = field(default=False, static=True, help="Dueling value and advantage heads.")
    distribution: str | None = field(
        default=None, static=True, help="Distributional head: hl_gauss, or quantile for QR-DQN."
    )
    num_atoms: int = shared("num_atoms", 50)
    v_min: float = field(default=-100.0, help="Lowest value that HL-Gauss can represent.")
    v_max: float = field(default=100.0, help="Highest value that HL-Gauss can represent.")
    layer_norm: bool = shared("layer_norm", False)
    learning_rate_decay: float = 1.0
    max_grad_norm: float | None = 10.0
    normalize_obs: bool = False

    action_spaces = (Discrete,)
    weights = ("params", "target_params", "obs_normalizer")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice(self, "distribution", None, *_HEADS)
        if isinstance(width := self.v_max - self.v_min, float) and width <= 0:
            raise ConfigError(f"v_min={self.v_min} must be below v_max={self.v_max}.")

    def source(self) -> Replay:
        return self.extension_source(Replay.of(self))

    def model(self, spec: Spec) -> critics.QNetwork:
        torso = self.make_torso(spec, layer_norm=self.layer_norm)
        atoms = self.num_atoms if self.distribution in _HEADS else None
        return critics.QNetwork(spec.action, torso, self.dueling, atoms=atoms)

    def bin_edges(self) -> jax.Array:
        return jnp.linspace(self.v_min, self.v_max, self.num_atoms + 1, dtype=jnp.float32)

    def head_outputs(self, params: Any, state: DQNState, obs: Any) -> Any:
        """Each action's value, quantiles or logits, for a batch of raw observations."""
        return self.model(state.spec).apply(params, self.inputs(state, obs))

    def mean_of_atoms(self, atoms: jax.Array) -> jax.Array:
        if self.distribution == "quantile":
            return atoms.mean(axis=-1)
        return distributional.histogram_mean(atoms, self.bin_edges())

    def values(self, params: Any, state: DQNState, obs: Any) -> Any:
        """Each action's value, for a batch of raw observations."""
        outputs = self.head_outputs(params, state, obs)
        mask = state.spec.allowed(obs)
        return (
            actors.masked(self.mean_of_atoms(outputs), mask)
            if self.distribution in _HEADS
            else outputs
        )

    def epsilon(self, progress: jax.Array) -> jax.Array:
        start, end = self.epsilon_start, self.epsilon_end
        return schedules.Linear(start=start, end=end, fraction=self.epsilon_fraction)(progress)

    def init_params(self, key: jax.Array, spec: Spec) -> Any:
        return networks.init(self.model(spec), key, spec)

    def init(self, key: jax.Array, spec: Spec) -> DQNState:
        params = self.init_params(key, spec)
        opt_state = self.make_optimizer().init(params)
        zero = jnp.float32(0)
        return DQNState.create(
            self,
            spec,
            params,
            opt_state,
            target_params=params,
            progress=zero,
            extensions=self.init_extensions(key, spec),
        )

    def act(self, state: DQNState, memory: Any, obs: Any, key: jax.Array | None) -> Any:
        values = self.values(state.params, state, obs)
        mask = state.spec.allowed(obs)
        return actors.epsilon_greedy(values, self.epsilon(state.progress), key, mask), memory, ()

    def observe(self, state: DQNState, rollout: Rollout, clock: Clock) -> DQNState:
        state = super().observe(state, rollout, clock)
        normalizer = state.obs_normalizer.update(rollout.obs)
        return state.replace(obs_normalizer=normalizer, progress=clock.progress)

    def learn(self, state: DQNState, batch: Transitions, key: jax.Array, clock: Clock) -> Any:
        optimizer = self.make_optimizer(self.learning_rate_at(state, clock))
        state, metrics = minimize(optimizer, self.extended_loss, state, batch, key=key)
        target = state.target_params
        target = targets.follow(target, state.params, self.tau, clock, self.target_period)
        epsilon = self.epsilon(state.progress)
        return state.replace(target_params=target), metrics | {"epsilon": epsilon}

    def extended_loss(self, params: Any, state: DQNState, batch: Any) -> tuple[jax.Array, Any]:
        values = functools.partial(self.values, params, state, batch.obs)
        loss, metrics = self.loss(params, state, batch)
        return self.with_extension_loss(loss, metrics, values, batch.obs)

    def loss(self, params: Any, state: DQNState, batch: Transitions) -> Any:
        next_q = self.values(state.target_params, state, batch.next_obs)
        selector = self.values(state.params, state, batch.next_obs) if self.double else next_q
        best = selector.argmax(axis=1)
        target = batch.reward + batch.discount * critics.chosen(next_q, best)
        if self.distribution in _HEADS:
            return self.distributional_loss(params, state, batch, target, best)
        q = critics.chosen(self.values(params, state, batch.obs), batch.action)
        loss = losses.td_loss(q - target, batch.weight, self.huber_delta)
        return loss, {"critic_loss": loss, "q_value": q.mean(), "td_error": q - target}

    def distributional_loss(
        self, params: Any, state: DQNState, batch: Transitions, target: jax.Array, best: jax.Array
    ) -> Any:
        """`target` is the scalar TD target, and `best` the next action that it is of."""

        def atoms_of(params: Any, obs: Any, action: jax.Array) -> jax.Array:
            return critics.chosen(
                jnp.moveaxis(self.head_outputs(params, state, obs), 2, 0), action
            ).T

        atoms = atoms_of(params, batch.obs, batch.action)
        more = {}
        if self.distribution == "quantile":
            later = batch.discount[:, None] * atoms_of(state.target_params, batch.next_obs, best)
            delta = 1.0 if self.huber_delta is None else self.huber_delta
            each = distributional.quantile_loss(atoms, batch.reward[:, None] + later, delta)
        else:
            each = optax.softmax_cross_entropy(
                atoms, distributional.hl_gauss(target, self.bin_edges())
            )
            more = {"clipped_targets": ((target < self.v_min) | (target > self.v_max)).mean()}
        loss = (each * batch.weight).mean()
        q = self.mean_of_atoms(atoms)
        return loss, more | {"critic_loss": loss, "q_value": q.mean(), "td_error": q - target}
