"""Scores a policy by playing whole episodes."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl._core import platforms, tracing
from jaxrl._core.checks import check_policy, check_seed
from jaxrl._core.env import STEPS_WITHOUT_LIMIT, Env, last_reward, reset_batch, step_batch
from jaxrl._core.env_check import check_traced
from jaxrl._core.errors import whole
from jaxrl._core.host_env import HostEnv
from jaxrl._core.policy import Policy
from jaxrl._evaluation import python_env

_BLOCK = 50  # steps between two looks at whether all episodes are over, on an accelerator


def evaluate(policy: Policy, env: Env, *, episodes: int = 32, seed: Any = 0) -> jax.Array:
    """The undiscounted return of each of `episodes` greedy episodes.

    `policy` is a `Policy`, or a JAX function from one observation to an action in the env's units.
    `seed` is a number or a key. Where the env has no `max_episode_steps`, episodes stop at 10,000.

    >>> jaxrl.evaluate(run.policy, env, episodes=100).shape
    (100,)
    """
    tracing.afresh()
    check_traced(env)
    episodes = whole("episodes", episodes)
    is_key = isinstance(seed, jax.Array) and (
        seed.ndim or not jnp.issubdtype(seed.dtype, jnp.integer)
    )
    if not is_key:
        seed = jax.random.key(seed if isinstance(seed, jax.core.Tracer) else check_seed(seed))
    policy = check_policy(policy, env)
    if isinstance(env, HostEnv):
        return jnp.asarray(python_env.run_episodes(policy, env, seed, episodes))
    return _compiled_episodes(policy, env, seed, episodes=episodes)


def first_memory(policy: Any, batch_size: int) -> Any:
    return policy.init_memory(batch_size) if isinstance(policy, Policy) else ()


def act(policy: Any, memory: Any, obs: Any) -> tuple[Any, Any]:
    """For a batch, by a `Policy` or by a function of one observation."""
    return policy.step(memory, obs) if isinstance(policy, Policy) else (jax.vmap(policy)(obs), ())


def run_episodes(policy: Any, env: Env, key: jax.Array, episodes: int) -> jax.Array:
    """Each env plays exactly one episode, so that short episodes count no more than long ones."""
    reset_key, step_key = jax.random.split(key)
    limit = env.max_episode_steps or STEPS_WITHOUT_LIMIT

    def step(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        elapsed, running, total, obs, state, memory = carry
        action, memory = act(policy, memory, obs)
        keys = jax.random.split(jax.random.fold_in(step_key, elapsed), episodes)
        obs, state, reward, terminated, truncated = step_batch(env, keys, state, action, elapsed)
        total += jnp.where(running, last_reward(reward, obs, terminated | truncated), 0)
        running &= ~(terminated | truncated) & (elapsed + 1 < limit)
        return elapsed + 1, running, total, obs, state, memory

    obs, state = reset_batch(env, jax.random.split(reset_key, episodes))
    memory = first_memory(policy, episodes)
    start = (
        jnp.int32(0),
        jnp.ones(episodes, bool),
        jnp.zeros(episodes, jnp.float32),
        obs,
        state,
        memory,
    )

    def block(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        size = -(-limit // -(-limit // _BLOCK))  # equal blocks, which barely overrun the limit
        return jax.lax.fori_loop(0, size, lambda _, carry: step(carry), carry)

    def until_over(turn: Any) -> jax.Array:
        return jax.lax.while_loop(lambda carry: carry[1].any(), turn, start)[2]

    return platforms.choose(cpu=lambda: until_over(step), accelerator=lambda: until_over(block))


_compiled_episodes = tracing.jit(run_episodes, static=["episodes"])
