"""The source protocol, through which an agent gets its batches."""

from collections.abc import Hashable
from typing import Any, ClassVar, NamedTuple, Self

import jax

from jaxrl._core.clock import Clock
from jaxrl._core.env import Env
from jaxrl._core.struct import Struct, fields
from jaxrl._utils.errors import ConfigError

Agent = Any  # a `jaxrl.Agent`, whose module imports this one


class Phases(NamedTuple):
    """What gates the work of each iteration, known ahead so that an accelerator need not ask.

    A phase is any constant from which `Source._in_phase` makes a source that does not branch.
    """

    cycle: tuple[Hashable, ...]  # of the iterations after the warm-up, over and over
    warm_up: Hashable = None  # of the first `idle_iterations`, unless those follow the cycle too
    are_short: bool = False  # whether iterations are single steps, of which a block should run many
    wait: bool = False  # whether each waits for the host anyway, so that blocks would gain little


class Source(Struct):
    """Feeds an agent. One iteration gathers experience and calls the agent's `update`.

    Derive cursors and gates from `clock`, not from the source's state: a population shares one
    clock, so a `cond` on it stays a branch and a write at it stays a slice.

    >>> class Twice(sources.Rollouts):
    ...     def iterate(self, agent, agent_state, collector, env, data, key, clock):
    ...         first, second = jax.random.split(key)
    ...         collector, rollout, episodes = collector.collect(
    ...             env, agent, agent_state, first, self.rollout_length
    ...         )
    ...         for each in jax.random.split(second):
    ...             agent_state, metrics = agent.update(agent_state, rollout, each, clock)
    ...         return agent_state, collector, episodes | metrics
    >>> class Eager(agents.PPO):
    ...     def source(self):
    ...         return Twice.of(self)
    >>> eager = jaxrl.train(Eager(), env, steps=10_000)
    """

    #: Whether `iterate` steps the env.
    acts: ClassVar[bool] = True

    @classmethod
    def of(cls, agent: Agent, **settings: Any) -> Self:
        """The source set by `settings`, and otherwise by the agent's fields of the same names.

        `gamma` may also be called `discount`, `discounting` or `discount_factor`.
        """
        names = [spec.name for spec in fields(cls)]
        settings = {name: getattr(agent, name) for name in names if hasattr(agent, name)} | settings
        if "gamma" in names and "gamma" not in settings:
            settings |= _discount_of(agent, cls.__name__)
        return cls(**settings)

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
        """The fields, its own and the agent's, that shrink among `replicas`, and their values."""
        raise ConfigError(f"{type(self).__name__} cannot be split over devices. Leave out devices.")

    def _divided(self, replicas: int, *names: str) -> dict[str, Any]:
        for name in names:
            if (size := getattr(self, name)) % replicas:
                raise ConfigError(
                    f"{name}={size} cannot be split over {replicas} devices. Try "
                    f"{size + -size % replicas}."
                )
        return {name: getattr(self, name) // replicas for name in names}

    def _phases(self, agent: Agent, env: Env) -> Phases | None:
        """None if they are not known, and each iteration must decide by the clock."""
        return None

    def _in_phase(self, phase: Hashable) -> Self:
        """A source with phases other than None has the static field `_phase`."""
        return self.replace(_phase=phase)

    def _check_training(self, env: Env) -> None:
        """What takes more than `check`'s glance, and only bears on a run that is to train."""
        if self.acts and env._is_self_play:
            raise ConfigError(
                f"In self-play one agent takes both sides of {env.name}, which this one would take "
                "for allies. Use Gumbel, or an opponent such as 'random' or a Policy."
            )
        if self.acts:
            env._check_training()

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


def _discount_of(agent: Agent, source: str) -> dict[str, Any]:
    found = [spec.name for spec in fields(agent) if "gamma" in spec.name or "discount" in spec.name]
    if found in (["discount"], ["discounting"], ["discount_factor"]):
        return {"gamma": getattr(agent, found[0])}
    if found:
        raise ConfigError(
            f"{type(agent).__name__} has {' and '.join(found)}, but no field gamma. Say what "
            f"discounts its batches: {source}.of(self, gamma=self.{found[0]})."
        )
    return {}
