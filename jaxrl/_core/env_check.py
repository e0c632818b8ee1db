"""Checks an env against the protocol by tracing it: nothing is compiled or run."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl._compile import tracing
from jaxrl._core import info, masks
from jaxrl._core.env import Env
from jaxrl._core.host_env import HostEnv
from jaxrl._core.spaces import is_space, unprivileged
from jaxrl._utils.errors import ConfigError, shallow, warn


def check(env: Env) -> None:
    """Raise a `ConfigError` that names the first way in which `env` breaks the protocol.

    `train`, `sweep`, `make_train` and `evaluate` call this themselves.

    >>> envs.check(envs.make("Pendulum-v1"))
    """
    tracing.afresh()
    check_traced(env)
    masks.check(env)


def check_traced(env: Env) -> None:
    """`check`, by the traces of the call under way."""
    _check_spaces(check_is_env(env))
    if isinstance(env, HostEnv):
        return
    key = jax.eval_shape(jax.random.key, 0)
    obs, state = _trace(env, _reset, "reset", ("obs", "state"), key)
    agents = _agents_axis(env)
    _check_observation(env, "reset", obs, agents)

    action = jax.ShapeDtypeStruct(agents + env.action_space.shape, env.action_space.dtype)
    names = ("obs", "state", "reward", "terminated", "truncated")
    obs, next_state, *scalars = _trace(env, _step, "step", names, key, state, action)
    _check_observation(env, "step", obs, agents)
    for name, value in zip(names[2:], scalars, strict=True):
        _check_scalar(env, name, value, agents)
    _check_state(env, state, next_state)
    _check_info(env, state, action)


def _agents_axis(env: Env) -> tuple[int, ...]:
    if (count := env._agents) is None:
        return ()
    return (env.num_agents if isinstance(env.num_agents, int) else count,)


def _check_scalar(env: Env, name: str, value: Any, agents: tuple[int, ...]) -> None:
    expected: tuple[int, ...] = ()
    advice = "be a scalar of shape (). Index or squeeze it."
    if agents and name == "reward":
        expected = agents
        advice = f"have shape {agents}, with an entry for each agent."
    elif agents:
        advice = "be a scalar of shape (), since all the agents' episodes end together."
    elif env.num_agents is not None:
        advice += " If it is each agent's, observations must lead with that axis too."
    if getattr(value, "shape", None) != expected:
        seen = f"shape {value.shape}" if hasattr(value, "shape") else type(value).__name__
        raise ConfigError(f"{env.name}.step returned a {name} of {seen}, but it must {advice}")


def _check_info(env: Env, state: Any, action: Any) -> None:
    def traced() -> Any:
        with _naming_errors(env, "info"):
            return jax.eval_shape(lambda *step: info.of(env, *step), state, action, state)

    if env._has_info:
        info.check_names(env, traced(), traced())
    elif callable(env.info) and not env.info.__module__.startswith("jaxrl."):
        warn(f"{env.name}.info is not reported, as it does not take (state, action, next_state).")


def check_is_env(env: Any) -> Env:
    if not isinstance(env, Env):
        hint = (
            f"Use envs.make({env!r})."
            if isinstance(env, str)
            else "Use envs.make, from_gymnax, from_brax or from_gymnasium, or subclass jaxrl.Env."
        )
        raise ConfigError(f"Expected a jaxrl.Env instance, but got {env!r}. {hint}")
    return env


# Module-level functions, so that a sweep's equal envs share a trace.
def _reset(env: Env, *args: Any) -> Any:
    return env.reset(*args)


def _step(env: Env, *args: Any) -> Any:
    return env.step(*args)


@contextlib.contextmanager
def _naming_errors(env: Env, method: str) -> Iterator[None]:
    try:
        with tracing.current():
            yield
    except Exception as error:
        if isinstance(error, ConfigError):
            raise
        reason = str(error).strip().partition("\n")[0]
        advice = (
            "It must be pure JAX, and a field that sets a shape or a branch must be declared with "
            "jaxrl.field(static=True)."
        )
        if method == "info":
            advice = (
                "It must be pure JAX, and give the same keys at every step. A wrapper with a state "
                "of its own must define inner_state."
            )
        raise ConfigError(
            f"{env.name}.{method} cannot be traced: {type(error).__name__}: {reason} ({advice})"
        ) from error


def _trace(
    env: Env, call: Callable[..., Any], method: str, names: tuple[str, ...], *args: Any
) -> Any:
    with _naming_errors(env, method):
        result = jax.eval_shape(call, env, *args)
    if not isinstance(result, tuple) or len(result) != len(names):
        count = len(result) if isinstance(result, tuple) else 1
        raise ConfigError(
            f"{env.name}.{method} returned {count} value(s), but must return ({', '.join(names)})."
        )
    return result


def _check_spaces(env: Env) -> None:
    kinds = "a jaxrl.Box, Discrete or MultiDiscrete"
    for name in ("observation_space", "action_space"):
        if not hasattr(env, name):
            raise ConfigError(f"{env.name} has no {name}. Give it {kinds}.")
    leaves = jax.tree.leaves(shallow("observation_space", env.observation_space), is_space)
    if not leaves or not all(map(is_space, leaves)):
        raise ConfigError(
            f"{env.name}.observation_space is {env.observation_space!r}, but must be {kinds}, "
            "or a dict of them."
        )
    if isinstance(env.observation_space, dict) and not unprivileged(env.observation_space):
        raise ConfigError(f"{env.name} has only privileged observations, so an actor sees nothing.")
    space = env.action_space
    if not is_space(space):
        raise ConfigError(f"{env.name}.action_space is {space!r}, but must be {kinds}.")


def _check_observation(env: Env, method: str, obs: Any, agents: tuple[int, ...]) -> None:
    spaces = jax.tree.leaves_with_path(env.observation_space, is_space)
    if _structure(obs) != _structure(env.observation_space):
        raise ConfigError(
            f"{env.name}.{method} returned an observation shaped {_shapes(obs)}, but "
            f"observation_space is {env.observation_space!r}. The observation comes first."
        )
    for (path, space), leaf in zip(spaces, jax.tree.leaves(obs), strict=True):
        where = f"{env.name}.{method} returned obs{jax.tree_util.keystr(path)}"
        if leaf.shape != agents + space.shape:
            each = f" for each of {agents[0]} agents" if agents else ""
            raise ConfigError(
                f"{where} of shape {leaf.shape}, but observation_space says {space.shape}{each}."
            )
        if _loses_fractions(leaf.dtype, space.dtype):
            raise ConfigError(f"{where} as {leaf.dtype}, but observation_space says {space.dtype}.")


def _check_state(env: Env, first: Any, second: Any) -> None:
    if _structure(first) != _structure(second):
        raise ConfigError(
            f"{env.name}.reset returned a state shaped {_shapes(first)}, but step returned "
            f"{_shapes(second)}. They must match."
        )
    for (path, old), new in zip(
        jax.tree.leaves_with_path(first), jax.tree.leaves(second), strict=True
    ):
        narrowed = old.dtype == bool and new.dtype != bool
        if old.shape != new.shape or narrowed or _loses_fractions(new.dtype, old.dtype):
            raise ConfigError(
                f"{env.name}: state{jax.tree_util.keystr(path)} is {old.dtype} of shape "
                f"{old.shape} after reset, but {new.dtype} of shape {new.shape} after step. "
                "They must match."
            )


def _loses_fractions(source: Any, target: Any) -> bool:
    return jnp.issubdtype(source, jnp.floating) and not jnp.issubdtype(target, jnp.floating)


def _structure(tree: Any) -> Any:
    return jax.tree.structure(tree, is_space)


def _shapes(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.shape, tree)
