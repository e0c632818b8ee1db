"""Adapter for Craftax, whose envs look like gymnax's."""

from typing import Any

from jaxrl._core import Env
from jaxrl.envs._adapters import gymnax, suite
from jaxrl.envs._adapters.cache import build_once

_TASKS = [
    f"Craftax{game}-{view}-v1" for game in ("", "-Classic") for view in ("Symbolic", "Pixels")
]


class CraftaxEnv(gymnax.GymnaxEnv):
    costly_reset = True

    def _recipe(self) -> tuple[dict[str, Any], dict[str, Any]] | None:
        recipe = super()._recipe()
        return recipe and (recipe[0], recipe[1] | {"info": ()})


def make(name: str, params: dict[str, Any]) -> Env:
    """`params` are those of its `EnvParams`."""
    suite.package("craftax")
    task = suite.task_of(name, _TASKS)

    @suite.loading()
    def construct() -> Any:
        from craftax.craftax_env import make_craftax_env_from_name

        return make_craftax_env_from_name(task, auto_reset=False)

    return gymnax.adapted(CraftaxEnv, build_once(name, construct, {}), None, name).replace(**params)
