"""How `Replay` acts where it does not simply sample the agent's policy."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._core import Spec, field
from jaxrl._core.spec import random_actions
from jaxrl.sources._collecting.stepping import StandIn

_TIME_CONSTANTS = 0.25 * 4.0 ** np.arange(6)  # in steps
_HOLDS = np.arange(1, 17)  # likewise


class PinkNoise(StandIn):
    """Calls `agent.explore` with pink noise (Eberhard et al., 2023), afresh in each episode.

    It is the sum of Ornstein-Uhlenbeck processes of equal variance, whose time constants grow
    geometrically. Unlike an inverse Fourier transform, that needs no episode length and stores
    six numbers for each of an action's.
    """

    spec: Spec = field(static=True)

    def init_memory(self, state: Any, batch_size: int) -> Any:
        shape = batch_size, len(_TIME_CONSTANTS), int(np.prod(self.spec.action.shape))
        return {"noise": jnp.zeros(shape, jnp.float32), "has_begun": jnp.zeros(batch_size, bool)}

    def act(self, state: Any, memory: Any, obs: Any, key: Any) -> tuple[jax.Array, Any, Any]:
        decay = np.exp(-1 / _TIME_CONSTANTS).astype(np.float32)[None, :, None]
        kept = jnp.where(memory["has_begun"][:, None, None], decay, 0)
        white = jax.random.normal(key, memory["noise"].shape, jnp.float32)
        parts = kept * memory["noise"] + jnp.sqrt(1 - kept**2) * white
        noise = parts.sum(axis=1) / len(_TIME_CONSTANTS) ** 0.5
        action = self.agent.explore(state, obs, noise.reshape(-1, *self.spec.action.shape))
        return action, {"noise": parts, "has_begun": jnp.ones(len(noise), bool)}, ()


class RepeatedNoise(StandIn):
    """Calls `agent.explore` with Gaussian noise that is held for k steps, as FlashSAC does.

    k follows a zeta distribution, P(k) ∝ 1 / k², up to 16. Each env draws its own.
    """

    spec: Spec = field(static=True)

    def init_memory(self, state: Any, batch_size: int) -> Any:
        shape = batch_size, int(np.prod(self.spec.action.shape))
        return {"noise": jnp.zeros(shape, jnp.float32), "left": jnp.zeros(batch_size, jnp.int32)}

    def act(self, state: Any, memory: Any, obs: Any, key: Any) -> tuple[jax.Array, Any, Any]:
        noise_key, hold_key = jax.random.split(key)
        is_due = memory["left"] == 0
        bounds = (np.cumsum(_HOLDS**-2.0) / np.sum(_HOLDS**-2.0)).astype(np.float32)[None, :-1]
        repeats = jax.random.uniform(hold_key, (len(is_due), 1), jnp.float32) >= bounds
        left = jnp.where(is_due, repeats.sum(axis=1, dtype=jnp.int32), memory["left"] - 1)
        fresh = jax.random.normal(noise_key, memory["noise"].shape, jnp.float32)
        noise = jnp.where(is_due[:, None], fresh, memory["noise"])
        action = self.agent.explore(state, obs, noise.reshape(-1, *self.spec.action.shape))
        return action, {"noise": noise, "left": left}, ()


class WarmUp(StandIn):
    """Acts at random while `warming`, and as `agent` after."""

    warming: Any  # a Python bool where that is known ahead
    spec: Spec = field(static=True)

    def act(self, state: Any, memory: Any, obs: Any, key: Any) -> tuple[jax.Array, Any, Any]:
        space = self.spec.action

        def chosen(key: jax.Array) -> tuple[jax.Array, Any]:
            action, after, _ = self.agent.act(state, memory, obs, key)
            return action.astype(space.dtype), after

        def at_random(key: jax.Array) -> tuple[jax.Array, Any]:
            count = len(jax.tree.leaves(obs)[0])
            watches = jax.tree.leaves(memory)
            after = chosen(jax.random.fold_in(key, 1))[1] if watches else memory
            return random_actions(space, key, count, self.spec.allowed(obs)), after

        if isinstance(self.warming, bool):
            action, after = (at_random if self.warming else chosen)(key)
        else:
            action, after = jax.lax.cond(self.warming, at_random, chosen, key)
        return action, after, ()
