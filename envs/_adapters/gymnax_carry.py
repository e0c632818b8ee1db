"""Finds the state that a gymnax wrapper keeps from one episode to the next.

gymnax resets only the innermost env, within `step`, so whatever a wrapper does not clear at an
ending lives on: a curriculum's level, say. The collector resets everything, and is told what to
leave. That is found by ending an episode twice, with two different states of the wrappers.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._utils import leaves
from jaxrl.envs._adapters import gymnax_wrappers as wrappers
from jaxrl.envs._adapters.gymnax_limits import is_shipped


class Outlasting(NamedTuple):
    leaves: tuple[int, ...]  # of the state
    shapes_starts: bool  # whether they bear on how the next episode begins


def own_wrappers(env: Any) -> list[Any]:
    """Those that are the user's. One within a wrapper that resets it keeps nothing."""
    found = []
    for layer in wrappers.layers(env)[:-1]:
        if wrappers.resets(layer):
            break
        found += [] if is_shipped(layer.step) else [layer]
    return found


def find(env: Any, params: Any, action: Any) -> Outlasting:
    places: list[int] = []
    other_params: list[bool] = []

    def trial(key: jax.Array) -> Any:
        with jax.disable_jit():  # so that an array that is passed on is the same object
            state = wrappers.reset(env, key, params)[1]
            inner = []
            before = jax.tree.leaves(state)

            def ending(key: jax.Array, state: Any, action: Any, given: Any) -> tuple[Any, ...]:
                inner.extend(jax.tree.leaves(state))
                other_params.append(given is not params)
                core = wrappers.innermost(env)
                shapes = jax.eval_shape(lambda: core.step_env(key, state, action, given))
                obs, *_, info = jax.tree.map(lambda x: jnp.ones(x.shape, x.dtype), shapes)
                return obs, state, jnp.float32(1), True, False, dict(info)

            def ended(values: list[Any]) -> tuple[Any, list[Any]]:
                start = jax.tree.unflatten(jax.tree.structure(state), values)
                obs, after, *_ = wrappers.around(env, ending).step(key, start, action, params)
                return obs, jax.tree.leaves(after)

            obs, after = ended(before)
            # What a step passes on untouched, such as a draw for the episode, is drawn again.
            places.extend(
                i
                for i, (x, y) in enumerate(zip(before, after, strict=True))
                if x is not y and not leaves.is_key(x) and not any(x is z for z in inner)
            )
            other_obs, other = ended(
                [_other(x) if i in places else x for i, x in enumerate(before)]
            )
        pairs = zip(*map(jax.tree.leaves, (obs, other_obs)), strict=True)
        differs = [jnp.any(after[i] != other[i]) for i in places]
        return differs, [jnp.any(x != y) for x, y in pairs]

    with jax.core.eval_context():
        differs, is_seen = jax.device_get(jax.jit(trial)(jax.random.key(0)))
    kept = tuple(np.compress(differs, places).tolist()) if places else ()
    return Outlasting(kept, bool(kept) and (any(is_seen) or any(other_params)))


def _other(x: Any) -> jax.Array:
    x = jnp.asarray(x)
    return ~x if x.dtype == bool else x + 1
