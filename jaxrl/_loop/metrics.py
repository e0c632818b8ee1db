"""Reduces metrics inside the loop, so that memory does not grow with the length of a run."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl._core import Mean
from jaxrl._describe.labels import RETURN
from jaxrl._utils.errors import ConfigError, no_value

Totals = dict[str, jax.Array]  # each is [total, weight]


def as_totals(metrics: dict[str, Any]) -> Totals:
    """One iteration's metrics in a form that adds up."""
    totals = {}
    for name, metric in metrics.items():
        if not isinstance(name, str) or name == RETURN:
            raise ConfigError(
                f"A metric cannot be named {name!r}. Use any text but 'return', which is the "
                "evaluation's."
            )
        total, weight = Mean.of(metric)
        if jnp.shape(total) != ():
            raise ConfigError(
                f"The metric {name!r} has shape {jnp.shape(total)}. Make it a scalar."
            )
        totals[name] = jnp.stack([total, weight])
    return totals


def stacked(totals: Totals) -> jax.Array:
    """As one array, shaped (metric, 2), to which a loop adds with one kernel."""
    return jnp.array([totals[name] for name in sorted(totals)], jnp.float32).reshape(-1, 2)


def unstacked(names: Iterable[str], sums: Any) -> dict[str, Any]:
    """The inverse, with any leading axes."""
    return {name: sums[..., i, :] for i, name in enumerate(sorted(names))}


def curves(totals: Totals) -> dict[str, jax.Array]:
    """Means of totals shaped (log, 2).

    A log with nothing to average (no episode ended) repeats the one before, or is NaN until then.
    """

    def curve(total: jax.Array, weight: jax.Array) -> jax.Array:
        mean = jnp.where(weight > 0, total / jnp.where(weight > 0, weight, 1), no_value())
        return mean[jax.lax.cummax(jnp.where(weight > 0, jnp.arange(len(mean)), 0))]

    return {name: curve(*logs.T) for name, logs in totals.items()}
