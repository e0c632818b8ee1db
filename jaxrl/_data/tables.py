"""Turns a table with a row per step into rows of numbers, a piece at a time."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import pandas

from jaxrl._data import cells, episodes, names, order, pairs, rows, spaces, words
from jaxrl._data.origin import Origin
from jaxrl._data.rows import Rows

PIECE = 2**22  # bytes that are parsed at once, which takes some ten times as much memory
SHARD = 2**32  # row i of the nth of several files has the number n * SHARD + i
FILE = "file"  # a column of ids that tells those files apart


@dataclasses.dataclass(frozen=True)
class Table:
    """A table that is yet to be read."""

    format: str
    header: list[str]
    count: float  # of rows, roughly
    pieces: Callable[[list[str]], Iterator[Any]]  # frames by row number, with these columns or more


@dataclasses.dataclass
class Layout:
    """Which of a table's columns are read, and for what."""

    header: list[str]
    found: names.Columns
    other_ids: list[str]
    suspect: bool  # whether the observation's columns may include the next one's

    @classmethod
    def of(cls, header: list[str], given: names.Columns, origin: Origin) -> "Layout":
        found = names.assign(header, given, origin)
        others = [n for n in names.other_ids(header, found, given) if header.count(n) == 1]
        return cls(header, found, others, names.may_hold_successors(found, given))

    @property
    def ids(self) -> list[str]:
        return [*self.found.get("episode", []), *self.other_ids]

    @property
    def numeric(self) -> list[str]:
        lists = (each for role, each in self.found.items() if role != "episode")
        return list(dict.fromkeys(itertools.chain(*lists)))

    @property
    def used(self) -> list[str]:
        return list(dict.fromkeys(self.numeric + self.ids))


