"""Runs the hooks of an agent's extensions, and refuses an agent that would skip one."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from jaxrl._core import Box, Clock, Source, Spec, fields
from jaxrl._core.struct import field_types, with_attributes
from jaxrl._utils import limits
from jaxrl._utils.errors import ConfigError
from jaxrl.extensions._base import HOOKS, Extension
from jaxrl.parts import batches, schedules
from jaxrl.parts.updates import Metrics, Obs
from jaxrl.sources import Replay, Rollout, Rollouts, Sequences, Transitions

if TYPE_CHECKING:
    import distrax

_STREAM = 2**31  # folded into the agent's key, far from the numbers that splitting it uses
_WHY_SKIPPED = {
    "observe": "it takes no env steps in rollouts",
    "rewards": "its losses do not all follow the batch's rewards",
    "advantages": "only PPO and its kin have them, through `extension_advantages`",
    "loss": "its actor's loss does not go through `with_extension_loss`",
    "update": "its batches hold no steps",
}


def checked(given: Any) -> tuple[Extension, ...]:
    if not isinstance(given, tuple | list) or not all(isinstance(x, Extension) for x in given):
        raise ConfigError(
            f"extensions={limits.shown(given)} must be a tuple of extensions, as in (Novelty(),)."
        )
    return tuple(given)


def bound(agent: Any) -> list[Extension]:
    """The agent's extensions, each of which knows it."""
    return [with_attributes(each, agent=agent) for each in agent.all_extensions]


def check(agent: Any) -> None:
    """Raise a `ConfigError` if the agent is known to skip a hook before it is traced."""
    has_steps = isinstance(agent.source(), Rollouts | Replay)
    served = {hook for hook in agent.extension_hooks if has_steps or hook != "observe"}
    _refuse_others(bound(agent), served)
    for each in bound(agent):
        each.check()
    if _sums_before_hooks(agent, agent.source()):
        raise ConfigError(
            f"{type(agent).__name__} sums the rewards of n_step steps before its extensions can "
            "shape each. Return its source through self.extension_source, or set n_step=1."
        )


def source(agent: Any, found: Source) -> Source:
    for each in bound(agent):
        found = each.source(found)
    if isinstance(found, Replay) and _sums_before_hooks(agent, found):
        return found.replace(sequence_length=found.n_step, _is_unsummed=True)
    return found


def _sums_before_hooks(agent: Any, source: Source) -> bool:
    sums = isinstance(source, Replay) and source.n_step > 1 and source.sequence_length is None
    return sums and any("rewards" in each.hooks for each in bound(agent))


def _refuse_others(extensions: list[Extension], served: set[str]) -> None:
    for each in extensions:
        if skipped := [hook for hook in HOOKS if hook in each.hooks - served]:
            raise ConfigError(
                f"{type(each.agent).__name__} would skip the hook `{skipped[0]}` of "
                f"{type(each).__name__}: {_WHY_SKIPPED[skipped[0]]}. Choose another agent, or "
                "leave the extension out."
            )


def init(agent: Any, key: jax.Array, spec: Spec) -> tuple[Any, ...]:
    columns = getattr(agent.source(), "num_envs", 1) * spec.num_agents
    extensions = _at(agent, 0.0, jnp.int32(0), learning_rate=0.0)
    return tuple(
        each.init(jax.random.fold_in(key, _STREAM + i), spec, columns)
        for i, each in enumerate(extensions)
    )


def observe(agent: Any, state: Any, rollout: Rollout, clock: Clock) -> Any:
    pairs = _with_states(agent, state, clock)
    return state.replace(extensions=tuple(each.observe(held, rollout) for each, held in pairs))


def update(agent: Any, state: Any, batch: Any, key: jax.Array, clock: Clock) -> tuple[Any, Metrics]:
    """`agent.learn`, with the hooks around it and within it."""
    feed = agent.source()
    if isinstance(feed, Rollouts):  # Other sources call `agent.observe`.
        state = observe(agent, state, batch, clock)
    pairs = _with_states(agent, state, clock)
    keys = [jax.random.fold_in(key, _STREAM + i) for i in range(len(pairs))]
    step = Step(pairs, batch, state.spec)
    if isinstance(batch, Sequences) and getattr(feed, "_is_unsummed", False):
        reward = step.shaped(_single_steps(batch, feed.gamma)).reward.reshape(batch.valid.shape)
        shaped = batch.replace(reward=reward).transitions(feed.gamma, feed.n_step)
        batch = batch.transitions(feed.gamma)  # An n-step `next_obs` is never an episode's first.
    else:
        shaped = step.shaped(batch)
    state, metrics = with_attributes(agent, _step=step).learn(state, shaped, key, clock)
    _refuse_others([each for each, _ in pairs], step.served)
    states = []
    for (each, held), each_key in zip(pairs, keys, strict=True):
        held, more = each.update(held, batch, state.spec, each_key)
        if both := sorted(metrics.keys() & more.keys()):
            raise ConfigError(
                f"{type(each).__name__} reports a metric named {both[0]!r}, as the agent or an "
                "earlier extension does. Rename one."
            )
        states.append(held)
        metrics = metrics | more
    return state.replace(extensions=tuple(states)), metrics


