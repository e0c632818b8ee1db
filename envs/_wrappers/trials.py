"""Several trials of one task, for in-context RL (Duan et al., 2016, arXiv:1611.02779)."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxrl._core import Box, Env, field
from jaxrl._core import info as infos
from jaxrl._core.spaces import sizes_of
from jaxrl._core.spec import encode, to_agent_action
from jaxrl._utils.errors import ConfigError
from jaxrl.envs._wrappers.wrapper import Step, Wrapper
from jaxrl.envs._wrappers.wrappers import held

_ENTRIES = "last_action", "last_reward", "trial"


def trials(env: Env, count: int) -> Env:
    """`env` with `count` of its episodes, all from one reset, joined into one, as in RL².

    So a recurrent agent keeps its memory from trial to trial, and loses it with the task. An
    observation gains the entries "last_action", "last_reward" and "trial", which holds whether a
    trial has just begun and the fraction of them that are over. One that was no dict becomes the
    entry "state". The return is that of all the trials.

    >>> envs.trials(envs.make("CartPole-v1"), 4).max_episode_steps
    2000
    """
    return Trials(env=env, trials=count)


class _State(NamedTuple):
    first: Any  # the (obs, state) with which each trial begins
    latest: Any  # the state that the last step led to, also if that ended a trial
    elapsed: jax.Array  # steps of this trial
    finished: jax.Array  # trials


class Trials(Wrapper):
    trials: int = field(static=True, min=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        space = self.env.observation_space
        if isinstance(space, dict) and (taken := [name for name in _ENTRIES if name in space]):
            raise ConfigError(f"trials adds the entry {taken[0]!r}, which {self.name} already has.")
        if self.env._agents is not None:
            raise ConfigError(f"trials needs an env of one agent, but {self.name} has several.")
        if self.env._outlasting is not None:
            raise ConfigError(
                f"A wrapper of {self.name} keeps state across resets, which each trial would put "
                "back. Leave that wrapper out."
            )

    @property  # type: ignore[misc]
    def max_episode_steps(self) -> int | None:
        limit = self.env.max_episode_steps
        return None if limit is None else limit * self.trials

    @property
    def observation_space(self) -> Any:
        added = Box(shape=(self._action_size,)), Box(shape=(1,)), Box(0, 1, (2,))
        return _beside(self.env.observation_space, *added)

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        first = self.env.reset(key)
        first = held(False, first, first)  # which drops weak types
        state = _State(first, first[1], jnp.int32(0), jnp.int32(0))
        return self._observed(first[0], jnp.zeros(self._action_size), 0.0, True, 0), state

    def step(self, key: jax.Array, state: _State, action: jax.Array) -> Step:
        obs, latest, reward, terminated, truncated = self.env.step(key, self._now(state), action)
        if self.env.max_episode_steps is not None:
            truncated = jnp.logical_or(truncated, state.elapsed + 1 >= self.env.max_episode_steps)
        ends = jnp.logical_or(terminated, truncated)
        elapsed = jnp.where(ends, 0, state.elapsed + 1)
        after = _State(state.first, latest, elapsed, state.finished + ends)
        is_over = after.finished == self.trials
        begins = ends & ~is_over  # A final observation is valued as if its trial went on.
        obs = held(begins, state.first[0], obs)
        obs = self._observed(obs, self._encoded(action), reward, begins, state.finished + begins)
        return obs, after, reward, is_over & jnp.bool_(terminated), is_over & jnp.bool_(truncated)

    def info(self, state: _State, action: jax.Array, next_state: _State) -> dict[str, Any]:
        return infos.of(self.env, self._now(state), action, next_state.latest)

    def inner_state(self, state: _State) -> Any:
        return state.latest

    def _now(self, state: _State) -> Any:
        return held(state.elapsed == 0, state.first[1], state.latest)

    def _observed(self, obs: Any, action: jax.Array, reward: Any, begins: Any, past: Any) -> Any:
        trial = jnp.array([begins, past / self.trials], jnp.float32)
        return _beside(obs, jnp.float32(action), jnp.float32(reward)[None], trial)

    def _encoded(self, action: jax.Array) -> jax.Array:
        """One-hot, or in [-1, 1]."""
        space = self.action_space
        batch = jnp.asarray(action)[None]
        return (
            to_agent_action(space, batch) if isinstance(space, Box) else encode(space, batch)
        ).ravel()

    @property
    def _action_size(self) -> int:
        space = self.action_space
        return math.prod(space.shape) if isinstance(space, Box) else int(sizes_of(space).sum())

    def _within(self, obs: Any, state: _State) -> tuple[Any, Any]:
        space = self.env.observation_space
        obs = {name: obs[name] for name in space} if isinstance(space, dict) else obs["state"]
        is_fresh = state.elapsed == 0 and state.finished < self.trials
        return obs, state.first[1] if is_fresh else state.latest

    @property
    def _has_goals(self) -> bool:
        return False  # Hindsight would leave the old goal's rewards in the observations.


def _beside(obs: Any, *added: Any) -> dict[str, Any]:
    entries = obs if isinstance(obs, dict) else {"state": obs}
    return entries | dict(zip(_ENTRIES, added, strict=True))
