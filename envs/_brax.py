"""Adapter for Brax's physics."""

import contextlib
import copy
import functools
import inspect
import io
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl._core.env import Env
from jaxrl._core.errors import ConfigError, unknown
from jaxrl._core.spaces import Box
from jaxrl._core.struct import field
from jaxrl.envs._cache import build_once, options_of

PREFIX = "brax/"
_BACKENDS = ("generalized", "positional", "spring", "mjx")


class BraxEnv(Env):
    """A Brax env, without Brax's wrappers: they replay one start and lose final observations."""

    gravity: float | None = field(default=None, help="Downward acceleration, if not the model's.")
    unwrapped: Any = field(static=True)
    label: str = field(static=True)
    max_episode_steps: int | None = 1000

    @property
    def name(self) -> str:
        return self.label

    @property
    def observation_space(self) -> Any:
        return jax.tree.map(lambda x: Box(shape=x.shape), _start_shape(self.unwrapped).obs)

    @property
    def action_space(self) -> Box:
        return Box(-1, 1, (self.unwrapped.action_size,))

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        with _physics():
            state = self._simulator().reset(key)
        return state.obs, (state, jnp.int32(0))

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> tuple[Any, Any, Any, Any, Any]:
        before, elapsed = state
        with _physics():
            # Brax writes into the dicts of the state that it is given.
            after = self._simulator().step(jax.tree.map(lambda x: x, before), action)
        # Some envs add metrics in `step`, but a loop needs one structure.
        after = after.replace(metrics={name: after.metrics[name] for name in before.metrics})
        truncated = self.max_episode_steps is not None and elapsed + 1 >= self.max_episode_steps
        reward = jnp.asarray(after.reward, jnp.float32)
        return after.obs, (after, elapsed + 1), reward, jnp.asarray(after.done) != 0, truncated

    def _viewer(self, states: list[Any]) -> str:
        with _quiet(), _physics():
            from brax.io import html

            system = self.unwrapped.sys.tree_replace({"opt.timestep": self.unwrapped.dt})
            return str(html.render(system, [state.pipeline_state for state, _ in states]))

    def _recipe(self) -> tuple[dict[str, Any], dict[str, Any]] | None:
        if (options := options_of(self.unwrapped, self.name)) is None:
            return None
        fixed = {"backend": self.unwrapped.backend, "max_episode_steps": self.max_episode_steps}
        return {"gravity": self.gravity}, options | fixed

    def _simulator(self) -> Any:
        if self.gravity is None:
            return self.unwrapped
        simulator = copy.copy(self.unwrapped)
        pull = jnp.array([0.0, 0.0, -self.gravity])
        simulator.sys = simulator.sys.tree_replace({"gravity": pull, "opt.gravity": pull})
        return simulator

    def __repr__(self) -> str:
        return f"BraxEnv({self.name!r}, backend={self.unwrapped.backend!r})"


def from_brax(env: Any, *, max_episode_steps: int | None = None) -> Env:
    """Wrap a Brax env. Its episode limit is that of its `EpisodeWrapper`, else 1,000 steps.

    Brax's episode, batching and auto-reset wrappers are taken off, since the collector does their
    work. Wrappers of your own stay.

        env = envs.from_brax(brax.envs.get_environment("hopper", backend="spring"))
    """
    envs = _brax_envs()
    if not isinstance(env, envs.Env):
        raise ConfigError(f"from_brax takes a Brax Env, but got {type(env).__name__}.")
    training = envs.training
    replaced = training.AutoResetWrapper, training.VmapWrapper, training.EpisodeWrapper
    limit = 1000

    def strip(env: Any) -> Any:
        nonlocal limit
        if isinstance(env, training.EpisodeWrapper):
            if env.action_repeat != 1:
                raise ConfigError(f"from_brax needs action_repeat=1, but got {env.action_repeat}.")
            limit = env.episode_length
        if isinstance(env, (*replaced, training.EvalWrapper)):
            return strip(env.env)
        if isinstance(env, envs.Wrapper) and (inner := strip(env.env)) is not env.env:
            env = copy.copy(env)
            env.env = inner
        return env

    env = strip(env)
    return BraxEnv(
        unwrapped=env,
        label=type(env.unwrapped).__name__,
        max_episode_steps=limit if max_episode_steps is None else max_episode_steps,
    )


def names() -> list[str]:
    return [PREFIX + name for name in _brax_envs()._envs if name != "fast"]  # a test dummy


def make(name: str, params: dict[str, Any]) -> Env:
    """`params` are `gravity`, `max_episode_steps` and the keywords of the env's constructor."""
    constructor = _brax_envs()._envs[name.removeprefix(PREFIX)]
    own = ("gravity", "max_episode_steps")
    keywords = [key for key in inspect.signature(constructor).parameters if key != "kwargs"]
    for key in params:
        if key not in (known := (*own, *keywords, "backend", "n_frames")):
            raise unknown(f"{name} parameter", key, known)
    if params.get("backend", _BACKENDS[0]) not in _BACKENDS:
        raise unknown("Brax backend", params["backend"], _BACKENDS)
    with _quiet():
        simulator = build_once(name, constructor, {k: v for k, v in params.items() if k not in own})
    return BraxEnv(unwrapped=simulator, label=name, **{k: params[k] for k in own if k in params})


@functools.lru_cache(maxsize=32)
def _start_shape(simulator: Any) -> Any:
    with _physics():
        return jax.eval_shape(lambda: simulator.reset(jax.random.key(0)))


@contextlib.contextmanager
def _physics() -> Iterator[None]:
    with jax.numpy_rank_promotion("allow"), jax.default_matmul_precision("highest"):
        yield


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Brax prints about optional GPU back ends, and warns that its envs are not maintained."""
    with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")
        yield


class _NumpyWithOldClip:
    """`jax.numpy` for `brax.fluid`, which gives `clip` a keyword that JAX has dropped."""

    def __getattr__(self, name: str) -> Any:
        return getattr(jnp, name)

    def clip(self, x: jax.Array, a_min: Any = None, a_max: Any = None) -> jax.Array:
        return jnp.clip(x, a_min, a_max)


def _brax_envs() -> Any:
    with _quiet(), jax.ensure_compile_time_eval():
        import brax.envs
        import brax.fluid

    brax.fluid.jp = _NumpyWithOldClip()
    return brax.envs
