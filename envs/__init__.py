"""Environments: gymnax, Brax, Playground, Gymnasium, EnvPool, your own, wrappers and probes."""

from typing import Any

from jaxrl._core.env import Env
from jaxrl._core.env_check import check
from jaxrl._core.errors import ConfigError, unknown
from jaxrl.envs import _brax, _envpool, _gymnasium, _gymnax, _playground, probes
from jaxrl.envs._brax import from_brax
from jaxrl.envs._gymnasium import from_gymnasium
from jaxrl.envs._gymnax import from_gymnax
from jaxrl.envs._jump_start import jump_start
from jaxrl.envs._randomized import randomize
from jaxrl.envs._recall import Recall
from jaxrl.envs._wrappers import action_repeat, frame_stack, hide

__all__ = [
    "action_repeat",
    "check",
    "frame_stack",
    "from_brax",
    "from_gymnasium",
    "from_gymnax",
    "hide",
    "jump_start",
    "make",
    "names",
    "probes",
    "randomize",
]


def make(name: str, /, **params: Any) -> Env:
    """The env of this name. Keywords override its parameters.

    For an env in JAX, `hide`, `randomize`, `action_repeat` and `frame_stack` apply those wrappers,
    in that order.

    >>> long_pole = envs.make("CartPole-v1", length=1.0, max_episode_steps=200)
    >>> hopper = envs.make("brax/hopper", backend="spring", randomize={"gravity": (8, 12)})
    >>> in_python = envs.make("gymnasium/Hopper-v5")
    """
    for host in _gymnasium, _envpool:
        if str(name).startswith(host.PREFIX):
            return host.make(name, params)
    wanted = {key: params.pop(key) for key in _WRAPPERS if key in params}
    if str(name).startswith(_playground.PREFIX):
        env = _playground.make(name, params, repeats_itself="action_repeat" not in wanted)
    elif name == "Recall":
        env = Recall(**params)
    else:
        family = _brax if str(name).startswith(_brax.PREFIX) else _gymnax
        if name not in family.names():
            raise unknown("env", name, names())
        env = family.make(name, params)
    for key, value in wanted.items():
        env = _WRAPPERS[key](env, value)
    return env


def names() -> list[str]:
    """Every name that `make` takes, but for those of Gymnasium, EnvPool and Playground.

    >>> "brax/hopper" in envs.names()
    True
    """
    return [*_gymnax.names(), "Recall", *_brax.names()]


def _randomize(env: Env, ranges: Any) -> Env:
    if not isinstance(ranges, dict):
        raise ConfigError(f"randomize={ranges!r} must be a dict such as {{'length': (0.25, 1)}}.")
    return randomize(env, **ranges)


_WRAPPERS: dict[str, Any] = {
    "hide": hide,
    "randomize": _randomize,
    "action_repeat": action_repeat,
    "frame_stack": frame_stack,
}
