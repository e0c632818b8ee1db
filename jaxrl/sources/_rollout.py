"""What a collector hands over."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl._compile import derivatives, platforms
from jaxrl._core import Struct

_PIECES = 4  # so that these activations take less memory than a usual gradient step


class Rollout(Struct):
    """Consecutive transitions, shaped (time, env, ...). With several agents, each has a column.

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
    info: Any = ()  # the env's, by name

    @property
    def done(self) -> jax.Array:
        """Where an episode ended, for either reason."""
        return self.terminated | self.truncated

    def values(self, critic: Callable[[Any], jax.Array]) -> jax.Array:
        """The value of each `obs`. `critic` maps a batch of observations to their values.

        It sees a piece of the rollout at a time, to bound the memory of its activations.
        """
        size = self.reward.size
        pieces = next(count for count in range(_PIECES, 0, -1) if size % count == 0)
        obs = jax.tree.map(lambda x: x.reshape(pieces, size // pieces, *x.shape[2:]), self.obs)
        return jax.lax.map(critic, obs).reshape(self.reward.shape)

    def next_values(self, values: jax.Array, critic: Callable[[Any], jax.Array]) -> jax.Array:
        """The value of each `next_obs`, given `values`, that of each `obs`. Zero where terminated.

        Most are already in `values`, a step later, so on CPU `critic` is asked only about the last
        step and about truncations. An accelerator would wait to learn how many those are, so there
        it sees them all.
        """

        def from_all() -> jax.Array:
            found = self.replace(obs=self.next_obs).values(critic)
            return jnp.where(self._missing, found, self._known(values))

        def from_few() -> Any:
            return derivatives.through(lambda: self._missing_values(values, critic), from_all)

        return platforms.choose(cpu=from_few, accelerator=from_all)

    @property
    def _missing(self) -> jax.Array:
        return jnp.asarray(self.truncated).at[-1].set(True) & ~self.terminated

    def _known(self, values: jax.Array) -> jax.Array:
        return jnp.where(self.terminated, 0, jnp.roll(values, -1, axis=0))

    def _missing_values(self, values: jax.Array, critic: Callable[[Any], jax.Array]) -> jax.Array:
        length, num_envs = self.reward.shape
        time = jnp.arange(length)[:, None]
        envs = jnp.arange(num_envs)

        def fill_one_per_env(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            result, missing = carry
            first = missing.argmax(axis=0)
            found = critic(jax.tree.map(lambda x: x[first, envs], self.next_obs))
            here = missing & (time == first[None])
            return jnp.where(here, found[None], result), missing & ~here

        start = self._known(values), self._missing
        return jax.lax.while_loop(lambda carry: carry[1].any(), fill_one_per_env, start)[0]


def where_rows(chosen: jax.Array, these: Any, others: Any) -> Any:
    """`jnp.where` along the first axes of every leaf."""

    def select(new: jax.Array, old: jax.Array) -> jax.Array:
        return jnp.where(chosen.reshape(chosen.shape + (1,) * (old.ndim - chosen.ndim)), new, old)

    return jax.tree.map(select, these, others)
