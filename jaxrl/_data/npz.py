"""Reads npz, with the layouts of imitation, OGBench and Tensorforce."""

import dataclasses
import math
import re
from pathlib import Path
from typing import Any

import numpy as np

from jaxrl._data import keyed, names, rows
from jaxrl._data.keyed import Arrays
from jaxrl._data.origin import Origin, naming_the_file
from jaxrl._data.rows import Rows

MAGIC = (b"PK\x03\x04", b"PK\x05\x06")
_IMITATION = {"obs", "acts", "terminal", "indices"}
_OGBENCH = {"observations", "actions", "terminals"}
_OGBENCH_EXTRAS = {"qpos", "qvel", "button_states", "valids"}
_TENSORFORCE = re.compile(r"(states?|actions?|auxiliaries)([/_].*)?|terminal|reward")


def read(path: Path, given: names.Columns, origin: Origin) -> Rows:
    with np.load(path, allow_pickle=False) as file:
        arrays = _arrays(file, origin)
        keys = set(arrays.keys)
        if keys >= _IMITATION:
            return _read_imitation(arrays, given, origin)
        if keys - _OGBENCH_EXTRAS == _OGBENCH and not _names_endings(given):
            return _read_ogbench(arrays, given, origin)
        if _is_trace(arrays, given) and 2 in arrays.fetch("terminal"):
            return _read_trace(arrays, given, origin)
        return keyed.read(arrays, given, origin)


def read_traces(files: dict[str, Path], given: names.Columns, origin: Origin) -> Rows:
    """Tensorforce's recorder writes a file for every few episodes."""
    traces, size = [], 0
    for label, path in files.items():
        here = origin.within(label)
        with naming_the_file(here), np.load(path, allow_pickle=False) as file:
            if not _is_trace(arrays := _arrays(file, here), given):
                raise here.error(
                    "it is no Tensorforce trace, and other npz files are read one by one. Name one."
                )
            origin.require_memory(size := size + sum(map(arrays.size, arrays.keys)))
            traces.append(_read_trace(arrays, given, here))
        traces[-1].columns.pop(rows.OTHER_IDS)
        if traces[-1].origin.keys != traces[0].origin.keys:
            raise here.error(f"its arrays are named unlike those of {next(iter(files))}.")
    origin = traces[0].origin.replace(name=origin.name)
    found = keyed.join_episodes([trace.columns for trace in traces], list(files), origin)
    return dataclasses.replace(found, terminals_reset=True)


def _arrays(file: Any, origin: Origin) -> Arrays:
    members = {m.removesuffix(".npy"): m for m in file.zip.namelist() if m.endswith(".npy")}
    if not members:
        raise origin.error("it is a zip file with no arrays. Save a spreadsheet as CSV.")

    def declared(key: str) -> tuple[tuple[int, ...], np.dtype]:
        with file.zip.open(members[key]) as member:
            old = np.lib.format.read_magic(member) == (1, 0)
            header = (
                np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
            )
            shape, _, dtype = header(member)
        return shape, dtype

    def shape(key: str) -> tuple[int, ...] | None:
        shape, dtype = declared(key)
        return None if dtype.hasobject else shape

    def size(key: str) -> int:
        shape, dtype = declared(key)
        if dtype.hasobject:
            raise origin.error(
                f"{key!r} holds pickled objects, which jaxrl never opens. Save it as one "
                "array of numbers, with a row per step."
            )
        return int(math.prod(shape) * dtype.itemsize)

    def fetch(key: str) -> np.ndarray:
        origin.require_memory(size(key))
        return file[key]

    return Arrays("npz", list(members), size, shape, fetch)


def _names_endings(given: names.Columns) -> bool:
    return not given.keys() <= {"obs", "action", "reward"}


