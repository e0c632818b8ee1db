"""What a layout's description cannot say in names alone."""

from typing import Any

import numpy as np

from jaxrl._core import Discrete
from jaxrl._data.formats.keyed import Arrays
from jaxrl._data.rows import Rows, Source

_OGBENCH = {"observations", "actions", "terminals", "next_observations"}
_OGBENCH_EXTRAS = {"qpos", "qvel", "button_states", "oracle_reps", "valids"}


def _ring(size: int, oldest: int) -> np.ndarray:
    return np.roll(np.arange(size), -oldest)


def tianshou_rows(file: Arrays) -> list[np.ndarray]:
    """A vector buffer has a ring for each env, one after another."""
    offsets = file.get("_offset", [0])
    sizes = file.get("_lengths", [file.get("_size")])
    rings = zip(offsets, sizes, file.get("last_index"), strict=True)
    return [offset + _ring(size, newest - offset + 1) for offset, size, newest in rings]


def sb3_rows(file: Arrays) -> list[np.ndarray]:
    if not file.get("full"):
        return [np.arange(file.get("pos"))]
    # With `optimize_memory_usage`, the newest step's successor has replaced the oldest observation.
    is_overwritten = not any(key.startswith("next_obs") for key in file.header)
    return [_ring(len(file.get("dones")), int(file.get("pos")))[int(is_overwritten) :]]


def sb3(rows: Rows, file: Arrays) -> None:
    if not file.get("handle_timeout_termination", True):  # which leaves `timeouts` at zero
        rows.columns.pop("truncated", None)


def is_not_rlds(file: Source) -> bool:
    """A robot that starts at rest also has zeros in its first rows."""
    return not {"observation", "discount", "is_last"} <= set(file.header)


def numbered_choices(rows: Rows, file: Source) -> None:
    """Dreamer stores them one-hot."""
    action = rows.columns["action"]
    is_wide = action.ndim == 2 and action.shape[1] > 1
    if is_wide and np.isin(action, (0, 1)).all() and action.sum(axis=1).max() == 1:
        rows.columns["action"] = action.argmax(axis=1)
        rows.action_space = Discrete(action.shape[1])


def d3rlpy(rows: Rows, file: Any) -> None:
    if {"terminated", "last"} <= rows.columns.keys():  # Some files also flag the row before.
        rows.columns["terminated"] = rows.columns["terminated"] * rows.columns["last"]
    if file.shape("discrete_action") == ():
        rows.discrete = bool(file.get("discrete_action"))


def is_ogbench(file: Source) -> bool:
    """Without one of its own keys, only episodes that all have one length give it away."""
    more = set(file.header) - _OGBENCH
    if not isinstance(file, Arrays) or more - _OGBENCH_EXTRAS not in (set(), {"rewards", "masks"}):
        return False
    if "masks" in more:
        return "valids" in more or "next_observations" in file.header
    lengths = np.diff(np.flatnonzero(file.get("terminals")), prepend=-1)
    return bool(more or (len(lengths) > 1 and not np.ptp(lengths)))


def ogbench(rows: Rows, file: Source) -> None:
    """In its compact form, `terminals` also marks the row before the last."""
    if rows.origin.keys.get("last") == ["valids"]:
        rows.columns["last"] = rows.columns["last"] == 0


def is_trace(file: Source) -> bool:
    if not isinstance(file, Arrays) or "terminal" not in file.header:
        return False
    return len(file.parts) > 1 or 2 in file.get("terminal")


def tensorforce(rows: Rows, file: Source) -> None:
    if (terminal := rows.columns.get("terminated")) is not None:
        rows.columns |= {"terminated": terminal * (terminal != 2), "truncated": terminal == 2}


def lists_starts(file: Source) -> bool:
    """Whether `index` is other than a number for each row."""
    lengths = [(file.shape(key) or ())[:1] for key in file.header]
    return "index" in file.header and lengths.count(lengths[file.header.index("index")]) == 1


def neorl(rows: Rows, file: Arrays) -> None:
    """`index` lists the rows that start an episode, as floats, with or without 0."""
    starts = np.ravel(file.get("index"))
    count = len(rows.columns["action"])
    rows.origin.require(
        "index",
        starts,
        lambda x: np.isin(x, np.arange(count + 1)),
        f"is no row number up to {count}.",
    )
    rows.columns.setdefault("last", np.isin(np.arange(count) + 1, [*starts, count]))
