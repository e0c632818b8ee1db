"""Opens HDF5 and npz files as named arrays, in one part or in one for each episode or file."""

import collections
import dataclasses
import math
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import jax
import numpy as np

from jaxrl._core.columns import Column
from jaxrl._data.origin import Origin, naming_the_file
from jaxrl._data.rows import Values
from jaxrl._data.tables import names, order

NPZ = (b"PK\x03\x04", b"PK\x05\x06")
_SMALL = 2**20  # bytes, which take less time to read than the free memory takes to look up


@dataclasses.dataclass
class Arrays:
    """A `Source`. An array on disk has `shape` and `nbytes`, and `[()]` reads it."""

    format: str
    parts: dict[str, Mapping[str, Any]]  # by the names that messages give them. One alone has "".
    header: list[str]
    layout: str | None = None

    def shape(self, key: str) -> tuple[int, ...] | None:
        return getattr(next(iter(self.parts.values())).get(key), "shape", None)

    def get(self, key: str, default: Any = None) -> Any:
        """Of the first part."""
        return next(iter(self.parts.values()))[key][()] if key in self.header else default

    def read(
        self, found: names.Columns, given: names.Columns, decimal: str | None, origin: Origin
    ) -> tuple[dict[str, Values], Origin]:
        def on_disk(label: str) -> Values:
            part = self.parts[label]
            if lacking := [key for keys in found.values() for key in keys if key not in part]:
                raise origin.error(f"{label} has no {lacking[0]!r}, as the first has.")
            return {role: [tree_of(part[key]) for key in keys] for role, keys in found.items()}

        def fetch(label: str) -> Values:
            values: Values = jax.tree.map(lambda x: np.asarray(x[()]), on_disk(label))
            ids = {role: list(map(order.codes, values[role])) for role in names.IDS & values.keys()}
            return values | ids

        origin.require_memory(
            sum(x.nbytes for n in self.parts for x in jax.tree.leaves(on_disk(n)))
        )
        read = {label: fetch(label) for label in self.parts}
        self.parts = dict([next(iter(self.parts.items()))])  # Others may hold their arrays.
        if len(obs := next(iter(read.values()))["obs"]) > 1:
            shapes = [np.shape(x)[1:] for x in obs]
            origin = origin.replace(columns=tuple(map(Column, found["obs"], shapes)))
        return read, origin


def of_episodes(episodes: dict[str, Any], form: str, layout: str, origin: Origin) -> Arrays:
    if not episodes:
        raise origin.error("it holds no steps.")
    return Arrays(form, episodes, list(next(iter(episodes.values()))), layout)


def numbered(group: Any, prefix: str) -> list[str]:
    """The keys that add a number to `prefix`, in the order of those."""
    found = [key for key in group if re.fullmatch(rf"{prefix}\d+", key)]
    return sorted(found, key=lambda key: int(key.removeprefix(prefix)))


def tree_of(node: Any) -> Any:
    """An HDF5 array, or a group as a dict of them. Minari's groups of `_index_i` are tuples."""
    if not isinstance(node, Mapping):
        return node
    if "_index_0" in node:
        return tuple(tree_of(node[f"_index_{i}"]) for i in range(len(node)))
    return {key: tree_of(node[key]) for key in node}


def of_hdf5(file: Any, given: names.Columns, origin: Origin) -> Arrays:
    if "actions_0" in file and "terminated_0" in file:
        return _of_d3rlpy_2(file, origin)
    parents = [PurePosixPath(name).parent.name for name in given.get("obs", [])]
    by_entry = names.offers(parents, "obs")
    data = file.get("data")
    if not (demos := isinstance(data, Mapping) and numbered(data, "demo_")):
        attributes = {key: np.asarray(x) for key, x in file.attrs.items() if key not in file}
        whole = collections.ChainMap(attributes, file)
        return Arrays("HDF5", {"": whole}, [*_keys(file, by_entry), *attributes])
    header = list(_keys(data[demos[0]], by_entry))
    if "obs" not in header and "obs" not in given:
        raise origin.error(
            f"its demonstrations have no 'obs', but {header}. Extract them with robomimic's "
            "dataset_states_to_obs.py, or take the simulator's with columns={'obs': 'states'}."
        )
    return Arrays("HDF5", {label: data[label] for label in demos}, header, "robomimic")


def _keys(group: Mapping[str, Any], by_entry: bool) -> Iterator[str]:
    """With those in groups, as in "infos/goal". Observations are whole, or else `by_entry`."""
    for key, node in group.items():
        is_group = isinstance(node, Mapping)
        is_obs = is_group and (names.offers([key], "obs") or names.offers([key], "next_obs"))
        if not (is_obs and by_entry):
            yield key
        if is_group and (by_entry or not is_obs):
            yield from (f"{key}/{inner}" for inner in _keys(node, by_entry))


def _of_d3rlpy_2(file: Any, origin: Origin) -> Arrays:
    def episode(i: str) -> dict[str, Any]:
        arrays = {key: file[f"{key}_{i}"] for key in ("actions", "rewards", "terminated")}
        obs: Any = file.get(f"observations_{i}", ())
        while isinstance(obs, tuple) and (key := f"observations_{i}_{len(obs)}") in file:
            obs += (file[key],)
        return arrays | {"observations": obs}

    numbers = [key.removeprefix("actions_") for key in numbered(file, "actions_")]
    origin.require_memory(sum(x.nbytes for i in numbers for x in jax.tree.leaves(episode(i))))
    episodes = {f"episode {i}": jax.tree.map(lambda x: x[()], episode(i)) for i in numbers}
    return of_episodes(episodes, "HDF5", "d3rlpy2", origin)


@dataclasses.dataclass(frozen=True)
class _Member:
    """An array of an npz file. One of objects has no shape."""

    shape: tuple[int, ...] | None
    nbytes: int
    read: Callable[[], np.ndarray]

    def __getitem__(self, _: Any) -> np.ndarray:
        return self.read()


def of_npz(files: dict[str, Path], origin: Origin) -> Arrays:
    parts = {label: _members(path, origin.within(label)) for label, path in files.items()}
    first = next(iter(parts.values()))
    # NumPy pickles a None, such as the next observations of a buffer that keeps none.
    header = [key for key, x in first.items() if x.shape is not None or x.nbytes > 8]
    return Arrays("npz", dict(parts), header or list(first))


def _members(path: Path, origin: Origin) -> dict[str, _Member]:
    def member(file: Any, key: str) -> _Member:
        with file.zip.open(f"{key}.npy") as stream:
            is_old = np.lib.format.read_magic(stream) == (1, 0)
            reader = getattr(np.lib.format, f"read_array_header_{'1_0' if is_old else '2_0'}")
            shape, _, dtype = reader(stream)
        size = math.prod(shape) * dtype.itemsize

        def read() -> np.ndarray:
            if dtype.hasobject:
                raise origin.error(
                    f"{key!r} holds pickled objects, which jaxrl never opens. Save it as one "
                    "array of numbers, with a row per step."
                )
            if size > _SMALL:
                origin.require_memory(size)
            with naming_the_file(origin), np.load(path, allow_pickle=False) as file:
                return file[key]

        return _Member(None if dtype.hasobject else shape, size, read)

    with naming_the_file(origin), np.load(path, allow_pickle=False) as file:
        if not (keys := [name[:-4] for name in file.zip.namelist() if name.endswith(".npy")]):
            raise origin.error("it is a zip file with no arrays. Save a spreadsheet as CSV.")
        return {key: member(file, key) for key in keys}
