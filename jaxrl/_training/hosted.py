"""Plays episodes in envs that step on the host."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl._core.env import STEPS_WITHOUT_LIMIT, HostEnv
from jaxrl._core.policy import Policy
from jaxrl._core.spaces import map_spaces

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


def seeds_from(key: jax.Array, count: int) -> list[int]:
    return [int(seed) for seed in np.asarray(jax.random.bits(key, (count,), np.uint32))]


def steps(env: HostEnv, act: Act, memory: Any, seeds: list[int]) -> Iterator[Step]:
    """An episode for each seed, in lockstep."""
    count, limit = len(seeds), env.max_episode_steps or STEPS_WITHOUT_LIMIT
    with contextlib.ExitStack() as stack:
        simulators = [stack.enter_context(contextlib.closing(env.open())) for _ in seeds]
        latest = [each.reset(seed=seed)[0] for each, seed in zip(simulators, seeds, strict=True)]

        def batch() -> Any:
            return map_spaces(
                lambda space, *xs: np.array(xs, space.dtype).reshape(count, *space.shape),
                env.observation_space,
                *latest,
            )

        obs, running = batch(), np.ones(count, bool)
        for elapsed in range(1, limit + 1):
            action, memory = act(memory, obs)
            action, outcome = np.asarray(action), np.zeros((3, count))
            for i in np.flatnonzero(running):
                chosen = action[i].item() if action.ndim == 1 else action[i].copy()
                latest[i], *outcome[:, i], _ = simulators[i].step(chosen)
            terminated, truncated = outcome[1] > 0, (outcome[2] > 0) | (elapsed == limit)
            step = Step(running, obs, action, outcome[0], batch(), terminated, truncated)
            yield step
            obs, running = step.next_obs, running & ~(terminated | truncated)
            if not running.any():
                return


def play(policy: Any, env: HostEnv, key: jax.Array, episodes: int) -> np.ndarray:
    """The return of each episode."""

    def one_by_one(memory: Any, obs: Any) -> tuple[Any, Any]:
        rows = range(len(jax.tree.leaves(obs)[0]))
        actions = [policy(jax.tree.map(lambda x, i=i: x[i], obs)) for i in rows]
        return np.array(actions, env.action_space.dtype), memory

    seeds, returns = seeds_from(key, episodes), []
    for start in range(0, episodes, SIDE_BY_SIDE):
        some = seeds[start : start + SIDE_BY_SIDE]
        if isinstance(policy, Policy):
            played = steps(env, policy.step, policy.init_memory(len(some)), some)
        else:
            played = steps(env, one_by_one, (), some)
        returns.append(np.sum([step.reward for step in played], axis=0))
    return np.concatenate(returns, dtype=np.float32)
