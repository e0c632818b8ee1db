"""Recurrent PPO: a GRU, a MinGRU, a transformer or S5 (Lu et al., 2023, arXiv:2303.03982)."""

from typing import TYPE_CHECKING, Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrl import ConfigError, Spec, field
from jaxrl.agents.base import ActOutput, check_context, shared
from jaxrl.agents.ppo import PPO, PPOState, Sample
from jaxrl.parts import batches, losses, networks, recurrent
from jaxrl.parts.recurrent import Memory
from jaxrl.parts.schedules import Scheduled
from jaxrl.parts.transformers import GTrXL
from jaxrl.parts.updates import Metrics, Obs, Params
from jaxrl.sources import Rollout

if TYPE_CHECKING:
    import distrax

__all__ = ["RecurrentPPO"]


class History(NamedTuple):
    """What the network sees of some envs. Each leaf has a row per env."""

    memory: jax.Array  # before the first step
    obs: Obs  # (env, time, ...), normalised
    start: jax.Array  # (env, time): where the memory is to be blank


class RecurrentPPO(PPO):
    """PPO for partial observability (POMDPs), with truncated BPTT over each rollout.

    >>> run = jaxrl.train(agents.RecurrentPPO(memory="s5"), envs.make("Recall"), steps=50_000)
    """

    memory: Memory = shared("memory", "gru")
    memory_size: int = field(default=64, static=True, min=1, help="Size of the hidden state.")
    context_length: int | None = shared(
        "context_length", None, "Steps that the transformer looks back, if not rollout_length."
    )

    learning_rate: float | Scheduled = 3e-3
    hidden_sizes: tuple[int, ...] = (64,)
    num_envs: int = 32
    rollout_length: int = 32
    num_minibatches: int = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        check_context(self)
        recurrent.state_size(self.layer(), self.memory_size)  # checks them
        if self.num_envs % self.num_minibatches:
            raise ConfigError(
                f"num_minibatches={self.num_minibatches} does not divide num_envs={self.num_envs}, "
                "but for a recurrent network each minibatch takes whole envs."
            )

    def layer(self) -> nn.Module:
        return recurrent.layer(self.memory, self.context_length or self.rollout_length)

    def model(self, spec: Spec) -> recurrent.RecurrentActorCritic:  # type: ignore[override]
        feedforward = super().model(spec)
        torsos = (
            (feedforward.actor,)
            if feedforward.critic is None
            else (feedforward.actor, feedforward.critic)
        )
        layers = tuple(self.layer() for _ in torsos)
        return recurrent.RecurrentActorCritic(spec.action, torsos, layers, squash=self.squash)

    def init_memory(self, state: Any, batch_size: int) -> jax.Array:
        size = recurrent.state_size(self.layer(), self.memory_size)
        return jnp.zeros((batch_size, 2 - self.share_network, size), jnp.float32)

    def init_params(self, key: jax.Array, spec: Spec) -> Params:
        obs = jax.tree.map(lambda x: x[None], networks.encode(spec.observation, spec.zeros()))
        start = jnp.ones((1, 1), bool)
        variables = self.model(spec).init(key, self.init_memory(None, 1), obs, start)
        return networks.check_variables(variables, spec)

    def predict(
        self, params: Params, spec: Spec, obs: History
    ) -> tuple["distrax.Distribution", jax.Array]:
        """The distribution and the value at each step, in the order (time, env)."""
        steps, start = swap((networks.encode(spec.observation, obs.obs), obs.start))
        return self.model(spec).apply(params, obs.memory, steps, start)[:2]

    def step(
        self, state: PPOState, memory: jax.Array, obs: Obs
    ) -> tuple["distrax.Distribution", jax.Array, jax.Array]:
        """The distribution, the value and the new memory, for a batch of raw observations."""
        obs = networks.encode(state.spec.observation, state.obs_normalizer(obs))
        obs = jax.tree.map(lambda x: x[None], obs)
        start = jnp.zeros((1, len(memory)), bool)
        return self.model(state.spec).apply(state.params, memory, obs, start)

    def act(self, state: PPOState, memory: Any, obs: Obs, key: jax.Array | None) -> ActOutput:
        policy, value, memory = self.step(state, memory, obs)
        action = policy.mode() if key is None else policy.sample(seed=key)
        kept = None if isinstance(self.layer(), GTrXL) else memory  # A cache is too large.
        return action, memory, (policy.log_prob(action), value, kept)

    def state_value(self, state: PPOState, memory: Any, obs: Obs) -> jax.Array:
        return state.unscaled(self.step(state, memory, obs)[1]) / self.reward_scale

    def samples(self, state: PPOState, rollout: Rollout) -> tuple[Sample, jax.Array]:
        log_prob, value, memory = rollout.extras
        # A final observation is valued with the memory of the episode that it ends.
        if memory is None:
            next_value = self.replayed_next_values(state, rollout)
        else:
            ahead = rollout.replace(next_obs=(memory, rollout.next_obs))
            next_value = ahead.next_values(value, lambda seen: self.step(state, *seen)[1])
        advantage, target = self.targets(rollout, value, next_value)
        start = jnp.pad(rollout.done[:-1], ((1, 0), (0, 0)))
        history = History(rollout.memory, *swap((state.obs_normalizer(rollout.obs), start)))
        samples = Sample(history, *swap((rollout.action, log_prob, advantage, target)))
        return samples, losses.explained_variance(value, target)

    def replayed_next_values(self, state: PPOState, rollout: Rollout) -> jax.Array:
        """Each `next_obs`'s value, from a pass in which final observations have their own steps."""

        def of_envs(part: tuple[History, jax.Array]) -> jax.Array:
            values = self.predict(state.params, state.spec, part[0])[1].reshape(2 * length, -1)
            return jnp.take_along_axis(values.T, part[1], axis=1)

        length = len(rollout.reward)
        time, env = jnp.indices(rollout.reward.shape)
        place = time + jnp.cumsum(rollout.done, axis=0) - rollout.done  # of each obs in that pass
        blank = jnp.zeros((rollout.reward.shape[1], 2 * length), time.dtype)
        source = blank.at[env, place + 1].set(length + time).at[env, place].set(time)
        start = blank.astype(bool).at[env, place + 2].set(rollout.done, mode="drop")
        both = jax.tree.map(lambda *x: jnp.concatenate(x), rollout.obs, rollout.next_obs)
        obs = jax.tree.map(lambda x: x[source, env[0, :, None]], both)
        rows = History(rollout.memory, state.obs_normalizer(obs), start), place.T + 1
        parts = jax.tree.map(lambda x: x.reshape(self.num_minibatches, -1, *x.shape[1:]), rows)
        return jax.lax.map(of_envs, parts).reshape(-1, length).T

    def observations(self, rollout: Rollout, rows: jax.Array) -> Obs:
        return batches.flatten(swap(batches.take(swap(rollout.obs), rows)))

    def loss(
        self, params: Params, spec: Spec, sample: Sample, now: tuple[jax.Array, jax.Array]
    ) -> tuple[jax.Array, Metrics]:
        steps = batches.flatten(swap(sample[1:]))
        return super().loss(params, spec, Sample(sample.obs, *steps), now)


def swap(tree: Any) -> Any:
    """Between (time, env, ...) and (env, time, ...)."""
    return jax.tree.map(lambda x: x.swapaxes(0, 1), tree)
