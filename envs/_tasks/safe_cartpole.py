"""A task with a constraint that its reward does not ask for."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl._core import Env, field
from jaxrl.envs._adapters import gymnax
from jaxrl.envs._wrappers.wrapper import Wrapper


class SafeCartPole(Wrapper):
    """CartPole-v1, whose `info["cost"]` is 1 at each step that ends beyond `position_limit`."""

    position_limit: float = field(default=0.1, min=0, help="How far the cart may go, either way.")

    _has_info = True

    @property
    def name(self) -> str:
        return "SafeCartPole"

    def info(self, state: Any, action: jax.Array, next_state: Any) -> dict[str, Any]:
        return {"cost": jnp.float32(abs(next_state.x) > self.position_limit)}

    def _recipe(self) -> tuple[dict[str, Any], dict[str, Any]] | None:
        if type(self) is not SafeCartPole or (inner := self.env._recipe()) is None:
            return None
        return inner[0] | {"position_limit": self.position_limit}, inner[1]


def make(**params: Any) -> Env:
    fields = {name: params.pop(name) for name in ["position_limit"] if name in params}
    return SafeCartPole(env=gymnax.make("CartPole-v1", params), **fields)