def _read_imitation(arrays: Arrays, given: names.Columns, origin: Origin) -> Rows:
    """`indices` splits the steps into episodes. Each has an observation more, and one flag."""
    if _names_endings(given):
        raise origin.error(
            "it is in imitation's layout, where columns= can name only obs, action and reward."
        )
    steps = [key for key in arrays.keys if key not in ("terminal", "indices")]
    keys = names.assign(steps, given if "rews" in steps else {"reward": []} | given, origin)
    origin = origin.replace(format="imitation, npz", keys=keys | {"done": ["terminal"]})
    origin.require_memory(sum(arrays.size(key) for each in keys.values() for key in each))
    columns = {
        role: rows.as_numbers(keyed.side_by_side(each, list(map(arrays.fetch, each))), role, origin)
        for role, each in keys.items()
    }
    obs, done = columns.pop("obs"), rows.as_column(arrays.fetch("terminal"), "done", origin)
    count = rows.require_one_length(columns, origin)
    indices = arrays.fetch("indices")
    ends = np.append(indices, count).astype(int)
    if (ends[:-1] != indices).any() or np.diff(ends, prepend=0).min() < 1:
        raise origin.error(
            f"'indices' must be rising row numbers from 1 to {count - 1}, but holds {indices}."
        )
    if len(done) != len(ends) or len(obs) != count + len(ends):
        raise origin.error(
            f"{count:,} steps in {len(ends):,} episodes need {count + len(ends):,} rows of "
            f"{origin.key('obs')} and {len(ends):,} of 'terminal', but it has {len(obs):,} and "
            f"{len(done):,}."
        )
    rows.require_finite(obs, "obs", origin)
    final = ends + np.arange(len(ends))
    columns["obs"] = np.delete(obs, final, axis=0)
    columns["last"], columns["done"] = (
        np.isin(np.arange(count), x - 1) for x in (ends, ends[done])
    )
    return Rows(columns, origin, (ends - 1, obs[final]), done_at_limits=True)


def _read_ogbench(arrays: Arrays, given: names.Columns, origin: Origin) -> Rows:
    """`terminals` marks the row of each final observation, whose action was never followed up."""
    compact = "valids" in arrays.keys  # where `terminals` also marks the row before
    marks = {"reward": [], "terminated": [], "last": ["valids" if compact else "terminals"]}
    found = keyed.read(arrays, marks | given, origin)
    final = found.columns.pop("last") ^ compact
    final[-1] = True
    origin = found.origin.replace(format="OGBench, npz").noting(
        "As in OGBench, 'terminals' marks a row with an episode's final observation, and episodes "
        "are taken for truncated. If they terminated, pass endings='terminated' (--endings). If "
        "those rows are steps that terminate, pass columns={'terminated': 'terminals'}."
    )
    return dataclasses.replace(
        rows.with_final_states(found.columns, final, origin), endings="truncated"
    )


def _is_trace(arrays: Arrays, given: names.Columns) -> bool:
    """A trace holds whole episodes. Early versions store states and actions under their names."""
    others = set(arrays.keys).difference(*given.values())
    if _names_endings(given) or not all(map(_TENSORFORCE.fullmatch, others)):
        return False
    return {"terminal", "reward"} <= set(arrays.keys) and bool(
        arrays.fetch("terminal").ravel()[-1:].any()
    )


def _read_trace(arrays: Arrays, given: names.Columns, origin: Origin) -> Rows:
    named = {
        role: keys
        for role, prefix in (("obs", "states/"), ("action", "actions/"))
        if (keys := [key for key in arrays.keys if key.startswith(prefix)])
    }
    found = keyed.read(arrays, named | given | {"terminated": []}, origin)
    roles = {**found.origin.keys, "terminated": ["terminal"], "truncated": ["terminal"]}
    origin = found.origin.replace(format="Tensorforce, npz", keys=roles)
    terminal = rows.as_column(arrays.fetch("terminal"), "terminated", origin, flags=False)
    origin.require("terminated", terminal, lambda x: np.isin(x, (0, 1, 2)), "is not 0, 1 or 2.")
    note = "As in Tensorforce, a 'terminal' of 1 is a termination, and 2 a time limit."
    flags = {"terminated": terminal == 1, "truncated": terminal == 2}
    return Rows(found.columns | flags, origin.noting(note), terminals_reset=True)
