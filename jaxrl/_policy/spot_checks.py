"""Fixed observations, and a policy's actions on them: to tell if something else acts as it does.

Stored files hold such actions, so the observations must never change. They come from NumPy's
`RandomState`, whose numbers are the same in every version.
"""

from typing import Any

import jax
import numpy as np

from jaxrl._compile import tracing
from jaxrl._core import Box, Space, is_space, masks
from jaxrl._core.spaces import sizes_of
from jaxrl._describe.description import describe, has_own
from jaxrl._utils.errors import ConfigError

COUNT = 32
STEPS = 2  # A second step shows what a memory does.


def observations(spaces: Any, step: int, count: int = COUNT) -> Any:
    random = np.random.RandomState(step)

    def draw(path: Any, space: Space) -> np.ndarray:
        uniform = random.random_sample((count, *space.shape))
        if not isinstance(space, Box):
            values = np.floor(uniform * sizes_of(space)) + np.asarray(space.start)
        elif space.dtype == bool:
            values = uniform < 0.7 if masks.MASK in jax.tree_util.keystr(path) else uniform < 0.3
        elif space.dtype.kind in "iu":  # Those that are no bytes may be ids, of which few exist.
            values = np.floor(uniform * (256 if space.dtype == np.uint8 else 2))
        else:
            scales = np.resize([0.1, 1, 3], count).reshape(count, *[1] * len(space.shape))
            values = (2 * uniform - 1) * scales
        return np.asarray(values).astype(jax.dtypes.canonicalize_dtype(space.dtype))

    return jax.tree.map_with_path(draw, spaces, is_leaf=is_space)


def actions(policy: Any) -> np.ndarray:
    """Shaped (row, entry), in full precision whatever the device."""
    memory = policy.init_memory(COUNT)
    found = []
    with jax.default_matmul_precision("highest"):
        for step in range(STEPS):
            action, memory = policy.step(memory, observations(policy.spec.observation, step))
            found.append(np.asarray(action, np.float64).reshape(COUNT, -1))
    return np.concatenate(found)


def agree(policy: Any, first: Any, second: Any) -> bool:
    """But for rounding, which may also break a tie between two discrete actions."""
    first, second = np.asarray(first, np.float64), np.asarray(second, np.float64)
    if first.shape != second.shape:
        return False
    scale = np.abs(first[np.isfinite(first)]).max(initial=0)

    def within(tolerance: float, ties: float) -> bool:
        is_box = isinstance(policy.action_space, Box) and policy.action_space.dtype.kind == "f"
        same = np.isclose(first, second, 0, tolerance * scale * is_box, equal_nan=True)
        return bool((~same.reshape(len(same), -1).all(axis=1)).mean() <= ties)

    return within(1e-3, 0.02) or (_rounds_coarsely(policy) and within(0.05, 0.2))


def _rounds_coarsely(policy: Any) -> bool:
    with tracing.current():
        program = jax.make_jaxpr(lambda: policy.step(policy.init_memory(), policy.spec.zeros()))()
    return "f16[" in str(program)


def is_own(agent: Any) -> bool:
    """Whether any of its code is the user's, and so may be edited after it is stored."""
    return has_own(describe(agent))


def recorded(policy: Any) -> list[list[float]]:
    """For JSON, which has no NaN."""
    return np.nan_to_num(actions(policy), posinf=0, neginf=0).tolist()


def check(policy: Any, stored: Any, source: str, advice: str) -> None:
    if stored is not None and not agree(policy, stored, recorded(policy)):
        raise ConfigError(
            f"This {type(policy.agent).__name__} does not act as it did when {source} was saved: "
            f"its code, or a network's, has been edited. {advice}"
        )
