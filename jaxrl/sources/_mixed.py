"""The sources that give both the agent's own steps and those of a data set."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxrl._core import Agent, Clock, Env, field
from jaxrl._data.dataset import fitted
from jaxrl._utils.errors import ConfigError
from jaxrl.sources import _lookahead
from jaxrl.sources._buffers.buffer import ReplayBuffer
from jaxrl.sources._offline import batch_of, check_data
from jaxrl.sources._on_policy import Rollouts
from jaxrl.sources._replay import Replay
from jaxrl.sources._rollout import Rollout, where_rows


class Mixed(Replay):
    """`Replay`, with the fraction `offline_share` of each batch drawn uniformly from a `Dataset`.

    Those samples come last, span one step or one sequence, and have a weight of 1. A batch has
    the keys of the info that both parts have. A fraction of 0 needs no data. `with_extras` is as
    for `Offline`, and those of the replayed samples are all zero.

    >>> source = sources.Mixed.of(agents.SAC()).replace(offline_share=0.25)
    """

    offline_share: float = field(default=0.5, static=True, min=0, max=1)
    with_extras: tuple[str, ...] = field(default=(), static=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        _lookahead.check_names(self.with_extras, self.sequence_length)
        if self.with_extras and not self.offline_share:
            raise ConfigError(
                f"{self.with_extras[0]} comes from a data set, but offline_share=0 draws from none."
            )
        if self.offline_share and self._replayed in (0, self.batch_size):
            raise ConfigError(
                f"offline_share={self.offline_share} of batch_size={self.batch_size} leaves no "
                f"{'offline' if self._replayed else 'online'} sample. Try 0.5."
            )
        if self.offline_share and self.sequence_lookback:
            raise ConfigError("A data set's sequences do not look back. Set sequence_lookback=0.")
        if self.offline_share and (unavailable := sorted({"extras", "memory"} & set(self.store))):
            raise ConfigError(f"A data set holds no {unavailable[0]}, so Mixed cannot store it.")

    @property
    def _replayed(self) -> int:
        return self.batch_size - round(self.offline_share * self.batch_size)

    def check(self, env: Env | None, data: Any) -> None:
        super().check(env, None)
        if self.offline_share or data is not None:
            check_data(data, self)

    def prepare(self, env: Env | None, data: Any) -> Any:
        return None if data is None else fitted(data, env)

    def introduce(self, agent: Agent, agent_state: Any, data: Any) -> Any:
        return agent_state if data is None else agent.observe_data(agent_state, data)

    def sample(
        self,
        agent_state: Any,
        buffer: ReplayBuffer,
        env: Env,
        data: Any,
        key: jax.Array,
        clock: Clock,
    ) -> tuple[Any, jax.Array]:
        if not self.offline_share:
            return super().sample(agent_state, buffer, env, data, key, clock)
        online_key, offline_key = jax.random.split(key)
        online, slots = super().sample(agent_state, buffer, env, data, online_key, clock)
        size = self.batch_size - self._replayed
        rows = jax.random.randint(offline_key, (size,), 0, len(data), jnp.int32)
        offline = batch_of(data, rows, env, self)
        if self.with_extras:
            rest = {
                n: jnp.zeros_like(x, shape=(self._replayed, *x.shape[1:]))
                for n, x in offline.extras.items()
            }
            online = online.replace(extras=rest)

        def joined(*parts: jax.Array) -> jax.Array:  # Time comes first, but not in a weight.
            return jnp.concatenate(parts, int(bool(self.sequence_length) and parts[0].ndim > 1))

        return jax.tree.map(joined, *_with_common_info(online, offline)), slots


class Demonstrated(Replay):
    """`Replay` of `Sequences`, of which some are from a `Dataset` if one is given, as in MoDem.

    Their share is `offline_share` at first, and falls to a third of that by half of the run. They
    come last, and the batch's `extras["is_demonstration"]` marks their steps.

    >>> source = sources.Demonstrated.of(agents.SAC(), sequence_length=3)
    """

    offline_share: float = field(default=0.75, min=0, max=1)
    sequence_length: int = field(static=True, min=1)

    with_extras: ClassVar[tuple[str, ...]] = ()
    prioritized: ClassVar[bool] = False  # type: ignore[misc]
    sequence_lookback: ClassVar[int] = 0  # type: ignore[misc]
    store: ClassVar[tuple[str, ...]] = ("info",)  # type: ignore[misc]

    def check(self, env: Env | None, data: Any) -> None:
        super().check(env, None)
        if data is not None:
            check_data(data, self)

    prepare = Mixed.prepare
    introduce = Mixed.introduce

    def sample(
        self,
        agent_state: Any,
        buffer: ReplayBuffer,
        env: Env,
        data: Any,
        key: jax.Array,
        clock: Clock,
    ) -> tuple[Any, jax.Array]:
        online_key, offline_key = jax.random.split(key)
        online, slots = super().sample(agent_state, buffer, env, data, online_key, clock)
        if data is None:
            return online, slots
        rows = jax.random.randint(offline_key, slots.shape, 0, len(data), jnp.int32)
        share = self.offline_share * jnp.maximum(1 - 4 / 3 * clock.progress, 1 / 3)
        is_shown = jnp.arange(len(slots), 0, -1) <= share * len(slots)
        is_shown = jax.lax.broadcast(is_shown, [self.sequence_length])
        parts = _with_common_info(batch_of(data, rows, env, self), online)
        batch = where_rows(is_shown, *(x.replace(weight=()) for x in parts))
        return batch.replace(weight=online.weight, extras={"is_demonstration": is_shown}), slots


def _with_common_info(first: Any, second: Any) -> list[Any]:
    both = [name for name in first.info if name in second.info]
    return [x.replace(info={n: x.info[n] for n in both} or ()) for x in (first, second)]


class WithDemonstrations(Rollouts):
    """`Rollouts` whose `info["demonstrations"]` are as many `Transitions` from a `Dataset`."""

    # What `batch_of` reads.
    gamma: ClassVar[float] = 1.0
    sequence_length: ClassVar[None] = None
    with_extras: ClassVar[tuple[str, ...]] = ()

    def check(self, env: Env | None, data: Any) -> None:
        super().check(env, None)
        check_data(data, self)

    def prepare(self, env: Env | None, data: Any) -> Any:
        return fitted(data, env)

    def _batch(self, rollout: Rollout, env: Env, data: Any, key: jax.Array) -> Rollout:
        key = jax.random.fold_in(key, 2**29)
        rows = jax.random.randint(key, (rollout.reward.size,), 0, len(data), jnp.int32)
        shown = batch_of(data, rows, env, self)
        return rollout.replace(info=dict(rollout.info) | {"demonstrations": shown})
