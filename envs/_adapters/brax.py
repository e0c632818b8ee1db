"""Adapter for Brax's physics."""

import copy
import functools
import inspect
import sys
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl._core import Env
from jaxrl._utils import garbage
from jaxrl._utils.errors import ConfigError, unknown
from jaxrl.envs._adapters import time_limits
from jaxrl.envs._adapters.cache import build_once, options_of
from jaxrl.envs._adapters.physics import FIELDS, PhysicsEnv, precise, quiet, use_local_devices
from jaxrl.envs._host import camera
from jaxrl.envs._wrappers.info import keep_info

PREFIX = "brax/"
_NAMES = """ant halfcheetah hopper humanoid humanoidstandup inverted_pendulum
inverted_double_pendulum pusher reacher swimmer walker2d"""
_FALLS = "brax.envs.inverted_pendulum.InvertedPendulum"  # which sets `time_out` when it falls
_BACKENDS = ("generalized", "positional", "spring", "mjx")
# Brax's own pipelines read these copies of the model's arrays.
_SCALED = {
    "mass_scale": {
        "link.inertia.mass": 1,
        "link.inertia.i": 1,
        "dof.armature": 1,
        "link.invweight": -1,
        "dof.invweight": -1,
    },
    "motor_scale": {
        "actuator.gain": 1,
        "actuator.bias_q": 1,
        "actuator.bias_qd": 1,
        "actuator.force_range": 1,
    },
}


class BraxEnv(PhysicsEnv):
    _has_viewer = True

    def __post_init__(self) -> None:
        super().__post_init__()
        evens_out = self.mass_scale is not None and self.unwrapped.backend in _BACKENDS[1:3]
        if evens_out and float(self.unwrapped.sys.spring_mass_scale) != 0:
            raise ConfigError(
                f"The {self.unwrapped.backend} backend evens out the masses of {self.name}, so "
                "mass_scale would do nothing, or less than it says. Use generalized or mjx."
            )

    def render(self, obs: Any, state: Any) -> Any:
        if (model := getattr(getattr(self.unwrapped, "sys", None), "mj_model", None)) is None:
            return super().render(obs, state)
        return camera.picture(model, state[0].pipeline_state.q)

    @property
    def _frame_seconds(self) -> float:
        return float(getattr(self.unwrapped, "dt", super()._frame_seconds))

    def _viewer(self, moments: list[tuple[Any, Any]]) -> str:
        with quiet(), precise():
            from brax.io import html

            system = self.unwrapped.sys.tree_replace({"opt.timestep": self.unwrapped.dt})
            return str(html.render(system, [state.pipeline_state for _, (state, _) in moments]))

    def _recipe(self) -> tuple[dict[str, Any], dict[str, Any]] | None:
        if (options := options_of(self.unwrapped, self.name)) is None:
            return None
        fixed = {"backend": self.unwrapped.backend, "max_episode_steps": self.max_episode_steps}
        return self._parameters, options | fixed

    def _first_state(self, key: jax.Array) -> Any:
        return self._simulator().reset(key)

    def _next_state(self, state: Any, action: jax.Array) -> Any:
        return self._simulator().step(state, action)

    def _advanced(self, state: Any, action: jax.Array) -> tuple[Any, Any]:
        inner = self.unwrapped.unwrapped
        if inner is self.unwrapped and inner.step.__module__.startswith("brax.envs."):
            return super()._advanced(state, action)

        def step(counters: dict[str, Any], rest: Any, action: jax.Array) -> tuple[Any, Any, Any]:
            after = self._next_state(rest.replace(**counters), action)
            return after.done, {"info": after.info, "metrics": after.metrics}, after

        counters = {"info": dict(state.info), "metrics": dict(state.metrics)}
        rest = state.replace(info={}, metrics={})
        (_, _, after), timed_out = time_limits.stepped(step, counters, rest, action)
        kinds = {f"{x.__module__}.{x.__name__}" for x in type(inner).__mro__}
        flags = after.info | ({"time_out": False} if _FALLS in kinds else {})
        return after, jnp.logical_or(timed_out, time_limits.flagged(flags))

    def _simulator(self) -> Any:
        if all(value is None for value in self._parameters.values()):
            return self.unwrapped
        simulator = inner = copy.copy(self.unwrapped)
        while "sys" not in vars(inner):  # a wrapper, which would hide a change from its env
            inner.env = copy.copy(inner.env)
            inner = inner.env
        inner.sys = self._applied(inner.sys, _SCALED, pulled=("gravity",))
        return simulator

    def __repr__(self) -> str:
        return f"BraxEnv({self.name!r}, backend={self.unwrapped.backend!r})"


