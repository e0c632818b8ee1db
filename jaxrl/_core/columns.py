"""The named columns that an observation was made of, by which a policy takes a table's rows."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._utils.errors import ConfigError


class Column(NamedTuple):
    name: str
    shape: tuple[int, ...] = ()  # of a cell
    categories: tuple[str, ...] = ()  # in the order of their one-hot entries


def from_json(described: Any) -> tuple[Column, ...]:
    return tuple(Column(name, tuple(shape), tuple(kinds)) for name, shape, kinds in described or ())


def is_labelled(obs: Any) -> bool:
    """Whether it is a mapping, or a pandas row or frame with more than positions for labels."""
    return isinstance(obs, Mapping) or (
        hasattr(obs, "iloc") and list(obs.keys()) != list(range(len(obs.keys())))
    )


def joined(columns: tuple[Column, ...], obs: Any) -> jax.Array:
    """The vector of a labelled row, or the vectors of several."""
    labels = {str(label): label for label in obs.keys()}  # noqa: SIM118
    if lacking := [column.name for column in columns if column.name not in labels]:
        raise ConfigError(
            f"The policy was trained on the columns {[column.name for column in columns]}, but "
            f"the observation lacks {lacking}."
        )
    return jnp.concatenate([_entries(each, obs[labels[each.name]]) for each in columns], axis=-1)


def _entries(column: Column, cells: Any) -> jax.Array:
    cells = cells.tolist() if hasattr(cells, "iloc") else cells
    if column.categories:
        cells = np.asarray(np.char.strip(np.asarray(cells, str)))
        if unknown := sorted(set(cells.ravel().tolist()).difference(column.categories)):
            raise ConfigError(f"{column.name!r} is one of {column.categories}, but got {unknown}.")
        return jnp.asarray(cells[..., None] == np.array(column.categories), jnp.float32)
    x = jnp.asarray(cells)
    return x.reshape(*x.shape[: x.ndim - len(column.shape)], math.prod(column.shape))
