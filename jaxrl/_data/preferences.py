"""Comparisons between segments of a data set."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrl._data import files, needs, rows
from jaxrl._data.dataset import _DROPPED, _LEAVES, Dataset
from jaxrl._data.origin import Origin, naming_the_file
from jaxrl._data.tables import words
from jaxrl._utils.errors import ConfigError, whole

_ROLES = "first", "second", "length", "label"


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Compared(Dataset):
    starts: Any  # (comparison, 2): the first row of each segment
    label: Any
    length: int

    def save(self, path: str | os.PathLike[str], format: str = "jaxrl") -> None:
        raise ConfigError(
            "A data set's file holds no preferences. Save the data set that they were added to, "
            "and keep them in a table of your own."
        )

    def _summary(self) -> tuple[str, list[tuple[str, str]]]:
        title, pairs = super()._summary()
        return title, [*pairs, ("Preferences", f"{len(self.label):,}, over {self.length} steps")]


jax.tree_util.register_dataclass(
    Compared, [*_LEAVES, "starts", "label"], ["length", "_normalized"], _DROPPED
)


def with_preferences(
    data: Dataset, first: Any, second: Any, *, length: int, label: Any = None
) -> Dataset:
    """`data` with comparisons between segments, each of `length` rows of one episode, for IPL.

    >>> compared = jaxrl.data.with_preferences(data, [0, 30], [210, 75], length=25, label=[1, 0.5])

    Args:
        first, second: For each comparison, the rows of `data` at which its two segments start.
        label: 1 where the first is preferred, 0 where the second is, and 0.5 for a tie. By default
            the first always is.
    """
    needs.require_dataset(data)
    length = whole("length", length)
    first = np.asarray(first)
    second = np.asarray(second)
    label = np.ones(first.shape) if label is None else np.asarray(label)
    if not (first.ndim == 1 and first.size and first.shape == second.shape == label.shape):
        raise ConfigError(
            "first, second and label must each have an entry per comparison, but have the shapes "
            f"{first.shape}, {second.shape} and {label.shape}."
        )
    if label.dtype.kind not in "biuf" or not ((label >= 0) & (label <= 1)).all():
        raise ConfigError("Each label must be from 0 to 1: how likely the first is preferred.")
    ends = np.flatnonzero(data._last)
    for name, starts in ("first", first), ("second", second):
        if starts.dtype.kind not in "iu":
            raise ConfigError(f"{name} must hold row numbers, but holds {starts.dtype}.")
        outside = (starts < 0) | (starts.astype(float) + length > len(data))
        room = ends[np.searchsorted(ends, np.where(outside, 0, starts))] + 1 - starts
        if (wrong := outside | (room < length)).any():
            i = wrong.argmax()
            fault = f"lie outside the data's {len(data):,}" if outside[i] else "span two episodes"
            raise ConfigError(f"{name}[{i}] is {starts[i]}, and {length} rows from there {fault}.")
    if length > 1:
        needs.require_episodes(data, "Segments need consecutive steps")
    columns = {spec.name: getattr(data, spec.name) for spec in dataclasses.fields(Dataset)}
    columns["_origin"] = data._origin.replace(loaded_with=None)  # whose file is not all of it
    starts = np.stack([first, second], axis=1).astype(np.int32)
    return Compared(**columns, starts=starts, label=label.astype(np.float32), length=length)


def with_table(data: Dataset, file: str, decimal: str | None) -> Dataset:
    """`data` with the comparisons of a table, whose numbers mean rows of the data's file."""
    origin = Origin(name=file)

    def by_role(header: list[str]) -> dict[str, list[str]]:
        found = {role: [name for name in header if words.plain(name) == role] for role in _ROLES}
        return {role: names for role, names in found.items() if names}

    with naming_the_file(origin):
        if not (path := Path(file).expanduser()).is_file():
            raise origin.error("there is no such file.")
        table = files.open_table(path, lambda header: len(by_role(header)), decimal, origin)
        found = by_role(table.header)
        named = [name for name in table.header if name]
        # With no label, any other column could be one.
        if len(found) < (3 if len(named) == 3 and "label" not in found else 4) or any(
            len(names) > 1 for names in found.values()
        ):
            raise origin.error(
                f"it must have the columns first, second, length and maybe label, but has {named}."
            )
        parts, origin = table.read(found, {}, decimal, origin.replace(keys=found))
    columns = {role: rows.as_column(x[0], role, origin) for role, x in parts[""].items()}
    length = columns["length"]
    origin.require(
        "length",
        length,
        lambda x: (x == length[0]) & (x % 1 == 0),
        "is not a whole number, the same in all rows.",
    )
    label = columns.get("label", np.ones(len(length)))
    origin.require("label", label, lambda x: (x >= 0) & (x <= 1), "is not from 0 to 1.")

    places = np.arange(len(data)) if data._origin.rows is None else data._origin.rows
    order = np.argsort(places)
    ends = np.flatnonzero(data._last)

    def kept(place: np.ndarray) -> np.ndarray:
        return order[np.searchsorted(places, place, sorter=order).clip(max=len(data) - 1)]

    def has_room(place: np.ndarray) -> np.ndarray:
        return ends[np.searchsorted(ends, kept(place))] + 1 - kept(place) >= length[0]

    for role in "first", "second":
        origin.require(
            role,
            columns[role],
            lambda x: places[kept(x)] == x,
            "is no row of the data's file, counting from 0, or is one that was left out.",
        )
        origin.require(
            role,
            columns[role],
            has_room,
            "starts a segment that would span two episodes, or reach a row that was left out.",
        )
    return with_preferences(
        data, kept(columns["first"]), kept(columns["second"]), length=int(length[0]), label=label
    )
