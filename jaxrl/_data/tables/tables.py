"""Turns the columns of a table into arrays, a piece at a time."""

import dataclasses
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
import pandas

from jaxrl._core.columns import Column
from jaxrl._data import spaces
from jaxrl._data.origin import Origin
from jaxrl._data.rows import Values
from jaxrl._data.tables import cells, names, words
from jaxrl._utils.errors import ConfigError

PIECE = 2**22  # bytes that are parsed at once, which takes some ten times as much memory
SHARD = 2**32  # row i of the nth of several files has the number n * SHARD + i
_MOST_CATEGORIES = 1000


@dataclasses.dataclass
class Table:
    """A `Source`."""

    format: str
    header: list[str]
    count: float  # of rows, roughly
    #: Frames by row number, with these columns or more. Each is given with its role.
    pieces: Callable[[dict[str, str]], Iterator[Any]]
    actions: Mapping[str, int] | None = None  # the numbers that their names are given
    layout: str | None = None

    def shape(self, key: str) -> tuple[int, ...] | None:
        return (-1,)

    def read(
        self, found: names.Columns, given: names.Columns, decimal: str | None, origin: Origin
    ) -> tuple[dict[str, Values], Origin]:
        roles = {name: role for role, each in found.items() for name in each}
        parts: dict[tuple[str, str], list[Any]] = {(r, n): [] for r in found for n in found[r]}
        numbers: list[Any] = []  # each piece's index
        for piece in self.pieces(roles):
            mark = piece.attrs.get("decimal", decimal or ".")
            self._require_no_new_columns(piece, given, origin)
            if (frame := self._steps(piece, roles)).empty:
                continue
            if not numbers:
                parsers = {key: _parser(frame[key[1]], *key) for key in parts}
            numbers.append(frame.index)
            here = origin.replace(rows=frame.index.to_numpy())
            for (role, name), each in parts.items():
                each.append(parsers[role, name](frame[name], name, mark, here))
            if len(numbers) == 1:
                size = sum(x.nbytes for x in jax.tree.leaves(parts)) + 8 * len(frame)
                origin.require_memory(size / len(piece) * self.count, "comes to about")
        if not numbers:
            raise origin.error("it holds no steps.")
        counts = list(map(len, numbers))
        origin = origin.replace(numbers=np.concatenate(numbers))
        whole = {key: cells.joined(parts.pop(key), counts, key[1], origin) for key in list(parts)}
        values = {role: [whole[role, name] for name in each] for role, each in found.items()}
        for role in names.IDS & values.keys():
            values[role] = list(map(cells.codes, values[role]))
        return {"": values}, _encoded(values, origin) if "obs" in values else origin

    def _require_no_new_columns(self, frame: Any, given: names.Columns, origin: Origin) -> None:
        """Of those that would have a role. JSON's header is only that of its first piece."""
        patterns = [x for role, each in given.items() if role != "unused" for x in each]
        new = [
            name
            for name in frame.columns.difference([*self.header, names.FILE])
            if names.likeness([name], given) or any(names.matching([name], x) for x in patterns)
        ]
        if new:
            row = frame[new].notna().any(axis=1).idxmax()
            raise origin.error(f"row {row % SHARD} has {new}, which the rows before lack.")

    def _steps(self, frame: Any, roles: dict[str, str]) -> Any:
        """Without empty rows, and without the headers of files that were joined."""
        frame = frame.reindex(columns=list(roles))
        name = next((name for name in roles if roles[name] == "action"), next(iter(roles)))
        if not pandas.api.types.is_numeric_dtype(frame[name]) or frame[name].hasnans:
            headers = np.array(
                [isinstance(x, str) and x.strip() == name for x in frame[name]], bool
            )
            frame = frame[~(frame.isna().all(axis=1) | headers)]
        by_file = names.FILE in roles and names.FILE not in self.header
        return frame.assign(**{names.FILE: frame.index // SHARD}) if by_file else frame


def piece_rows(bytes_per_row: float, columns: int) -> int:
    """A piece also costs time for each column, so a wide one must not be short."""
    return max(1, int(PIECE / max(bytes_per_row, 1)), min(columns // 10, 1000))


def _parser(column: Any, role: str, name: str) -> Callable[..., Any]:
    if re.fullmatch(names.INFO, words.plain(name)) and role in (*names.IDS, "limit"):
        return cells.time_limits if role == "limit" else cells.env_ids
    if role in names.IDS or (
        role in ("obs", "next_obs", "action") and cells.are_categories(column)
    ):
        return cells.labels
    if role in ("step", "time") and cells.are_times(column):
        return cells.times
    return _clock if role == "time" else cells.numbers


def _clock(column: Any, *more: Any) -> Any:
    """One that nobody has named need not be readable."""
    try:
        return cells.numbers(column, *more).reshape(len(column))
    except (ConfigError, AttributeError, ValueError):
        return np.full(len(column), np.nan)


def _encoded(values: Values, origin: Origin) -> Origin:
    """Makes vectors of cells, with an observation's categories one-hot and an action's numbered."""
    obs = values["obs"]
    later = values.get("next_obs", [])
    described = []
    for i, name in enumerate(origin.keys["obs"]):
        sides = [each for each in (obs, later) if i < len(each)]
        if kinds := _categories([each[i] for each in sides], name, origin):
            for each in sides:
                each[i] = _rows_of(np.eye(len(kinds)), kinds, each[i], origin)
            origin = origin.noting(f"{name!r} is one-hot: {words.listed(kinds)}.")
        described.append(Column(name, () if kinds else np.shape(obs[i])[1:], tuple(kinds)))
    for i, name in enumerate(origin.keys["action"]):
        if kinds := _categories([action := values["action"][i]], name, origin):
            values["action"][i] = _rows_of(np.arange(len(kinds))[:, None], kinds, action, origin)
            origin = origin.noting(f"{spaces.NAMED_ACTIONS}: {words.listed(kinds)}.")
    for each in obs, later, values["action"]:
        if len(each) > 1:  # A picture, in uint8, keeps its axes.
            each[:] = (
                x if getattr(x, "dtype", None) == np.uint8 else spaces.flattened(x) for x in each
            )
    is_named = len(described) > 1 or described[0].categories
    return origin.replace(columns=tuple(described)) if is_named else origin


def _categories(columns: list[Any], name: str, origin: Origin) -> list[str]:
    texts = [x for x in columns if isinstance(x, pandas.Categorical)]
    kinds = sorted({kind for x in texts for kind in x.categories})
    if len(kinds) > _MOST_CATEGORIES:
        raise origin.error(
            f"{name!r} holds {len(kinds):,} different texts, and categories may be "
            f"{_MOST_CATEGORIES:,}. Leave it out with columns=, or make numbers of it."
        )
    spellings: dict[str, str] = {}
    for kind in kinds:
        plain = unicodedata.normalize("NFKC", kind).casefold().strip(".*")
        if (other := spellings.setdefault(plain, kind)) != kind:
            raise origin.error(
                f"{name!r} holds {other!r} and {kind!r}, which may be one category or two. Spell "
                "them alike, or further apart."
            )
    return kinds


def _rows_of(table: np.ndarray, kinds: list[str], column: Any, origin: Origin) -> Any:
    """`table` has a row for each of `kinds`. A blank gets NaN."""
    origin.require_memory(4 * len(column) * len(kinds), "comes to about")
    table = np.vstack([table, np.nan * table[:1]], dtype=np.float32)
    return table[pandas.Index(kinds).get_indexer(column)]
