"""Turns a table with a row per step into rows of numbers, a piece at a time."""

import dataclasses
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas

from jaxrl._core.errors import import_extra
from jaxrl._data import cells, names, order, pairs, rows, words
from jaxrl._data.origin import Origin
from jaxrl._data.rows import Rows

PIECE = 2**22  # bytes that are parsed at once, which takes some ten times as much memory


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


def read_parquet(path: Path, given: names.Columns, origin: Origin) -> Rows:
    parquet = import_extra("pyarrow.parquet", "parquet", "Parquet files")
    with parquet.ParquetFile(path) as file:
        layout, metadata = Layout.of(file.schema_arrow.names, given, origin), file.metadata
        used = set(layout.used)
        chunks = (
            metadata.row_group(i).column(j)
            for i in range(metadata.num_row_groups)
            for j in range(metadata.num_columns)
        )
        size = sum(
            8 * chunk.num_values
            for chunk in chunks
            if used.intersection(
                itertools.accumulate(chunk.path_in_schema.split("."), "{}.{}".format)
            )
        )
        origin.require_memory(size)

        def pieces() -> Iterator[Any]:
            start, count = 0, piece_rows(size / max(metadata.num_rows, 1), len(used))
            for batch in file.iter_batches(count, columns=layout.used):
                frame = batch.to_pandas(ignore_metadata=True, integer_object_nulls=True)
                yield frame.set_axis(range(start, start := start + len(frame)))

        return read(pieces(), metadata.num_rows, layout, ".", origin.replace(format="Parquet"))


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
        if role in ("obs", "next_obs", "action"):
            return parts[0]
        return rows.as_column(parts[0], role, origin, flags=False)

    columns = {role: column(role) for role in found}
    columns[rows.OTHER_IDS] = {name: ids[name] for name in layout.other_ids}
    values.clear()
    columns, origin = order.by_episode(columns, origin)
    columns.setdefault("reward", np.where(rows.blank(columns["action"]), np.nan, 0))
    return _with_final_states(columns, origin)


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
    alone = (
        rows.blank(columns["action"]) & rows.blank(columns["reward"]) & ~rows.blank(columns["obs"])
    )
    ends = np.any([np.arange(len(alone)) == len(alone) - 1, *flags.values()], axis=0)
    if "last" in flags:
        final = alone & flags["last"] & ~np.roll(flags["last"], 1)
    else:
        final = alone & (ends | np.roll(ends, 1))
    final &= ~np.roll(alone, 1)
    final[0] = False
    if not final.any():
        return Rows(columns, origin)  # other gaps are reported as any NaN is

    after, steps = np.flatnonzero(final), np.flatnonzero(~final)
    states = jax.tree.map(lambda x: x[after], columns["obs"])
    rows.require_finite(states, "obs", origin.select(after))
    for role, flag in flags.items():  # which may stand in either row
        columns[role] = np.where(np.roll(final & flag, -1), 1, columns[role])
    columns["last"] = np.where(np.roll(final, -1), 1, columns.get("last", 0))
    finals = None if "next_obs" in columns else (np.searchsorted(steps, after - 1), states)
    return Rows(jax.tree.map(lambda x: x[steps], columns), origin.select(steps), finals)
