"""Plays episodes in envs that step on the host."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._compile import tracing
from jaxrl._core import HostEnv, masks
from jaxrl._core.env import STEPS_WITHOUT_LIMIT, endless, last_reward
from jaxrl._core.host_env import REPORTED
from jaxrl._core.spec import cast_action, check_inside, is_outside
from jaxrl._describe.labels import RETURN
from jaxrl._policy.policy import Policy

#: From `(memory, a batch of observations)` to `(actions in the env's units, memory)`.
Act = Callable[[Any, Any], tuple[Any, Any]]
_POOL = 128  # simulators of several members, that are open at once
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
    info: dict[str, np.ndarray]
    reported: np.ndarray


def seed_from(key: jax.Array, number: int) -> int:
    return int(jax.random.bits(jax.random.fold_in(key, number), (), np.uint32))


def steps(
    env: HostEnv, act: Act, memory: Any, count: int, *seeds: int, cut_at: int | None = None
) -> Iterator[Step]:
    """`count` episodes for each seed, in lockstep. In an env with no limit they may be `cut_at`."""
    limit = env.max_episode_steps or cut_at
    running = np.ones(count * len(seeds), bool)
    has_mask = masks.fits(env.observation_space, env.action_space)
    with contextlib.closing(env.open(count, seeds)) as simulators:
        for elapsed in range(1, (limit or STEPS_WITHOUT_LIMIT) + 1):
            obs = simulators.obs
            if has_mask:
                empty = masks.is_empty(env.action_space, masks.entry(obs))
                masks.check_none_empty(env, empty & running)
            action, memory = act(memory, obs)
            action = np.asarray(action)
            check_inside(env.action_space, is_outside(env.action_space, action))
            got = simulators.step(action)
            ends = got.terminated, got.truncated | (elapsed == limit)
            done = ends[0] | ends[1]
            reward = np.where(running, last_reward(got.reward, got.next_obs, done), 0)
            yield Step(running, obs, action, reward, got.next_obs, *ends, got.info, got.reported)
            running = running & ~done
            if not running.any():
                return
    raise endless(env)


def run_episodes(
    policy: Any,
    env: HostEnv,
    key: jax.Array,
    episodes: int,
    samples: bool = False,
    cut_at: int | None = None,
) -> dict[str, np.ndarray]:
    """The return, the length and the info metrics of each episode."""
    counter = itertools.count(episodes)  # past the numbers of the simulators' seeds

    def keys() -> tuple[jax.Array, ...]:
        return (jax.random.fold_in(key, next(counter)),) if samples else ()

    def act(memory: Any, obs: Any) -> tuple[Any, Any]:
        if isinstance(policy, Policy):
            return policy.step(memory, obs, *keys())
        rows = range(len(jax.tree.leaves(obs)[0]))
        actions = [policy(jax.tree.map(lambda x, i=i: x[i], obs), *keys()) for i in rows]
        return np.stack([cast_action(env.action_space, np.asarray(a)) for a in actions]), memory

    parts = []
    width = env.width or SIDE_BY_SIDE
    for start in range(0, episodes, width):
        count = env.width or min(width, episodes - start)
        memory = policy.init_memory(count) if isinstance(policy, Policy) else ()
        parts.append(_summary(steps(env, act, memory, count, seed_from(key, start), cut_at=cut_at)))
    found = {name: np.concatenate([part[name] for part in parts])[:episodes] for name in parts[0]}
    unreported = {f"final_{name}" for name in REPORTED if name not in env.info_keys}
    return {
        name: values.astype(np.int32 if name == "length" else np.float32)
        for name, values in found.items()
        if name not in unreported or not np.isnan(values).all()
    }


def mean_returns(
    policies: list[Policy], env: HostEnv, keys: list[jax.Array], episodes: int, cut_at: int | None
) -> list[float]:
    """Of `run_episodes` for each member of a population. Several play in one pool at a time."""
    together = 1 if env.width else _POOL // min(episodes, SIDE_BY_SIDE)
    means = []
    for first in range(0, len(policies), together):
        some = policies[first : first + together]
        their_keys = keys[first : first + together]
        if len(some) == 1:
            found = run_episodes(some[0], env, their_keys[0], episodes, cut_at=cut_at)
            means.append(float(found[RETURN].mean()))
            continue
        returns = []
        for start in range(0, episodes, SIDE_BY_SIDE):
            count = min(SIDE_BY_SIDE, episodes - start)
            seeds = [seed_from(k, start) for k in their_keys]
            stacked, memory = _stacked(some, count=count)
            act = functools.partial(_step_each, stacked)
            played = steps(env, act, memory, count, *seeds, cut_at=cut_at)
            returns.append(_summary(played)[RETURN].reshape(-1, count))
        means += np.hstack(returns).astype(np.float32).mean(axis=1).tolist()
    return means


@functools.partial(tracing.jit, static=["count"])
def _stacked(policies: list[Policy], count: int) -> Any:
    pairs = [(policy, policy.init_memory(count)) for policy in policies]
    return jax.tree.map(lambda *each: jnp.stack(each), *pairs)


@tracing.jit
def _step_each(policies: Any, memory: Any, obs: Any) -> Any:
    members = len(jax.tree.leaves(policies)[0])
    obs = jax.tree.map(lambda x: x.reshape(members, -1, *x.shape[1:]), obs)
    action, memory = jax.vmap(Policy.step)(policies, memory, obs)
    return action.reshape(-1, *action.shape[2:]), memory


def _summary(played: Iterator[Step]) -> dict[str, np.ndarray]:
    found: dict[str, Any] = {}
    for step in played:
        added: dict[str, Any] = {RETURN: step.reward, "length": 1}
        added |= {f"total_{name}": x for name, x in step.info.items()}
        new = {name: np.add(found.get(name, 0), x, dtype=np.float64) for name, x in added.items()}
        finals = dict(zip(REPORTED, step.reported.T, strict=True)) | step.info
        new |= {f"final_{name}": x for name, x in finals.items()}
        found = {name: np.where(step.running, x, found.get(name, 0)) for name, x in new.items()}
    return found
