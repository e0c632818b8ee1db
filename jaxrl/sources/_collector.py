"""A batch of running episodes, and the rollouts that are collected from it."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl._core.agent import Agent, Mean
from jaxrl._core.env import Env, reset_batch
from jaxrl._core.errors import ConfigError
from jaxrl._core.host_env import HostEnv
from jaxrl._core.struct import Struct
from jaxrl.sources import _non_finite, _stepping
from jaxrl.sources._python_env import HostCollector
from jaxrl.sources._resets import Starts
from jaxrl.sources._rollout import Rollout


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
    starts: Starts  # unused where resets are cheap
    lesson: Any = ()  # the state of the env's curriculum, if it has one

    @classmethod
    def start(cls, env: Env, key: jax.Array, num_envs: int, memory: Any = ()) -> Any:
        """Reset `num_envs` envs. A recurrent agent passes its `init_memory` as `memory`."""
        if isinstance(env, HostEnv):
            return HostCollector.start(env, num_envs, memory)
        curriculum = env._start_curriculum(key)
        env = env._at(curriculum)
        obs, env_state = reset_batch(env, jax.random.split(key, num_envs))
        earned, elapsed = env._head_start(env_state)
        return cls(
            obs=obs,
            env_state=env_state,
            memory=memory,
            episode_return=jnp.full(num_envs, earned, jnp.float32),
            episode_length=jnp.full(num_envs, elapsed, jnp.int32),
            starts=Starts(pool=(obs, env_state), used=jnp.int32(num_envs)),
            lesson=curriculum,
        )

    def collect(
        self, env: Env, agent: Agent, agent_state: Any, key: jax.Array, length: int
    ) -> tuple["Collector", Rollout, dict[str, Any]]:
        """Let the agent take `length` steps in each env.

        The metrics are `episode_return` and `episode_length`, over the episodes that ended, and
        `non_finite_obs`, the fraction of steps with NaN or infinity in an observation.
        """
        actor = _stepping.Actor(env._at(self.lesson), agent, agent_state)
        collector, (rollout, so_far) = actor.run(self, key, length)
        rollout, faults = _non_finite.mended(rollout)
        # `so_far` passes over a last reward that is not finite. One that is not mended must show.
        so_far = so_far[0] + 0 * rollout.reward, so_far[1]
        episodes = rollout.done.sum()
        metrics = {
            name: Mean(jnp.where(rollout.done, value, 0).sum(), episodes)
            for name, value in zip(("episode_return", "episode_length"), so_far, strict=True)
        }
        curriculum, more = env._advance_curriculum(self.lesson, *metrics["episode_return"])
        return (
            collector.replace(lesson=curriculum),
            rollout.replace(memory=self.memory),
            metrics | faults | more,
        )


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
