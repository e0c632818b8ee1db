"""The agent protocol."""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._core.clock import Clock
from jaxrl._core.source import Source
from jaxrl._core.spaces import Box, Discrete, MultiDiscrete, Space
from jaxrl._core.spec import Spec, is_scaled
from jaxrl._core.struct import Struct, fields, is_static
from jaxrl._utils.errors import ConfigError


def policy_delay(agent: "Agent") -> int:
    """The period of `clock.every` that is worth deciding ahead: the static field of this name."""
    is_known = any(spec.name == "policy_delay" and is_static(spec) for spec in fields(agent))
    delay = vars(agent)["policy_delay"] if is_known else 1
    return delay if isinstance(delay, int) and 1 <= delay <= 1000 else 1


class Mean(NamedTuple):
    """A metric with a weight, for what does not happen once per iteration (episodes, say).

    >>> reward, done = jnp.array([1.0, 3.0, 5.0]), jnp.array([False, True, True])
    >>> metrics = {"last_reward": jaxrl.Mean((reward * done).sum(), done.sum())}
    """

    total: jax.Array
    weight: jax.Array

    @classmethod
    def of(cls, metric: Any) -> "Mean":
        """A `Mean`, or a plain value with a weight of 1, in float32."""
        return cls(*map(jnp.float32, metric if isinstance(metric, Mean) else (metric, 1)))


def joined(metrics: dict[str, Any], more: dict[str, Any]) -> dict[str, Any]:
    """Both, unless one would overwrite the other's."""
    if both := sorted(metrics.keys() & more.keys()):
        raise ConfigError(
            f"Two metrics are named {both[0]!r}: one of the episodes or the env's info, and one "
            "that the agent or the env returns. Rename that, or the key of the info."
        )
    return metrics | more


class Agent(Struct):
    """A learning algorithm: hyperparameters as fields, and pure functions of an explicit state.

    An agent owns no env, buffer or loop, and needs no registration. `agents/ppo.py` is an example
    to copy. Actions are in agent units: [-1, 1] spans a `Box`.

    >>> class Still(jaxrl.Agent):
    ...     def source(self):
    ...         return sources.Rollouts(num_envs=4, rollout_length=8)
    ...     def init(self, key, spec):
    ...         return {"action": jnp.int32(0)}
    ...     def act(self, state, memory, obs, key):
    ...         return jnp.full(len(obs), state["action"]), memory, ()
    ...     def update(self, state, batch, key, clock):
    ...         return state, {"reward": batch.reward.mean()}
    >>> still = jaxrl.train(Still(), env, steps=320)
    """

    #: The kinds of action space that the agent serves.
    action_spaces: ClassVar[tuple[type, ...]] = (Discrete, MultiDiscrete, Box)
    #: Whether box actions need finite bounds, as they do for an agent that never leaves [-1, 1].
    needs_bounds: ClassVar[bool] = False
    #: Whether it needs no rewards in its data, as it learns its own.
    learns_reward: ClassVar[bool] = False
    #: The fields of the state that `init=` takes from an earlier run. Dots reach inside.
    weights: ClassVar[tuple[str, ...]] = ("params",)

    @property
    def all_extensions(self) -> tuple[Any, ...]:
        """The extensions that it runs, whose states are `state.extensions`."""
        return ()

    def source(self) -> Source:
        """Where this agent's batches come from."""
        raise NotImplementedError(f"{type(self).__name__} must define source()")

    def init(self, key: jax.Array, spec: Spec) -> Any:
        """A fresh state: a `Struct` or named tuple whose leaves are arrays."""
        raise NotImplementedError(f"{type(self).__name__} must define init(key, spec)")

    def act(
        self, state: Any, memory: Any, obs: Any, key: jax.Array | None
    ) -> tuple[jax.Array, Any, Any]:
        """Choose for a batch of raw observations, greedily if `key` is None.

        Returns `(actions, memory, extras)`. `extras` is whatever `update` wants to know about each
        choice, such as its log-probability, or `()`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define act(state, memory, obs, key)")

    def update(
        self, state: Any, batch: Any, key: jax.Array, clock: Clock
    ) -> tuple[Any, dict[str, Any]]:
        """Learn from one batch. Returns the new state and a dict of metrics: scalars or `Mean`s."""
        raise NotImplementedError(
            f"{type(self).__name__} must define update(state, batch, key, clock)"
        )

    def observe(self, state: Any, rollout: Any, clock: Clock) -> Any:
        """The state after seeing new steps, for sources whose batches are not those steps."""
        return state

    def observe_data(self, state: Any, data: Any) -> Any:
        """A fresh state after seeing the whole `Dataset`, from which normalisers are set."""
        return state

    def init_memory(self, state: Any, batch_size: int) -> Any:
        """The memory with which each of `batch_size` episodes starts. Empty unless recurrent."""
        return ()

    def state_value(self, state: Any, memory: Any, obs: Any) -> jax.Array:
        """Optional: the discounted return, in the env's rewards, that it expects after each of a
        batch of raw observations. A curriculum asks for it.
        """
        raise ConfigError(
            f"This env's curriculum needs the agent's values, but {type(self).__name__} has no "
            "state_value(state, memory, obs). Use PPO, PQN, DQN, SAC, TD3 or one of their kin."
        )

    def check(self, action_space: Space) -> None:
        """Raise a `ConfigError` if the agent cannot act in `action_space`."""
        if not isinstance(action_space, self.action_spaces):
            served = " or ".join(kind.__name__ for kind in self.action_spaces)
            raise ConfigError(
                f"{type(self).__name__} needs {served} actions, but these are {action_space}. "
                "Choose another agent."
            )
        if self.needs_bounds and isinstance(action_space, Box):
            bounded = is_scaled(action_space)
            if not (isinstance(bounded, jax.core.Tracer) or np.all(bounded)):
                raise ConfigError(
                    f"{type(self).__name__} needs bounded actions, but the env has {action_space}. "
                    "Give the Box finite bounds, or use PPO."
                )
