"""Adapter for gymnax, its wrappers, and envs that look like its own."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._core import Box, Discrete, Env, MultiDiscrete, Space, field, map_spaces
from jaxrl._core.env import as_reward
from jaxrl._utils import garbage
from jaxrl._utils.errors import ConfigError, unknown
from jaxrl.envs._adapters import drawing, late
from jaxrl.envs._adapters import gymnax_limits as limits
from jaxrl.envs._adapters import gymnax_quirks as quirks
from jaxrl.envs._adapters import gymnax_wrappers as wrappers
from jaxrl.envs._adapters.cache import build_once, options_of
from jaxrl.envs._adapters.gymnax_limits import LIMIT
from jaxrl.envs._wrappers.info import keep_info


class GymnaxEnv(Env):
    """A gymnax env. Its real-valued parameters are leaves; switches and counts are static."""

    traced: dict[str, Any]
    constants: tuple[tuple[str, Any], ...] = field(static=True)
    params_type: type = field(static=True)
    unwrapped: Any = field(static=True)
    label: str | None = field(default=None, static=True)
    outlasting: tuple[int, ...] = field(default=(), static=True)  # leaves of a wrapper's state
    shapes_starts: bool = field(default=False, static=True)  # whether those bear on a reset

    @property
    def name(self) -> str:
        return self.label or _name(self.unwrapped)

    @property
    def params(self) -> Any:
        """gymnax's `EnvParams`, with the derived ones up to date."""
        limit: Any = self.max_episode_steps or limits.NEVER
        if isinstance(getattr(self.params_type, LIMIT, None), float):  # as some envs need it
            limit = float(limit)
        # gymnax indexes its arrays with tracers, which NumPy's cannot take.
        arrays = {n: jnp.asarray(x) for n, x in self.traced.items() if isinstance(x, np.ndarray)}
        values = {**self.traced, **arrays, **dict(self.constants)}
        if (name := limits.name_in(self.params_type)) in self.params_type.__dataclass_fields__:  # type: ignore[attr-defined]
            values[name] = limit
        derived = {name: rule(values) for name, rule in _derived(self.unwrapped).items()}
        return self.params_type(**values, **derived)

    @property
    def observation_space(self) -> Any:
        def widen(space: Any) -> Any:
            # Some envs declare integers and return floats. Images alone keep their type.
            is_number = isinstance(space, Box) and space.dtype != np.uint8
            dtype = bool if self.name in quirks.BINARY else np.float32
            return Box(space.low, space.high, space.shape, dtype) if is_number else space

        return map_spaces(widen, _convert(self.unwrapped.observation_space(self.params)))

    @property
    def action_space(self) -> Space:
        space = _convert(self.unwrapped.action_space(self.params))
        if isinstance(space, tuple) and all(isinstance(part, Discrete) for part in space):
            return MultiDiscrete([part.n for part in space])
        return space

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        with jax.numpy_rank_promotion("allow"):
            obs, state = wrappers.reset(self.unwrapped, key, self.params)
        return self._observed(obs), state

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> tuple[Any, Any, Any, Any, Any]:
        return self._step_with_info(key, state, action)[0]

    def _step_with_info(self, key: jax.Array, state: Any, action: Any) -> tuple[Any, Any]:
        def plain(key: jax.Array, state: Any, action: Any, params: Any) -> tuple[Any, ...]:
            # gymnax's own `step` resets. `step_env` does not.
            env = wrappers.innermost(self.unwrapped)
            obs, state, reward, *ends, info = limits.step(env, key, state, action, params)
            terminated, truncated = quirks.endings(self.name, state, params, *ends)
            return obs, state, as_reward(self.name, reward), terminated, truncated, info

        with jax.numpy_rank_promotion("allow"):
            obs, state, reward, *ends, info = wrappers.step(
                self.unwrapped, plain, key, state, action, self.params
            )
        return (self._observed(obs), state, as_reward(self.name, reward), *ends), info

    def _check_training(self) -> None:
        if self.shapes_starts:
            names = " or ".join(type(x).__name__ for x in wrappers.custom_wrappers(self.unwrapped))
            raise ConfigError(
                f"{names} keeps state from one episode to the next that changes observations or "
                "parameters, which a reset, an evaluation and a saved policy would all lack. Clear "
                "it when an episode ends, use the agent's normalize_obs for statistics, or write "
                "an envs.Wrapper with init_carry for a curriculum."
            )

    @property
    def _outlasting(self) -> Callable[[Any], list[Any]] | None:
        def kept(state: Any) -> list[Any]:
            return [jax.tree.leaves(state)[i] for i in self.outlasting]

        return kept if self.outlasting else None

    def _observed(self, obs: Any) -> Any:
        return obs.astype(bool) if self.name in quirks.BINARY else _plain(obs)

    def replace(self, **changes: Any) -> Self:
        """A copy with some of gymnax's parameters, or `max_episode_steps`, changed."""
        traced = dict(self.traced)
        constants = dict(self.constants)
        limit = self.max_episode_steps
        for name, value in changes.items():
            if name in (LIMIT, limits.name_in(self.params_type), "max_episode_steps"):
                if value is None:
                    raise ConfigError(f"{self.name} needs a number for {name}.")
                limit = value
            elif name in traced:
                traced[name] = _like(name, value, traced[name])
            elif name in constants:
                constants[name] = _constant_like(name, value, constants[name])
            elif name in _derived(self.unwrapped):
                raise ConfigError(f"{name} follows from the masses and the length. Set those.")
            else:
                raise unknown(f"{self.name} parameter", name, self._parameters())
        before = self.traced | dict(self.constants)
        after = traced | constants
        changed = {name: after[name] for name in changes if name in after}
        for name, value in changed.items():
            quirks.check_change(self.name, name, before[name], value)
        default = getattr(self.params_type, LIMIT, 0)
        if len(changed) == len(changes) and limit == quirks.limit(self.name, before, default):
            limit = max(limit or 1, quirks.limit(self.name, after, default))  # none was given
        return super().replace(
            traced=traced, constants=tuple(constants.items()), max_episode_steps=limit
        )

    def render(self, obs: Any, state: Any) -> Any:
        if self.name in drawing.SCENES:
            while hasattr(state, "env_state"):  # a wrapper's
                state = state.env_state
            return drawing.scene(self.name, state, self.params)
        if isinstance(obs, np.ndarray) and obs.ndim in (2, 3):
            return drawing.board(obs)
        return super().render(obs, state)

    @property
    def _frame_seconds(self) -> float:
        default = 0.04 if self.name in drawing.SCENES else 0.1
        return float(self.traced.get("tau", self.traced.get("dt", default)))

    def _recipe(self) -> tuple[dict[str, Any], dict[str, Any]] | None:
        if (options := options_of(self.unwrapped, self.name)) is None:
            return None
        limit = {"max_episode_steps": self.max_episode_steps}
        return self.traced, dict(self.constants) | options | limit

    def _parameters(self) -> list[str]:
        return [*self.traced, *dict(self.constants), "max_episode_steps"]

    def __repr__(self) -> str:
        return f"GymnaxEnv({self.name!r}, {self.params})"


