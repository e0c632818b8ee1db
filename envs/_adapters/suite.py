"""What the adapters of Jumanji, Navix, XLand-MiniGrid, Pgx and JaxMARL have in common."""

import contextlib
import dataclasses
import io
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp

from jaxrl._compile import platforms
from jaxrl._core import Env, Space, field
from jaxrl._utils.errors import ConfigError, import_extra, unknown
from jaxrl.envs._adapters.cache import build_once, options_of

NEVER = 2**30  # as a limit


@dataclasses.dataclass(frozen=True, eq=False)
class Simulator:
    """A package's env, and what is worked out of it once. JAX compares it by identity."""

    env: Any
    observation_space: Any
    action_space: Space
    limit: int | None = None  # the steps after which it ends an episode by itself
    params: Any = None


class SuiteEnv(Env):
    """A subclass gives `_reset` and `_step`, which take keys as their bits, as the packages do."""

    simulator: Simulator = field(static=True)
    label: str = field(static=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if (limit := self.simulator.limit) and (self.max_episode_steps or NEVER) > limit:
            raise ConfigError(
                f"{self.name} ends its episodes after {limit} steps, so max_episode_steps can only "
                "shorten them. For longer ones, give envs.make the package's own keyword."
            )

    @property
    def name(self) -> str:
        return self.label

    @property
    def unwrapped(self) -> Any:
        """The package's own env."""
        return self.simulator.env

    @property
    def observation_space(self) -> Any:
        return self.simulator.observation_space

    @property
    def action_space(self) -> Space:
        return self.simulator.action_space

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        with lenient():
            return _reset(self, jax.random.key_data(key))

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> tuple[Any, Any, Any, Any, Any]:
        return self._step_with_info(key, state, action)[0]

    def _step_with_info(self, key: jax.Array, state: Any, action: Any) -> tuple[Any, Any]:
        with lenient():
            return _step(self, jax.random.key_data(key), state, action)

    def _reset(self, key: jax.Array) -> tuple[Any, Any]:
        raise NotImplementedError

    def _step(self, key: jax.Array, state: Any, action: jax.Array) -> tuple[Any, Any]:
        raise NotImplementedError

    def _recipe(self) -> tuple[dict[str, Any], dict[str, Any]] | None:
        if (options := options_of(self.simulator, self.name)) is None:
            return None
        return {}, options | {"max_episode_steps": self.max_episode_steps, "info": ()}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"


# Under `jit` they are traced once a call, for all loops and platforms.


@jax.jit
def _reset(env: SuiteEnv, key: jax.Array) -> Any:
    return env._reset(key)


@jax.jit
def _step(env: SuiteEnv, key: jax.Array, state: Any, action: jax.Array) -> Any:
    return env._step(key, state, action)


def first_key() -> jax.ShapeDtypeStruct:
    """For `jax.eval_shape` of a package's reset."""
    return jax.eval_shape(jax.random.PRNGKey, 0)


@contextlib.contextmanager
def lenient() -> Iterator[None]:
    with jax.numpy_rank_promotion("allow"), platforms.tracing_for(None):
        yield


@contextlib.contextmanager
def loading() -> Iterator[None]:
    """The packages make arrays, print and warn as they are imported and built."""
    with (
        contextlib.redirect_stdout(io.StringIO()),
        warnings.catch_warnings(action="ignore"),
        contextlib.redirect_stderr(sys.stderr),  # JaxMARL's import drops a notebook's
        jax.numpy_rank_promotion("allow"),
        jax.core.eval_context(),
    ):
        yield


def package(name: str) -> Any:
    """That of a family of envs, whose extra has the same name."""
    # Under IPython, Jumanji switches matplotlib to ipympl, and fails if that is missing.
    with loading(), mock.patch("builtins.__IPYTHON__", False, create=True):
        return import_extra(name, name, f"{name}/ envs")


def task_of(name: str, known: Iterable[str]) -> str:
    family, _, task = name.partition("/")
    if task not in (known := list(known)):
        raise unknown("env", name, [f"{family}/{each}" for each in known])
    return task


def built(
    kind: type[SuiteEnv], name: str, construct: Callable[..., Simulator], params: dict[str, Any]
) -> SuiteEnv:
    """`params` are `max_episode_steps`, and the keywords of `construct`."""
    limit = params.pop("max_episode_steps", None)
    simulator = build_once(name, loading()(construct), params)
    return kind(simulator=simulator, label=name, max_episode_steps=limit or simulator.limit)


def or_all(mask: jax.Array, done: Any) -> jax.Array:
    """Some envs go on where no action is legal, and end at whichever is then taken."""
    mask = mask.astype(bool)
    return mask | (~mask.any(axis=-1, keepdims=True) & jnp.logical_not(done))
