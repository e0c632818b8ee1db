"""Runs wrappers and overrides, which expect a `step` that resets, around one that does not."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._core.struct import with_attributes
from jaxrl._utils import leaves
from jaxrl._utils.errors import ConfigError
from jaxrl.envs._adapters.gymnax_limits import is_shipped

#: From `(key, state, action, params)` to `(obs, state, reward, terminated, truncated, info)`.
Step = Callable[..., tuple[Any, ...]]


def layers(env: Any) -> list[Any]:
    """Its wrappers from the outside in, and last the env itself."""
    return [env, *layers(getattr(env, name))] if (name := _inner_name(env)) else [env]


def innermost(env: Any) -> Any:
    return layers(env)[-1]


def check(env: Any) -> None:
    for layer in layers(env):
        if patched := sorted({"step", "step_env"} & set(getattr(layer, "__dict__", ()))):
            raise ConfigError(
                f"{patched[0]} has been set on this {type(layer).__name__} itself, where it cannot "
                "be kept from resetting. Override it in a subclass, or in a wrapper."
            )


def step(env: Any, plain: Step, key: jax.Array, state: Any, action: Any, params: Any) -> Any:
    """As `plain`, the innermost env's own step, but through its `step` and its wrappers."""
    core = innermost(env)
    if _overrides(core, "step"):
        plain = functools.partial(_overridden, core, plain)
    if core is env:
        return plain(key, state, action, params)
    return _with_both_flags(env, around(env, plain).step(key, state, action, params))


def reset(env: Any, key: jax.Array, params: Any) -> Any:
    is_plain = innermost(env) is env and not _overrides(env, "reset")
    return env.reset_env(key, params) if is_plain else env.reset(key, params)


def around(env: Any, plain: Step) -> Any:
    """Copies of the wrappers, but for those whose work the collector does."""
    if not (name := _inner_name(env)):
        return _NoReset(env, plain)
    inner = around(getattr(env, name), plain)
    return inner if _resets(env) else with_attributes(env, **{name: inner})


def _resets(wrapper: Any) -> bool:
    return "AutoReset" in type(wrapper).__name__


def _inner_name(env: Any) -> str | None:
    """The attribute in which a wrapper keeps its env."""
    step_env = getattr(type(env), "step_env", None)
    if step_env is not None and step_env.__module__ != "gymnax.environments.environment":
        return None
    for name, value in getattr(env, "__dict__", {}).items():
        if hasattr(value, "step_env") or (name in ("env", "_env") and hasattr(value, "step")):
            return name
    return None


def _overrides(env: Any, method: str) -> bool:
    found = getattr(env, "__dict__", {}).get(method) or getattr(type(env), method, None)
    return found is not None and not is_shipped(found)


def _with_both_flags(env: Any, results: Any) -> tuple[Any, ...]:
    if len(results) == 6:
        return tuple(results)
    obs, state, reward, done, info = results
    if "terminated" not in info:
        raise ConfigError(
            f"{type(env).__name__}.step drops its env's info, and with it how an episode has ended."
        )
    truncated = jnp.logical_and(done, info["truncated"])
    terminated = jnp.logical_and(done, jnp.logical_or(info["terminated"], ~truncated))
    return obs, state, reward, terminated, truncated, info


def _overridden(env: Any, plain: Step, *arguments: Any) -> tuple[Any, ...]:
    """The env's own `step`. A reset within it gives what the step has just given."""
    stepped = list[Any]()
    kind = type(env)
    no_reset = _NoReset(env, plain)

    def step(_: Any, key: jax.Array, state: Any, action: Any, params: Any = None) -> Any:
        results = no_reset.step(key, state, action, arguments[3] if params is None else params)
        stepped[:] = results[:2]
        return results

    def step_env(_: Any, *given: Any) -> Any:
        obs, state, reward, *ends, info = step(_, *given)
        return obs, state, reward, functools.reduce(jnp.logical_or, ends), info

    def reset_env(self: Any, *given: Any, **named: Any) -> Any:
        return tuple(stepped) if stepped else kind.reset_env(self, *given, **named)

    # In the method resolution order, this comes just before the package's own `step`.
    base = next((x for x in kind.__mro__ if is_shipped(vars(x).get("step"))), None)
    bases = (kind,) if base is None else (kind, type(base.__name__, (base,), {"step": step}))
    methods = {"step_env": step_env, "reset_env": reset_env, "reset": reset_env}
    other: Any = object.__new__(type(kind.__name__, bases, methods))
    vars(other).update(vars(env))
    *results, terminated, truncated, info = _with_both_flags(env, other.step(*arguments))
    # One that calls `step_env` itself takes any ending for a termination.
    by_limit = jnp.logical_and(info.get("truncated", False), ~info.get("terminated", np.True_))
    terminated = jnp.logical_and(terminated, ~by_limit)
    return *results, terminated, jnp.logical_or(truncated, by_limit), info