def from_brax(env: Any, *, max_episode_steps: int | None = None, info: Sequence[str] = ()) -> Env:
    """Wrap a Brax env. Its episode limit is that of its `EpisodeWrapper`, else 1,000 steps.

    Brax's episode, batching and auto-reset wrappers are taken off, since the collector does their
    work. Wrappers of your own stay. `info` names the entries of its metrics and info to keep.

    >>> hopper = envs.from_brax(brax.envs.get_environment("hopper"))  # doctest: +SKIP
    """
    envs = _brax_envs()
    if not isinstance(env, envs.Env):
        raise ConfigError(f"from_brax takes a Brax Env, but got {type(env).__name__}.")
    training = envs.training
    replaced = (
        training.AutoResetWrapper,
        training.VmapWrapper,
        training.EpisodeWrapper,
        training.EvalWrapper,
    )
    limit = 1000

    def strip(env: Any) -> Any:
        nonlocal limit
        if isinstance(env, training.EpisodeWrapper):
            if env.action_repeat != 1:
                raise ConfigError(f"from_brax needs action_repeat=1, but got {env.action_repeat}.")
            limit = env.episode_length
        if isinstance(env, replaced):
            return strip(env.env)
        if isinstance(env, envs.Wrapper) and (inner := strip(env.env)) is not env.env:
            env = copy.copy(env)
            env.env = inner
        return env

    env = strip(env)
    wrapped = BraxEnv(
        unwrapped=env,
        label=type(env.unwrapped).__name__,
        max_episode_steps=limit if max_episode_steps is None else max_episode_steps,
    )
    return keep_info(wrapped, info)


def names() -> list[str]:
    """With any that the user has registered, but without importing Brax, which takes a second."""
    registered = getattr(sys.modules.get("brax.envs"), "_envs", _NAMES.split())
    return [PREFIX + name for name in registered if name != "fast"]  # a test dummy


def make(name: str, params: dict[str, Any]) -> Env:
    """`params` are the physical ones, `max_episode_steps`, and the constructor's keywords."""
    constructor = _brax_envs()._envs[name.removeprefix(PREFIX)]
    keywords = [key for key in inspect.signature(constructor).parameters if key != "kwargs"]
    for key in params:
        if key not in (known := (*FIELDS, *keywords, "backend", "n_frames")):
            raise unknown(f"{name} parameter", key, known)
    fields = {key: params.pop(key) for key in FIELDS if key in params}
    if params.get("backend", _BACKENDS[0]) not in _BACKENDS:
        raise unknown("Brax backend", params["backend"], _BACKENDS)
    with quiet():
        use_local_devices()
        simulator = build_once(name, constructor, params)
    return BraxEnv(unwrapped=simulator, label=name, **fields)


class _NumpyWithOldClip:
    """`jax.numpy` for `brax.fluid`, which gives `clip` a keyword that JAX has dropped."""

    def __getattr__(self, name: str) -> Any:
        return getattr(jnp, name)

    def clip(self, x: jax.Array, a_min: Any = None, a_max: Any = None) -> jax.Array:
        return jnp.clip(x, a_min, a_max)


@functools.cache
def _brax_envs() -> Any:
    with quiet(), jax.ensure_compile_time_eval(), garbage.importing():
        import brax.envs
        import brax.fluid

    brax.fluid.jp = _NumpyWithOldClip()
    return brax.envs
