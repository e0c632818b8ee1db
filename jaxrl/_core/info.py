"""What an env says of a step beside its reward, and the metrics that are made of that."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl._core.agent import Mean
from jaxrl._core.env import Env, cast
from jaxrl._utils.errors import ConfigError

Info = dict[str, Any]
COST = "cost"
OBJECTIVES = "objectives"  # a vector of rewards
ADDITIVE = COST, OBJECTIVES  # which add up over steps, as a reward does
TURN_PASSES = "turn_passes"  # in self-play: whether the next observation is the opponent's
#: Where one step stands for several, it comes before the name of a scalar's sum over those.
SUMMED = "_summed/"


def of(env: Env, state: Any, action: Any, next_state: Any) -> Info:
    """Of one step, as arrays with no weak types."""
    found = env.info(state, action, next_state) if env._has_info else {}
    is_flat = isinstance(found, dict) and jax.tree_util.all_leaves(found.values())
    if not is_flat or not all(isinstance(name, str) for name in found):
        raise ConfigError(
            f"{env.name}.info returned {jax.tree.map(jnp.shape, found)}, but must return a flat "
            "dict of arrays by name, as in {'is_success': distance < 0.1}."
        )
    vector = jnp.asarray(found.get(OBJECTIVES, 0))
    if vector.ndim == 1:  # also as scalars, which give metrics
        found = found | {f"objective_{i}": x for i, x in enumerate(vector)}
    return {name: cast(x, jnp.asarray(x).dtype) for name, x in found.items()}


def of_batch(env: Env, state: Any, action: Any, next_state: Any) -> Info:
    if not env._has_info:
        return {}
    with jax.default_matmul_precision("highest"):
        return jax.vmap(lambda *step: of(env, *step))(state, action, next_state)


def shapes(env: Env) -> Info:
    """Of one step's."""

    def first(key: jax.Array) -> Info:
        state = env.reset(key)[1]
        return of(env, state, jnp.zeros(env._action_shape, env.action_space.dtype), state)

    if (known := env._info_shapes) is not None:
        return known
    return dict(jax.eval_shape(first, jax.eval_shape(jax.random.key, 0))) if env._has_info else {}


def check_names(env: Env, before: Any, now: Any) -> None:
    if set(before) != set(now):
        raise ConfigError(
            f"{env.name}.info had the keys {sorted(before)}, and now has {sorted(now)}. It must "
            "give the same keys at every step: report 0 where there is nothing to say."
        )


def public(info: Any) -> Any:
    """As agents get it: `()` if there is none."""
    return {name: x for name, x in dict(info).items() if not name.startswith(SUMMED)} or ()


def scalars(info: Any, axes: int) -> list[str]:
    """The names of those with nothing but a batch's `axes`."""
    return sorted(name for name, x in dict(public(info)).items() if x.ndim == axes)


def zeros(env: Env, num_envs: int) -> Any:
    """Each scalar's sum over episodes that have only begun, or `()` if there are none."""
    return {name: jnp.zeros(num_envs, jnp.float32) for name in scalars(shapes(env), 0)} or ()


def addend(info: Info, name: str) -> Any:
    """What a step adds to a scalar's sum."""
    return info.get(SUMMED + name, info[name])


def metrics(sums: Any, info: Any, done: jax.Array) -> tuple[Any, dict[str, Mean]]:
    """`final_` and `total_` of the episodes that end in steps shaped (time, env).

    `sums` are those of the running episodes before these steps. Also returns them after.
    """
    if not (names := list(sums)):
        return sums, {}
    values = jnp.stack([jnp.float32(info[name]) for name in names])
    added = jnp.stack([jnp.float32(addend(info, name)) for name in names])
    added = jnp.concatenate([jnp.stack([sums[name] for name in names])[:, None], added], axis=1)
    ends_later = jax.lax.cummax(done.astype(jnp.int32), reverse=True) > 0
    ends_later = jnp.concatenate([ends_later[:1], ends_later])[None]
    found = {
        "final": jnp.where(done[None], values, 0).sum(axis=(1, 2)),
        "total": jnp.where(ends_later, added, 0).sum(axis=(1, 2)),
    }
    return dict(zip(names, jnp.where(ends_later, 0, added).sum(axis=1), strict=True)), {
        f"{kind}_{name}": Mean(total, done.sum())
        for kind, totals in found.items()
        for name, total in zip(names, totals, strict=True)
    }
