"""Brings the arrays that an earlier release stored to the names and shapes of today's states.

Some of those names are other packages' (optax's chains, Flax's layers, gymnax's fields), and can
change with no change of ours. So a migration follows from the arrays, and not from a version.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np


class Migration(NamedTuple):
    #: Searched for in the name of each stored array that has no place of its shape. A run's names
    #: start at the `TrainState`, and a policy's and those of `init=` at the agent's state.
    pattern: str
    #: From that name and array to the arrays that replace it, by name.
    convert: Callable[[str, np.ndarray], dict[str, np.ndarray]]


#: Oldest first. Each also sees what those before it have made.
MIGRATIONS: tuple[Migration, ...] = ()
#: The names of arrays that a later release added, and that start at zero.
ADDED = re.compile("source/(collector/)?return_error")


def apply(stored: Mapping[str, np.ndarray], wanted: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """`stored`, with what does not fit the shapes of `wanted` migrated where there is a rule."""
    arrays = dict(stored)
    for pattern, convert in MIGRATIONS:
        for name, array in list(arrays.items()):
            fits = name in wanted and wanted[name].shape == array.shape
            if not fits and re.search(pattern, name):
                arrays.update(convert(name, np.asarray(arrays.pop(name))))
    for name in filter(ADDED.fullmatch, wanted.keys() - arrays.keys()):
        arrays[name] = np.zeros(wanted[name].shape, wanted[name].dtype)
    return arrays
