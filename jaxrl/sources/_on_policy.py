"""The on-policy source."""

from typing import Any

import jax

from jaxrl._core import Agent, Clock, Env, Phases, Source, field
from jaxrl._core.agent import joined
from jaxrl.sources._collecting import resets
from jaxrl.sources._collecting.collector import Collector, check_online, first_memory
from jaxrl.sources._rollout import Rollout


class Rollouts(Source):
    """Each iteration collects one fresh `Rollout` and hands it to the agent's `update`.

    >>> sources.Rollouts(num_envs=16, rollout_length=64).steps_per_iteration
    1024
    """

    num_envs: int = field(static=True, min=1)
    rollout_length: int = field(static=True, min=1)

    @property
    def steps_per_iteration(self) -> int:
        return self.num_envs * self.rollout_length

    def share(self, replicas: int) -> dict[str, Any]:
        return self._divided(replicas, "num_envs")

    def check(self, env: Env | None, data: Any) -> None:
        check_online(env, data)

    def _phases(self, agent: Agent, env: Env) -> Phases:
        return Phases(cycle=(None,), wait=resets.is_costly(env))

    def _actor(self, agent: Agent) -> Agent:
        return agent

    def _batch(self, rollout: Rollout, env: Env, data: Any, key: jax.Array) -> Rollout:
        return rollout

    def init(
        self, agent: Agent, agent_state: Any, env: Env, data: Any, key: jax.Array
    ) -> Collector:
        memory = first_memory(agent, agent_state, env, self.num_envs)
        return Collector.start(env, key, self.num_envs, memory)

    def iterate(
        self,
        agent: Agent,
        agent_state: Any,
        source_state: Collector,
        env: Env,
        data: Any,
        key: jax.Array,
        clock: Clock,
    ) -> tuple[Any, Collector, dict[str, Any]]:
        collect_key, update_key = jax.random.split(key)
        collector, rollout, episodes = source_state.collect(
            env, self._actor(agent), agent_state, collect_key, self.rollout_length
        )
        batch = self._batch(rollout, env, data, update_key)
        with jax.named_scope("update"):
            agent_state, metrics = agent.update(agent_state, batch, update_key, clock)
        return agent_state, collector, joined(episodes, metrics)
