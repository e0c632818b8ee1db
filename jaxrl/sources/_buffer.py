"""A ring of transitions on the device, written in place and sampled in O(batch)."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxrl._core.errors import ConfigError, whole
from jaxrl._core.spec import Spec
from jaxrl._core.struct import Struct, field
from jaxrl.parts import _rows, batches
from jaxrl.sources._priorities import SumTree
from jaxrl.sources._rollout import Rollout

LARGEST_SIZE = 2**30  # slots are int32, and n-step samples count ahead of them
_LOWEST_ERROR = 1e-6  # so that every stored transition can be drawn again


class Transitions(Struct):
    """A batch of samples. The target of a value is `reward + discount * value(next_obs)`.

    >>> def td_error(value, batch: sources.Transitions):
    ...     return batch.reward + batch.discount * value(batch.next_obs) - value(batch.obs)
    """

    obs: Any
    action: jax.Array  # in agent units
    reward: jax.Array  # the discounted sum over the k steps that the sample spans
    next_obs: Any  # the true observation after those steps
    discount: jax.Array  # gamma ** k, or 0 if the episode terminated
    weight: jax.Array  # multiplies a sample's loss, to correct for prioritised sampling


class ReplayBuffer(Struct):
    """The latest `size` transitions of `num_envs` envs, with observations in their own dtype.

    >>> collector = sources.Collector.start(env, key, num_envs=8)
    >>> _, rollout, _ = collector.collect(env, agent, run.state.agent, key, 16)
    >>> buffer = sources.ReplayBuffer.empty(spec, size=10_000, num_envs=8).add(rollout)
    >>> batch, slots = buffer.sample(key, 256, gamma=0.99)
    """

    stored: Rollout  # flat: step t of env e is in slot (t * num_envs + e) % size
    priorities: SumTree | None
    cursor: jax.Array  # the row, of `num_envs` slots, to write next
    filled: jax.Array  # rows in use
    num_envs: int = field(static=True)

    @classmethod
    def empty(
        cls, spec: Spec, size: int, num_envs: int = 1, prioritized: bool = False
    ) -> "ReplayBuffer":
        """`size` is rounded down to a multiple of `num_envs`."""
        num_envs = whole("num_envs", num_envs)
        size = whole("size", size, minimum=num_envs) // num_envs * num_envs
        if size > LARGEST_SIZE:
            raise ConfigError(f"A buffer holds up to {LARGEST_SIZE:_} transitions, not {size:_}.")
        stored = Rollout(
            obs=spec.zeros(size),
            action=jnp.zeros((size, *spec.action.shape), spec.action.dtype),
            reward=jnp.zeros(size, jnp.float32),
            next_obs=spec.zeros(size),
            terminated=jnp.zeros(size, bool),
            truncated=jnp.zeros(size, bool),
        )
        return cls(
            stored=stored,
            priorities=SumTree.empty(size) if prioritized else None,
            cursor=jnp.int32(0),
            filled=jnp.int32(0),
            num_envs=num_envs,
        )

    @property
    def _rows(self) -> int:
        return len(self.stored.reward) // self.num_envs

    def add(self, rollout: Rollout) -> "ReplayBuffer":
        """Store the steps that follow those stored last. They get the highest priority yet."""
        if rollout.reward.shape[1:] != (self.num_envs,):
            raise ConfigError(
                f"The buffer takes rollouts shaped (time, {self.num_envs}), but got rewards of "
                f"shape {rollout.reward.shape}."
            )

        def add_row(buffer: ReplayBuffer, row: Rollout) -> tuple[ReplayBuffer, None]:
            write = functools.partial(jax.lax.dynamic_update_slice_in_dim, axis=0)
            return buffer._with_row(row, write), None

        return jax.lax.scan(add_row, self, rollout.replace(extras=(), memory=()))[0]

    def _with_step(self, rollout: Rollout) -> "ReplayBuffer":
        """`add` for one step, in fewer kernels."""
        row = jax.tree.map(lambda x: x[0], rollout.replace(extras=(), memory=()))
        return self._with_row(row, _rows.write)

    def _with_row(self, row: Rollout, write: Callable[..., jax.Array]) -> "ReplayBuffer":
        first, tree = self.cursor * self.num_envs, self.priorities
        if tree is not None:
            slots = first + jnp.arange(self.num_envs, dtype=jnp.int32)
            tree = tree.set(slots, jnp.full(self.num_envs, tree.highest))
        return self.replace(
            stored=jax.tree.map(
                lambda xs, x: write(xs, x.astype(xs.dtype), first), self.stored, row
            ),
            priorities=tree,
            cursor=(self.cursor + 1) % self._rows,
            filled=jnp.minimum(self.filled + 1, self._rows),
        )

    def sample(
        self,
        key: jax.Array,
        batch_size: int,
        gamma: ArrayLike,
        n_step: int = 1,
        importance_exponent: ArrayLike = 1.0,
    ) -> tuple[Transitions, jax.Array]:
        """Draw with replacement, after at least one `add`. Returns the batch and its slots.

        A sample spans `n_step` steps, or fewer where its episode or the stored steps end. With
        priorities, its weight is (lowest priority in the batch / its own) ** importance_exponent.
        """
        if self.priorities is None:
            slots = jax.random.randint(key, (batch_size,), 0, self.filled * self.num_envs, "int32")
            weight = jnp.ones(batch_size, jnp.float32)
        else:
            slots, priority = self.priorities.sample(key, batch_size)
            weight = (priority.min() / priority) ** importance_exponent

        stored, size = self.stored, len(self.stored.reward)
        reward, discount, last = batches.take(stored.reward, slots), gamma, slots
        if n_step > 1:
            ahead = jnp.arange(1, n_step, dtype=jnp.int32)[:, None]
            later = (slots[None] + ahead * self.num_envs) % size
            before = (later - self.num_envs) % size
            ended = jnp.logical_or(*batches.take((stored.terminated, stored.truncated), before))
            stop = ended | (later // self.num_envs == self.cursor)
            counts = jnp.cumsum(stop, axis=0) == 0
            extra = counts.sum(axis=0, dtype=jnp.int32)
            reward += jnp.where(counts, gamma**ahead * batches.take(stored.reward, later), 0).sum(0)
            discount, last = gamma ** (1 + extra), (slots + extra * self.num_envs) % size
        batch = Transitions(
            obs=batches.take(stored.obs, slots),
            action=batches.take(stored.action, slots),
            reward=reward,
            next_obs=batches.take(stored.next_obs, last),
            discount=jnp.where(batches.take(stored.terminated, last), 0, discount),
            weight=weight,
        )
        return batch, slots

    def prioritize(
        self, slots: jax.Array, error: jax.Array, exponent: ArrayLike = 1.0
    ) -> "ReplayBuffer":
        """Draw these slots in proportion to |error| ** exponent from now on."""
        if self.priorities is None:
            raise ConfigError("This buffer has no priorities. Make it with prioritized=True.")
        # One non-finite sum would send every later draw to one slot.
        error = jnp.where(jnp.isfinite(error), jnp.abs(error), 0)
        priority = (jnp.maximum(error, _LOWEST_ERROR) ** exponent).astype(jnp.float32)
        return self.replace(priorities=self.priorities.set(slots, priority))

    def _after(self, rows: jax.Array) -> "ReplayBuffer":
        """With the counters of a buffer that has taken `rows` rows."""
        return self.replace(cursor=rows % self._rows, filled=jnp.minimum(rows, self._rows))

    def _cut(self, gap: jax.Array) -> "ReplayBuffer":
        """Keeps n-step samples from running on, in the envs whose next steps were lost."""
        slots = (self.cursor - 1) % self._rows * self.num_envs + jnp.arange(self.num_envs)
        return self.replace(
            stored=self.stored.replace(truncated=self.stored.truncated.at[slots].max(gap))
        )
