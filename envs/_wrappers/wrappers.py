"""Wrappers that change what is observed, and how often."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._core import Box, Env, MultiDiscrete, Space, field, is_space, masks
from jaxrl._core import info as infos
from jaxrl._core.env import cast
from jaxrl._core.env_check import check_is_env
from jaxrl._core.spaces import sizes_of
from jaxrl._core.spec import to_agent_action
from jaxrl._utils.errors import ConfigError, whole
from jaxrl.envs._wrappers.wrapper import Step, Wrapper

# How many of the last entries are velocities, or which are.
_VELOCITIES: dict[str, int | tuple[int, ...]] = {
    "CartPole-v1": (1, 3),
    "Pendulum-v1": 1,
    "Acrobot-v1": 2,
    "MountainCar-v0": 1,
    "MountainCarContinuous-v0": 1,
    "brax/inverted_pendulum": 2,
    "brax/inverted_double_pendulum": 3,
    "brax/swimmer": 5,
    "brax/hopper": 6,
    "brax/walker2d": 9,
    "brax/halfcheetah": 9,
    "brax/ant": 14,
}


def hide(env: Env, entries: str | Sequence[int] = "velocity", *, privileged: bool = False) -> Env:
    """`env` without some entries of its observation vector: its velocities, or these indices.

    With `privileged`, critics still see them: an observation is {"state", "privileged_state"}.

    >>> envs.hide(envs.make("CartPole-v1"), "velocity").observation_space.shape
    (2,)
    """
    name = check_is_env(env).name
    if not isinstance(entries, str):
        return Hidden(env=env, entries=entries, privileged=privileged)  # type: ignore[arg-type]
    if entries != "velocity" or name not in _VELOCITIES:
        raise ConfigError(
            f"{entries!r} names no entries of {name}. Give their indices: 'velocity' is known only "
            f"for {', '.join(_VELOCITIES)}."
        )
    if isinstance(last := _VELOCITIES[name], tuple):
        found = last
    else:
        found = tuple(range(_size(env)))[-last:]
    if any(isinstance(each, Hidden | FrameStack) for each in getattr(env, "_layers", ())):
        raise ConfigError(f"A wrapper has moved the velocities of {name}. Hide them first.")
    return Hidden(env=env, entries=found, privileged=privileged)


def frame_stack(env: Env, frames: int) -> Env:
    """`env` with its last `frames` observations joined along their last axis, oldest first.

    An episode begins with copies of its first. An action mask, and goals, are not stacked.

    >>> envs.frame_stack(envs.make("Breakout-MinAtar"), 4).observation_space.shape
    (10, 10, 16)
    """
    return FrameStack(env=env, frames=frames)


def action_repeat(env: Env, repeats: int) -> Env:
    """`env` with each action taken `repeats` times, or until the episode ends, as one step.

    The rewards add up, and `max_episode_steps` counts the longer steps. The info is the last
    inner step's, but its "cost", its "objectives" and the metrics `total_<name>` add up too. An
    action that a mask forbids is not repeated, so with masks `max_episode_steps` still counts the
    inner steps.

    >>> envs.action_repeat(envs.make("Pendulum-v1"), 2).max_episode_steps
    100
    """
    return env if whole("repeats", repeats) == 1 else ActionRepeat(env=env, repeats=repeats)


class Hidden(Wrapper):
    entries: tuple[int, ...] = field(static=True, min=0)
    privileged: bool = field(default=False, static=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        size = _size(self.env)
        if not set(self.entries) < set(range(size)):
            raise ConfigError(
                f"entries={self.entries} must be some of the indices 0 to {size - 1}, but not all."
            )

    @property
    def observation_space(self) -> Any:
        space = self.env.observation_space
        return self._split(Box(shape=(len(self._kept),), dtype=space.dtype), space)

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        obs, state = self.env.reset(key)
        return self._split(obs[..., self._kept], obs), state

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> Step:
        obs, state, reward, terminated, truncated = self.env.step(key, state, action)
        return self._split(obs[..., self._kept], obs), state, reward, terminated, truncated

    @property
    def _kept(self) -> np.ndarray:
        return np.setdiff1d(np.arange(_size(self.env)), self.entries)

    def _split(self, kept: Any, everything: Any) -> Any:
        return {"state": kept, "privileged_state": everything} if self.privileged else kept


class FrameStack(Wrapper):
    frames: int = field(static=True, min=1)
    stacks_mask: bool = field(default=False, static=True)  # as if it were any other entry

    @property
    def observation_space(self) -> Any:
        def tiled(values: Any, shape: tuple[int, ...]) -> Any:
            arrays: Any = jnp if isinstance(values, jax.core.Tracer) else np
            if np.ndim(values) == 0:
                return values
            return arrays.tile(arrays.broadcast_to(values, shape), self.frames)

        def stacked(space: Space) -> Space:
            *rest, last = shape = space.shape or (1,)
            if isinstance(space, Box):
                low, high = tiled(space.low, shape), tiled(space.high, shape)
                return Box(low, high, (*rest, last * self.frames), space.dtype)
            sizes = tiled(sizes_of(space).reshape(shape), shape).tolist()
            return MultiDiscrete(sizes, tiled(space.start, shape), space.dtype)

        return self._over(stacked, lambda space: space)

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        obs, state = self.env.reset(key)
        stack = self._over(lambda s, x: jnp.tile(_frame(s, x), self.frames), lambda _, x: x, obs)
        return stack, (stack, state)

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> Step:
        def push(space: Space, old: jax.Array, new: jax.Array) -> jax.Array:
            new = _frame(space, new).astype(old.dtype)
            return jnp.concatenate([old[..., new.shape[-1] :], new], axis=-1)

        obs, inner, reward, terminated, truncated = self.env.step(key, state[1], action)
        stack = self._over(push, lambda _, old, new: new, state[0], obs)
        return stack, (stack, inner), reward, terminated, truncated

    def _within(self, obs: Any, state: Any) -> tuple[Any, Any]:
        def newest(space: Space, x: Any) -> Any:
            return x[..., -space.shape[-1] :] if space.shape else x[..., -1]

        return self._over(newest, lambda _, x: x, obs), state[1]

    def inner_state(self, state: Any) -> Any:
        return state[1]

    def _over(self, stacked: Any, single: Any, *trees: Any) -> Any:
        """`map_spaces` of the env's observations: of `single` for entries that are not stacked."""
        spaces = self.env.observation_space
        names = ["achieved_goal", "desired_goal"] if self._has_goals else []
        names += [masks.MASK] if self._has_mask and not self.stacks_mask else []

        def leaf(path: Any, *leaves: Any) -> Any:
            is_single = jax.tree_util.keystr(path[:1], simple=True) in names
            return (single if is_single else stacked)(*leaves)

        return jax.tree.map_with_path(leaf, spaces, *trees, is_leaf=is_space)

    @property
    def _frame_shapes(self) -> tuple[tuple[int, ...], ...]:
        return tuple(x.shape for x in jax.tree.leaves(self.env.observation_space, is_space))


