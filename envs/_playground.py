"""Adapter for MuJoCo Playground."""

import copy
import subprocess
from typing import Any

import jax

from jaxrl._core.env import Env
from jaxrl._core.errors import ConfigError, import_extra, unknown
from jaxrl.envs._cache import build_once, options_of
from jaxrl.envs._physics import PARAMETERS, PhysicsEnv, quiet
from jaxrl.envs._wrappers import action_repeat

PREFIX = "playground/"
# Ours stand in for the first two. The others need the Warp back end, which batches by itself.
_NOT_TAKEN = "episode_length", "action_repeat", "impl", "vision", "vision_config"


class PlaygroundEnv(PhysicsEnv):
    def _changed(self) -> Any:
        simulator = copy.copy(self.unwrapped)
        simulator._mjx_model = self._applied(simulator.mjx_model, {})
        return simulator

    def _recipe(self) -> tuple[dict[str, Any], dict[str, Any]] | None:
        if (options := options_of(self.unwrapped, self.name)) is None:
            return None
        fixed = {"max_episode_steps": self.max_episode_steps, "action_repeat": 1}
        return self._parameters, options | fixed

    def __repr__(self) -> str:
        return f"PlaygroundEnv({self.name!r})"


def make(name: str, params: dict[str, Any], repeats_itself: bool) -> Env:
    """`params` are the physical ones, `max_episode_steps`, and keys of the env's config."""
    with quiet(), jax.ensure_compile_time_eval():
        registry = import_extra("mujoco_playground", "playground", f"{PREFIX} envs").registry
    if (task := name.removeprefix(PREFIX)) not in registry.ALL_ENVS:
        raise unknown("env", name, [PREFIX + each for each in registry.ALL_ENVS])
    config, own = registry.get_default_config(task), (*PARAMETERS, "max_episode_steps")
    known = [*own, *(key for key in config if key not in _NOT_TAKEN)]
    for key in params:
        if key.partition(".")[0] not in known:
            raise unknown(f"{name} parameter", key, known)

    def construct(**options: Any) -> Any:
        try:
            return registry.load(task, config_overrides=options | {"impl": "jax"})
        except (subprocess.CalledProcessError, OSError) as error:
            raise ConfigError(
                f"{name} needs the MuJoCo Menagerie, which Playground fetches with git ({error})."
            ) from error
        except (KeyError, AttributeError) as error:
            raise ValueError(error) from error

    with quiet():
        simulator = build_once(name, construct, {k: v for k, v in params.items() if k not in own})
    given = {"max_episode_steps": config.episode_length} | {
        k: params[k] for k in own if k in params
    }
    env = PlaygroundEnv(unwrapped=simulator, label=name, **given)
    return action_repeat(env, config.action_repeat if repeats_itself else 1)