class _NoReset:
    def __init__(self, env: Any, plain: Step) -> None:
        self._inner = env
        self._plain = plain

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def reset(self, *args: Any) -> Any:
        raise ConfigError(
            "A wrapper resets its env within a step, which would lose final observations. Leave it "
            "out: jaxrl resets envs itself."
        )

    def step(self, key: jax.Array, state: Any, action: Any, params: Any) -> tuple[Any, ...]:
        obs, state, reward, terminated, truncated, info = self._plain(key, state, action, params)
        terminated, truncated = jnp.asarray(terminated, bool), jnp.asarray(truncated, bool)
        info = info | {"terminated": terminated, "truncated": truncated, "final_observation": obs}
        if hasattr(self._inner, "is_truncated"):
            return obs, state, reward, terminated, truncated, info
        return obs, state, reward, terminated | truncated, info  # the older interface


def custom_wrappers(env: Any) -> list[Any]:
    """Those that are the user's. One within a wrapper that resets it keeps nothing."""
    outer = itertools.takewhile(lambda layer: not _resets(layer), layers(env)[:-1])
    return [layer for layer in outer if not is_shipped(layer.step)]


def carried_state(env: Any, params: Any, action: Any) -> tuple[tuple[int, ...], bool]:
    """The leaves of the state that outlast an episode, and whether they bear on the next start.

    gymnax resets only the innermost env, within `step`, so whatever a wrapper does not clear at an
    ending lives on: a curriculum's level, say. The collector resets everything, and is told what to
    leave. That is found by ending an episode twice, with two different states of the wrappers.
    """
    places: list[int] = []
    other_params: list[bool] = []

    def trial(key: jax.Array) -> Any:
        with jax.disable_jit():  # so that an array that is passed on is the same object
            state = reset(env, key, params)[1]
            inner = []
            before = jax.tree.leaves(state)

            def ending(key: jax.Array, state: Any, action: Any, given: Any) -> tuple[Any, ...]:
                inner.extend(jax.tree.leaves(state))
                other_params.append(given is not params)
                shapes = jax.eval_shape(lambda: innermost(env).step_env(key, state, action, given))
                obs, *_, info = jax.tree.map(lambda x: jnp.ones(x.shape, x.dtype), shapes)
                return obs, state, jnp.float32(1), True, False, dict(info)

            def ended(values: list[Any]) -> tuple[Any, list[Any]]:
                start = jax.tree.unflatten(jax.tree.structure(state), values)
                obs, after, *_ = around(env, ending).step(key, start, action, params)
                return obs, jax.tree.leaves(after)

            obs, after = ended(before)
            # What a step passes on untouched, such as a draw for the episode, is drawn again.
            places.extend(
                i
                for i, (x, y) in enumerate(zip(before, after, strict=True))
                if x is not y and not leaves.is_key(x) and not any(x is z for z in inner)
            )
            other_obs, other = ended(
                [_other(x) if i in places else x for i, x in enumerate(before)]
            )
        pairs = zip(*map(jax.tree.leaves, (obs, other_obs)), strict=True)
        differs = [jnp.any(after[i] != other[i]) for i in places]
        return differs, [jnp.any(x != y) for x, y in pairs]

    with jax.core.eval_context():
        differs, is_seen = jax.device_get(jax.jit(trial)(jax.random.key(0)))
    kept = tuple(np.compress(differs, places).tolist()) if places else ()
    return kept, bool(kept) and (any(is_seen) or any(other_params))


def _other(x: Any) -> jax.Array:
    x = jnp.asarray(x)
    return ~x if x.dtype == bool else x + 1
