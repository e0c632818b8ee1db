"""Environments: adapters for other packages' envs, wrappers, and probes."""

from typing import Any

from jaxrl._core import Env
from jaxrl._core.env_check import check
from jaxrl._utils import containers
from jaxrl._utils.errors import ConfigError, shallow, unknown
from jaxrl.envs import probes
from jaxrl.envs._adapters import brax, craftax, grids, gymnax, jaxmarl, jumanji, pgx, playground
from jaxrl.envs._adapters.brax import from_brax
from jaxrl.envs._adapters.gymnax import from_gymnax
from jaxrl.envs._host import envpool, gymnasium
from jaxrl.envs._host.gymnasium import from_gymnasium
from jaxrl.envs._mjcf.env import from_mjcf
from jaxrl.envs._tasks import safe_cartpole
from jaxrl.envs._tasks.bandit import MultiArmedBandit
from jaxrl.envs._tasks.bit_flip import BitFlip
from jaxrl.envs._tasks.lock import CombinationLock
from jaxrl.envs._tasks.point_maze import PointMaze
from jaxrl.envs._tasks.recall import Recall
from jaxrl.envs._tasks.token_maze import TokenMaze
from jaxrl.envs._tasks.tokens import TASKS, from_prompts
from jaxrl.envs._tasks.treasure import DeepSeaTreasure
from jaxrl.envs._wrappers.curriculum import curriculum
from jaxrl.envs._wrappers.info import checked_keys, keep_info
from jaxrl.envs._wrappers.jump_start import jump_start
from jaxrl.envs._wrappers.multi_task import multi_task
from jaxrl.envs._wrappers.randomized import randomize
from jaxrl.envs._wrappers.trials import trials
from jaxrl.envs._wrappers.wrapper import Wrapper
from jaxrl.envs._wrappers.wrappers import action_repeat, frame_stack, hide

__all__ = [
    "Wrapper",
    "action_repeat",
    "check",
    "curriculum",
    "frame_stack",
    "from_brax",
    "from_gymnasium",
    "from_gymnax",
    "from_mjcf",
    "from_prompts",
    "hide",
    "jump_start",
    "make",
    "multi_task",
    "names",
    "probes",
    "randomize",
    "trials",
]


def make(name: str, /, **params: Any) -> Env:
    """The env of this name. Keywords override its parameters.

    For an env in JAX, `hide`, `randomize`, `action_repeat`, `frame_stack`, `trials` and
    `curriculum` (a method, or a dict of its arguments) apply those wrappers, in that order. `info`
    names the keys of the simulator's own info to keep. By default those are all the scalars of
    Jumanji, Craftax and JaxMARL, and none of the others. For Playground, `randomize=True` is the
    task's own domain randomiser, and `impl="warp"` chooses MuJoCo Warp.

    >>> long_pole = envs.make("CartPole-v1", length=1.0, max_episode_steps=200)
    >>> hopper = envs.make("brax/hopper", backend="spring", randomize={"gravity": (8, 12)})
    >>> in_python = envs.make("gymnasium/Hopper-v5")
    """
    if str(name).lower().endswith((".xml", ".mjcf")):
        raise ConfigError(
            f"{name} is a robot's file, which needs a reward to be an env. Use envs.from_mjcf("
            f"{str(name)!r}, reward=...), and on the command line name that as file.py:Name."
        )
    for key, value in params.items():
        params[key] = containers.native(shallow(key, value))
    family = str(name).partition("/")[0] if "/" in str(name) else None
    keys = params.pop("info", None if family in _SUITES else ())
    for host in gymnasium, envpool:
        if str(name).startswith(host.PREFIX):
            return host.make(name, params).replace(info_keys=checked_keys(keys))
    to_wrap = {key: params.pop(key) for key in _WRAPPERS if key in params}
    if str(name).startswith(playground.PREFIX):
        randomizes = isinstance(to_wrap.get("randomize"), bool) and to_wrap.pop("randomize")
        env = playground.make(name, params, "action_repeat" not in to_wrap, randomizes)
    elif family in _SUITES:
        env = _SUITES[family](name, params)
    elif str(name) in _BUILT_IN:
        env = _BUILT_IN[name](**params)
    else:
        adapter = brax if str(name).startswith(brax.PREFIX) else gymnax
        if name not in adapter.names():
            raise unknown("env", name, names())
        env = adapter.make(name, params)
    env = keep_info(env, keys)
    for key, value in to_wrap.items():
        env = _WRAPPERS[key](env, value)
    return env


def names() -> list[str]:
    """Every name that `make` takes, but for those of the families that need an extra.

    >>> "brax/hopper" in envs.names()
    True
    """
    return [*gymnax.names(), *_BUILT_IN, *brax.names()]


def _randomize(env: Env, ranges: Any) -> Env:
    if not isinstance(ranges, dict):
        raise ConfigError(f"randomize={ranges!r} must be a dict such as {{'length': (0.25, 1)}}.")
    return randomize(env, **ranges)


def _curriculum(env: Env, method: Any) -> Env:
    return curriculum(env, **method) if isinstance(method, dict) else curriculum(env, method)


_BUILT_IN: dict[str, Any] = {
    "Recall": Recall,
    "MultiArmedBandit": MultiArmedBandit,
    "BitFlip": BitFlip,
    "CombinationLock": CombinationLock,
    "PointMaze": PointMaze,
    "DeepSeaTreasure": DeepSeaTreasure,
    "SafeCartPole": safe_cartpole.make,
    **TASKS,
    "tokens/maze": TokenMaze,
}
_SUITES: dict[Any, Any] = {
    "jumanji": jumanji.make,
    "craftax": craftax.make,
    "navix": grids.make_navix,
    "xminigrid": grids.make_xminigrid,
    "pgx": pgx.make,
    "jaxmarl": jaxmarl.make,
}
_WRAPPERS: dict[str, Any] = {
    "hide": hide,
    "randomize": _randomize,
    "action_repeat": action_repeat,
    "frame_stack": frame_stack,
    "trials": trials,
    "curriculum": _curriculum,
}
