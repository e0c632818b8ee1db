"""A batch of running episodes, and the rollouts that are collected from it."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl._core import Agent, Env, HostEnv, Mean, Struct, field, info, multi_agent, sums
from jaxrl._core.agent import joined
from jaxrl._core.env import reset_batch
from jaxrl._utils.errors import ConfigError
from jaxrl.sources._collecting import faults as _faults
from jaxrl.sources._collecting import stepping
from jaxrl.sources._collecting.critic import Critic, WithCritic
from jaxrl.sources._collecting.python_env import HostCollector
from jaxrl.sources._collecting.resets import Starts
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
    lesson: Any = ()  # the env's carry, under its stored name
    episode_info: Any = ()  # the sum so far of each scalar in the env's info
    return_error: Any = ()  # what `episode_return` has lost to rounding, where episodes are long
    _trains: bool = field(default=True, static=True)  # or plays the env as given, with no carry

    @classmethod
    def start(cls, env: Env, key: jax.Array, num_envs: int, memory: Any = ()) -> Any:
        """Reset `num_envs` envs. A recurrent agent passes its `init_memory` as `memory`.

        That has a row for each agent of each env.
        """
        if isinstance(env, HostEnv):
            return HostCollector.start(env, num_envs, memory)
        return cls._start(env, env.init_carry(key), key, num_envs, memory)

    @classmethod
    def _start(cls, env: Env, carry: Any, key: jax.Array, num_envs: int, memory: Any) -> Any:
        start = cls._as_given(env.with_carry(carry), key, num_envs, memory)
        return start.replace(lesson=carry, _trains=True)

    @classmethod
    def _as_given(cls, env: Env, key: jax.Array, num_envs: int, memory: Any) -> Any:
        obs, env_state = reset_batch(env, jax.random.split(key, num_envs))
        earned, elapsed = env._head_start(env_state)
        return cls(
            obs=obs,
            env_state=env_state,
            memory=memory,
            episode_return=jnp.full(num_envs, earned, jnp.float32),
            episode_length=jnp.full(num_envs, elapsed, jnp.int32),
            starts=Starts(pool=(obs, env_state), used=jnp.int32(num_envs)),
            _trains=False,
            episode_info=info.zeros(env, num_envs),
            return_error=sums.no_error(env.max_episode_steps, num_envs),
        )

    def collect(
        self, env: Env, agent: Agent, agent_state: Any, key: jax.Array, length: int
    ) -> tuple["Collector", Rollout, dict[str, Any]]:
        """Let the agent take `length` steps in each env.

        The metrics are `episode_return`, `episode_length` and those of the env's info, over the
        episodes that ended, and `non_finite_obs`, the fraction of steps with NaN or infinity in an
        observation. If there are action masks, `empty_action_mask` is that which allowed nothing.
        """
        return self._collect(env, agent, agent_state, key, length)

    def _collect(
        self, env: Env, agent: Agent, state: Any, key: jax.Array, length: int, once: bool = False
    ) -> tuple["Collector", Rollout, dict[str, Any]]:
        """With `once`, the metrics are of each env's first episode alone."""
        agents = env._agents
        played = env.with_carry(self.lesson) if self._trains else env
        actor = stepping.Actor(played, agent, state, agents)
        with jax.named_scope("rollout"):
            collector, (rollout, so_far) = actor.run(self.replace(episode_info=()), key, length)
        done = rollout.done & (jnp.cumsum(rollout.done, axis=0) == 1) if once else rollout.done
        info.check_names(env, self.episode_info, info.scalars(rollout.info, 2))
        totals, told = info.metrics(self.episode_info, rollout.info, done)
        ends = {"terminated": rollout.terminated & done, "truncated": rollout.truncated & done}
        seen = vars(rollout) | ends | {"info": info.public(rollout.info), "memory": self.memory}
        counted = WithCritic(**seen, critic=Critic.of(agent, state))
        returns = jnp.where(done, so_far[0], 0)
        carry, more = env.update_carry(self.lesson, counted, returns) if self._trains else ((), {})
        rollout, faults = _faults.mended(_by_agent(agents, rollout), env)
        # `so_far` passes over a last reward that is not finite. One that is not mended must show.
        reward = rollout.reward.reshape(*done.shape, agents) if agents else rollout.reward
        so_far = so_far[0] + 0 * multi_agent.team_reward(agents, reward), so_far[1]
        metrics = {
            name: Mean(jnp.where(done, value, 0).sum(), done.sum())
            for name, value in zip(("episode_return", "episode_length"), so_far, strict=True)
        }
        return (
            collector.replace(lesson=carry, episode_info=totals),
            rollout.replace(memory=self.memory),
            joined(metrics | told | faults, more),
        )


def _by_agent(agents: int | None, steps: Rollout) -> Rollout:
    per_agent = {"obs": steps.obs, "reward": steps.reward, "next_obs": steps.next_obs}
    shared = {"terminated": steps.terminated, "truncated": steps.truncated}
    shared["info"] = info.public(steps.info)
    return steps.replace(
        **multi_agent.fold(agents, per_agent, 1), **multi_agent.for_each(agents, shared, 1)
    )


def first_memory(agent: Agent, agent_state: Any, env: Env, num_envs: int) -> Any:
    return agent.init_memory(agent_state, num_envs * (env._agents or 1))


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
