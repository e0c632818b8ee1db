"""Adapter for JaxMARL."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._core import Box, Discrete, Env, MultiDiscrete, Space
from jaxrl._core.masks import MASK
from jaxrl._core.struct import with_attributes
from jaxrl._utils.errors import ConfigError
from jaxrl.envs._adapters import suite
from jaxrl.envs._adapters.suite import Simulator, SuiteEnv


class JaxMARLEnv(SuiteEnv):
    """`simulator.params` is the name of the method that gives its legal actions, if it has one."""

    @property
    def num_agents(self) -> int:  # type: ignore[override]
        return len(self.unwrapped.agents)

    def _reset(self, key: jax.Array) -> tuple[Any, Any]:
        obs, state = self.unwrapped.reset(key)
        return self._observed(obs, state, False), state

    def _step(self, key: jax.Array, state: Any, action: jax.Array) -> tuple[Any, Any]:
        env = self.unwrapped
        actions = dict(zip(env.agents, action, strict=True))
        obs, after, rewards, dones, info = env.step_env(key, state, actions)  # `step` adds a reset
        done = terminated = jnp.asarray(dones["__all__"], bool)
        if self.simulator.limit is not None:  # which it does not tell from a termination
            terminated &= _endless(env).step_env(key, state, actions)[3]["__all__"]
        reward = self._stacked(rewards).reshape(self.num_agents).astype(jnp.float32)
        return (
            self._observed(obs, after, done),
            after,
            reward,
            terminated,
            done & ~terminated,
        ), info

    def _observed(self, obs: Any, state: Any, done: Any) -> Any:
        views = self._stacked(obs).astype(jnp.float32)
        if self.simulator.params is None:
            return views
        mask = self._stacked(getattr(self.unwrapped, self.simulator.params)(state))
        return {"observation": views, MASK: suite.or_all(mask, done)}

    def _stacked(self, by_agent: Any) -> jax.Array:
        return jnp.stack([by_agent[agent] for agent in self.unwrapped.agents])


def make(name: str, params: dict[str, Any]) -> Env:
    jaxmarl = suite.package("jaxmarl")
    task = suite.task_of(name, jaxmarl.registered_envs)

    def construct(**options: Any) -> Simulator:
        env = jaxmarl.make(task, **options)
        if hasattr(env, "episode_length") or task.startswith(("storm", "coin_game")):
            raise ConfigError("it resets within its step, which loses final observations.")
        obs = jax.eval_shape(env.reset, suite.first_key())[0]
        kinds = {(obs[agent].shape, _space(env.action_space(agent))) for agent in env.agents}
        if len(kinds) > 1:
            raise ConfigError(
                "its agents differ in their spaces, but jaxrl needs them of one kind."
            )
        ((shape, action),) = kinds
        space: Any = Box(shape=shape)
        legal = None
        if isinstance(action, Discrete) and (task == "hanabi" or "SMAX" in task):
            legal = "get_legal_moves" if task == "hanabi" else "get_avail_actions"
            space = {"observation": space, MASK: Box(0, 1, (action.n,), bool)}
        limit = getattr(env, "max_steps", None)
        if limit is not None and task.startswith("MPE") | ("SMAX" in task):
            limit += 1  # They look at their clock before it moves.
        return Simulator(env, space, action, limit, legal)

    return suite.built(JaxMARLEnv, name, construct, params)


def _endless(env: Any) -> Any:
    if "_env" in vars(env):
        return with_attributes(env, _env=_endless(env._env))
    return with_attributes(env, max_steps=suite.NEVER)


def _space(space: Any) -> Space:
    kind = type(space).__name__
    if kind == "Discrete":
        return Discrete(int(space.n))
    if kind == "MultiDiscrete":
        return MultiDiscrete(np.asarray(space.num_categories).tolist())
    return Box(space.low, space.high, space.shape)
