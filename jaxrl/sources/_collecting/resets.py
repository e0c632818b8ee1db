"""Start states for an env whose `reset` costs too much to compute at every step."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl._compile import derivatives, jaxprs
from jaxrl._core import Env, Struct
from jaxrl._core.env import reset_batch

_CHEAP = 50_000  # numbers that a reset computes
_SEGMENTS = range(20, 9, -1)  # steps. A pool lasts for one unless episodes are shorter on average.


def is_costly(env: Env) -> bool:
    """As the env says, or else by the work in its `reset`."""
    if (env.max_episode_steps or math.inf) <= 2:  # nearly every step needs one
        return False
    if env.costly_reset is not None:
        return env.costly_reset
    return jaxprs.work(jax.make_jaxpr(lambda: env.reset(jax.random.key(0)))().jaxpr) > _CHEAP


def segment(length: int) -> int:
    """The steps between two looks at the pool, which leave the fewest over in such a rollout."""
    return min(length, min(_SEGMENTS, key=lambda steps: -length % steps))


class Starts(Struct):
    """Start states drawn ahead of need. Each is handed out at most once."""

    pool: Any  # (obs, env state), as many as there are envs
    used: jax.Array

    @classmethod
    def draw(cls, env: Env, key: jax.Array, size: int) -> "Starts":
        return cls(pool=reset_batch(env, jax.random.split(key, size)), used=jnp.int32(0))

    @property
    def size(self) -> int:
        return len(jax.tree.leaves(self.pool)[0])

    def suffice(self, done: jax.Array) -> jax.Array:
        return self._has(done.sum(dtype=jnp.int32))

    def _has(self, unused: jax.Array) -> jax.Array:
        return self.used + unused <= self.size

    def take(self, done: jax.Array) -> tuple["Starts", Any]:
        """A batch that holds an unused start wherever `done` is set, if they `suffice`."""
        rank = jnp.cumsum(done, dtype=jnp.int32)
        index = self.used + rank - 1
        taken = jax.tree.map(lambda x: jnp.take(x, index, axis=0, mode="clip"), self.pool)
        return self.replace(used=self.used + rank[-1]), taken

    def refilled(self, env: Env, done: jax.Array, key: jax.Array) -> "Starts":
        """These if they suffice, or else new ones."""
        return self._with_at_least(env, done.sum(dtype=jnp.int32), key)

    def ready_for_more(self, env: Env, earlier: "Starts", key: jax.Array) -> "Starts":
        """These if they last for twice what has been taken since `earlier`, or else new ones."""
        return self._with_at_least(env, jnp.clip(2 * (self.used - earlier.used), 1, self.size), key)

    def _with_at_least(self, env: Env, unused: jax.Array, key: jax.Array) -> "Starts":
        @jax.jit  # so that both forms share one trace
        def refill(starts: Starts) -> Starts:
            # Tying the keys to the carry stops XLA from hoisting the resets out of the loop.
            return Starts.draw(env, jax.random.fold_in(key, starts.used), self.size)

        # Runs once or never. Under vmap a `cond` would pay for the resets at every step, while a
        # loop is skipped unless some member needs it.
        return derivatives.through(
            lambda: jax.lax.while_loop(lambda starts: ~starts._has(unused), refill, self),
            lambda: jax.lax.cond(self._has(unused), lambda starts: starts, refill, self),
        )
