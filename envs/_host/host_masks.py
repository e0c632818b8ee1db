"""Puts a Gymnasium env's action masks in its observations, where agents look for them.

It gives them by a method `action_masks()`, as for SB3's MaskablePPO, or as `info["action_mask"]`.
"""

from typing import Any

import numpy as np

from jaxrl._core import Box, masks
from jaxrl._core.masks import MASK
from jaxrl._utils.errors import ConfigError

# Where masks come from.
METHOD = "action_masks"
INFO = "info"


def find(vector: Any, name: str, observation_space: Any, action_space: Any) -> dict[str, Any]:
    """The fields of an env like `vector`, which this may reset."""
    fields = {"observation_space": observation_space, "action_space": action_space}
    if isinstance(action_space, Box) or masks.entry(observation_space) is not None:
        return fields
    inner = vector.unwrapped
    has_method = hasattr(vector, METHOD) or (
        hasattr(inner, "call") and inner.call("has_wrapper_attr", METHOD)[0]
    )
    source = METHOD if has_method else INFO
    if (found := _rows(source, vector, vector.reset(seed=0)[1])[0]) is None:
        return fields | {"expects_no_masks": True}
    if found.shape not in masks.shapes(action_space):
        raise ConfigError(
            f"{name} has action masks of shape {found.shape}, but {action_space} needs "
            f"{' or '.join(map(str, masks.shapes(action_space)))}. To ignore them, pass "
            "masks=False."
        )
    space = masks.put_in(observation_space, Box(0, 1, found.shape, bool))
    return fields | {
        "observation_space": space,
        "masks_from": source,
        "observes_dict": isinstance(observation_space, dict),
    }


def check_none(name: str, info: Any) -> None:
    if MASK in (info[0] if isinstance(info, list) else info):
        raise ConfigError(
            f"{name} gives an {MASK} in the info of step, but gave none with reset. Give it there "
            "too, or pass masks=False."
        )


def read(source: str, vector: Any, info: Any, otherwise: np.ndarray) -> np.ndarray:
    """The masks of a batch. An env that gives none gets its row of `otherwise`."""
    pairs = zip(_rows(source, vector, info), otherwise, strict=True)
    return np.stack([old if new is None else new for new, old in pairs])


def _rows(source: str, vector: Any, info: Any) -> list[Any]:
    if source == METHOD:
        rows = vector.action_masks() if hasattr(vector, METHOD) else vector.unwrapped.call(METHOD)
    elif isinstance(info, list):  # as by DictInfoToList
        rows = [each.get(MASK) for each in info]
    else:
        given = info.get(f"_{MASK}", [MASK in info] * vector.num_envs)
        rows = [info[MASK][i] if is_given else None for i, is_given in enumerate(given)]
    # Gymnasium gives several choices a tuple of masks.
    rows = [np.hstack(x) if isinstance(x, tuple) else x for x in rows]
    return [None if x is None else np.asarray(x, bool) for x in rows]
