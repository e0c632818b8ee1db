"""Turns a data set into a pandas frame, and a frame into rows."""

import json
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import pandas

from jaxrl._core import is_space
from jaxrl._core.columns import from_json
from jaxrl._data import scores
from jaxrl._data.formats import reading, rllib, shards, space_json, stored
from jaxrl._data.origin import Origin
from jaxrl._data.rows import COLUMNS, Rows
from jaxrl._data.tables import names, tables
from jaxrl._utils import leaves

_ATTR = "jaxrl"  # in `frame.attrs`: JSON with what the columns cannot say


def write(data: Any) -> pandas.DataFrame:
    columns = {"episode": np.cumsum(data._last) - data._last}

    def add(tree: Any) -> list[str]:
        added = []
        for name, values in leaves.named(tree).items():
            name = name.replace("/", "_")
            for i, x in enumerate(np.reshape(values, (len(data), -1)).T):
                column = f"{name}_{i}" if np.ndim(values) > 1 else name
                while column in columns:  # as for the keys "a_b" and "a/b"
                    column += "'"
                columns[column] = x
                added.append(column)
        return added

    description = stored.described(data) | {
        "columns": {"episode": ["episode"]} | {r: add({r: getattr(data, r)}) for r in COLUMNS},
        "info": {k: [add({"info": {k: x}}), x.shape[1:]] for k, x in sorted(data.info.items())},
    }
    frame = pandas.DataFrame(columns)
    frame.attrs[_ATTR] = json.dumps(description)
    return frame


def read(frame: Any, options: reading.Options, origin: Origin) -> Rows:
    description = None if options.columns or options.layout else _description(frame)
    levels = [name for name in frame.index.names if name is not None and name not in frame]
    frame = (frame.reset_index(levels) if levels else frame).reset_index(drop=True)
    header = [
        ".".join(filter(None, map(str, n))) if isinstance(n, tuple) else str(n) for n in frame
    ]
    frame = frame.set_axis(header, axis=1)

    def pieces(columns: dict[str, str]) -> Iterator[Any]:
        if len(frame):
            yield frame.loc[:, frame.columns.isin(list(columns))]

    table = tables.Table("DataFrame", header, len(frame), pieces)
    if description is None:
        return reading.read(
            shards.of_its_tool(rllib.by_step(table, origin), origin), options, origin
        )
    given = {role: [] for role in names.ROLES} | description["columns"] | {"unused": ["*"]}
    found = reading.read(table, options._replace(columns=given, layout="steps"), origin)
    return _restored(found, frame, description)


def _description(frame: Any) -> dict[str, Any] | None:
    """What `write` left, unless columns of observations or actions have since come or gone."""
    if _ATTR not in frame.attrs:
        return None
    description = json.loads(frame.attrs[_ATTR])
    written = {name for each in description["columns"].values() for name in each}
    header = {str(name) for name in [*frame, *frame.index.names]}
    added = any(
        names.offers(list(header - written), role) for role in ("obs", "next_obs", "action")
    )
    return description if written <= header and not added else None


def _restored(found: Rows, frame: Any, description: dict[str, Any]) -> Rows:
    """With the spaces, the structure of observations and the info that the data set had."""
    found.observation_space = space_json.from_json(description["observation_space"], exact=True)
    found.action_space = space_json.from_json(description["action_space"], exact=True)
    spaces, structure = jax.tree.flatten(found.observation_space, is_space)
    edges = np.cumsum([math.prod(space.shape) for space in spaces])[:-1]
    for role in "obs", "next_obs":
        flat = found.columns[role].reshape(len(found.columns[role]), -1)
        found.columns[role] = jax.tree.unflatten(structure, np.split(flat, edges, axis=1))
    info = {
        key: frame[columns].to_numpy()[found.origin.places].reshape(-1, *shape)
        for key, (columns, shape) in description["info"].items()
        if set(columns) <= set(frame)
    }
    found.columns |= {"info": info} if info else {}
    found.reference_scores = scores.checked(description["reference_scores"])
    found.normalized_actions = description.get("normalized_actions", False)
    found.origin = found.origin.replace(columns=from_json(description.get("observation_columns")))
    found.terminals_reset = False  # "episode" says where they end
    return found
