"""Reduces metrics inside the loop, so that memory does not grow with the length of a run."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._core.agent import Mean
from jaxrl._core.errors import ConfigError

Totals = dict[str, jax.Array]  # each is [total, weight]


def as_totals(metrics: dict[str, Any]) -> Totals:
    """One iteration's metrics in a form that adds up."""
    totals = {}
    for name, metric in metrics.items():
        total, weight = Mean.of(metric)
        if jnp.shape(total) != ():
            raise ConfigError(
                f"The metric {name!r} has shape {jnp.shape(total)}. Make it a scalar."
            )
        totals[name] = jnp.stack([total, weight])
    return totals


def curves(totals: dict[str, Any]) -> dict[str, Any]:
    """Means of totals shaped (..., log, 2), in NumPy or JAX.

    A log with nothing to average (no episode ended) repeats the one before, or is NaN until then.
    """

    def curve(logs: Any) -> Any:
        xp: Any = np if isinstance(logs, np.ndarray) else jnp
        total, weight = logs[..., 0], logs[..., 1]
        mean = xp.where(weight > 0, total / xp.where(weight > 0, weight, 1), xp.nan)
        index = xp.where(weight > 0, xp.broadcast_to(xp.arange(mean.shape[-1]), mean.shape), 0)
        last = mean.ndim - 1
        latest = np.maximum.accumulate(index, last) if xp is np else jax.lax.cummax(index, last)
        return xp.take_along_axis(mean, latest, last)

    return {name: curve(logs) for name, logs in totals.items()}