def from_gymnax(env: Any, params: Any = None, *, info: Sequence[str] = ()) -> Env:
    """Wrap a gymnax env, with its default parameters unless `params` are given.

    It may be within gymnax's wrappers, or of another package with the same methods. `info` names
    the keys of its info to keep.

    >>> import gymnax
    >>> env = envs.from_gymnax(*gymnax.make("CartPole-v1"))
    """
    needed = "reset_env", "step_env", "observation_space", "action_space"
    if lacks := [name for name in needed if not hasattr(wrappers.innermost(env), name)]:
        raise ConfigError(
            f"from_gymnax takes a gymnax Environment, or an env with its methods, but got "
            f"{type(env).__name__}, which has no {lacks[0]}."
        )
    wrappers.check(env)
    return keep_info(adapted(GymnaxEnv, env, params), info)


def adapted(kind: type[GymnaxEnv], env: Any, params: Any, label: str | None = None) -> GymnaxEnv:
    params = env.default_params if params is None else params
    if not dataclasses.is_dataclass(params):
        raise ConfigError(
            f"The params of {_name(env)} are a {type(params).__name__}, but must be a dataclass, "
            "such as a subclass of gymnax's EnvParams under flax.struct.dataclass."
        )
    traced: dict[str, Any] = {}
    constants: dict[str, Any] = {}
    for spec in dataclasses.fields(params):
        value = getattr(params, spec.name)
        if spec.name == limits.name_in(params) or spec.name in _derived(env):
            continue
        if spec.type in (float, "float") and type(value) is int:
            value = float(value)
        is_constant = isinstance(value, int | str) or not spec.metadata.get("pytree_node", True)
        (constants if is_constant else traced)[spec.name] = value
    adapter = kind(
        traced=traced,
        constants=tuple(constants.items()),
        params_type=type(params),
        unwrapped=env,
        max_episode_steps=limits.of(wrappers.innermost(env), params),
        label=label,
    )
    if not wrappers.custom_wrappers(env):
        return adapter
    with jax.numpy_rank_promotion("allow"):
        space = adapter.action_space
        kept, shapes_starts = wrappers.carried_state(
            env, params, np.zeros(space.shape, space.dtype)
        )
    return Env.replace(adapter, outlasting=kept, shapes_starts=shapes_starts)


