"""Checks what a user asked to train, before anything compiles."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxrl._core.agent import Agent
from jaxrl._core.conventions import Conventions
from jaxrl._core.env import Env
from jaxrl._core.env_check import check_traced
from jaxrl._core.spaces import Space
from jaxrl._core.spec import Spec, fits
from jaxrl._core.struct import every_field, field_types
from jaxrl._utils.errors import ConfigError, whole

#: Where to evaluate: one env, or several by name.
EvalEnv = Env | Mapping[str, Env] | None


def eval_envs(eval_env: Any) -> list[Env]:
    if not isinstance(eval_env, Mapping):
        return [] if eval_env is None else [eval_env]
    if not eval_env or not all(isinstance(name, str) for name in eval_env):
        raise ConfigError("eval_env must be an env, or envs by name, as in {'test': env}.")
    return list(eval_env.values())


def check_envs(env: Env | None, eval_env: EvalEnv) -> None:
    given = ([] if env is None else [env]) + eval_envs(eval_env)
    for each in given:
        check_traced(each)
    for each in given[1:]:
        check_same_spec(Spec.of(given[0]), Spec.of(each), given[0].name, "eval_env")


def check_stop_at(stop_at: Any, has_env: bool) -> float | None:
    if stop_at is None:
        return None
    if isinstance(stop_at, bool) or not isinstance(stop_at, numbers.Real) or math.isnan(stop_at):
        raise ConfigError(f"stop_at={stop_at!r} must be a number: the return at which to stop.")
    if not has_env:
        raise ConfigError("stop_at needs an env to evaluate in.")
    return None if stop_at == math.inf else float(stop_at)


def check_is_agent(agent: Any) -> Agent:
    if not isinstance(agent, Agent):
        raise ConfigError(
            f"Expected an agent, such as PPO() or preset('ppo').agent, but got {agent!r}."
        )
    return agent


def checked_spec(agent: Agent, env: Env, conventions: Conventions) -> tuple[Env, Spec]:
    """`env` and its spec under these conventions, if `agent` can act there."""
    env = conventions.env(env)
    spec = conventions.spec(env)
    _check_agent(agent, conventions.action_space(env.action_space, spec))
    return env, spec


def _check_agent(agent: Agent, action_space: Space) -> None:
    agent.check(action_space)
    for name, spec, value in every_field(agent):
        is_number = isinstance(spec.default, float) or field_types(spec) == {float, type(None)}
        if is_number and isinstance(value, np.ndarray | jax.Array) and value.ndim:
            raise ConfigError(
                f"{name} has shape {value.shape}, but one run takes one value. To try several, use "
                f"sweep(grid={{{name!r}: [...]}}) or jax.vmap."
            )


def check_same_spec(first: Spec, second: Spec, first_name: str, second_name: str) -> None:
    if not fits(first, second):
        raise ConfigError(
            f"{first_name} has {first}, but {second_name} has {second}. They must match."
        )


def check_seed(seed: Any) -> int:
    if isinstance(seed, jax.Array) and jax.dtypes.issubdtype(seed.dtype, jax.dtypes.prng_key):
        raise ConfigError("seed must be a whole number. To train from a key, use make_train.")
    seed = whole("seed", seed, minimum=0)
    if seed >= 2**32:
        raise ConfigError(f"seed={seed} must be below 2**32.")
    return seed
