"""Recurrent DQN, with the stored memory and the burn-in of R2D2 (Kapturowski et al., 2019)."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxrl import ConfigError, Spec, field
from jaxrl.agents.dqn import DQN, DQNState
from jaxrl.parts import actors, batches, critics, losses, networks, recurrent
from jaxrl.parts.recurrent import Memory
from jaxrl.sources import Replay, Sequences

__all__ = ["RecurrentDQN"]


class RecurrentDQN(DQN):
    """DQN for partial observability (POMDPs), which learns from replayed sequences of steps.

    >>> run = jaxrl.train(agents.RecurrentDQN(), envs.make("Recall"), steps=10_000)
    """

    memory: Memory = field(default="gru", static=True, help="Recurrent layer: gru, s5 or a module.")
    memory_size: int = field(default=64, static=True, min=1, help="Size of the hidden state.")
    sequence_length: int = field(default=16, static=True, min=1, help="Steps, with the burn-in.")
    burn_in: int = field(default=4, static=True, min=0, help="Burn-in steps of the hidden state.")

    batch_size: int = field(default=32, static=True, min=1, help="Sequences in an update.")
    hidden_sizes: tuple[int, ...] = (64,)
    # It has no distributional head.
    distribution: ClassVar[None] = None  # type: ignore[misc]
    num_atoms: ClassVar[int] = 1  # type: ignore[misc]
    v_min: ClassVar[float] = 0.0  # type: ignore[misc]
    v_max: ClassVar[float] = 1.0  # type: ignore[misc]

    def __post_init__(self) -> None:
        super().__post_init__()
        recurrent.layer(self.memory)  # checks it
        if self.burn_in >= self.sequence_length:
            raise ConfigError(
                f"burn_in={self.burn_in} leaves none of sequence_length={self.sequence_length} to "
                f"learn from. Try burn_in={self.sequence_length // 4}."
            )

    def source(self) -> Replay:
        return Replay.of(self, store=("memory", "info"))

    def model(self, spec: Spec) -> Any:
        torso = super().model(spec).torso
        layer = recurrent.layer(self.memory)
        return recurrent.RecurrentQNetwork(spec.action, torso, layer, self.dueling)

    def init_memory(self, state: Any, batch_size: int) -> jax.Array:
        return jnp.zeros((batch_size, self.memory_size), jnp.float32)

    def init_params(self, key: jax.Array, spec: Spec) -> Any:
        obs = jax.tree.map(lambda x: x[None], networks.encode(spec.observation, spec.zeros()))
        variables = self.model(spec).init(key, self.init_memory(None, 1), obs)
        return networks.check_variables(variables, spec)

    def unroll(self, params: Any, state: DQNState, memory: jax.Array, obs: Any) -> Any:
        """Each action's value and the last memory, for raw observations shaped (time, batch)."""
        return self.model(state.spec).apply(params, memory, self.inputs(state, obs))

    def act(self, state: DQNState, memory: Any, obs: Any, key: jax.Array | None) -> Any:
        q, memory = self.unroll(state.params, state, memory, jax.tree.map(lambda x: x[None], obs))
        epsilon = self.epsilon(state.progress)
        mask = state.spec.allowed(obs)
        return actors.epsilon_greedy(q[0], epsilon, key, mask), memory, ()

    def extended_loss(self, params: Any, state: DQNState, batch: Any) -> tuple[jax.Array, Any]:
        def values() -> jax.Array:
            return batches.flatten(self.unroll(params, state, batch.memory, batch.obs)[0])

        loss, metrics = self.loss(params, state, batch)
        return self.with_extension_loss(loss, metrics, values, batches.flatten(batch.obs))

    def loss(self, params: Any, state: DQNState, batch: Sequences) -> Any:  # type: ignore[override]
        obs = jax.tree.map(lambda x, y: jnp.concatenate([x[:1], y]), batch.obs, batch.next_obs)
        is_fresh = (batch.memory == 0).all(axis=1)  # an episode's start, whose memory is not stale
        q = self.after_burn_in(params, state, batch.memory, obs, is_fresh)
        next_q = self.unroll(state.target_params, state, batch.memory, obs)[0][1:]
        best = (q[1:] if self.double else next_q).argmax(axis=2)
        target = self.n_step_targets(batch, critics.chosen(next_q, best))
        q = critics.chosen(q[:-1], batch.action)
        time = jnp.arange(self.sequence_length)[:, None]
        counts = batch.valid & (is_fresh[None] | (time >= self.burn_in))
        error = jnp.where(counts, q - target, 0)
        share = counts.mean().clip(min=1 / counts.size)
        loss = losses.td_loss(error, batch.weight, self.huber_delta) / len(error) / share
        mean_q = jnp.where(counts, q, 0).mean() / share
        worst = jnp.abs(error).max(axis=0)
        return loss, {"critic_loss": loss, "q_value": mean_q, "td_error": worst}

    def after_burn_in(
        self, params: Any, state: DQNState, memory: jax.Array, obs: Any, is_fresh: jax.Array
    ) -> jax.Array:
        """The values at each step. No gradient goes back into a burn-in."""
        if self.burn_in == 0:
            return self.unroll(params, state, memory, obs)[0]  # type: ignore[no-any-return]
        early = jax.tree.map(lambda x: x[: self.burn_in], obs)
        first, own = self.unroll(params, state, memory, early)
        fixed = self.unroll(state.params, state, memory, early)[1]
        memory = jnp.where(is_fresh[:, None], own, fixed)
        late = slice(self.burn_in, None)
        rest = self.unroll(params, state, memory, jax.tree.map(lambda x: x[late], obs))[0]
        return jnp.concatenate([first, rest])

    def n_step_targets(self, batch: Sequences, next_value: jax.Array) -> jax.Array:
        """Of `n_step` steps, or fewer where a sequence ends."""
        discount = jnp.where(batch.terminated, 0, self.gamma)
        goes_on = jnp.pad(batch.valid[1:], ((0, 1), (0, 0)))
        target = batch.reward + discount * next_value
        for _ in range(self.n_step - 1):
            target = batch.reward + discount * jnp.where(
                goes_on, jnp.roll(target, -1, 0), next_value
            )
        return target
