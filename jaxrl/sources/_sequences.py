"""Windows of consecutive steps, from a buffer or a data set."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxrl._core.info import ADDITIVE
from jaxrl.parts import batches
from jaxrl.sources._rollout import Rollout
from jaxrl.sources._transitions import Transitions


class Sequences(Rollout):
    """Consecutive steps of one episode in each column, shaped (time, batch, ...).

    Where the episode or the stored steps end early, the rest of a column is not `valid`: it repeats
    the last step, with a reward of 0. `memory`, if it was stored, is that before the first step.

    >>> def mean_reward(batch: sources.Sequences):
    ...     return batch.reward.sum() / batch.valid.sum()
    """

    valid: jax.Array
    weight: jax.Array  # (batch,): multiplies a column's loss, to correct for prioritised sampling
    is_first: Any = ()  # (batch,), with a lookback: whether that reached the episode's start

    def transitions(self, gamma: ArrayLike, n_step: int = 1) -> Transitions:
        """Each column's first `n_step` steps, or as many as are valid, as one sample."""
        return as_transitions(self.replace(valid=self.valid.at[n_step:].set(False)), gamma)


def until(ends: jax.Array) -> jax.Array:
    """The steps up to and with each column's first end."""
    return jnp.cumsum(ends, axis=0) - ends == 0


def gathered(steps: Rollout, places: jax.Array, ends: jax.Array, weight: jax.Array) -> Sequences:
    """The rows `places`, shaped (time, batch), of flat `steps`, as far as the first of `ends`."""
    valid = until(ends)
    time = jnp.minimum(jnp.arange(len(places))[:, None], valid.sum(axis=0)[None] - 1)
    found = batches.take(steps.replace(memory=()), jnp.take_along_axis(places, time, axis=0))
    window = {"reward": jnp.where(valid, found.reward, 0), "valid": valid, "weight": weight}
    return Sequences(**vars(found) | window | {"memory": batches.take(steps.memory, places[0])})


def as_transitions(window: Sequences, gamma: ArrayLike) -> Transitions:
    """Each column as one n-step sample."""
    count = window.valid.sum(axis=0)

    def discounted(x: jax.Array) -> jax.Array:
        factor = jnp.where(window.valid, gamma ** jnp.arange(len(x))[:, None], 0)
        return jnp.einsum("tb,tb...->b...", factor, x, precision="highest")

    def at(time: Any, tree: Any) -> Any:
        return jax.tree.map(lambda x: x[time, jnp.arange(len(count))], tree)

    summed = {name: discounted(window.info[name]) for name in ADDITIVE if name in window.info}
    return Transitions(
        obs=at(0, window.obs),
        action=window.action[0],
        reward=discounted(window.reward),
        next_obs=at(count - 1, window.next_obs),
        discount=jnp.where(at(count - 1, window.terminated), 0, gamma**count),
        weight=window.weight,
        extras=at(0, window.extras),
        memory=window.memory,
        info=at(0, window.info) | summed if summed else at(0, window.info),
    )