def piece_rows(bytes_per_row: float, columns: int) -> int:
    """A piece also costs time for each column, so a wide one must not be short."""
    return max(1, int(PIECE / max(bytes_per_row, 1)), min(columns // 10, 1000))


def read_table(table: Table, given: names.Columns, decimal: str | None, origin: Origin) -> Rows:
    sharded = origin.episodes is not None and FILE not in table.header
    layout = Layout.of(
        table.header + [FILE] * (sharded and FILE in given.get("episode", [])), given, origin
    )
    if sharded and "episode" not in given and not layout.found.keys() & {"next_obs", "step"}:
        layout.other_ids.append(FILE)  # nothing shows whether an episode runs on in the next file

    def alike() -> Iterator[Any]:
        for frame in table.pieces(layout.used):
            if new := list(frame.columns.difference(layout.header, sort=False)):
                layout.header += new
                if names.assign(layout.header, given, origin) != layout.found:
                    row = frame[new].notna().any(axis=1).idxmax()
                    raise origin.error(f"row {row % SHARD} has {new}, which the rows before lack.")
            frame = frame.reindex(columns=layout.used)
            yield frame.assign(**{FILE: frame.index // SHARD}) if sharded else frame

    return read(alike(), table.count, layout, decimal or ".", origin.replace(format=table.format))


def read(pieces: Iterator[Any], count: float, layout: Layout, decimal: str, origin: Origin) -> Rows:
    """`pieces` are frames of `layout.used`, indexed by the file's row numbers: `count` or so."""
    found = layout.found
    values, ids, origin = _gathered(pieces, count, layout, decimal, origin.replace(keys=found))
    roles = "; ".join(f"{role} is {origin.key(role)}" for role in found)
    taken = {"", *itertools.chain(*found.values())}
    unused = words.listed([name for name in layout.header if name not in taken])
    origin = origin.noting(f"Columns: {roles}." + (f" Unused: {unused}." if unused else ""))

    def column(role: str) -> Any:
        parts = [(ids if role == "episode" else values)[name] for name in found[role]]
        if role == "obs" and layout.suspect:
            pairs.require_no_successors(found[role], parts, origin)
        if len(parts) > 1:
            return np.column_stack([x.reshape(len(x), -1) for x in jax.tree.leaves(parts)])
        if role in ("obs", "next_obs"):
            return parts[0]
        if role == "action":
            return _one_array(parts[0], origin)
        return rows.as_column(parts[0], role, origin, flags=False)

    columns = {role: column(role) for role in found}
    columns[rows.OTHER_IDS] = {name: ids[name] for name in layout.other_ids}
    values.clear()
    columns, origin = order.by_episode(columns, origin)
    return _ending_at_gaps(_with_final_states(columns, origin))


def _one_array(action: Any, origin: Origin) -> Any:
    if isinstance(action := spaces.by_feature_id(action), dict):
        raise origin.error(
            f"{origin.key('action')} holds dicts of {words.listed(list(action))}, but an action is "
            "one array. Write it as a list, or as a column for each number."
        )
    return action


def _gathered(
    pieces: Iterator[Any], count: float, layout: Layout, decimal: str, origin: Origin
) -> tuple[dict[str, Any], dict[str, np.ndarray], Origin]:
    """Whole columns of numbers, and of codes for ids."""
    values: dict[str, list[Any]] = {name: [] for name in layout.numeric}
    ids: dict[str, list[Any]] = {name: [] for name in layout.ids}
    numbers: list[Any] = []  # each piece's index
    for piece in pieces:
        if (frame := _steps(piece, layout.found["action"][0])).empty:
            continue
        numbers.append(frame.index)
        here = origin.replace(rows=frame.index.to_numpy())
        for name, parts in values.items():
            parts.append(cells.numbers(frame[name], name, decimal, here))
        for name, parts in ids.items():
            parts.append(frame[name].astype("string").astype("category").array)
        if len(numbers) == 1:
            size = sum(x.nbytes for x in jax.tree.leaves(values)) + 8 * len(frame) * (len(ids) + 1)
            origin.require_memory(size / len(piece) * count, "comes to about")
    if not numbers:
        raise origin.error("it holds no steps.")
    counts, origin = list(map(len, numbers)), origin.replace(rows=np.concatenate(numbers))
    return (
        {name: cells.joined(values.pop(name), counts, name, origin) for name in list(values)},
        {name: cells.codes(parts) for name, parts in ids.items()},
        origin,
    )


def _steps(frame: Any, action: str) -> Any:
    """Without empty rows, and without the headers of files that were joined."""
    if pandas.api.types.is_numeric_dtype(frame[action]) and not frame[action].hasnans:
        return frame
    headers = np.array([isinstance(x, str) and x.strip() == action for x in frame[action]], bool)
    return frame[~(frame.isna().all(axis=1) | headers)]


def _with_final_states(columns: dict[str, Any], origin: Origin) -> Rows:
    """A row with a state alone, after an episode's last step, is that step's next observation."""
    flags = {role: columns[role] == 1 for role in rows.FLAGS if role in columns}
    acted = [columns[role] for role in ("action", "reward") if role in columns]
    alone = rows.blank(acted) & ~rows.blank(columns["obs"])
    ends = np.any([np.arange(len(alone)) == len(alone) - 1, *flags.values()], axis=0)
    if "last" in flags:
        final = alone & flags["last"] & ~np.roll(flags["last"], 1)
    else:
        final = alone & (ends | np.roll(ends, 1))
    final &= ~np.roll(alone, 1)
    final[0] = False
    if not final.any():
        return Rows(columns, origin)  # other gaps are reported as any NaN is

    for role, flag in flags.items():  # which may stand in either row
        columns[role] = np.where(np.roll(final & flag, -1), 1, columns[role])
    return rows.with_final_states(columns, final, origin)


def _ending_at_gaps(found: Rows) -> Rows:
    """An episode runs on in another file only if its next observation is the first one there."""
    columns, origin = found.columns, found.origin
    marked = columns.keys() & {"last", "truncated"}  # without these, any gap ends an episode
    if origin.episodes is None or origin.rows is None or not marked or "next_obs" not in columns:
        return found
    now, then = (jax.tree.map(np.shape, columns[role]) for role in ("obs", "next_obs"))
    if now != then:
        return found  # to be reported with the spaces
    gaps = episodes.jumps_after(columns["obs"], columns["next_obs"]) & ~order.ending_rows(columns)
    gaps[:-1] &= np.diff(origin.rows // SHARD) != 0
    if gaps.any():
        columns["last"] = np.where(gaps, 1, columns.get("last", 0))
        found.origin = origin.noting(
            f"Episodes are cut where the next file does not follow on: {gaps.sum():,}. If a file "
            "is missing or out of order, list them all in order."
        )
    return found
