"""What a sample of a data set is told of the later steps of its episode."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._core.spec import to_agent_action
from jaxrl._data import needs
from jaxrl._data.dataset import Dataset
from jaxrl._utils.errors import ConfigError, unknown
from jaxrl.parts import batches

_NEEDS = {"next_action": "next actions", "return_to_go": "whole episodes, for returns-to-go"}
_WINDOW = 1000  # steps whose rewards are summed


def check_names(names: Any, sequence_length: int | None) -> None:
    if not isinstance(names, tuple):
        raise ConfigError(f"with_extras={names!r} must be a tuple, such as ('next_action',).")
    for name in names:
        if name not in _NEEDS:
            raise unknown("with_extras", name, _NEEDS)
    if names and sequence_length is not None:
        raise ConfigError("with_extras is for single transitions. Leave out sequence_length.")


def check(data: Dataset, names: tuple[str, ...]) -> None:
    if names and isinstance(data.reward, np.ndarray):
        needs.require_episodes(data, f"This agent needs {_NEEDS[names[0]]}")


def ends_at(data: Dataset, rows: jax.Array) -> jax.Array:
    """Whether no step follows each. A termination counts, also where the episode runs on."""
    return jnp.logical_or(*batches.take((data._last, data.terminated), rows))


def extras(
    data: Dataset, rows: jax.Array, env: Any, gamma: Any, names: tuple[str, ...]
) -> dict[str, jax.Array] | tuple[()]:
    found = {}
    if "next_action" in names:
        ends = ends_at(data, rows)
        action = batches.take(data.action, jnp.where(ends, rows, rows + 1))
        found["next_action"] = to_agent_action(env.action_space, action)
        found["has_next_action"] = ~ends
    if "return_to_go" in names:
        found["return_to_go"], found["discount_sum"] = _returns_to_go(data, rows, gamma)
    return found or ()


def _returns_to_go(data: Dataset, rows: jax.Array, gamma: Any) -> tuple[jax.Array, jax.Array]:
    """Summed for each batch: `gamma` is traced, so a table would be one for each member."""
    time = jnp.arange(min(_WINDOW, len(data)), dtype=jnp.int32)[None]
    places = rows[:, None] + time
    last = jnp.where(ends_at(data, places), time, time.size - 1).min(axis=1)
    discounts = jnp.where(time <= last[:, None], jnp.float32(gamma) ** time, 0)
    # A time limit is no ending, so the last reward is taken to go on.
    reward, terminated = batches.take((data.reward, data.terminated), rows + last)
    tail = jnp.float32(gamma) ** (last + 1) / jnp.where(gamma < 1, 1 - gamma, jnp.inf)
    tail = jnp.where(terminated, 0, tail)
    total = (discounts * batches.take(data.reward, places)).sum(axis=1)
    return total + tail * reward, discounts.sum(axis=1) + tail
