"""Parallelised Q-Network (Gallici et al., 2024, arXiv:2407.04811)."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxrl import Clock, Discrete, Spec, field
from jaxrl.agents.base import ActOutput, AgentState, GradientAgent, shared
from jaxrl.parts import actors, batches, critics, losses, networks, schedules
from jaxrl.parts.updates import Metrics, Obs, Params, minimize
from jaxrl.sources import Rollout, Rollouts

__all__ = ["PQN"]


class PQNState(AgentState):
    progress: jax.Array  # of training, from 0 to 1, for epsilon


class PQN(GradientAgent):
    """Q-learning from fresh rollouts, with LayerNorm and no buffer or target network.

    >>> run = jaxrl.train(agents.PQN(), envs.make("CartPole-v1"), steps=100_000)
    """

    gamma: float = shared("gamma", 0.99)
    q_lambda: float = field(default=0.9, min=0, max=1, help="Lambda of the Q(lambda) targets.")
    epsilon_start: float = shared("epsilon_start", 1.0)
    epsilon_end: float = shared("epsilon_end", 0.05)
    epsilon_fraction: float = shared("epsilon_fraction", 0.2)

    num_envs: int = shared("num_envs", 32)
    rollout_length: int = shared("rollout_length", 32)
    epochs: int = shared("epochs", 4)
    num_minibatches: int = shared("num_minibatches", 8)

    layer_norm: bool = shared("layer_norm", True)
    learning_rate_decay: float = 1.0
    max_grad_norm: float | None = 10.0

    action_spaces = (Discrete,)

    def __post_init__(self) -> None:
        super().__post_init__()
        batches.check_minibatches(self.num_minibatches, self.num_envs, self.rollout_length)

    def source(self) -> Rollouts:
        return self.extension_source(Rollouts.of(self))

    def model(self, spec: Spec) -> critics.QNetwork:
        return critics.QNetwork(spec.action, self.make_torso(spec, layer_norm=self.layer_norm))

    def values(self, params: Params, state: PQNState, obs: Obs) -> jax.Array:
        """Each action's value, for a batch of raw observations."""
        return self.model(state.spec).apply(params, self.inputs(state, obs))

    def epsilon(self, progress: jax.Array) -> jax.Array:
        start, end = self.epsilon_start, self.epsilon_end
        return schedules.Linear(start=start, end=end, fraction=self.epsilon_fraction)(progress)

    def init(self, key: jax.Array, spec: Spec) -> PQNState:
        params = networks.init(self.model(spec), key, spec)
        return PQNState.init(self, key, spec, params, progress=jnp.float32(0))

    def act(self, state: PQNState, memory: Any, obs: Obs, key: jax.Array | None) -> ActOutput:
        values = self.values(state.params, state, obs)
        mask = state.spec.allowed(obs)
        action = actors.epsilon_greedy(values, self.epsilon(state.progress), key, mask)
        return action, memory, values.max(axis=1)

    def state_value(self, state: PQNState, memory: Any, obs: Obs) -> jax.Array:
        return self.values(state.params, state, obs).max(axis=1)

    def learn(
        self, state: PQNState, batch: Rollout, key: jax.Array, clock: Clock
    ) -> tuple[PQNState, Metrics]:
        def max_q(obs: Obs) -> jax.Array:
            return self.values(state.params, state, obs).max(axis=1)

        def step(
            state: PQNState, minibatch: tuple[Obs, jax.Array, jax.Array]
        ) -> tuple[PQNState, Metrics]:
            optimizer = self.make_optimizer(self.learning_rate_at(state, clock))
            return minimize(optimizer, self.loss, state, *minibatch, key=key)

        next_q = batch.next_values(batch.extras, max_q)
        ends = batch.terminated, batch.truncated
        target = losses.q_lambda(batch.reward, next_q, *ends, self.gamma, self.q_lambda)
        rows = batches.flatten((batch.obs, batch.action, target))
        # The statistics move first, so that the network is fitted to the inputs it will act on.
        state = state.replace(obs_normalizer=state.obs_normalizer.update(batch.obs))
        state, metrics = batches.epochs(key, step, state, rows, self.num_minibatches, self.epochs)
        metrics |= {"epsilon": self.epsilon(state.progress)}
        next_progress = clock._replace(iteration=clock.iteration + 1).progress
        return state.replace(progress=next_progress), metrics

    def loss(
        self, params: Params, state: PQNState, obs: Obs, action: jax.Array, target: jax.Array
    ) -> tuple[jax.Array, Metrics]:
        values = self.values(params, state, obs)
        q = critics.chosen(values, action)
        loss = optax.l2_loss(q, target).mean()
        metrics = {"critic_loss": loss, "q_value": q.mean()}
        return self.with_extension_loss(loss, metrics, lambda: values, obs)
