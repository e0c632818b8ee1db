"""Plays episodes in envs that step on the host."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl._core.env import STEPS_WITHOUT_LIMIT, last_reward
from jaxrl._core.host_env import HostEnv
from jaxrl._core.policy import Policy
from jaxrl._core.spec import cast_action

#: From `(memory, a batch of observations)` to `(actions in the env's units, memory)`.
Act = Callable[[Any, Any], tuple[Any, Any]]
SIDE_BY_SIDE = 32  # simulators, whose observations make one batch


class Step(NamedTuple):
    """One step of each simulator. Those whose episode is over are not `running`."""

    running: np.ndarray
    obs: Any
    action: np.ndarray
    reward: np.ndarray
    next_obs: Any
    terminated: np.ndarray
    truncated: np.ndarray


def seed_from(key: jax.Array, number: int) -> int:
    return int(jax.random.bits(jax.random.fold_in(key, number), (), np.uint32))


def steps(env: HostEnv, act: Act, memory: Any, count: int, seed: int) -> Iterator[Step]:
    """`count` episodes, in lockstep."""
    limit, running = env.max_episode_steps or STEPS_WITHOUT_LIMIT, np.ones(count, bool)
    with contextlib.closing(env.open(count, seed)) as simulators:
        for elapsed in range(1, limit + 1):
            obs = simulators.obs
            action, memory = act(memory, obs)
            got = simulators.step(action := np.asarray(action))
            ends = got.terminated, got.truncated | (elapsed == limit)
            reward = last_reward(got.reward, got.next_obs, ends[0] | ends[1])
            yield Step(running, obs, action, np.where(running, reward, 0), got.next_obs, *ends)
            running = running & ~(ends[0] | ends[1])
            if not running.any():
                return


def run_episodes(policy: Any, env: HostEnv, key: jax.Array, episodes: int) -> np.ndarray:
    """The return of each episode."""

    def one_by_one(memory: Any, obs: Any) -> tuple[Any, Any]:
        rows = range(len(jax.tree.leaves(obs)[0]))
        actions = [policy(jax.tree.map(lambda x, i=i: x[i], obs)) for i in rows]
        return np.stack([cast_action(env.action_space, np.asarray(a)) for a in actions]), memory

    returns, width = [], env.width or SIDE_BY_SIDE
    for start in range(0, episodes, width):
        count, seed = env.width or min(width, episodes - start), seed_from(key, start)
        if isinstance(policy, Policy):
            played = steps(env, policy.step, policy.init_memory(count), count, seed)
        else:
            played = steps(env, one_by_one, (), count, seed)
        returns.append(np.sum([step.reward for step in played], axis=0, dtype=np.float64))
    return np.concatenate(returns, dtype=np.float32)[:episodes]