def _frame(space: Space, x: Any) -> jax.Array:
    return jnp.asarray(x) if space.shape else jnp.asarray(x)[..., None]


class ActionRepeat(Wrapper):
    repeats: int = field(static=True, min=1)

    @property  # type: ignore[misc]
    def max_episode_steps(self) -> int | None:
        limit = self.env.max_episode_steps
        return None if limit is None else -(-limit // (1 if self._has_mask else self.repeats))

    def replace(self, **changes: Any) -> Any:
        if changes.get("max_episode_steps") is not None and not self._has_mask:
            steps = whole("max_episode_steps", changes["max_episode_steps"])
            changes["max_episode_steps"] = steps * changes.get("repeats", self.repeats)
        return super().replace(**changes)

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        obs, state = self.env.reset(key)
        shapes = infos.shapes(self.env)
        told = [_added(None, jax.tree.map(jnp.zeros_like, shapes))] if shapes else []
        return obs, (obs, state, jnp.int32(0), *told)

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> Step:
        def once(carry: tuple[Any, ...], key: jax.Array) -> tuple[Any, None]:
            (_, before, elapsed, *told), total, *stops = carry
            obs, inner, reward, terminated, truncated = self.env.step(key, before, action)
            if self.env.max_episode_steps is not None:
                truncated = jnp.logical_or(truncated, elapsed + 1 >= self.env.max_episode_steps)
            told = [_added(so_far, infos.of(self.env, before, action, inner)) for so_far in told]
            new: tuple[Any, ...] = (
                (obs, inner, elapsed + 1, *told),
                total + reward,
                terminated,
                truncated,
            )
            new += (~self._allows(obs, action),) if self._has_mask else ()
            return held(functools.reduce(jnp.logical_or, stops), carry, new), None

        state = *state[:3], *jax.tree.map(jnp.zeros_like, state[3:])
        nothing = jnp.zeros(self.env._agents or (), jnp.float32)
        start = state, nothing, *[jnp.bool_(False)] * (3 if self._has_mask else 2)
        start = held(False, start, start)  # which drops weak types
        state, *outcome = jax.lax.scan(once, start, jax.random.split(key, self.repeats))[0]
        return state[0], state, outcome[0], outcome[1], outcome[2]

    def inner_state(self, state: Any) -> Any:
        return state[1]

    def info(self, state: Any, action: jax.Array, next_state: Any) -> dict[str, Any]:
        return dict(*next_state[3:])

    @property
    def _frame_seconds(self) -> float:
        return self.env._frame_seconds * self.repeats

    @property
    def _frame_shapes(self) -> None:
        return None  # A stack within it has frames that the policy never sees.

    def _allows(self, obs: Any, action: jax.Array) -> jax.Array:
        space = self.action_space
        mask = jnp.asarray(masks.entry(obs))
        if self.env._agents is None:
            mask = mask[None]
            action = jnp.asarray(action)[None]
        return masks.permits(space, mask, to_agent_action(space, action)).all()


def _added(so_far: dict[str, Any] | None, told: dict[str, Any]) -> dict[str, Any]:
    """A step's info, with the sums over the steps `so_far`."""
    new = {infos.SUMMED + name: infos.addend(told, name) for name in infos.scalars(told, 0)}
    new |= {name: told[name] for name in infos.ADDITIVE if name in told}
    return told | {n: jnp.float32(x) + (so_far[n] if so_far else 0) for n, x in new.items()}


def held(hold: Any, old: Any, new: Any) -> Any:
    """`old` if `hold`, else `new` in the types of `old`."""

    def select(old: Any, new: Any) -> jax.Array:
        dtype = jnp.asarray(old).dtype
        return jnp.where(hold, cast(old, dtype), cast(new, dtype))

    return jax.tree.map(select, old, new)


def _size(env: Env) -> int:
    space = env.observation_space
    if not isinstance(space, Box) or len(space.shape) != 1:
        raise ConfigError(f"hide needs a vector observation, but {env.name} has {space!r}.")
    return int(space.shape[0])
