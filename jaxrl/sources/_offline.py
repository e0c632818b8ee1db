"""The source that draws from a data set."""

import math
import os
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._core import Agent, Clock, Env, Mean, NoEnv, Phases, Source, Struct, field
from jaxrl._core.agent import policy_delay
from jaxrl._core.clock import deciding
from jaxrl._core.spec import to_agent_action
from jaxrl._data.arrays import copy_rows
from jaxrl._data.dataset import Dataset, fitted
from jaxrl._data.rows import COLUMNS
from jaxrl._utils.errors import ConfigError
from jaxrl.parts import batches
from jaxrl.sources import _lookahead, _sequences
from jaxrl.sources._rollout import Rollout
from jaxrl.sources._transitions import Transitions

_HELD_OUT_PERIOD = 10  # updates per held-out batch


class Split(Struct):
    data: Dataset
    order: Any = None  # the rows to train on, then those held out; None if all are trained on
    trained: Any = None  # how many are
    ends: Any = ()  # the last row of each row's episode, for a source that needs those


class _Phase(NamedTuple):
    due: bool  # whether the update is a delayed one
    measures: bool  # on a held-out batch


class Offline(Source):
    """Each iteration calls `update` once, on `Transitions` drawn uniformly from a `Dataset`.

    With no env, a fraction `held_out` of the episodes is not trained on. The metrics that `update`
    gives on those are logged as `held_out_<name>`. With `sequence_length`, the batches are
    `Sequences`, with no memory.

    `with_extras` fills the `extras` of `Transitions` from the later steps of their episodes:

    - "next_action", with "has_next_action", which is False at an episode's last step.
    - "return_to_go", discounted, with "discount_sum": that of rewards which are all 1. Past a time
      limit, or past 1,000 steps, the last reward is taken to go on for ever, unless `gamma` is 1.

    >>> source = sources.Offline(batch_size=256, gamma=0.99)
    """

    batch_size: int = field(static=True, min=1)
    gamma: float = field(default=0.99, min=0, max=1)
    held_out: float = field(default=0.1, static=True, min=0, max=0.5)
    sequence_length: int | None = field(default=None, static=True, min=1)
    with_extras: tuple[str, ...] = field(default=(), static=True)
    _phase: _Phase | None = field(default=None, static=True)

    acts = False

    def __post_init__(self) -> None:
        super().__post_init__()
        _lookahead.check_names(self.with_extras, self.sequence_length)

    @property
    def steps_per_iteration(self) -> int:
        return 1

    def share(self, replicas: int) -> dict[str, Any]:
        return self._divided(replicas, "batch_size")

    def check(self, env: Env | None, data: Any) -> None:
        check_data(data, self)

    def prepare(self, env: Env | None, data: Dataset) -> Split:
        if env is not None or not self.held_out:
            return self._whole(data if env is None else fitted(data, env))
        if len(data) < 2:
            raise ConfigError("One transition leaves none to hold out. Pass held_out=0.")
        xp: Any = np if isinstance(data._last, np.ndarray) else jnp
        # Evenly spaced episodes, since logs often improve with time. If too few, the last rows.
        spacing = round(1000 * self.held_out) or 1
        episode = (xp.cumsum(data._last) - data._last) % 1000
        held = (episode + 1) * spacing // 1000 > episode * spacing // 1000
        tail = xp.arange(len(data)) >= len(data) - max(1, int(self.held_out * len(data)))
        held = xp.where(held.any(), held, tail)
        order = xp.argsort(held, stable=True)
        order = copy_rows(order, np.int32) if xp is np else order
        return self._whole(data).replace(order=order, trained=(~held).sum(dtype=np.int32))

    def _whole(self, data: Dataset) -> Split:
        return Split(data=data)

    def _phases(self, agent: Agent, env: Env) -> Phases | None:
        if type(self).iterate is not Offline.iterate or type(self).prepare is not Offline.prepare:
            return None
        delay = policy_delay(agent)
        holds_out = isinstance(env, NoEnv) and self.held_out > 0
        cycle = tuple(
            _Phase((i + 1) % delay == 0, holds_out and i % _HELD_OUT_PERIOD == 0)
            for i in range(math.lcm(delay, _HELD_OUT_PERIOD if holds_out else 1))
        )
        return Phases(cycle, are_short=True)

    def introduce(self, agent: Agent, agent_state: Any, data: Split) -> Any:
        return agent.observe_data(agent_state, data.data)

    def init(self, agent: Agent, agent_state: Any, env: Env, data: Any, key: jax.Array) -> Any:
        if jax.tree.leaves(agent.init_memory(agent_state, 1)) and self.sequence_length is None:
            raise ConfigError(
                "Single transitions hold no memory, so they cannot serve a recurrent agent. Give "
                "Offline a sequence_length."
            )
        return ()

    def _rows(self, data: Split, span: Any, key: jax.Array) -> jax.Array:
        """From those in this `span` of `data.order`."""
        rows = jax.random.randint(key, (self.batch_size,), span[0], span[1], jnp.int32)
        return rows if data.order is None else batches.take(data.order, rows)

    def _batch(self, data: Split, span: Any, env: Env, key: jax.Array) -> Any:
        return batch_of(data.data, self._rows(data, span, key), env, self)

    def iterate(
        self,
        agent: Agent,
        agent_state: Any,
        source_state: Any,
        env: Env,
        data: Split,
        key: jax.Array,
        clock: Clock,
    ) -> tuple[Any, Any, dict[str, Any]]:
        @jax.jit(static_argnums=0)  # so that both uses share one trace
        @jax.named_scope("update")
        def update(due: bool | None, key: jax.Array, span: Any, clock: Clock) -> tuple[Any, Any]:
            sample_key, update_key = jax.random.split(key)
            batch = self._batch(data, span, env, sample_key)
            with deciding(clock, policy_delay(agent), due):
                state, metrics = agent.update(agent_state, batch, update_key, clock)
            return state, {n: Mean.of(m) for n, m in metrics.items() if n != "td_error"}

        def measure(key: jax.Array) -> dict[str, Mean]:
            # The state that this returns is dropped, so its gradients are never computed. An
            # `update` of -1 makes `clock.every` true, so that delayed losses are measured too.
            now = clock._replace(update=jnp.int32(-1))
            return update(True if phase else None, key, (trained, size), now)[1]

        def skip(_: jax.Array) -> dict[str, Mean]:
            return jax.tree.map(jnp.zeros_like, metrics)

        size = jnp.int32(len(data.data))
        train_key, held_key = jax.random.split(key)
        trained = size if data.order is None else data.trained
        phase = self._phase
        now = clock._replace(update=clock.iteration)
        state, metrics = update(
            phase.due if phase else None, train_key, (jnp.int32(0), trained), now
        )
        if data.order is not None:
            if phase:
                held = (measure if phase.measures else skip)(held_key)
            else:
                held = jax.lax.cond(
                    clock.iteration % _HELD_OUT_PERIOD == 0, measure, skip, held_key
                )
            metrics |= {f"held_out_{name}": value for name, value in held.items()}
        return state, source_state, metrics


