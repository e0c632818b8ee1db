"""What one run trains with, checked before anything compiles."""

from collections.abc import Sequence
from typing import Any

from jaxrl._core.agent import Agent
from jaxrl._core.env import Env, NoEnv
from jaxrl._core.errors import ConfigError
from jaxrl._core.memory import free_on
from jaxrl._core.struct import Struct
from jaxrl._training import inputs


class Task(Struct):
    """It is an argument of the compiled program, not a constant."""

    agent: Agent
    env: Env
    eval_env: Env | None
    data: Any  # as the agent's source prepared it

    @classmethod
    def make(cls, agent: Agent, env: Env | None, eval_env: Env | None, data: Any) -> "Task":
        """The envs have passed `inputs.check_envs`."""
        if not isinstance(agent, Agent):
            raise ConfigError(
                f"Expected an agent, such as PPO() or preset('ppo').agent, but got {agent!r}."
            )
        source = agent.source()
        source.check(env, data)
        if env is None and eval_env is None and not hasattr(data, "action_space"):
            raise ConfigError("Training needs an env, such as envs.make('CartPole-v1').")
        simulator = eval_env if env is None else env
        env = NoEnv.like(data) if simulator is None else simulator
        inputs.check_agent(agent, env)
        return cls(agent=agent, env=env, eval_env=eval_env, data=source.prepare(simulator, data))

    @property
    def judge(self) -> Env:
        """Where the policy is evaluated."""
        return self.env if self.eval_env is None else self.eval_env

    @property
    def simulator(self) -> Env | None:
        return None if isinstance(self.env, NoEnv) else self.env

    @property
    def label(self) -> str:
        return label(self.agent, self.simulator)

    def check_memory(self, runs: int, devices: Sequence[Any]) -> None:
        if (free := free_on(devices)) is not None:
            self.agent.source().check_memory(self.env, runs, free)


def label(agent: Agent, env: Env | None) -> str:
    return f"{type(agent).__name__} on {'data alone' if env is None else env.name}"
