"""Reads named arrays from HDF5 and npz: D4RL, d3rlpy, stable-baselines, NeoRL and their kin."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jaxrl._data import names, order, pairs, rows
from jaxrl._data.origin import Origin
from jaxrl._data.rows import Rows

# A key that gives each format away.
_FORMATS = {
    "episode_terminals": "d3rlpy 1",
    "episode_starts": "stable-baselines",
    "terminals": "D4RL",
    "index": "NeoRL",
    "done": "NeoRL",
}


@dataclasses.dataclass
class Arrays:
    """A file's arrays by key. Only `fetch` reads one."""

    container: str
    keys: list[str]
    size: Callable[[str], int]  # in bytes
    shape: Callable[[str], tuple[int, ...] | None]
    fetch: Callable[[str], Any]


def read_hdf5(file: Any, given: names.Columns, origin: Origin) -> Rows:
    if "actions_0" in file and "terminated_0" in file:
        return _read_d3rlpy_2(file, origin.replace(format="d3rlpy 2, HDF5"))
    nested = [name for listed in given.values() for name in listed if "/" in name and name in file]

    def size(key: str) -> int:
        return sum(x.nbytes for x in jax.tree.leaves(tree_of(file[key])))

    def fetch(key: str) -> Any:
        return jax.tree.map(lambda x: x[()], tree_of(file[key]))

    def shape(key: str) -> Any:
        return getattr(file.get(key), "shape", None)

    return read(Arrays("HDF5", [*file, *nested], size, shape, fetch), given, origin)


def tree_of(node: Any) -> Any:
    """An HDF5 array, or a group as a dict of them. Minari's groups of `_index_i` are tuples."""
    if not isinstance(node, Mapping):
        return node
    if "_index_0" in node:
        return tuple(tree_of(node[f"_index_{i}"]) for i in range(len(node)))
    return {key: tree_of(node[key]) for key in node}


def join_episodes(episodes: list[dict[str, Any]], labels: list[str], origin: Origin) -> Rows:
    """Rows from a dict of columns per episode. Observations may all have a final one more."""
    lengths, finals = [], []
    for episode, label in zip(episodes, labels, strict=True):
        here = origin.within(label)
        episode |= {role: rows.as_numbers(values, role, here) for role, values in episode.items()}
        lengths.append(len(episode.get("reward", episode["action"])))
        if len(jax.tree.leaves(episode["obs"])[0]) == lengths[-1] + 1:
            finals.append(jax.tree.map(lambda x: x[-1:].copy(), episode["obs"]))
            rows.require_finite(finals[-1], "obs", here.select(np.array(lengths[-1:])))
            episode["obs"] = jax.tree.map(lambda x: x[:-1], episode["obs"])
        rows.require_one_length(episode, here)
        shapes = jax.tree.map(lambda x: x.shape[1:], (episodes[0], episode))
        if shapes[0] != shapes[1] or len(finals) not in (0, len(lengths)):
            raise here.error(f"its arrays are shaped unlike those of {labels[0]}.")
    if not sum(lengths):
        raise origin.error("it holds no steps.")

    def join(parts: list[Any]) -> Any:
        return jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)

    columns = {role: join([each.pop(role) for each in episodes]) for role in list(episodes[0])}
    ends, has_steps = np.cumsum(lengths), np.flatnonzero(lengths)
    columns["last"] = np.zeros(ends[-1], bool)
    columns["last"][ends[has_steps] - 1] = True
    return Rows(
        columns,
        origin.replace(episodes=(ends - lengths, labels)),
        finals=(ends[has_steps] - 1, join([finals[i] for i in has_steps])) if finals else None,
        terminals_reset=False,
    )


def side_by_side(keys: list[str], parts: list[Any]) -> Any:
    """Several arrays as one, or as a dict where their axes do not allow it, as for a picture."""
    if len(parts) == 1:
        return parts[0]
    if len({np.shape(part)[2:] for part in parts}) == 1:
        return np.column_stack(parts)
    return {re.sub("^(obs|states)/", "", key): x for key, x in zip(keys, parts, strict=True)}


