"""Reads tables with a row per step: CSV, JSON Lines and Parquet."""

import csv
import gzip
import io
import itertools
import json
import re
import warnings
from pathlib import Path
from typing import IO, Any

import jax
import numpy as np
import pandas

from jaxrl._core.errors import import_extra
from jaxrl._data import cells, names, order, rows
from jaxrl._data.origin import Origin
from jaxrl._data.rows import Rows

_SEPARATORS = ",;\t| "
_TITLE_ROWS, _SAMPLE_ROWS = 50, 500  # that may precede the header; that show the decimal mark


def read_parquet(path: Path, given: names.Columns, origin: Origin) -> Rows:
    parquet = import_extra("pyarrow.parquet", "parquet", "Parquet files")
    with parquet.ParquetFile(path) as file:
        header, metadata = file.schema_arrow.names, file.metadata
        found = names.assign(header, given, origin)
        used = list(dict.fromkeys(itertools.chain(*found.values())))
        chunks = (
            metadata.row_group(i).column(j)
            for i in range(metadata.num_row_groups)
            for j in range(metadata.num_columns)
        )
        prefixes = tuple(f"{name}." for name in used)
        origin.require_memory(
            sum(8 * c.num_values for c in chunks if f"{c.path_in_schema}.".startswith(prefixes))
        )
        frame = file.read(used).to_pandas(ignore_metadata=True)
    return _rows(frame, header, found, ".", origin.replace(format="Parquet"))


def read_text(path: Path, given: names.Columns, decimal: str | None, origin: Origin) -> Rows:
    origin.require_memory(path.stat().st_size)
    with _open(path) as text:
        start = text.read(4096).lstrip()
        text.seek(0)
        if not start:
            raise origin.error("the file is empty.")
        if re.search("[\0-\x08]", start):
            raise origin.error("it is not HDF5, npz, Parquet, CSV or JSON Lines.")
        if start[0] == "{" or start[0] + start[1:].lstrip()[:1] == "[{":
            frame = _read_json(text, start[0] == "[", origin)
            header = list(frame.columns)
            found = names.assign(header, given, origin)
            return _rows(frame, header, found, decimal or ".", origin.replace(format="JSON Lines"))
        return _read_csv(text, given, decimal, origin.replace(format="CSV"))


def _open(path: Path) -> IO[str]:
    with path.open("rb") as file:
        opener: Any = gzip.open if file.read(2) == b"\x1f\x8b" else open
    with opener(path, "rb") as file:
        encoding = json.detect_encoding(file.read(4))
    return io.TextIOWrapper(opener(path, "rb"), encoding, errors="replace")


def _read_json(text: IO[str], as_list: bool, origin: Origin) -> Any:
    if as_list:
        return pandas.DataFrame(json.load(text))
    records = {}
    for number, line in enumerate(text, 1):
        if line.strip():
            try:
                records[number] = {**json.loads(line)}
            except (TypeError, ValueError):
                raise origin.error(f"row {number} is not a whole JSON object.") from None
    return pandas.DataFrame(list(records.values()), index=list(records))


def _read_csv(text: IO[str], given: names.Columns, decimal: str | None, origin: Origin) -> Rows:
    lines = list(itertools.islice(text, _TITLE_ROWS + _SAMPLE_ROWS))

    def split(lines: list[str], separator: str) -> list[list[str]]:
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        return [[cell.strip() for cell in row] for row in reader]

    def merit(choice: tuple[int, str]) -> tuple[Any, ...]:
        """The header names the most roles. A title in words could, but not over as many cells."""
        number, separator = choice
        header, *below = split(lines[number : number + 4], separator)
        filled, widths = sum(map(bool, header)), [len(row) for row in below if any(row)]
        fits = filled > 1 and bool(widths) and abs(widths[0] - len(header)) <= 1
        likeness = names.likeness(header, given)
        return fits and likeness > 1, likeness, fits and separator != " ", -number

    choices = itertools.product(range(min(len(lines), _TITLE_ROWS)), _SEPARATORS)
    above, separator = max(
        ((n, s) for n, s in choices if s in lines[n]), key=merit, default=(0, ",")
    )
    header, *sample = split(lines[above:], separator)
    found = names.assign(header, given, origin)
    used = {i: name for i, name in enumerate(header) if any(name in v for v in found.values())}
    decimal = decimal or cells.decimal_mark(
        (
            (number, used[i], cell)
            for number, row in enumerate(sample, above + 2)
            for i, cell in enumerate(row)
            if i in used and [used[i]] != found.get("episode")
        ),
        origin,
    )

    text.seek(0)
    for _ in range(above + 1):
        text.readline()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", pandas.errors.DtypeWarning)
        width = max(map(len, [header, *sample]))
        frame = pandas.read_csv(
            text,
            sep=separator,
            decimal=decimal,
            names=range(width),
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    frame.index += above + 2  # as a spreadsheet numbers them
    named = max(i for i, name in enumerate(header) if name) + 1
    if (spills := frame.iloc[:, named:].notna().any(axis=1)).any():
        raise origin.error(
            f"row {spills.idxmax()} has more cells than the header's {named}. With decimal commas, "
            "separate cells by semicolons or quote them."
        )
    return _rows(frame[list(used)].rename(columns=used), header, found, decimal, origin)


def _rows(
    frame: Any, header: list[str], found: names.Columns, decimal: str, origin: Origin
) -> Rows:
    action = found["action"][0]
    skipped = frame.isna().all(axis=1)
    if not pandas.api.types.is_numeric_dtype(frame[action]):  # files joined with their headers
        skipped |= np.array(
            [isinstance(x, str) and x.strip() == action for x in frame[action]], bool
        )
    frame = frame[~skipped]
    if frame.empty:
        raise origin.error("it holds no steps.")
    origin = origin.replace(keys=found, rows=frame.index.to_numpy())
    roles = "; ".join(f"{role} is {origin.key(role)}" for role in found)
    unused = [repr(name) for name in header if name and name not in frame.columns]
    origin = origin.noting(f"Columns: {roles}." + f" Unused: {', '.join(unused)}." * bool(unused))

    def column(role: str) -> Any:
        first = frame[found[role][0]]
        if role == "episode" and not pandas.api.types.is_numeric_dtype(first):
            codes = pandas.factorize(first.astype("string").str.strip())[0]
            return np.where(codes < 0, np.nan, codes)
        parts = [cells.numbers(frame[name], name, decimal, origin) for name in found[role]]
        if len(parts) > 1:
            return np.column_stack([x.reshape(len(x), -1) for x in jax.tree.leaves(parts)])
        if role in ("obs", "next_obs", "action"):
            return parts[0]
        return rows.as_column(parts[0], role, origin, flags=False)

    columns, origin = order.by_episode({role: column(role) for role in found}, origin)
    columns.setdefault("reward", np.where(_blank(columns["action"]), np.nan, 0))
    return _with_final_states(columns, origin)


def _blank(values: Any) -> np.ndarray:
    leaves = jax.tree.leaves(values)
    return np.all([np.isnan(x).reshape(len(x), -1).all(axis=1) for x in leaves], axis=0)


def _with_final_states(columns: dict[str, Any], origin: Origin) -> Rows:
    """A row with a state alone, after an episode's last step, is that step's next observation."""
    flags = {role: columns[role] == 1 for role in rows.FLAGS if role in columns}
    alone = _blank(columns["action"]) & _blank(columns["reward"]) & ~_blank(columns["obs"])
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