def _single_steps(window: Sequences, gamma: Any) -> Transitions:
    names = "obs", "action", "reward", "next_obs", "info", "extras"
    return Transitions(
        **batches.flatten({name: getattr(window, name) for name in names}),
        discount=jnp.where(window.terminated, 0, jnp.float32(gamma)).ravel(),
        weight=jnp.tile(window.weight, len(window.reward)),
    )


@dataclasses.dataclass
class Step:
    """The hooks within one update, which note that they have run."""

    pairs: list[tuple[Extension, Any]]  # each extension, and its state
    batch: Any  # as it came
    spec: Spec
    served: set[str] = dataclasses.field(default_factory=lambda: {"observe", "update"})

    def _using(self, hook: str) -> list[tuple[Extension, Any]]:
        self.served.add(hook)
        return [(each, held) for each, held in self.pairs if hook in each.hooks]

    def shaped(self, batch: Any) -> Any:
        for each, held in self._using("rewards"):
            reward = _shaped_like(batch.reward, each.rewards(held, batch, self.spec), each)
            # Sequences and episodes are filled up with steps that pay nothing.
            counts = getattr(batch, "valid", getattr(batch, "running", True))
            batch = batch.replace(reward=jnp.where(counts, reward, 0))
        return batch

    def advantages(self, advantage: jax.Array) -> jax.Array:
        for each, held in self._using("advantages"):
            advantage = _shaped_like(advantage, each.advantages(held, self.batch, advantage), each)
        return advantage

    def loss(self, policy_of: Callable[[], Any], obs: Obs) -> jax.Array | None:
        if not (pairs := self._using("loss")):
            return None
        policy = _as_distribution(policy_of(), self.spec)
        zero = jnp.float32(0)
        terms = (_shaped_like(zero, each.loss(held, policy, obs), each) for each, held in pairs)
        return sum(terms, zero)


def _shaped_like(like: jax.Array, result: Any, extension: Extension) -> jax.Array:
    if jnp.shape(result) != like.shape:
        raise ConfigError(
            f"A hook of {type(extension).__name__} returned shape {jnp.shape(result)}, but the "
            f"agent needs {like.shape}."
        )
    return jnp.asarray(result, like.dtype)


def _as_distribution(policy: Any, spec: Spec) -> "distrax.Distribution":
    if not isinstance(policy, jax.Array):
        return policy
    from jaxrl.parts._layers import distributions  # which is slow to import

    if isinstance(spec.action, Box):
        return distributions.normal(policy, jnp.ones_like(policy))
    return distributions.categorical(policy)


def _with_states(agent: Any, state: Any, clock: Clock) -> list[tuple[Extension, Any]]:
    if len(getattr(state, "extensions", ())) != len(agent.all_extensions):
        raise ConfigError(
            f"The state of {type(agent).__name__} does not hold its extensions'. Make it with "
            "AgentState.init, or pass it extensions=self.init_extensions(key, spec)."
        )
    extensions = _at(agent, clock.progress, state.updates, agent.learning_rate_at(state, clock))
    return list(zip(extensions, state.extensions, strict=True))


def _at(agent: Any, progress: Any, updates: jax.Array, learning_rate: Any) -> list[Extension]:
    """`bound(agent)`, with each schedule's value at that time."""

    def present(extension: Extension) -> dict[str, jax.Array]:
        return {
            spec.name: schedules.value(value, progress, updates)
            for spec in fields(extension)
            if isinstance(value := getattr(extension, spec.name), schedules.Schedule)
            or (callable(value) and field_types(spec) & {float, schedules.Schedule})
        }

    agent = with_attributes(agent, learning_rate=learning_rate)
    return [with_attributes(each, **present(each)) for each in bound(agent)]