def read(arrays: Arrays, given: names.Columns, origin: Origin) -> Rows:
    """Arrays with a row per step."""
    keys, fetch = arrays.keys, arrays.fetch
    found = names.assign(keys, given, origin)
    kind = next((kind for key, kind in _FORMATS.items() if key in keys), "named arrays")
    origin = origin.replace(keys=found, format=f"{kind}, {arrays.container}")
    extras = {"index", "discrete_action"}.intersection(keys)
    origin.require_memory(sum(map(arrays.size, extras.union(*found.values()))))

    def column(role: str) -> Any:
        parts = [fetch(key) for key in found[role]]
        if role == "episode":
            parts = [rows.as_column(_codes(part), role, origin) for part in parts]
        elif role in order.MARKS or role in rows.FLAGS:
            return rows.as_column(parts[0], role, origin)
        parts = [rows.as_numbers(part, role, origin) for part in parts]
        rows.require_one_length({role: parts}, origin)
        if role == "obs" and names.may_hold_successors(found, given):
            pairs.require_no_successors(found[role], parts, origin)
        if role in ("obs", "next_obs") and len(parts) == len(found["obs"]):
            return side_by_side(found["obs"], parts)
        return parts[0] if len(parts) == 1 else np.column_stack(parts)

    columns = {role: column(role) for role in found}
    count = rows.require_one_length(columns, origin)
    if not count:
        raise origin.error("it holds no steps.")
    columns[rows.OTHER_IDS] = {
        key: _codes(fetch(key)).reshape(-1)
        for key in names.other_ids(keys, found, given)
        if arrays.shape(key) in ((count,), (count, 1))
    }
    if "index" in extras and not found.keys() & {"episode", "first"}:
        columns["first"] = _starts(np.ravel(fetch("index")), count, origin)
    if kind == "d3rlpy 1" and {"terminated", "last"} <= columns.keys():
        columns["terminated"] &= columns["last"]  # some files also flag the row before
    discrete = bool(fetch("discrete_action")) if "discrete_action" in extras else None
    return Rows(*order.by_episode(columns, origin), discrete=discrete)


def _codes(ids: Any) -> np.ndarray:
    """Small numbers in the order of `ids`, which may be text or too large for floats."""
    ids = np.asarray(ids)
    codes = np.unique(ids, return_inverse=True)[1].reshape(ids.shape)
    return np.where(np.isfinite(ids), codes, ids) if ids.dtype.kind == "f" else codes


def _starts(index: np.ndarray, count: int, origin: Origin) -> np.ndarray:
    """NeoRL lists the rows that start an episode, as floats, with or without 0."""
    problem = f"is no row number up to {count}."
    origin.require("index", index, lambda x: (x == np.rint(x)) & (x >= 0) & (x <= count), problem)
    return np.isin(np.arange(count), index.astype(np.int64))


def _read_d3rlpy_2(file: Any, origin: Origin) -> Rows:
    numbers = sorted(int(m[1]) for key in file if (m := re.fullmatch(r"actions_(\d+)", key)))

    def episode(i: int) -> dict[str, Any]:
        obs: Any = file.get(f"observations_{i}")
        if obs is None:  # a tuple, with an array for each entry
            obs = (file[f"observations_{i}_0"],)
            while (key := f"observations_{i}_{len(obs)}") in file:
                obs += (file[key],)
        return {"obs": obs, "action": file[f"actions_{i}"], "reward": file[f"rewards_{i}"]}

    origin.require_memory(sum(x.nbytes for i in numbers for x in jax.tree.leaves(episode(i))))
    episodes = [jax.tree.map(lambda x: x[()], episode(i)) for i in numbers]
    for i, each in zip(numbers, episodes, strict=True):
        each["terminated"] = np.zeros(len(each["reward"]), bool)
        each["terminated"][-1:] = file[f"terminated_{i}"][()]
    keys = {"obs": ["observations"], "action": ["actions"], "reward": ["rewards"]}
    return join_episodes(episodes, [f"episode {i}" for i in numbers], origin.replace(keys=keys))