def names() -> list[str]:
    return [name for name in _gymnax().registered_envs if name != "MNISTBandit-bsuite"]  # downloads


def make(name: str, params: dict[str, Any]) -> Env:
    """`params` go to the env's constructor where it takes them, else to its `EnvParams`."""

    def construct(**options: Any) -> Any:
        env = _gymnax().make(name, **options)[0]
        quirks.check_built(name, env)
        return env

    default = build_once(name, construct, {})
    keywords = list(inspect.signature(type(default)).parameters)
    wrapped: Any = from_gymnax(default)
    known = [*wrapped._parameters(), *keywords]
    for key in params:
        if key not in (*known, LIMIT, *_derived(default)):
            raise unknown(f"{name} parameter", key, known)
    options = {key: value for key, value in params.items() if key in keywords}
    if options:
        wrapped = from_gymnax(build_once(name, construct, options))
    return wrapped.replace(**{key: value for key, value in params.items() if key not in options})


@functools.cache
def _gymnax() -> Any:
    # These take longer to import than JAX does.
    drawers = "matplotlib", "matplotlib.pyplot", "matplotlib.colors", "seaborn"
    with late.put_off(*drawers), garbage.importing():
        import gymnax

    return gymnax


def _derived(env: Any) -> dict[str, Any]:
    return quirks.DERIVED.get(_name(env), {})


def _name(env: Any) -> str:
    return str(getattr(env, "name", type(env).__name__))


def _like(name: str, value: Any, old: Any) -> Any:
    """`value` in the shape and type of the parameter that it replaces."""
    if isinstance(value, jax.core.Tracer) or not isinstance(
        old, float | np.generic | np.ndarray | jax.Array
    ):
        return value
    array = np.asarray(value)
    if array.dtype.kind not in "fiu" or array.shape != np.shape(old) or np.isnan(array).any():
        expected = f"numbers of shape {np.shape(old)}" if np.ndim(old) else "a number"
        raise ConfigError(f"{name}={value!r} must be {expected}.")
    if np.asarray(old).dtype.kind in "iu" and (array != np.rint(array)).any():
        raise ConfigError(f"{name}={value!r} must be whole numbers.")
    return float(array) if isinstance(old, float) else array.astype(old.dtype)


def _constant_like(name: str, value: Any, old: Any) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(old, int | str) and type(value) is not type(old):
        raise ConfigError(
            f"{name}={value!r} must be a constant {type(old).__name__}, like {old!r}."
        )
    return value


def _plain(obs: Any) -> Any:
    """To JAX an `OrderedDict` is another structure than the dict that describes it."""
    return {key: _plain(value) for key, value in obs.items()} if isinstance(obs, dict) else obs


def _convert(space: Any) -> Any:
    """By the name of its class, as other packages have their own copies of gymnax's."""
    kinds = {kind.__name__ for kind in type(space).__mro__}
    if isinstance(space, Space):
        return space
    if "Discrete" in kinds:
        return Discrete(space.n)
    if "Box" in kinds:
        return Box(space.low, space.high, space.shape, jax.dtypes.canonicalize_dtype(space.dtype))
    if "Dict" in kinds:
        return {key: _convert(value) for key, value in space.spaces.items()}
    return tuple(map(_convert, space.spaces)) if "Tuple" in kinds else space
