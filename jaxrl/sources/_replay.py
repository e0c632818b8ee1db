"""The off-policy source."""

import functools
import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxrl._compile import derivatives, draws, scans
from jaxrl._core import Agent, Clock, Env, Mean, Phases, Source, Spec, Struct, field, info
from jaxrl._core.agent import joined, policy_delay
from jaxrl._core.clock import deciding
from jaxrl._utils.errors import ConfigError, unknown
from jaxrl._utils.leaves import size_in_bytes
from jaxrl.sources import _sequences
from jaxrl.sources._buffers import goal_rewards
from jaxrl.sources._buffers import hindsight as _hindsight
from jaxrl.sources._buffers.buffer import LARGEST_SIZE, OPTIONAL, ReplayBuffer
from jaxrl.sources._collecting import resets
from jaxrl.sources._collecting.collector import Collector, check_online, first_memory
from jaxrl.sources._collecting.python_env import HostCollector
from jaxrl.sources._exploration import PinkNoise, RepeatedNoise, WarmUp


class ReplayState(Struct):
    collector: Collector | HostCollector
    buffer: ReplayBuffer


class _Phase(NamedTuple):
    warming: bool
    updates: int
    due: tuple[bool, ...] = ()  # whether each update is a delayed one, over and over


class Replay(Source):
    """Each iteration steps every env once, stores that, and calls `update` on `Transitions`.

    Until `warmup_steps` are stored there are no updates, and with `random_warmup` actions are
    uniform. For priorities, `update` returns each sample's error as the metric `td_error`,
    which is not logged.

    With `sequence_length`, the batches are `Sequences`, which also hold up to `sequence_lookback`
    earlier steps of their episodes. `store` says which of "extras", "info" and "memory" they carry.
    Extras belong to the agent's own actions, so with them no action is random.
    With `pink_noise` or `repeated_noise`, actions are `agent.explore(state, obs, noise)`, for noise
    of unit variance.

    >>> source = sources.Replay(num_envs=8, buffer_size=50_000, batch_size=64, warmup_steps=1000)
    """

    num_envs: int = field(static=True, min=1)
    buffer_size: int = field(static=True, min=1)
    batch_size: int = field(static=True, min=1)
    warmup_steps: int = field(static=True, min=0)
    random_warmup: bool = field(default=True, static=True)
    updates_per_step: float = field(default=1.0, static=True, min=1e-3, max=1e6)
    gamma: float = field(default=0.99, min=0, max=1)
    n_step: int = field(default=1, static=True, min=1)
    prioritized: bool = field(default=False, static=True)
    priority_exponent: float = field(default=0.6, min=0, max=1)
    importance_exponent: float = field(default=0.4, min=0, max=1)  # rises to 1 by the horizon
    sequence_length: int | None = field(default=None, static=True, min=1)
    sequence_lookback: int = field(default=0, static=True, min=0)
    store: tuple[str, ...] = field(default=("info",), static=True)
    hindsight: bool = field(default=False, static=True)
    pink_noise: bool = field(default=False, static=True)
    repeated_noise: bool = field(default=False, static=True)
    #: Whether its sequences are the steps of n-step samples, which extensions sum once shaped.
    _is_unsummed: bool = field(default=False, static=True)
    _phase: _Phase | None = field(default=None, static=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        store = (self.store,) if isinstance(self.store, str) else tuple(self.store)
        object.__setattr__(self, "store", store)
        if others := [name for name in store if name not in OPTIONAL]:
            raise unknown("thing to store", others[0], OPTIONAL)
        if self.pink_noise and self.repeated_noise:
            raise ConfigError("Set only one of pink_noise and repeated_noise.")
        if self._noise and (unavailable := [name for name in store if name != "info"]):
            raise ConfigError(
                f"{self._noise} acts by `explore`, which leaves no {unavailable[0]} to store."
            )
        if self.sequence_lookback and (self.hindsight or self.sequence_length is None):
            raise ConfigError(
                "Sequences that look back, as a transformer's do, need a sequence_length and "
                "hindsight=False."
            )
        self._check_sizes(self.num_envs)

    def _check_sizes(self, columns: int) -> None:
        name = "n_step"
        span = self.n_step
        if self.sequence_length is not None:
            name = (
                "sequence_length with its context" if self.sequence_lookback else "sequence_length"
            )
            span = self.sequence_length + self.sequence_lookback
        each = f"{self.num_envs} envs" if columns == self.num_envs else f"{columns} agents"
        needs = {
            f"num_envs={self.num_envs}": self.num_envs,
            f"batch_size={self.batch_size}": self.batch_size,
            f"warmup_steps={self.warmup_steps}": self.warmup_steps,
            f"{name}={span} of {each}": span * columns,
        }
        for setting, size in needs.items():
            if size > self.buffer_size:
                raise ConfigError(
                    f"buffer_size={self.buffer_size} cannot hold {setting}. Lower that, or raise "
                    f"buffer_size to {max(needs.values())} or more."
                )

    @property
    def steps_per_iteration(self) -> int:
        return self.num_envs

    @property
    def idle_iterations(self) -> int:
        return -(-self.warmup_steps // self.num_envs)

    def share(self, replicas: int) -> dict[str, Any]:
        rounded_up = {n: -(-getattr(self, n) // replicas) for n in ("buffer_size", "warmup_steps")}
        return self._divided(replicas, "num_envs", "batch_size") | rounded_up

    def check(self, env: Env | None, data: Any) -> None:
        env = check_online(env, data)
        self._check_sizes(self.num_envs * (env._agents or 1))
        if self.hindsight:
            _hindsight.check(env)

    def _check_training(self, env: Env) -> None:
        super()._check_training(env)
        if self.hindsight:
            goal_rewards.check(env)

    def check_memory(self, env: Env, available: int) -> None:
        size = min(self.buffer_size, LARGEST_SIZE)
        buffer = jax.eval_shape(lambda: self._empty(env, size, {}))
        per_transition = size_in_bytes(buffer) / size
        needed = self.buffer_size * per_transition
        if needed > available:
            fits = min(int(0.8 * self.buffer_size * available / needed), 10**9)
            fits = round(fits, 2 - len(str(fits)))
            raise ConfigError(
                f"buffer_size={self.buffer_size:_} needs {needed / 2**30:,.1f} GiB, but "
                f"{available / 2**30:,.1f} GiB of memory is free. Lower buffer_size to {fits:_}."
            )

    def init(
        self, agent: Agent, agent_state: Any, env: Env, data: Any, key: jax.Array
    ) -> ReplayState:
        memory = first_memory(agent, agent_state, env, self.num_envs)
        if jax.tree.leaves(memory) and self.sequence_length is None and "memory" not in self.store:
            raise ConfigError(
                "Single transitions hold no memory, so they cannot serve a recurrent agent. Give "
                "Replay a sequence_length, or store=('memory',)."
            )

        if self._noise:
            if jax.tree.leaves(memory) or not hasattr(agent, "explore"):
                raise ConfigError(f"{self._noise} needs an agent with `explore`, and no memory.")
            memory = first_memory(self._explorer(agent, env), agent_state, env, self.num_envs)

        def first_step() -> dict[str, Any]:
            blank = agent.init_memory(agent_state, 1)
            obs = Spec.of(env).zeros()
            found = {"extras": agent.act(agent_state, blank, obs, key)[2], "memory": blank}
            return jax.tree.map(lambda x: x[0], {name: found[name] for name in of_agent})

        of_agent = [name for name in self.store if name != "info"]
        example = jax.eval_shape(first_step) if of_agent else {}
        collector = Collector.start(env, key, self.num_envs, memory)
        return ReplayState(collector=collector, buffer=self._empty(env, self.buffer_size, example))

    def iterate(
        self,
        agent: Agent,
        agent_state: Any,
        source_state: ReplayState,
        env: Env,
        data: Any,
        key: jax.Array,
        clock: Clock,
    ) -> tuple[Any, ReplayState, dict[str, Any]]:
        collect_key, update_key = jax.random.split(key)
        warming = self._phase.warming if self._phase else clock.iteration < self.idle_iterations
        is_random = self.random_warmup and "extras" not in self.store
        actor = self._explorer(agent, env)
        actor = WarmUp(agent=actor, warming=warming, spec=Spec.of(env)) if is_random else actor
        collector, rollout, episodes = source_state.collector.collect(
            env, actor, agent_state, collect_key, length=1
        )
        # The counters come from the clock, which a population shares, so the write is one slice.
        buffer = source_state.buffer._after(clock.iteration)
        if isinstance(collector, HostCollector):
            buffer = buffer._cut(collector.gap_before)
        agent_state = agent.observe(agent_state, rollout, clock)

        def draw(state: Any, buffer: ReplayBuffer, key: jax.Array) -> tuple[Any, jax.Array]:
            return self.sample(state, buffer, env, data, key, clock)

        agent_state, buffer, metrics = self._learn(
            agent, agent_state, buffer._with_step(rollout), draw, update_key, clock
        )
        source_state = ReplayState(collector=collector, buffer=buffer)
        return agent_state, source_state, joined(episodes, metrics)

    def sample(
        self,
        agent_state: Any,
        buffer: ReplayBuffer,
        env: Env,
        data: Any,
        key: jax.Array,
        clock: Clock,
    ) -> tuple[Any, jax.Array]:
        """The batch of one update, and the slots of those of its first samples that are replayed.

        Override it to decide what a batch holds: other rewards, goals or samples.
        """
        correction = self.importance_exponent + (1 - self.importance_exponent) * clock.progress
        if self.sequence_length is None and not self.hindsight:
            return buffer.sample(key, self._replayed, self.gamma, self.n_step, correction)
        key, goal_key = jax.random.split(key) if self.hindsight else (key, None)
        length = self.sequence_length or self.n_step
        window, slots = buffer.sample_sequences(
            key, self._replayed, length, correction, self.sequence_lookback
        )
        if goal_key is not None:
            window = _hindsight.relabelled(env, buffer, slots, window, goal_key)
        is_whole = self.sequence_length is not None
        return window if is_whole else _sequences.as_transitions(window, self.gamma), slots

    @property
    def _noise(self) -> str | None:
        return (
            "Pink noise" if self.pink_noise else "Repeated noise" if self.repeated_noise else None
        )

    def _explorer(self, agent: Agent, env: Env) -> Agent:
        kind = PinkNoise if self.pink_noise else RepeatedNoise
        return kind(agent=agent, spec=Spec.of(env)) if self._noise else agent

    def _empty(self, env: Env, size: int, example: dict[str, Any]) -> ReplayBuffer:
        spec = Spec.of(env)
        example = example | {"info": info.public(info.shapes(env)) if "info" in self.store else ()}
        columns = self.num_envs * spec.num_agents
        return ReplayBuffer.empty(spec, size, columns, self.prioritized, example)

    @property
    def _ratio(self) -> Fraction:
        return Fraction(float(self.updates_per_step)).limit_denominator(1000)

    def _phases(self, agent: Agent, env: Env) -> Phases | None:
        ratio = self._ratio
        delay = policy_delay(agent)
        period = (ratio / delay).denominator
        if type(self).iterate is not Replay.iterate or period > 1000:
            return None

        def phase(iteration: int) -> _Phase:
            updates = range(math.floor(iteration * ratio), math.floor((iteration + 1) * ratio))
            return _Phase(False, len(updates), tuple((i + 1) % delay == 0 for i in updates[:delay]))

        cycle = tuple(map(phase, range(period)))
        return Phases(cycle, _Phase(True, 0), are_short=True, wait=resets.is_costly(env))

    def _updates_before(self, iteration: jax.Array) -> jax.Array:
        """floor(iterations since warm-up x updates_per_step), in integers. It may wrap."""
        whole, part = divmod(self._ratio, 1)
        since = jnp.maximum(iteration - self.idle_iterations, 0)
        cycles, rest = jnp.divmod(since, part.denominator)
        return since * whole + cycles * part.numerator + rest * part.numerator // part.denominator

    @property
    def _replayed(self) -> int:
        return self.batch_size

    def _learn(
        self,
        agent: Agent,
        agent_state: Any,
        buffer: ReplayBuffer,
        draw: Callable[[Any, ReplayBuffer, jax.Array], tuple[Any, jax.Array]],
        key: jax.Array,
        clock: Clock,
    ) -> tuple[Any, ReplayBuffer, dict[str, Mean]]:
        first = self._updates_before(clock.iteration)

        @jax.jit(static_argnums=0)  # so that `eval_shape` and the loop share one trace
        @jax.named_scope("update")
        def update(due: bool | None, i: jax.Array, state: Any, tree: Any) -> tuple[Any, Any, Any]:
            sample_key, update_key = jax.random.split(jax.random.fold_in(key, i))
            now = buffer.replace(priorities=tree)
            counted = clock._replace(update=first + i)
            batch, slots = draw(state, now, sample_key)
            with deciding(counted, policy_delay(agent), due):
                state, metrics = agent.update(state, batch, update_key, counted)
            if self.prioritized:
                if "td_error" not in metrics:
                    raise ConfigError("For priorities, update must return the metric 'td_error'.")
                error = metrics["td_error"][: len(slots)]
                tree = now.prioritize(slots, error, self.priority_exponent).priorities
            return state, tree, {n: Mean.of(m) for n, m in metrics.items() if n != "td_error"}

        def step(due: bool | None, i: jax.Array, carry: tuple[Any, Any, Any]) -> tuple[Any, ...]:
            state, tree, metrics = update(due, i, *carry[:2])
            return state, tree, jax.tree.map(jnp.add, carry[2], metrics)

        phase = self._phase
        zero = jnp.int32(0)
        due = phase.due[0] if phase and phase.due else None
        shapes = update.eval_shape(due, zero, agent_state, buffer.priorities)[2]
        carry = agent_state, buffer.priorities, jax.tree.map(jnp.zeros_like, shapes)
        if phase:
            pattern = scans.pattern(phase.due, phase.updates)
            carry = scans.follow(pattern, step, carry, zero, draws.scan)
        else:
            count = self._updates_before(clock.iteration + 1) - first  # none during warm-up
            turn = functools.partial(step, None)
            most = math.ceil(self._ratio)
            start = carry
            carry = derivatives.through(
                lambda: jax.lax.fori_loop(zero, count, turn, start),
                lambda: derivatives.bounded_loop(zero, count, most, turn, start),
            )
        agent_state, tree, totals = carry
        return agent_state, buffer.replace(priorities=tree), totals
