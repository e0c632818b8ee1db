"""What a collector hands over."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl._core.struct import Struct


class Rollout(Struct):
    """Consecutive transitions, shaped (time, env, ...).

    >>> collector = sources.Collector.start(env, key, num_envs=8)
    >>> _, rollout, _ = collector.collect(env, agent, run.state.agent, key, 16)
    >>> rollout.obs.shape, rollout.done.shape
    ((16, 8, 4), (16, 8))
    """

    obs: Any
    action: jax.Array  # as the agent gave it: neither clipped nor scaled
    reward: jax.Array
    next_obs: Any  # the true successor, also where the episode ended
    terminated: jax.Array
    truncated: jax.Array
    extras: Any = ()  # what `act` returned beside the action
    memory: Any = ()  # the agent's memory before the first step, shaped (env, ...)

    @property
    def done(self) -> jax.Array:
        """Where an episode ended, for either reason."""
        return self.terminated | self.truncated

    def next_values(self, values: jax.Array, critic: Callable[[Any], jax.Array]) -> jax.Array:
        """The value of each `next_obs`, given `values`, that of each `obs`. Zero where terminated.

        Most are already in `values`, a step later. `critic`, which maps a batch of observations to
        their values, is asked only about the last step and about truncations.
        """
        length, num_envs = self.reward.shape
        time, envs = jnp.arange(length)[:, None], jnp.arange(num_envs)

        def fill_one_per_env(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            result, missing = carry
            first = missing.argmax(axis=0)
            found = critic(jax.tree.map(lambda x: x[first, envs], self.next_obs))
            here = missing & (time == first[None])
            return jnp.where(here, found[None], result), missing & ~here

        known = jnp.where(self.terminated, 0, jnp.roll(values, -1, axis=0))
        missing = (self.truncated | (time == length - 1)) & ~self.terminated
        return jax.lax.while_loop(lambda c: c[1].any(), fill_one_per_env, (known, missing))[0]


def where_rows(chosen: jax.Array, these: Any, others: Any) -> Any:
    """`jnp.where` along the first axis of every leaf."""

    def select(new: jax.Array, old: jax.Array) -> jax.Array:
        return jnp.where(chosen.reshape(-1, *[1] * (old.ndim - 1)), new, old)

    return jax.tree.map(select, these, others)
