"""Deep Q-Networks (Mnih et al., 2015), with double targets, dueling heads and priorities."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl import Clock, Discrete, Spec, field
from jaxrl.agents.base import ActOutput, AgentState, ReplayAgent, check_choice, shared
from jaxrl.parts import actors, critics, losses, networks, schedules, targets
from jaxrl.parts.distributional import HLGaussHead, QuantileHead, chosen_atoms
from jaxrl.parts.updates import Metrics, Obs, Params, minimize
from jaxrl.sources import Rollout, Transitions

__all__ = ["DQN", "DQNState"]


class DQNState(AgentState):
    """What DQN and its subclasses carry between updates.

    >>> target = agents.DQN().init(key, spec).target_params
    """

    target_params: Params
    progress: jax.Array  # of training, from 0 to 1, for epsilon


class DQN(ReplayAgent):
    """DQN with double, dueling, n-step, prioritised and distributional variants.

    >>> run = jaxrl.train(agents.DQN(dueling=True), envs.make("CartPole-v1"), steps=50_000)
    """

    target_period: int = shared("target_period", 100)
    double: bool = field(default=True, static=True, help="Double Q-learning.")
    huber_delta: float | None = field(default=None, min=1e-9, help="Huber loss, in place of MSE.")
    epsilon_start: float = shared("epsilon_start", 1.0)
    epsilon_end: float = shared("epsilon_end", 0.05)
    epsilon_fraction: float = shared("epsilon_fraction", 0.2)
    dueling: bool = field(default=False, static=True, help="Dueling value and advantage heads.")
    distribution: str | None = field(
        default=None, static=True, help="Distributional head: hl_gauss, or quantile for QR-DQN."
    )
    num_atoms: int = shared("num_atoms", 50)
    v_min: float = shared("v_min", -100.0)
    v_max: float = shared("v_max", 100.0)

    tau: float = 1.0
    num_envs: int = 8
    batch_size: int = 64
    n_step: int = 3
    learning_rate_decay: float = 1.0
    max_grad_norm: float | None = 10.0

    action_spaces = (Discrete,)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice(self, "distribution", None, "hl_gauss", "quantile")
        HLGaussHead(self.v_min, self.v_max, self.num_atoms).check()

    def model(self, spec: Spec) -> critics.QNetwork:
        torso = self.make_torso(spec, layer_norm=self.layer_norm)
        atoms = self.num_atoms if self.distribution else None
        return critics.QNetwork(spec.action, torso, self.dueling, atoms=atoms)

    def head(self) -> QuantileHead | HLGaussHead:
        if self.distribution == "quantile":
            return QuantileHead(self.huber_delta)
        return HLGaussHead(self.v_min, self.v_max, self.num_atoms)

    def head_outputs(self, params: Params, state: DQNState, obs: Obs) -> jax.Array:
        """Each action's value, quantiles or logits, for a batch of raw observations."""
        return self.model(state.spec).apply(params, self.inputs(state, obs))

    def values(self, params: Params, state: DQNState, obs: Obs) -> jax.Array:
        outputs = self.head_outputs(params, state, obs)
        if self.distribution:
            return actors.masked(self.head().mean(outputs), state.spec.allowed(obs))
        return outputs

    def epsilon(self, progress: jax.Array) -> jax.Array:
        start, end = self.epsilon_start, self.epsilon_end
        return schedules.Linear(start=start, end=end, fraction=self.epsilon_fraction)(progress)

    def init_params(self, key: jax.Array, spec: Spec) -> Params:
        return networks.init(self.model(spec), key, spec)

    def init(self, key: jax.Array, spec: Spec) -> DQNState:
        params = self.init_params(key, spec)
        return DQNState.init(self, key, spec, params, target_params=params, progress=jnp.float32(0))

    def act(self, state: DQNState, memory: Any, obs: Obs, key: jax.Array | None) -> ActOutput:
        values = self.values(state.params, state, obs)
        mask = state.spec.allowed(obs)
        return actors.epsilon_greedy(values, self.epsilon(state.progress), key, mask), memory, ()

    def state_value(self, state: DQNState, memory: Any, obs: Obs) -> jax.Array:
        return self.values(state.params, state, obs).max(axis=1)

    def observe(self, state: DQNState, rollout: Rollout, clock: Clock) -> DQNState:
        return super().observe(state, rollout, clock).replace(progress=clock.progress)

    def learn(
        self, state: DQNState, batch: Transitions, key: jax.Array, clock: Clock
    ) -> tuple[DQNState, Metrics]:
        optimizer = self.make_optimizer(self.learning_rate_at(state, clock))
        state, metrics = minimize(optimizer, self.extended_loss, state, batch, key=key)
        target = targets.follow(
            state.target_params, state.params, self.tau, clock, self.target_period
        )
        metrics |= {"epsilon": self.epsilon(state.progress)}
        return state.replace(target_params=target), metrics

    def extended_loss(
        self, params: Params, state: DQNState, batch: Any
    ) -> tuple[jax.Array, Metrics]:
        values = functools.partial(self.values, params, state, batch.obs)
        return self.with_extension_loss(*self.loss(params, state, batch), values, batch.obs)

    def loss(
        self, params: Params, state: DQNState, batch: Transitions
    ) -> tuple[jax.Array, Metrics]:
        next_q = self.values(state.target_params, state, batch.next_obs)
        selector = self.values(state.params, state, batch.next_obs) if self.double else next_q
        best = selector.argmax(axis=1)
        target = batch.reward + batch.discount * critics.chosen(next_q, best)
        if self.distribution:
            atoms = chosen_atoms(self.head_outputs(params, state, batch.obs), batch.action)
            next_atoms = self.head_outputs(state.target_params, state, batch.next_obs)
            discounted = batch.discount[:, None] * chosen_atoms(next_atoms, best)
            errors, metrics = self.head().loss(atoms, target, batch.reward[:, None] + discounted)
            loss = (errors * batch.weight).mean()
            q = self.head().mean(atoms)
        else:
            q = critics.chosen(self.values(params, state, batch.obs), batch.action)
            loss = losses.td_loss(q - target, batch.weight, self.huber_delta)
            metrics = {}
        return loss, metrics | {"critic_loss": loss, "q_value": q.mean(), "td_error": q - target}
