"""Checks a policy against the env that it is to act in."""

from typing import Any

import jax

from jaxrl._core import Env, HostEnv, Spec
from jaxrl._core.checks import check_same_spec
from jaxrl._policy.policy import Policy
from jaxrl._utils.errors import ConfigError


def check_policy(policy: Any, env: Env) -> Any:
    """A `Policy` that fits `env`, or a function, as a pytree."""
    if isinstance(policy, Policy):
        check_same_spec(policy.spec, Spec.of(env), "The policy", env.name)
    elif not callable(policy):
        raise ConfigError(
            f"Expected a policy, such as run.policy, but got {type(policy).__name__}."
        )
    return jax.tree_util.Partial(policy) if jax.tree_util.all_leaves([policy]) else policy


def as_seen_by(policy: Any, env: Env) -> Env:
    """`env`, without a simulator's action masks if the policy was trained without them."""
    is_blind = isinstance(policy, Policy) and not policy.spec.has_mask
    return env._without_masks() if is_blind and isinstance(env, HostEnv) else env
