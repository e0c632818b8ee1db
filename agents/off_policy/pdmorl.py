"""Preference-Driven Multi-Objective RL (Basaklar et al., 2023, arXiv:2208.07914)."""

from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrl import Clock, ConfigError, Discrete, Spec, field
from jaxrl.agents.base import ActOutput, ReplayAgent, shared
from jaxrl.agents.dqn import DQNState
from jaxrl.parts import actors, critics, losses, networks, replicas, schedules, targets
from jaxrl.parts.distributional import chosen_atoms
from jaxrl.parts.updates import Metrics, Obs, Params, minimize
from jaxrl.sources import Replay, Rollout, Transitions

__all__ = ["PDMORL"]


class PDMORLState(DQNState):
    """The key preferences are each objective alone, and then all of them equally."""

    solutions: jax.Array  # (key preference, objective): the best returns so far for each
    has_solutions: jax.Array
    returns: jax.Array  # (env, objective): of the running episodes


class VectorQ(networks.Network):
    """Maps observations and preferences to values shaped (batch, action, objective)."""

    action_space: Any  # a `Discrete`
    torso: nn.Module
    joint: nn.Module

    @nn.compact
    def __call__(self, obs: Obs, preference: jax.Array) -> jax.Array:
        count = preference.shape[1]
        inputs = networks.unprivileged(obs), count * (count * preference - 1)
        features = critics.joint_features(self.torso, self.joint, *inputs)
        values = networks.dense(self.action_space.n * count, 0.1)(features)
        return values.reshape(len(values), -1, count)


