"""A ring of transitions on the device, written in place and sampled in O(batch)."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxrl._compile import rows as _rows
from jaxrl._core import Spec, Struct, field
from jaxrl._core.info import ADDITIVE
from jaxrl._utils.errors import ConfigError, whole
from jaxrl.parts import batches
from jaxrl.sources import _sequences
from jaxrl.sources._buffers.priorities import SumTree
from jaxrl.sources._rollout import Rollout
from jaxrl.sources._sequences import Sequences
from jaxrl.sources._transitions import Transitions

LARGEST_SIZE = 2**30  # slots are int32, and n-step samples count ahead of them
OPTIONAL = "extras", "info", "memory"  # what a buffer holds only if it is told to
_LOWEST_ERROR = 1e-6  # so that every stored transition can be drawn again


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
        cls,
        spec: Spec,
        size: int,
        num_envs: int = 1,
        prioritized: bool = False,
        example: dict[str, Any] | None = None,
    ) -> "ReplayBuffer":
        """`size` is rounded down to a multiple of `num_envs`.

        To keep "extras", "info" or "memory" too, `example` has those of one transition by name.
        """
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
            **jax.tree.map(lambda x: jnp.zeros((size, *x.shape), x.dtype), example or {}),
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
        """Store the steps that follow those stored last. They get the highest priority yet.

        A rollout has only its first step's memory, so to keep that, add one step at a time.
        """
        if rollout.reward.shape[1:] != (self.num_envs,):
            raise ConfigError(
                f"The buffer takes rollouts shaped (time, {self.num_envs}), but got rewards of "
                f"shape {rollout.reward.shape}."
            )

        if jax.tree.leaves(self.stored.memory) and len(rollout.reward) > 1:
            raise ConfigError("A buffer that keeps memory takes rollouts of one step.")

        def add_row(buffer: ReplayBuffer, row: Rollout) -> tuple[ReplayBuffer, None]:
            write = functools.partial(jax.lax.dynamic_update_slice_in_dim, axis=0)
            return buffer._with_row(row, write), None

        return jax.lax.scan(add_row, self, self._kept(rollout))[0]

    def _with_step(self, rollout: Rollout) -> "ReplayBuffer":
        """`add` for one step, in fewer kernels."""
        row = jax.tree.map(lambda x: x[0], self._kept(rollout))
        return self._with_row(row, _rows.write)

    def _kept(self, rollout: Rollout) -> Rollout:
        rollout = rollout.replace(memory=jax.tree.map(lambda x: x[None], rollout.memory))
        empty = {name: getattr(self.stored, name) for name in OPTIONAL}
        return rollout.replace(**{name: x for name, x in empty.items() if not jax.tree.leaves(x)})

    def _with_row(self, row: Rollout, write: Callable[..., jax.Array]) -> "ReplayBuffer":
        first = self.cursor * self.num_envs
        tree = self.priorities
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
        slots, weight = self._draw(key, batch_size, importance_exponent)
        if any(name in self.stored.info for name in ADDITIVE):
            return _sequences.as_transitions(self._window(slots, n_step, weight), gamma), slots
        stored = self.stored
        size = len(self.stored.reward)
        reward = batches.take(stored.reward, slots)
        discount = gamma
        last = slots
        if n_step > 1:
            ahead = jnp.arange(1, n_step, dtype=jnp.int32)[:, None]
            later = (slots[None] + ahead * self.num_envs) % size
            before = (later - self.num_envs) % size
            ended = jnp.logical_or(*batches.take((stored.terminated, stored.truncated), before))
            stop = ended | (later // self.num_envs == self.cursor)
            counts = jnp.cumsum(stop, axis=0) == 0
            extra = counts.sum(axis=0, dtype=jnp.int32)
            reward += jnp.where(counts, gamma**ahead * batches.take(stored.reward, later), 0).sum(0)
            discount = gamma ** (1 + extra)
            last = (slots + extra * self.num_envs) % size
        batch = Transitions(
            obs=batches.take(stored.obs, slots),
            action=batches.take(stored.action, slots),
            reward=reward,
            next_obs=batches.take(stored.next_obs, last),
            discount=jnp.where(batches.take(stored.terminated, last), 0, discount),
            weight=weight,
            **batches.take({name: getattr(stored, name) for name in OPTIONAL}, slots),
        )
        return batch, slots

    def sample_sequences(
        self,
        key: jax.Array,
        batch_size: int,
        length: int,
        importance_exponent: ArrayLike = 1.0,
        lookback: int = 0,
    ) -> tuple[Sequences, jax.Array]:
        """Windows of `length` steps, whose first steps are drawn as `sample` draws its own.

        With `lookback`, a window is that much longer, and begins that many steps earlier, or else
        with its episode or the oldest stored step. Returns the batch, and the drawn slots.
        """
        length = whole("length", length) + whole("lookback", lookback, minimum=0)
        if length > self._rows:
            raise ConfigError(
                f"A sequence of {length} steps is longer than the buffer, which holds {self._rows} "
                f"of each of its {self.num_envs} envs."
            )
        slots, weight = self._draw(key, batch_size, importance_exponent)
        if not lookback:
            return self._window(slots, length, weight), slots
        first, is_first = self._behind(slots, lookback)
        return self._window(first, length, weight).replace(is_first=is_first), slots

    def _draw(self, key: jax.Array, count: int, exponent: ArrayLike) -> tuple[jax.Array, jax.Array]:
        if self.priorities is None:
            slots = jax.random.randint(key, (count,), 0, self.filled * self.num_envs, "int32")
            return slots, jnp.ones(count, jnp.float32)
        slots, priority = self.priorities.sample(key, count)
        return slots, (priority.min() / priority) ** exponent

    def _ahead(self, slots: jax.Array, length: int) -> tuple[jax.Array, jax.Array]:
        """The slots of `length` steps from each on, and at which an episode or the ring ends."""
        ahead = jnp.arange(length, dtype=jnp.int32)[:, None]
        places = (slots[None] + ahead * self.num_envs) % len(self.stored.reward)
        ended = batches.take((self.stored.terminated, self.stored.truncated), places)
        is_newest = (places // self.num_envs + 1) % self._rows == self.cursor
        return places, ended[0] | ended[1] | is_newest

    def _behind(self, slots: jax.Array, most: int) -> tuple[jax.Array, jax.Array]:
        """The slots up to `most` steps earlier, and which of them stopped at an episode's start."""
        size = len(self.stored.reward)
        back = jnp.arange(1, most + 1, dtype=jnp.int32)[:, None]
        places = (slots[None] - back * self.num_envs) % size
        older = (slots // self.num_envs - self.cursor + self.filled) % self._rows  # stored steps
        is_stored = back <= older[None]
        ended = jnp.logical_or(
            *batches.take((self.stored.terminated, self.stored.truncated), places)
        )
        steps = (jnp.cumsum(ended | ~is_stored, axis=0) == 0).sum(axis=0, dtype=jnp.int32)
        is_first = (steps < most) & ((steps < older) | (self.filled < self._rows))
        return (slots - steps * self.num_envs) % size, is_first

    def _window(self, slots: jax.Array, length: int, weight: jax.Array) -> Sequences:
        return _sequences.gathered(self.stored, *self._ahead(slots, length), weight)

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
