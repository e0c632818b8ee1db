"""A task whose reward is out of reach without a curriculum."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._core import Discrete, Env, field


class CombinationLock(Env):
    """A fixed code of `bits` binary choices. A wrong one ends the episode, and the last pays 1.

    The observation is the number of choices made so far.
    """

    bits: int = field(default=12, static=True, min=1, help="Length of the code.")
    start: float = field(default=0.0, min=0, help="Choices that are made at the start.")
    silent: bool = field(default=False, static=True, help="An error shows only at the end.")

    action_space = Discrete(2)

    @property  # type: ignore[misc]
    def max_episode_steps(self) -> int:
        return self.bits

    @property
    def observation_space(self) -> Discrete:
        return Discrete(self.bits + 1)

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        made = jnp.minimum(self.start, self.bits - 1).astype(jnp.int32)
        return made, (made, jnp.bool_(True))

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> tuple[Any, Any, Any, Any, Any]:
        code = np.random.RandomState(0).randint(2, size=self.bits)  # NumPy never changes it.
        is_right = state[1] & (action == jnp.asarray(code, jnp.int32)[state[0]])
        made = state[0] + 1
        is_whole = made == self.bits
        terminated = is_whole if self.silent else is_whole | ~is_right
        return made, (made, is_right), jnp.float32(is_whole & is_right), terminated, False

    def _recipe(self) -> tuple[dict[str, Any], dict[str, Any]] | None:
        static = {"bits": self.bits, "silent": self.silent}
        return ({"start": self.start}, static) if type(self) is CombinationLock else None
