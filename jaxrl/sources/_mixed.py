"""The source that draws from both a replay buffer and a data set."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl._core.agent import Agent, Clock
from jaxrl._core.env import Env
from jaxrl._core.errors import ConfigError
from jaxrl._core.struct import field
from jaxrl._data.dataset import fitted
from jaxrl.sources._buffer import ReplayBuffer, Transitions
from jaxrl.sources._offline import check_data, transitions
from jaxrl.sources._replay import Replay


class Mixed(Replay):
    """`Replay`, with the fraction `offline_share` of each batch drawn uniformly from a `Dataset`.

    Those samples come last, span one step and have a weight of 1. A fraction of 0 needs no data.

    >>> source = sources.Mixed.of(agents.SAC()).replace(offline_share=0.25)
    """

    offline_share: float = field(default=0.5, static=True, min=0, max=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.offline_share and self._replayed in (0, self.batch_size):
            raise ConfigError(
                f"offline_share={self.offline_share} of batch_size={self.batch_size} leaves no "
                f"{'offline' if self._replayed else 'online'} sample. Try 0.5."
            )

    @property
    def _replayed(self) -> int:
        return self.batch_size - round(self.offline_share * self.batch_size)

    def check(self, env: Env | None, data: Any) -> None:
        super().check(env, None)
        if self.offline_share or data is not None:
            check_data(data)

    def prepare(self, env: Env | None, data: Any) -> Any:
        return None if data is None else fitted(data, env)

    def introduce(self, agent: Agent, agent_state: Any, data: Any) -> Any:
        return agent_state if data is None else agent.observe_data(agent_state, data)

    def _draw(
        self, env: Env, data: Any, clock: Clock, buffer: ReplayBuffer, key: jax.Array
    ) -> tuple[Transitions, jax.Array]:
        if not self.offline_share:
            return super()._draw(env, data, clock, buffer, key)
        online_key, offline_key = jax.random.split(key)
        online, slots = super()._draw(env, data, clock, buffer, online_key)
        size = self.batch_size - self._replayed
        rows = jax.random.randint(offline_key, (size,), 0, len(data), jnp.int32)
        offline = transitions(data, rows, env, self.gamma)
        return jax.tree.map(lambda *parts: jnp.concatenate(parts), online, offline), slots