def check_data(data: Any, source: Any) -> None:
    if not isinstance(data, Dataset):
        path = repr(str(data)) if isinstance(data, str | os.PathLike) else "FILE"
        raise ConfigError(
            f"This agent learns from a data set: pass data=jaxrl.data.load({path}) (--data), "
            "or use Dataset.from_arrays."
        )
    if (length := source.sequence_length or 0) > len(data):
        raise ConfigError(
            f"sequence_length={length} is longer than the data, of {len(data)} steps."
        )
    _lookahead.check(data, source.with_extras)


def batch_of(data: Dataset, rows: jax.Array, env: Env, source: Any) -> Any:
    """`Transitions` of these rows, or the `Sequences` that start at them."""
    gamma = source.gamma
    length = source.sequence_length
    steps = Rollout(**{name: getattr(data, name) for name in COLUMNS}, info=data.info or ())
    weight = jnp.ones(len(rows), jnp.float32)
    if length is not None:
        places = rows[None] + jnp.arange(length, dtype=jnp.int32)[:, None]
        window = _sequences.gathered(steps, places, _lookahead.ends_at(data, places), weight)
        return window.replace(action=to_agent_action(env.action_space, window.action))
    steps = batches.take(steps, rows)
    return Transitions(
        obs=steps.obs,
        action=to_agent_action(env.action_space, steps.action),
        reward=steps.reward,
        next_obs=steps.next_obs,
        discount=jnp.where(steps.terminated, 0, jnp.float32(gamma)),
        weight=weight,
        info=steps.info,
        extras=_lookahead.extras(data, rows, env, gamma, source.with_extras),
    )
