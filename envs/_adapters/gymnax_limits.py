"""Where a gymnax env keeps its episode limit, and which of its endings are that limit's."""

import dataclasses
import re
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl._core.struct import with_attributes
from jaxrl.envs._adapters import time_limits

LIMIT = "max_steps_in_episode"
NEVER = 2**31 - 1
_LIMITS = re.compile(
    r"max_?(episode_?)?(time_?)?steps.*|max_time|(time|step|episode)_limit|horizon|"
    r"(max_)?ep(isode)?_(len(gth)?|steps)"
)


def name_in(params: Any) -> str:
    """What some parameters, or their type, call the limit. Craftax has a name of its own."""
    names = params.__dataclass_fields__
    return "max_timesteps" if "max_timesteps" in names and LIMIT not in names else LIMIT


def of(env: Any, params: Any) -> Any:
    """gymnax's base parameters say 1. An env that leaves them so may have a limit of its own."""
    if not _is_gymnax(env):
        return getattr(params, name_in(params), getattr(env, LIMIT, None))
    from gymnax.environments.environment import EnvParams

    inherited = EnvParams.__dataclass_fields__[LIMIT]  # the same object in a subclass
    is_left = inherited in dataclasses.fields(params) and getattr(params, LIMIT) == 1
    if hasattr(params, LIMIT) and not is_left:
        return getattr(params, LIMIT)
    ends_by_itself = _defines(env, "is_terminal") or _defines(env, "is_truncated")
    return getattr(env, LIMIT, 1 if is_left and not ends_by_itself else None)


def step(env: Any, key: jax.Array, state: Any, action: Any, params: Any) -> tuple[Any, ...]:
    """`step_env`, as `(obs, state, reward, terminated, truncated, info)`."""
    env = _completed(env)

    def plain(state: Any, key: jax.Array, action: Any) -> tuple[Any, Any, Any]:
        obs, state, reward, done, info = env.step_env(key, state, action, params)
        return done, state, (obs, reward, info or {})

    is_known = is_shipped(type(env).step_env)
    given = state, key, action
    results, timed_out = (plain(*given), False) if is_known else time_limits.stepped(plain, *given)
    done, state, (obs, reward, info) = results
    timed_out = jnp.logical_or(timed_out, time_limits.flagged(info))
    timed_out = jnp.logical_and(done, _is_a_limit(env, state, params, timed_out))
    knows = hasattr(params, LIMIT) and hasattr(state, "time")
    asks = (knows and _is_gymnax(env)) or _defines(env, "is_truncated")
    truncated = jnp.logical_or(asks and env.is_truncated(state, params), timed_out)
    return obs, state, reward, jnp.logical_and(done, ~timed_out), truncated, info


def _is_a_limit(env: Any, state: Any, params: Any, timed_out: Any) -> Any:
    """Of an ending. What the env itself says of `state` comes before what its clock shows."""
    newer = _defines(env, "is_terminated")
    if _defines(env, "is_terminal") and not newer:  # which includes the limit, in the older sense
        holds = jnp.asarray(_without_limits("is_terminal", env, state, params))
        if dataclasses.is_dataclass(state) and hasattr(state, "time"):
            # A limit holds from its time on. A chain that ends at one very step has no more to pay.
            later = with_attributes(state, time=state.time + 1)
            passes = jnp.logical_not(_without_limits("is_terminal", env, later, params))
            timed_out = jnp.logical_and(timed_out, ~(holds & passes))
        return jnp.logical_or(timed_out, ~holds & env.is_terminal(state, params))
    if "is_terminated" in vars(env) or not hasattr(env, "is_terminated"):
        return timed_out
    if is_shipped(type(env).step_env) and not newer:
        return False
    denies = jnp.logical_not(_without_limits("is_terminated", env, state, params))
    # A subclass that overrides only `step_env` may add an ending of which its base knows nothing.
    speaks_for_step = _depth(env, "is_terminated") <= _depth(env, "step_env")
    return denies if speaks_for_step else jnp.logical_and(denies, timed_out)


def _without_limits(method: str, env: Any, state: Any, params: Any) -> Any:
    """What the env says of a state, if every number that is named like a limit is out of reach."""

    def lifted(owner: Any, names: list[str]) -> dict[str, Any]:
        values = {name: getattr(owner, name) for name in filter(_LIMITS.fullmatch, names)}
        return {
            n: x * 0 + NEVER for n, x in values.items() if isinstance(x, int | float | jax.Array)
        }

    unlimited = with_attributes(env, **lifted(env, dir(env)))
    fields = [spec.name for spec in dataclasses.fields(params)]
    return getattr(unlimited, method)(state, dataclasses.replace(params, **lifted(params, fields)))


def _completed(env: Any) -> Any:
    """Most envs put `discount` in their `info`, and gymnax's now needs `is_terminated` for it."""
    if not _is_gymnax(env):
        return env
    from gymnax.environments.environment import Environment

    if type(env).is_terminated is not Environment.is_terminated:
        return env
    older = env.is_terminal if _defines(env, "is_terminal") else lambda *_: False
    return with_attributes(env, is_terminated=older)


def is_shipped(function: Any) -> bool:
    """Whether it is of a package whose conventions are known."""
    return str(getattr(function, "__module__", "")).startswith(("gymnax.", "craftax."))


def _depth(env: Any, method: str) -> int:
    return next(i for i, kind in enumerate(type(env).__mro__) if method in vars(kind))


def _defines(env: Any, method: str) -> bool:
    function = getattr(type(env), method, None)
    return function is not None and not function.__module__.startswith("gymnax.")


def _is_gymnax(env: Any) -> bool:
    return any(kind.__module__ == "gymnax.environments.environment" for kind in type(env).__mro__)
