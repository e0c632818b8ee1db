"""What an env's `update_carry` is told of the agent's values."""

import dataclasses
from typing import Any

import jax

from jaxrl._core import field
from jaxrl.sources._collecting.stepping import StandIn
from jaxrl.sources._rollout import Rollout, where_rows


@dataclasses.dataclass(frozen=True, eq=False)
class Critic:
    """The agent's `state_value`. Nothing is computed unless it is asked for."""

    agent: Any
    state: Any

    @classmethod
    def of(cls, actor: Any, state: Any) -> "Critic":
        return cls.of(actor.agent, state) if isinstance(actor, StandIn) else cls(actor, state)

    @property
    def gamma(self) -> Any:
        return self.agent.gamma

    def at_start(self, obs: Any) -> jax.Array:
        """The values of a batch of episodes' first observations."""
        memory = self.agent.init_memory(self.state, len(jax.tree.leaves(obs)[0]))
        return self._value(memory, obs)

    def along(self, rollout: Rollout) -> tuple[jax.Array, jax.Array]:
        """The value of each `obs` and of each `next_obs`, shaped (time, env)."""

        def step(memory: Any, now: Rollout) -> tuple[Any, tuple[jax.Array, jax.Array]]:
            after = self.agent.act(self.state, memory, now.obs, None)[1]
            values = self._value(memory, now.obs), self._value(after, now.next_obs)
            return where_rows(now.done, blank, after), values

        blank = self.agent.init_memory(self.state, rollout.reward.shape[1])
        if jax.tree.leaves(blank):
            return jax.lax.scan(step, rollout.memory, rollout.replace(memory=()))[1]
        ahead = rollout.replace(obs=rollout.next_obs)
        return rollout.values(self.at_start), ahead.values(self.at_start)

    def _value(self, memory: Any, obs: Any) -> jax.Array:
        value: jax.Array = self.agent.state_value(self.state, memory, obs)
        return jax.lax.stop_gradient(value)


class WithCritic(Rollout):
    critic: Critic = field(static=True)
