"""Hindsight experience replay (Andrychowicz et al., 2017), with its "future" strategy."""

import functools

import jax
import jax.numpy as jnp

from jaxrl._core import Env, map_spaces
from jaxrl._core.spec import to_env_action
from jaxrl._utils.errors import ConfigError
from jaxrl.parts import batches
from jaxrl.sources._buffers import goal_rewards
from jaxrl.sources._buffers.buffer import ReplayBuffer
from jaxrl.sources._buffers.goal_rewards import ACHIEVED, DESIRED
from jaxrl.sources._rollout import where_rows
from jaxrl.sources._sequences import Sequences, until

_SHARE = 0.8  # of the samples, that get a new goal: the paper's four for each real one
_FURTHEST = 1000  # steps ahead, at which a goal is looked for


def check(env: Env) -> None:
    spaces = env.observation_space if isinstance(env.observation_space, dict) else {}
    lacks = [f"an observation {name!r}" for name in (ACHIEVED, DESIRED) if name not in spaces]
    lacks += [] if env._has_goals else ["a method goal_reward(achieved, desired)"]
    if lacks:
        raise ConfigError(
            f"hindsight=True needs an env with goals, but {env.name} lacks {' and '.join(lacks)}."
        )
    achieved, desired = (
        map_spaces(lambda s: jax.ShapeDtypeStruct(s.shape, s.dtype), spaces[name])
        for name in (ACHIEVED, DESIRED)
    )
    if jax.tree.map(jnp.shape, achieved) != jax.tree.map(jnp.shape, desired):
        raise ConfigError(f"{env.name} must give {ACHIEVED} and {DESIRED} the same shape.")
    found = jax.eval_shape(env.goal_reward, achieved, desired)
    if not isinstance(found, tuple) or jax.tree.map(jnp.shape, found) != ((), ()):
        raise ConfigError(f"{env.name}.goal_reward must return two scalars: (reward, terminated).")


def relabelled(
    env: Env, buffer: ReplayBuffer, slots: jax.Array, window: Sequences, key: jax.Array
) -> Sequences:
    """Most columns get as their goal what their first step, or a later one, achieved."""
    reach = min(env.max_episode_steps or _FURTHEST, _FURTHEST, buffer._rows)
    places, ends = buffer._ahead(slots, reach)
    choose, where = jax.random.uniform(key, (2, len(slots)), jnp.float32)
    later = places[(where * until(ends).sum(axis=0)).astype(jnp.int32), jnp.arange(len(slots))]
    goal = jax.tree.map(
        lambda new, old: jnp.broadcast_to(new[None], old.shape).astype(old.dtype),
        batches.take(buffer.stored.next_obs[ACHIEVED], later),
        window.obs[DESIRED],
    )
    judge = jax.vmap(jax.vmap(env.goal_reward))
    achieved = window.next_obs[ACHIEVED]
    reached = judge(achieved, goal)[1]
    change = jax.vmap(jax.vmap(functools.partial(goal_rewards.change, env)))
    action = to_env_action(env.action_space, window.action)
    reward = window.reward + change(action, achieved, window.next_obs[DESIRED], goal)
    # An ending that the real goal did not cause, such as a fall, stays one.
    failed = window.terminated & ~judge(achieved, window.next_obs[DESIRED])[1].astype(bool)
    terminated = reached.astype(bool) | failed
    valid = window.valid & until(terminated)
    new = {
        "obs": window.obs | {DESIRED: goal},
        "next_obs": window.next_obs | {DESIRED: goal},
        "reward": jnp.where(valid, reward, 0).astype(jnp.float32),
        "terminated": terminated,
        "truncated": window.truncated | (window.terminated & ~terminated),
        "valid": valid,
    }
    chosen = jnp.broadcast_to((choose < _SHARE)[None], valid.shape)
    return window.replace(**where_rows(chosen, new, {name: getattr(window, name) for name in new}))