class PDMORL(ReplayAgent):
    """Double DQN for every trade-off among the env's `info["objectives"]` at once.

    The policy's memory is its preference: a weight for each objective, which sum to 1. A blank one
    is equal weights, and in training a random preference for the episode.

    >>> run = jaxrl.train(agents.PDMORL(), envs.make("DeepSeaTreasure"), steps=5_000)
    >>> action, _ = run.policy.step(jnp.array([[0.8, 0.2]]), 0)
    """

    num_objectives: int = field(default=2, static=True, min=2, help="Length of the env's vector.")
    alignment: float = field(default=1.0, min=0, help="Power of the cosine. 0 is plain DQN's max.")
    hindsight_share: float = field(
        default=0.75, min=0, max=1, help="Fraction of samples that get a random preference."
    )
    huber_delta: float = field(default=1.0, min=1e-9, help="Of the Huber loss.")
    epsilon_start: float = shared("epsilon_start", 1.0)
    epsilon_end: float = shared("epsilon_end", 0.05)
    epsilon_fraction: float = shared("epsilon_fraction", 0.5)

    num_envs: int = 8
    tau: float = 0.05
    learning_rate_decay: float = 1.0
    max_grad_norm: float | None = 10.0
    hindsight: ClassVar[bool] = False  # type: ignore[misc]

    action_spaces = (Discrete,)
    extension_hooks = ("observe", "loss", "update")  # It learns from no scalar reward.
    weights = ReplayAgent.weights  # Each replica has solutions of its own.

    def source(self) -> Replay:
        return Replay.of(self, store=("info", "memory"))

    def model(self, spec: Spec) -> VectorQ:
        joint = networks.MLP(self.hidden_sizes, self.activation, self.layer_norm, self.dtype)
        return VectorQ(spec.action, self.make_torso(spec, layer_norm=self.layer_norm), joint)

    def init(self, key: jax.Array, spec: Spec) -> PDMORLState:
        params = networks.init(self.model(spec), key, spec, self.init_memory(None, 1))
        return PDMORLState.init(
            self,
            key,
            spec,
            params,
            target_params=params,
            progress=jnp.float32(0),
            solutions=self.init_memory(None, self.num_objectives + 1),
            has_solutions=jnp.bool_(False),
            returns=self.init_memory(None, self.num_envs * spec.num_agents),
        )

    def init_memory(self, state: Any, batch_size: int) -> jax.Array:
        return jnp.zeros((batch_size, self.num_objectives), jnp.float32)

    def values(self, params: Params, state: PDMORLState, obs: Obs, w: jax.Array) -> jax.Array:
        return self.model(state.spec).apply(params, self.inputs(state, obs), w)

    def act(self, state: PDMORLState, memory: Any, obs: Obs, key: jax.Array | None) -> ActOutput:
        if key is None:
            w = or_else(memory, jnp.ones_like(memory))
        else:
            key, draw_key = jax.random.split(key)
            w = or_else(memory, jax.random.exponential(draw_key, memory.shape, jnp.float32))
        utility = weighted(self.values(state.params, state, obs, w), w)
        ends = {"start": self.epsilon_start, "end": self.epsilon_end}
        epsilon = schedules.Linear(**ends, fraction=self.epsilon_fraction)(state.progress)
        return actors.epsilon_greedy(utility, epsilon, key, state.spec.allowed(obs)), w, ()

    def observe(self, state: PDMORLState, rollout: Rollout, clock: Clock) -> PDMORLState:
        """An episode that is better for a key preference becomes its solution."""
        returns = state.returns + self.objectives(rollout.info, 2)[0]
        done = rollout.done[0]
        candidates = jnp.concatenate([returns, state.solutions])
        exists = jnp.concatenate([done, jnp.full(len(state.solutions), state.has_solutions)])
        keys = jnp.vstack([jnp.eye(self.num_objectives), jnp.ones(self.num_objectives)]) + 1e-3
        best = jnp.where(exists[None], keys @ candidates.T, -jnp.inf).argmax(axis=1)
        state = super().observe(state, rollout, clock)
        return state.replace(
            progress=clock.progress,
            solutions=jnp.where(exists.any(), candidates[best], 0),
            has_solutions=exists.any(),
            returns=jnp.where(done[:, None], 0, returns),
        )

    def objectives(self, info: Any, axes: int) -> jax.Array:
        shape = jnp.shape(dict(info).get("objectives", 0))[axes:]
        if len(shape) != 1:
            raise ConfigError(
                "PDMORL needs an env whose info has 'objectives', a vector of rewards, as "
                "DeepSeaTreasure's has. For a single reward, use DQN."
            )
        if shape != (self.num_objectives,):
            raise ConfigError(f"The env has {shape[0]} objectives. Set num_objectives={shape[0]}.")
        return jnp.float32(info["objectives"])

    def learn(
        self, state: PDMORLState, batch: Transitions, key: jax.Array, clock: Clock
    ) -> tuple[PDMORLState, Metrics]:
        keys = jax.random.split(key, 3)
        is_kept = jax.random.uniform(keys[0], (len(batch.memory), 1)) >= self.hindsight_share
        drawn = jax.random.exponential(keys[1], batch.memory.shape, jnp.float32)
        w = or_else(batch.memory * is_kept, drawn)
        optimizer = self.make_optimizer(self.learning_rate_at(state, clock))
        state, metrics = minimize(optimizer, self.loss, state, batch, w, key=keys[2])
        target = targets.follow(state.target_params, state.params, self.tau, clock)
        return state.replace(target_params=target), metrics

    def loss(
        self, params: Params, state: PDMORLState, batch: Transitions, w: jax.Array
    ) -> tuple[jax.Array, Metrics]:
        scores = self.aligned(state, self.values(state.params, state, batch.next_obs, w), w)
        best = actors.masked(scores, state.spec.allowed(batch.next_obs)).argmax(axis=1)
        next_q = chosen_atoms(self.values(state.target_params, state, batch.next_obs, w), best)
        values = self.values(params, state, batch.obs, w)
        q = chosen_atoms(values, batch.action)
        error = q - self.objectives(batch.info, 1) - batch.discount[:, None] * next_q
        loss = losses.td_loss(error.T, batch.weight, self.huber_delta)
        metrics = {"critic_loss": loss, "q_value": (q * w).sum(axis=1).mean()}
        metrics["td_error"] = jnp.abs(error).mean(axis=1)
        utility = actors.masked(weighted(values, w), state.spec.allowed(batch.obs))
        return self.with_extension_loss(loss, metrics, lambda: utility, batch.obs)

    def aligned(self, state: PDMORLState, q: jax.Array, w: jax.Array) -> jax.Array:
        """Each action's utility, times the cosine between its values and the preference's aim.

        That aim interpolates the key preferences' solutions. All is measured from their lowest.
        """
        solutions = replicas.mean(state.solutions)
        lowest = solutions.min(axis=0, keepdims=True).clip(max=0)
        least = w.min(axis=1, keepdims=True)
        aim = jnp.hstack([w - least, self.num_objectives * least]) @ unit(solutions - lowest)
        q -= lowest[None]
        cosine = weighted(unit(q), unit(aim)).clip(1e-3, 1)
        return cosine**self.alignment * weighted(q, w)


def or_else(w: jax.Array, other: jax.Array) -> jax.Array:
    """Each preference, or `other` where it is blank, with a sum of 1."""
    w = jnp.where(w.sum(axis=1, keepdims=True) > 0, w, other)
    return w / w.sum(axis=1, keepdims=True)


def weighted(values: jax.Array, w: jax.Array) -> jax.Array:
    return (values * w[:, None]).sum(axis=2)


def unit(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.square(x).sum(axis=-1, keepdims=True) + 1e-12)
