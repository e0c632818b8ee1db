"""Curricula over an env's levels."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._core import Env, field
from jaxrl._core import info as infos
from jaxrl._core.struct import field_values
from jaxrl._utils.errors import ConfigError, unknown
from jaxrl.envs._wrappers.levels import PLR, SPaCE, Uniform
from jaxrl.envs._wrappers.randomized import check_traced_range
from jaxrl.envs._wrappers.wrapper import Step, Wrapper

_METHODS: dict[str, Any] = {"plr": PLR, "space": SPaCE, "uniform": Uniform}


def curriculum(
    env: Env, method: str = "plr", *, levels: int | Mapping[str, Any] | None = None, **settings: Any
) -> Env:
    """`env`, whose training episodes start on the levels that the agent has most to learn from.

    Evaluation draws levels uniformly. The agent needs a critic, as PPO, DQN and SAC have.

    >>> lock = envs.make("CombinationLock")
    >>> paced = envs.curriculum(lock, "space", levels={"start": [0, 4, 8]})
    >>> replayed = envs.curriculum(envs.make("FourRooms-misc"), "plr", temperature=0.3)

    Args:
        method: "plr" is Prioritized Level Replay (Jiang et al., 2021), and "space" is SPaCE (Eimer
            et al., 2021). "uniform" is no curriculum, on the same levels.
        levels: By default, every key of `reset` is a level. A number keeps only so many of those.
            A dict of lists gives the env's traced parameters, with an entry for each level.
        settings: `buffer_size`, `score`, `temperature`, `staleness_coef` and `replay_prob` for
            PLR, and `round_steps`, `tolerance` and `patience` for SPaCE. Each can be swept.
    """
    given = "contexts" if isinstance(levels, Mapping) else "levels"
    return Curriculum(env=env, method=method, **{given: levels}, **settings)  # type: ignore[arg-type]


class _Carry(NamedTuple):
    seeds: jax.Array  # the level in each slot
    method: Any
    inner: Any


class Curriculum(Wrapper):
    """A state is the level, as its slot and its seed, and that of `env`."""

    method: str = field(static=True)
    levels: int | None = field(default=None, static=True, min=1)
    contexts: dict[str, Any] | None = None
    buffer_size: int = field(default=4000, static=True, min=1)
    score: str = field(default="max_mc", static=True)
    temperature: float = field(default=1.0, min=1e-3)
    staleness_coef: float = field(default=0.3, min=0, max=1)
    replay_prob: float = field(default=0.8, min=0, max=1)
    round_steps: int = field(default=1024, static=True, min=1)
    tolerance: float = field(default=0.1, min=0)
    patience: float = field(default=2.0, min=1)

    _outermost = "would hide from the curriculum what the agent sees. Apply curriculum last"
    _has_info = True

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, known in ("method", _METHODS), ("score", ("max_mc", "positive_value_loss")):
            if getattr(self, name) not in tuple(known):
                raise unknown(name, getattr(self, name), known)
        if self.env._agents is not None:
            raise ConfigError(f"A curriculum needs one agent, but {self.name} has several.")
        if self.contexts is not None:
            object.__setattr__(self, "contexts", _checked(self.env, self.contexts))

    def replace(self, **changes: Any) -> Self:
        if taken := sorted(changes.keys() & (self.contexts or {}).keys()):
            raise ConfigError(f"Each level has its own {taken[0]}. Make a curriculum with others.")
        return super().replace(**changes)

    @property
    def is_endless(self) -> bool:
        return self.levels is None and self.contexts is None

    @property
    def count(self) -> int:
        """Of the levels that it keeps track of."""
        if self.contexts is not None:
            return len(jax.tree.leaves(self.contexts)[0])
        return self.levels or self.buffer_size

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        level_key, reset_key = jax.random.split(key)
        return self._reset_to(self._level(level_key), reset_key)

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> Step:
        level, inner = state
        obs, inner, reward, terminated, truncated = self._on(level).step(key, inner, action)
        return obs, (level, inner), reward, terminated, truncated

    def info(self, state: Any, action: jax.Array, next_state: Any) -> dict[str, Any]:
        told = infos.of(self._on(state[0]), state[1], action, next_state[1])
        if "level" in told:
            raise ConfigError(f"A curriculum adds the info 'level', which {self.name} already has.")
        return told | {"level": state[0]}

    def inner_state(self, state: Any) -> Any:
        return state[1]

    def render(self, obs: Any, state: Any) -> Any:
        return self._on(state[0]).render(obs, state[1])

    def init_carry(self, key: jax.Array) -> _Carry:
        def first_obs() -> Any:
            keys = jax.random.split(jax.random.fold_in(key, 2**30 + 1), len(seeds))
            return jax.vmap(self._reset_to)(jnp.stack([slots, seeds], axis=1), keys)[0]

        method = _METHODS[self.method](self)
        slots = jnp.arange(method.slots, dtype=jnp.uint32)
        first = jax.random.bits(jax.random.fold_in(key, 2**30), (), jnp.uint32)
        seeds = slots + first if self.is_endless else slots
        return _Carry(seeds, method.init(first_obs), self.env.init_carry(key))

    def with_carry(self, carry: _Carry) -> Env:
        settings: dict[str, Any] = field_values(self) | {"env": self.env.with_carry(carry.inner)}
        if self.method == "uniform":
            return Curriculum(**settings)
        bounds = jnp.cumsum(_METHODS[self.method](self).probabilities(carry.method))
        return _Weighted(**settings, seeds=carry.seeds, bounds=bounds)

    def update_carry(
        self, carry: _Carry, rollout: Any, returns: jax.Array
    ) -> tuple[Any, dict[str, Any]]:
        inner, metrics = self.env.update_carry(carry.inner, rollout, returns)
        slot, seed = jnp.unstack(rollout.info["level"], axis=2)
        # A level that has lost its slot since its episode began gets one that does not exist.
        slot = jnp.where(carry.seeds[slot] == seed, slot, len(carry.seeds)).astype(jnp.int32)
        method = _METHODS[self.method](self)
        after, evicted, more = method.update(carry.method, rollout, returns, slot)
        seeds = jnp.where(evicted, carry.seeds + len(carry.seeds), carry.seeds)
        return _Carry(seeds, after, inner), metrics | more

    def _level(self, key: jax.Array) -> jax.Array:
        if self.is_endless:
            return jax.random.bits(key, (2,), jnp.uint32).at[0].set(0)
        return jnp.full(2, jax.random.randint(key, (), 0, self.count, jnp.uint32))

    def _reset_to(self, level: jax.Array, key: jax.Array) -> tuple[Any, Any]:
        key = jax.random.key(level[1]) if self.contexts is None else key
        obs, state = self._on(level).reset(key)
        return obs, (level, state)

    def _on(self, level: Any) -> Env:
        if self.contexts is None:
            return self.env
        return self.env.replace(**{n: jnp.asarray(x)[level[0]] for n, x in self.contexts.items()})


class _Weighted(Curriculum):
    seeds: jax.Array
    bounds: jax.Array  # the cumulative probabilities of the slots

    def _level(self, key: jax.Array) -> jax.Array:
        drawn = (1 - jax.random.uniform(key, (), jnp.float32)) * self.bounds[-1]
        slot = jnp.searchsorted(self.bounds, drawn, method="scan_unrolled")
        return jnp.stack([slot.astype(jnp.uint32), self.seeds[slot]])


def _checked(env: Env, contexts: Any) -> dict[str, Any]:
    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(contexts)):
        return dict(contexts)
    try:
        found = {name: np.asarray(contexts[name], np.float32) for name in sorted(contexts)}
        (count,) = {len(x) for x in found.values()}
    except (TypeError, ValueError):
        count = 0
    if not count or not all(np.isfinite(x).all() for x in found.values()):
        raise ConfigError(
            "levels must hold lists of finite numbers, all as long, as in {'length': [0.5, 1]}."
        )
    for name, x in found.items():
        check_traced_range(env, name, x.min(axis=0), x.max(axis=0))
    return found
