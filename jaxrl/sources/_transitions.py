"""What an off-policy agent learns from."""

from typing import Any

import jax

from jaxrl._core import Struct


class Transitions(Struct):
    """A batch of samples. The target of a value is `reward + discount * value(next_obs)`.

    The last three are those of a sample's first step, if they were stored. An info's "cost" and
    "objectives" are summed as the reward is.

    >>> def td_error(value, batch: sources.Transitions):
    ...     return batch.reward + batch.discount * value(batch.next_obs) - value(batch.obs)
    """

    obs: Any
    action: jax.Array  # in agent units
    reward: jax.Array  # the discounted sum over the k steps that the sample spans
    next_obs: Any  # the true observation after those steps
    discount: jax.Array  # gamma ** k, or 0 if the episode terminated
    weight: jax.Array  # multiplies a sample's loss, to correct for prioritised sampling
    info: Any = ()  # the env's, by name
    extras: Any = ()  # what `act` returned beside the action, or a data set's `with_extras`
    memory: Any = ()  # the agent's, before it acted
