"""Steps a batch of envs: the one place that resets them and counts their episodes."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl._core.agent import Agent, Mean
from jaxrl._core.env import Env, reset_batch, step_batch
from jaxrl._core.errors import ConfigError
from jaxrl._core.host_env import HostEnv
from jaxrl._core.spaces import to_env_action
from jaxrl._core.struct import Struct
from jaxrl.sources._hosted import HostCollector
from jaxrl.sources._rollout import Rollout, where_rows


class _Starts(Struct):
    """Start states drawn ahead of need. Each is handed out at most once."""

    pool: Any  # (obs, env state), as many as there are envs
    used: jax.Array

    def take(self, env: Env, done: jax.Array, key: jax.Array) -> tuple["_Starts", Any]:
        """A batch that holds an unused start wherever `done` is set."""
        size = len(done)
        rank = jnp.cumsum(done, dtype=jnp.int32)

        def refill(starts: _Starts) -> _Starts:
            # Tying the keys to the carry stops XLA from hoisting the resets out of the loop.
            keys = jax.random.split(jax.random.fold_in(key, starts.used), size)
            return _Starts(pool=reset_batch(env, keys), used=jnp.zeros_like(starts.used))

        # Runs once or never. Under vmap a `cond` would pay for the resets at every step, while a
        # loop is skipped unless some member needs it.
        starts = jax.lax.while_loop(lambda starts: starts.used + rank[-1] > size, refill, self)
        index = starts.used + rank - 1
        taken = jax.tree.map(lambda x: jnp.take(x, index, axis=0, mode="clip"), starts.pool)
        return starts.replace(used=starts.used + rank[-1]), taken


class Collector(Struct):
    """A batch of running episodes. Every episode gets a start of its own.

    >>> collector = sources.Collector.start(env, key, num_envs=8)
    >>> collector, rollout, metrics = collector.collect(env, agent, run.state.agent, key, 16)
    """

    obs: Any
    env_state: Any
    memory: Any
    episode_return: jax.Array
    episode_length: jax.Array
    starts: _Starts
    lesson: Any = ()  # of an env that has a curriculum

    @classmethod
    def start(cls, env: Env, key: jax.Array, num_envs: int, memory: Any = ()) -> Any:
        """Reset `num_envs` envs. A recurrent agent passes its `init_memory` as `memory`."""
        if isinstance(env, HostEnv):
            return HostCollector.start(env, num_envs, memory)
        lesson = env._first_lesson(key)
        env = env._at(lesson)
        obs, env_state = reset_batch(env, jax.random.split(key, num_envs))
        earned, elapsed = env._head_start(env_state)
        return cls(
            obs=obs,
            env_state=env_state,
            memory=memory,
            episode_return=jnp.full(num_envs, earned, jnp.float32),
            episode_length=jnp.full(num_envs, elapsed, jnp.int32),
            starts=_Starts(pool=(obs, env_state), used=jnp.int32(num_envs)),
            lesson=lesson,
        )

    def collect(
        self, env: Env, agent: Agent, agent_state: Any, key: jax.Array, length: int
    ) -> tuple["Collector", Rollout, dict[str, Any]]:
        """Let the agent take `length` steps in each env.

        The metrics are `episode_return` and `episode_length`, over the episodes that ended.
        """
        num_envs, teacher, env = len(self.episode_length), env, env._at(self.lesson)
        blank_memory = agent.init_memory(agent_state, num_envs)

        def step(now: Collector, keys: tuple[jax.Array, ...]) -> tuple[Collector, Any]:
            act_key, reset_key, step_keys = keys
            action, memory, extras = agent.act(agent_state, now.memory, now.obs, act_key)
            env_action = to_env_action(env.action_space, action)
            next_obs, env_state, reward, terminated, truncated = step_batch(
                env, step_keys, now.env_state, env_action, now.episode_length
            )
            transition = Rollout(
                obs=now.obs,
                action=action,
                reward=reward,
                next_obs=next_obs,
                terminated=terminated,
                truncated=truncated,
                extras=extras,
            )
            done = transition.done
            so_far = now.episode_return + reward, now.episode_length + 1
            starts, fresh = now.starts.take(env, done, reset_key)
            obs, env_state = where_rows(done, fresh, (next_obs, env_state))
            earned, elapsed = env._head_start(env_state)
            after = now.replace(
                obs=obs,
                env_state=env_state,
                memory=where_rows(done, blank_memory, memory),
                episode_return=jnp.where(done, earned, so_far[0]),
                episode_length=jnp.where(done, elapsed, so_far[1]),
                starts=starts,
            )
            return after, (transition, so_far)

        keys = jax.random.split(key, (length, 2 + num_envs))
        per_step = keys[:, 0], keys[:, 1], keys[:, 2:]
        collector, (rollout, so_far) = jax.lax.scan(step, self, per_step)
        episodes = rollout.done.sum()
        metrics = {
            name: Mean(jnp.where(rollout.done, value, 0).sum(), episodes)
            for name, value in zip(("episode_return", "episode_length"), so_far, strict=True)
        }
        lesson, more = teacher._next_lesson(self.lesson, *metrics["episode_return"])
        return collector.replace(lesson=lesson), rollout.replace(memory=self.memory), metrics | more


def check_online(env: Env | None, data: Any) -> Env:
    """Raise a `ConfigError` unless a source can collect from `env`, and ignores no data."""
    if data is not None:
        raise ConfigError(
            "This agent learns from its own experience, so leave out data. IQL, CQL, TD3BC and BC "
            "learn from a data set, and RLPD from both."
        )
    if env is None:
        raise ConfigError("This agent needs an env, such as envs.make('CartPole-v1').")
    return env
