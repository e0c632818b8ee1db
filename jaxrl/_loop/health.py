"""Notices, inside the compiled loop, that a run has gone wrong."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._core import Agent, Env, info, masks
from jaxrl._loop.metrics import Totals
from jaxrl._loop.warm_start import weight_fields
from jaxrl._utils import leaves
from jaxrl.parts import replicas

NEVER = np.iinfo(np.int32).max
EMPTY_MASK = f"the env's {masks.MASK} allowed no action in a running episode"
_DRIFT = 1e-5  # far above rounding, and far below a gradient step


class Health(NamedTuple):
    """For each quantity, the count of iterations after which it was first seen not finite."""

    metrics: dict[str, Any]
    state: dict[str, Any]
    replicas_diverged: Any  # whether this replica's weights differ from the others'


def watched(totals: Totals) -> list[str]:
    """Losses, rewards and masks. Other metrics may be undefined for good reasons."""
    return [
        name
        for name in sorted(totals)
        if name in ("episode_return", masks.EMPTY)
        or (name.endswith("loss") and not name.startswith("held_out_"))
    ]


def healthy(state: Any, totals: Totals, members: tuple[int, ...]) -> Health:
    """Of members with such an agent's state and such metrics, in which nothing has gone wrong."""
    never = np.full(members, NEVER, np.int32)
    parts = dict.fromkeys(map(_part, _floats(state)), never)
    return Health(dict.fromkeys(watched(totals), never), parts, np.zeros(members, bool))


def _floats(state: Any) -> dict[str, Any]:
    return {n: x for n, x in leaves.named(state).items() if jnp.issubdtype(x.dtype, jnp.floating)}


def _part(name: str) -> str:
    return name.partition("/")[0] or "state"


def note(first: jax.Array, totals: Totals, iteration: jax.Array) -> jax.Array:
    """`first`, an entry for each `watched` metric, after `iteration` iterations."""
    sums = {name: totals[name][0] for name in watched(totals)}
    if masks.EMPTY in sums:
        sums[masks.EMPTY] = jnp.where(sums[masks.EMPTY] > 0, jnp.inf, 0)
    values = jnp.array(list(sums.values()), jnp.float32)
    return jnp.minimum(first, jnp.where(jnp.isfinite(values), NEVER, iteration))


def merged(earlier: Health, later: Health) -> Health:
    metrics, state = jax.tree.map(jnp.minimum, earlier[:2], later[:2])
    return Health(metrics, state, earlier.replicas_diverged | later.replicas_diverged)


def examine(agent: Agent, state: Any, first: dict[str, Any], iteration: jax.Array) -> Health:
    """Weights must be finite. The rest of an agent's state may hold infinity, but not NaN."""
    floats = _floats(state)
    weights = leaves.under(floats, weight_fields(agent))
    parts: dict[str, list[jax.Array]] = {}
    for name, leaf in floats.items():
        values = leaf if name in weights else jnp.clip(leaf, -1, 1)  # which keeps a NaN
        parts.setdefault(_part(name), []).append(values.ravel())
    # Tested after joining, or XLA compiles a reduction for each array.
    finite = {name: jnp.isfinite(jnp.concatenate(x)).all() for name, x in parts.items()}
    seen = {name: jnp.where(is_finite, NEVER, iteration) for name, is_finite in finite.items()}
    replicas_diverged = jnp.bool_(False)
    if replicas.count() > 1 and weights:
        flat = jnp.concatenate([leaf.ravel() for leaf in weights.values()])
        replicas_diverged = (
            jnp.abs(flat - replicas.mean(flat)) > _DRIFT * (1 + jnp.abs(flat))
        ).any()
    return Health(first, seen, replicas_diverged)


def of_info(env: Env, names: Iterable[str]) -> set[str]:
    """Those of the metrics that the env's info gives, which are no losses whatever their names."""
    suspects = {n for n in names if n.startswith(("final_", "total_")) and n.endswith("loss")}
    keys = info.shapes(env) if suspects else {}
    return suspects & {f"{kind}_{key}" for kind in ("final", "total") for key in keys}


def failures(health: Health, steps_per_iteration: int, ignored: set[str]) -> dict[int, str]:
    """What went wrong first, for each member in which something did."""
    first = {name: x for name, x in health.metrics.items() if name not in ignored}
    first |= {f"the agent's {name}": x for name, x in health.state.items()}
    found = {}
    earliest = np.min([*first.values(), np.full(health.replicas_diverged.shape, NEVER)], axis=0)
    for member in np.flatnonzero(earliest < NEVER):
        names = [name for name, when in first.items() if when[member] == earliest[member]]
        step = int(earliest[member]) * steps_per_iteration
        fault = EMPTY_MASK if masks.EMPTY in names else f"{', '.join(names)} became non-finite"
        found[int(member)] = f"{fault} at step {step:,}"
    return found
