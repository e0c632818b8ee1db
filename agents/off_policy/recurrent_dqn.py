"""Recurrent DQN, with the stored memory and the burn-in of R2D2 (Kapturowski et al., 2019)."""

from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrl import ConfigError, Spec, field
from jaxrl.agents.base import ActOutput, check_context, shared
from jaxrl.agents.dqn import DQN, DQNState
from jaxrl.parts import actors, batches, critics, losses, networks, recurrent
from jaxrl.parts.recurrent import Memory
from jaxrl.parts.transformers import GTrXL
from jaxrl.parts.updates import Metrics, Obs, Params
from jaxrl.sources import Replay, Sequences

__all__ = ["RecurrentDQN"]


class RecurrentDQN(DQN):
    """DQN for partial observability (POMDPs), which learns from replayed sequences of steps.

    >>> run = jaxrl.train(agents.RecurrentDQN(), envs.make("Recall"), steps=10_000)
    """

    memory: Memory = shared("memory", "gru")
    memory_size: int = field(default=64, static=True, min=1, help="Size of the hidden state.")
    sequence_length: int = field(default=16, static=True, min=1, help="Steps, with the burn-in.")
    burn_in: int = field(default=4, static=True, min=0, help="Burn-in steps of the hidden state.")
    context_length: int | None = shared(
        "context_length", None, "Steps that the transformer looks back, if not sequence_length."
    )

    batch_size: int = field(default=32, static=True, min=1, help="Sequences in an update.")
    hidden_sizes: tuple[int, ...] = (64,)
    # It has no distributional head.
    distribution: ClassVar[None] = None  # type: ignore[misc]
    num_atoms: ClassVar[int] = 1  # type: ignore[misc]
    v_min: ClassVar[float] = 0.0  # type: ignore[misc]
    v_max: ClassVar[float] = 1.0  # type: ignore[misc]

    def __post_init__(self) -> None:
        super().__post_init__()
        check_context(self)
        recurrent.state_size(self.layer(), self.memory_size)  # checks them
        if not self.sequence_lookback and self.burn_in >= self.sequence_length:
            raise ConfigError(
                f"burn_in={self.burn_in} leaves none of sequence_length={self.sequence_length} to "
                f"learn from. Try burn_in={self.sequence_length // 4}."
            )

    def layer(self) -> nn.Module:
        return recurrent.layer(self.memory, self.context_length or self.sequence_length)

    @property
    def sequence_lookback(self) -> int:  # which `Replay.of` reads
        """A cache is too large to store, so the steps that it held are replayed as the burn-in."""
        layer = self.layer()
        return layer.context_length if isinstance(layer, GTrXL) else 0

    def source(self) -> Replay:
        return Replay.of(self, store=("info",) if self.sequence_lookback else ("memory", "info"))

    def model(self, spec: Spec) -> recurrent.RecurrentQNetwork:  # type: ignore[override]
        torso = super().model(spec).torso
        return recurrent.RecurrentQNetwork(spec.action, torso, self.layer(), self.dueling)

    def init_memory(self, state: Any, batch_size: int) -> jax.Array:
        size = recurrent.state_size(self.layer(), self.memory_size)
        return jnp.zeros((batch_size, size), jnp.float32)

    def init_params(self, key: jax.Array, spec: Spec) -> Params:
        obs = jax.tree.map(lambda x: x[None], networks.encode(spec.observation, spec.zeros()))
        variables = self.model(spec).init(key, self.init_memory(None, 1), obs)
        return networks.check_variables(variables, spec)

    def unroll(
        self, params: Params, state: DQNState, memory: jax.Array, obs: Obs
    ) -> tuple[jax.Array, jax.Array]:
        """Each action's value and the last memory, for raw observations shaped (time, batch)."""
        return self.model(state.spec).apply(params, memory, self.inputs(state, obs))

    def act(self, state: DQNState, memory: Any, obs: Obs, key: jax.Array | None) -> ActOutput:
        q, memory = self.unroll(state.params, state, memory, jax.tree.map(lambda x: x[None], obs))
        mask = state.spec.allowed(obs)
        return actors.epsilon_greedy(q[0], self.epsilon(state.progress), key, mask), memory, ()

    def state_value(self, state: DQNState, memory: Any, obs: Obs) -> jax.Array:
        steps = jax.tree.map(lambda x: x[None], obs)
        return self.unroll(state.params, state, memory, steps)[0][0].max(axis=1)

    def extended_loss(
        self, params: Params, state: DQNState, batch: Any
    ) -> tuple[jax.Array, Metrics]:
        def values() -> jax.Array:
            return batches.flatten(self.unroll(params, state, batch.memory, batch.obs)[0])

        if self.sequence_lookback:
            batch = batch.replace(memory=self.init_memory(state, len(batch.weight)))
        loss, metrics = self.loss(params, state, batch)
        return self.with_extension_loss(loss, metrics, values, batches.flatten(batch.obs))

    def loss(self, params: Params, state: DQNState, batch: Sequences) -> tuple[jax.Array, Metrics]:  # type: ignore[override]
        obs = jax.tree.map(lambda x, y: jnp.concatenate([x[:1], y]), batch.obs, batch.next_obs)
        # At an episode's start, the memory is not stale.
        is_fresh = batch.is_first if self.sequence_lookback else (batch.memory == 0).all(axis=1)
        q = self.after_burn_in(params, state, batch.memory, obs, is_fresh)
        next_q = self.unroll(state.target_params, state, batch.memory, obs)[0][1:]
        best = (q[1:] if self.double else next_q).argmax(axis=2)
        target = self.n_step_targets(batch, critics.chosen(next_q, best))
        q = critics.chosen(q[:-1], batch.action)
        time = jnp.arange(len(q))[:, None]
        mask = batch.valid & (is_fresh[None] | (time >= (self.sequence_lookback or self.burn_in)))
        error = jnp.where(mask, q - target, 0)
        mask_mean = mask.mean().clip(min=1 / mask.size)
        loss = losses.td_loss(error, batch.weight, self.huber_delta) / len(error) / mask_mean
        mean_q = jnp.where(mask, q, 0).mean() / mask_mean
        max_error = jnp.abs(error).max(axis=0)
        return loss, {"critic_loss": loss, "q_value": mean_q, "td_error": max_error}

    def after_burn_in(
        self, params: Params, state: DQNState, memory: jax.Array, obs: Obs, is_fresh: jax.Array
    ) -> jax.Array:
        """The values at each step. No gradient goes back into the burn-in of a stored memory."""
        if self.sequence_lookback or self.burn_in == 0:
            return self.unroll(params, state, memory, obs)[0]
        early = jax.tree.map(lambda x: x[: self.burn_in], obs)
        late = jax.tree.map(lambda x: x[self.burn_in :], obs)
        early_q, with_gradient = self.unroll(params, state, memory, early)
        _, detached = self.unroll(state.params, state, memory, early)
        memory = jnp.where(is_fresh[:, None], with_gradient, detached)
        return jnp.concatenate([early_q, self.unroll(params, state, memory, late)[0]])

    def n_step_targets(self, batch: Sequences, next_value: jax.Array) -> jax.Array:
        """Of `n_step` steps, or fewer where a sequence ends."""
        discount = jnp.where(batch.terminated, 0, self.gamma)
        continues = jnp.pad(batch.valid[1:], ((0, 1), (0, 0)))
        target = batch.reward + discount * next_value
        for _ in range(self.n_step - 1):
            bootstrap = jnp.where(continues, jnp.roll(target, -1, 0), next_value)
            target = batch.reward + discount * bootstrap
        return target
