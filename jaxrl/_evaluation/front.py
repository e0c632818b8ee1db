"""What a policy achieves in each of several objectives, over its preferences."""

import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._compile import platforms, tracing
from jaxrl._core import Env, HostEnv, checks, info
from jaxrl._core.env_check import check_traced
from jaxrl._evaluation.evaluate import run_episodes
from jaxrl._policy.checks import check_policy
from jaxrl._policy.policy import Policy
from jaxrl._utils.errors import ConfigError, whole


class Front(NamedTuple):
    """Both are shaped (point, objective), in the order of the first objective's return."""

    returns: np.ndarray
    preferences: np.ndarray  # one that leads to each


def pareto_front(
    policy: Policy, env: Env, *, preferences: int = 256, episodes: int = 8, seed: int = 0
) -> Front:
    """The mean returns in `info["objectives"]` that no other preference's dominate.

    The policy's memory is its preference, as `PDMORL`'s is. It plays the same `episodes` greedily
    with each of an even grid of about so many `preferences`.

    >>> sea = envs.make("DeepSeaTreasure")
    >>> policy = jaxrl.train(agents.PDMORL(), sea, steps=5_000).policy
    >>> jaxrl.pareto_front(policy, sea).returns.shape[1]
    2
    """
    tracing.afresh()
    check_traced(env)
    told = {} if isinstance(env, HostEnv) else info.shapes(env)
    shape: Any = getattr(told.get(info.OBJECTIVES), "shape", ())
    if len(shape) != 1 or shape[0] < 2:
        raise ConfigError(f"A front needs an env in JAX with info['objectives'], not {env.name}.")
    policy = check_policy(policy, env)
    if not isinstance(policy, Policy) or getattr(policy.agent, "num_objectives", 0) != shape[0]:
        raise ConfigError(f"A front needs a policy for {shape[0]} objectives, such as PDMORL's.")
    grid = _simplex(shape[0], whole("preferences", preferences, minimum=2))
    key = jax.random.key(checks.check_seed(seed))
    with platforms.tracing_where(policy, env, key):
        returns = np.asarray(_played(policy, env, key, grid, episodes=whole("episodes", episodes)))
    returns, first = np.unique(returns, axis=0, return_index=True)
    is_kept = [(returns >= point[None]).all(axis=1).sum() == 1 for point in returns]
    return Front(returns[is_kept], grid[first[is_kept]])


def _simplex(size: int, count: int) -> np.ndarray:
    """The coarsest even grid on it with at least `count` points."""
    parts = next(n for n in itertools.count(1) if math.comb(n + size - 1, n) >= count)
    cuts = list(itertools.combinations_with_replacement(range(parts + 1), size - 1))
    return (np.diff(cuts, prepend=0, append=parts) / parts).astype(np.float32)


def _returns(policy: Policy, env: Env, key: jax.Array, grid: jax.Array, episodes: int) -> Any:
    def one(preference: jax.Array) -> jax.Array:
        memory = jax.lax.broadcast(preference, [episodes * (env._agents or 1)])
        found = run_episodes(policy, env, key, episodes, info=True, memory=memory)
        names = (f"total_objective_{i}" for i in range(len(preference)))
        return jnp.stack([found[name].mean() for name in names])

    return jax.vmap(one)(grid)


_played = tracing.jit(_returns, static=["episodes"])
