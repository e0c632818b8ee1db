"""The agent protocol, and the source protocol through which an agent gets its batches."""

from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._core.env import Env
from jaxrl._core.errors import ConfigError
from jaxrl._core.spaces import Box, Discrete, MultiDiscrete, Space, Spec
from jaxrl._core.struct import Struct, fields


class Clock(NamedTuple):
    """How far training has come. It counts iterations, as env steps would overflow int32."""

    iteration: jax.Array
    horizon: jax.Array  # the iteration at which schedules end
    update: jax.Array | None = None  # earlier calls of `update`, if not one per iteration

    @property
    def progress(self) -> jax.Array:
        """0 at the start of training, rising to 1 at the horizon and staying there."""
        return jnp.minimum(self.iteration / self.horizon, 1.0)

    def every(self, period: int) -> jax.Array:
        """True at each `period`-th update. A `cond` on it stays a branch across a population."""
        return (self.iteration if self.update is None else self.update) % period == period - 1


class Mean(NamedTuple):
    """A metric with a weight, for what does not happen once per iteration (episodes, say)."""

    total: jax.Array
    weight: jax.Array

    @classmethod
    def of(cls, metric: Any) -> "Mean":
        """A `Mean`, or a plain value with a weight of 1, in float32."""
        return cls(*map(jnp.float32, metric if isinstance(metric, Mean) else (metric, 1)))


class Agent(Struct):
    """A learning algorithm: hyperparameters as fields, and pure functions of an explicit state.

    An agent owns no env, buffer or loop, and needs no registration. `agents/ppo.py` is an example
    to copy. Actions are in agent units: [-1, 1] spans a `Box`.
    """

    #: The kinds of action space that the agent serves.
    action_spaces: ClassVar[tuple[type, ...]] = (Discrete, MultiDiscrete, Box)
    #: Whether box actions need finite bounds, as they do for an agent that never leaves [-1, 1].
    needs_bounds: ClassVar[bool] = False
    #: The fields of the state that `init=` takes from an earlier run. Dots reach inside.
    weights: ClassVar[tuple[str, ...]] = ("params",)

    def source(self) -> "Source":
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

    def check(self, action_space: Space) -> None:
        """Raise a `ConfigError` if the agent cannot act in `action_space`."""
        if not isinstance(action_space, self.action_spaces):
            served = " or ".join(kind.__name__ for kind in self.action_spaces)
            raise ConfigError(
                f"{type(self).__name__} needs {served} actions, but these are {action_space}. "
                "Choose another agent."
            )
        if self.needs_bounds and isinstance(action_space, Box):
            bounds = action_space.low, action_space.high
            if not all(isinstance(b, jax.core.Tracer) or np.isfinite(b).all() for b in bounds):
                raise ConfigError(
                    f"{type(self).__name__} needs bounded actions, but the env has {action_space}. "
                    "Give the Box finite bounds, or use PPO."
                )


class Source(Struct):
    """Feeds an agent. One iteration gathers experience and calls the agent's `update`.

    Derive cursors and gates from `clock`, not from the source's state: a population shares one
    clock, so a `cond` on it stays a branch and a write at it stays a slice.
    """

    #: Whether `iterate` steps the env.
    acts: ClassVar[bool] = True

    @classmethod
    def of(cls, agent: Agent) -> Self:
        """The source set by the agent's fields of the same names."""
        return cls(
            **{f.name: getattr(agent, f.name) for f in fields(cls) if hasattr(agent, f.name)}
        )

    def for_env(self, env: Env) -> Self:
        """This source, with the sizes that follow from the env. The loop calls it first."""
        return self

    @property
    def steps_per_iteration(self) -> int:
        """How much of the `steps` budget one iteration spends."""
        raise NotImplementedError

    @property
    def idle_iterations(self) -> int:
        """How many iterations pass before the first update."""
        return 0

    def share(self, replicas: int) -> dict[str, Any]:
        """The agent's fields that shrink when `replicas` split an iteration, and their values."""
        raise ConfigError(f"{type(self).__name__} cannot be split over devices. Leave out devices.")

    def _divided(self, replicas: int, *names: str) -> dict[str, Any]:
        for name in names:
            if (size := getattr(self, name)) % replicas:
                raise ConfigError(
                    f"{name}={size} cannot be split over {replicas} devices. Try "
                    f"{size + -size % replicas}."
                )
        return {name: getattr(self, name) // replicas for name in names}

    def check_memory(self, env: Env, available: int) -> None:
        """Raise a `ConfigError` if the source's state exceeds `available` bytes."""

    def check(self, env: Env | None, data: Any) -> None:
        """Raise a `ConfigError` if the source cannot run on this env and data."""

    def prepare(self, env: Env | None, data: Any) -> Any:
        """`data` as the methods below get it. It is prepared once, and a population shares it."""
        return data

    def introduce(self, agent: Agent, agent_state: Any, data: Any) -> Any:
        """The agent's fresh state, after it has seen what it should of `data`."""
        return agent_state

    def init(self, agent: Agent, agent_state: Any, env: Env, data: Any, key: jax.Array) -> Any:
        """The source's own state."""
        raise NotImplementedError

    def iterate(
        self,
        agent: Agent,
        agent_state: Any,
        source_state: Any,
        env: Env,
        data: Any,
        key: jax.Array,
        clock: Clock,
    ) -> tuple[Any, Any, dict[str, Any]]:
        """Returns the agent's state, the source's state, and metrics (scalars or `Mean`s)."""
        raise NotImplementedError
