"""What one run trains with, checked before anything compiles."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxrl._core import (
    Agent,
    Env,
    HostEnv,
    NoEnv,
    Source,
    Spec,
    Struct,
    checks,
    field,
    fields,
    masks,
)
from jaxrl._core.columns import Column
from jaxrl._core.conventions import DEFAULT, Conventions
from jaxrl._data import needs, scores
from jaxrl._data.dataset import Dataset
from jaxrl._utils.errors import ConfigError
from jaxrl._utils.resources import free_on


class DataLeftOut(NamedTuple):
    """Stands for the data of a stored run that is only to be opened."""

    observation_space: Any
    action_space: Any
    columns: tuple[Column, ...] = ()


class Problem(Struct):
    """It is an argument of the compiled program, not a constant."""

    agent: Agent
    env: Env
    eval_env: Env | None
    data: Any  # as the agent's source prepared it
    spec: Spec = field(static=True)  # made while the bounds of images are no tracers
    replicas: int = field(default=1, static=True)  # that share each iteration
    more_eval_envs: Any = ()  # those after the first, if there are several
    eval_names: tuple[str, ...] = field(default=(), static=True)  # of them all, if they have any
    conventions: Conventions = field(static=True)
    columns: tuple[Column, ...] = field(default=(), static=True)  # of the data's observations
    diagnostics: bool = field(default=False, static=True)

    @classmethod
    def unprepared(
        cls,
        agent: Agent,
        env: Env | None,
        eval_env: checks.EvalEnv,
        data: Any,
        conventions: Conventions = DEFAULT,
        replicas: int = 1,
    ) -> "Problem":
        """Checked, but without its data yet. The envs have passed `checks.check_envs`."""
        source = checks.check_is_agent(agent).source()
        if not isinstance(data, DataLeftOut):
            source.check(env, data)
        names = tuple(eval_env) if isinstance(eval_env, Mapping) else ()
        others = list(map(conventions.env, checks.eval_envs(eval_env)))
        eval_env = others.pop(0) if others else None
        if env is None and eval_env is None and not hasattr(data, "action_space"):
            raise ConfigError("Training needs an env, such as envs.make('CartPole-v1').")
        simulator = eval_env if env is None else env
        env = NoEnv.like(data) if simulator is None else simulator
        env, spec = checks.checked_spec(agent, env, conventions)
        return cls(
            agent=agent,
            env=env,
            eval_env=eval_env,
            data=None,
            spec=spec,
            replicas=replicas,
            more_eval_envs=tuple(others),
            eval_names=names,
            conventions=conventions,
            columns=getattr(data._origin if isinstance(data, Dataset) else data, "columns", ()),
        )

    def prepared(self, data: Any) -> "Problem":
        """With its data. This reads every row."""
        if isinstance(data, DataLeftOut):
            return self
        if isinstance(data, Dataset):
            scores.warn_of_friction(data._origin.name, self.evaluation_env)
            learners = self.agent, *self.agent.all_extensions
            needs_rewards = hasattr(self.agent, "gamma") and not any(
                x.learns_reward for x in learners
            )
            if needs_rewards and needs.lacks_rewards(data) and self.conventions.is_checked:
                raise ConfigError(
                    f"The data has no rewards for {type(self.agent).__name__} to learn from. Give "
                    "it some with jaxrl.data.label_rewards, or clone it with BC."
                )
        prepared = self.source.prepare(self.simulator, data)
        if self.spec.has_mask and isinstance(data, Dataset) and isinstance(data.action, np.ndarray):
            masks.check_actions(self.env.action_space, masks.entry(data.obs), data.action)
        return self.replace(data=prepared)

    @property
    def source(self) -> Source:
        return self.agent.source().for_env(self.env)

    @property
    def share_of_agent(self) -> Agent:
        """The agent that one replica runs."""
        if self.replicas == 1:
            return self.agent
        share = self.source.share(self.replicas)
        try:
            return _shrunk(self.agent, share)
        except ConfigError as error:
            sizes = ", ".join(f"{name}={size}" for name, size in share.items())
            raise ConfigError(f"Each of {self.replicas} devices gets {sizes}. {error}") from error

    def share_of_source(self, agent: Agent) -> Source:
        """The source that one replica runs, from its `share_of_agent`."""
        share = self.source.share(self.replicas) if self.replicas > 1 else {}
        return _shrunk(agent.source(), share).for_env(self.env)

    @property
    def evaluation_env(self) -> Env:
        """Where the policy is evaluated."""
        return self.env if self.eval_env is None else self.eval_env

    @property
    def evaluation_envs(self) -> list[Env]:
        return [self.evaluation_env, *self.more_eval_envs]

    @property
    def acts_on_host(self) -> bool:
        """Whether training itself, and not only evaluation, steps an env in Python."""
        return isinstance(self.env, HostEnv) and self.agent.source().acts

    @property
    def simulator(self) -> Env | None:
        return None if isinstance(self.env, NoEnv) else self.env

    @property
    def label(self) -> str:
        return label([self.agent], [self.simulator])

    def check_training(self) -> None:
        """Raise a `ConfigError` if training or evaluation would not be what the envs describe."""
        if self.conventions.is_checked:
            self.source._check_training(self.env)
            for env in self.evaluation_envs:
                self.for_scoring(env)

    def for_scoring(self, env: Any) -> Any:
        return (
            env._for_scoring() if isinstance(env, HostEnv) and self.conventions.is_checked else env
        )

    def check_memory(self, devices: Sequence[Any]) -> None:
        if (free := free_on(devices)) is not None:
            self.source.check_memory(self.env, free)


def _shrunk(whole: Any, share: dict[str, Any]) -> Any:
    """An agent need not have fields for the sizes of its source."""
    sizes = {spec.name: share[spec.name] for spec in fields(whole) if spec.name in share}
    return whole.replace(**sizes) if sizes else whole


def place(env: Env | None) -> str:
    return "data alone" if env is None else env.name


def label(agents: Sequence[Agent], envs: Sequence[Env | None]) -> str:
    def some(names: Iterable[str], kind: str) -> str:
        distinct = list(dict.fromkeys(names))
        return " and ".join(distinct) if len(distinct) < 3 else f"{len(distinct)} {kind}"

    learners = some((type(agent).__name__ for agent in agents), "agents")
    return f"{learners} on {some(map(place, envs), 'envs')}"
