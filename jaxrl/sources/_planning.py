"""Sources for agents that use the simulator themselves."""

from typing import Any

import jax

from jaxrl._core import Agent, Clock, Env, HostEnv, Phases, Source, field
from jaxrl._core.env import reset_batch
from jaxrl._utils.errors import ConfigError
from jaxrl.sources._collecting.collector import check_online
from jaxrl.sources._collecting.stepping import Planner
from jaxrl.sources._on_policy import Rollouts


class Planning(Rollouts):
    """`Rollouts` whose `(actions, extras)` are from `agent.plan(state, obs, env_state, step, key)`.

    `step(key, env_state, actions)` is the env's own, for a batch and in agent units. What the agent
    simulates with it does not count in the budget, and knows nothing of the episode limit. With
    `with_info=True` it also returns the info. In self-play, that has "turn_passes" where the next
    observation is the opponent's, whose value then counts against the player who has moved.

    >>> sources.Planning(num_envs=16, rollout_length=64).steps_per_iteration
    1024
    """

    def check(self, env: Env | None, data: Any) -> None:
        _check_in_jax(env, data, "search cannot try out steps in it")

    def _check_training(self, env: Env) -> None:
        env._check_training()

    def _actor(self, agent: Agent) -> Agent:
        return Planner(agent=agent)


class Instances(Source):
    """Each iteration hands `update` the first observations of `num_envs` new episodes.

    It is for an agent that solves such a problem whole. Each counts as one step of the budget.

    >>> sources.Instances(num_envs=64).steps_per_iteration
    64
    """

    num_envs: int = field(static=True, min=1)

    @property
    def steps_per_iteration(self) -> int:
        return self.num_envs

    def share(self, replicas: int) -> dict[str, Any]:
        return self._divided(replicas, "num_envs")

    def check(self, env: Env | None, data: Any) -> None:
        _check_in_jax(env, data, "the compiled program cannot draw its problems")

    def _phases(self, agent: Agent, env: Env) -> Phases:
        return Phases(cycle=(None,))

    def init(self, agent: Agent, agent_state: Any, env: Env, data: Any, key: jax.Array) -> Any:
        return ()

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
        start_key, update_key = jax.random.split(key)
        obs, _ = reset_batch(env, jax.random.split(start_key, self.num_envs))
        with jax.named_scope("update"):
            agent_state, metrics = agent.update(agent_state, obs, update_key, clock)
        return agent_state, source_state, metrics


def _check_in_jax(env: Env | None, data: Any, otherwise: str) -> None:
    if isinstance(env := check_online(env, data), HostEnv):
        raise ConfigError(f"{env.name} steps in Python, so {otherwise}. Use an env in JAX, or PPO.")
    if env._agents is not None:
        raise ConfigError(f"{env.name} has several agents, which this one cannot serve. Use PPO.")
