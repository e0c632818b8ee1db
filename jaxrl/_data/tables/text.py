"""Reads CSV and JSON Lines, plain or gzipped."""

import csv
import gzip
import io
import itertools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import pandas

from jaxrl._data.origin import Origin
from jaxrl._data.tables import cells, names, tables

_SEPARATORS = ",;\t| "
_TITLE_ROWS = 50  # that may precede the header
_SAMPLE_ROWS = 500  # that show the decimal mark
_SAMPLE_BYTES = 2**22
_PARSED = 5  # how many times larger a JSON document is as Python's objects

Likeness = Callable[[list[str]], int]  # how many of the required columns a header names


def is_json(path: Path) -> bool:
    with _unpacked(path) as file:
        return bool(re.match(rb"(\xef\xbb\xbf)?\s*(\[\s*)?{[^\0-\x08]*$", file.read(4096)))


def json_table(path: Path, origin: Origin) -> tables.Table:
    origin.require_memory(path.stat().st_size)
    with _open(path) as text:
        is_list = text.read(4096).lstrip().startswith("[")
        size, count = _measure(text, origin)
        if is_list:
            origin.require_memory(_PARSED * size, "comes to about")
            whole = cells.frame_of(json.load(text))
            return tables.Table("JSON Lines", list(whole), len(whole), lambda _: iter([whole]))
        first = next(_json_lines(text, origin))

    def pieces(_: Any) -> Iterator[Any]:
        with _open(path) as text:
            yield from _json_lines(text, origin)

    count = count * len(first) // max(first.index[-1], len(first))  # but for empty lines
    return tables.Table("JSON Lines", list(first), count, pieces)


def _unpacked(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        opener: Any = gzip.open if file.read(2) == b"\x1f\x8b" else open
    return opener(path, "rb")


def _open(path: Path) -> IO[str]:
    return io.TextIOWrapper(_unpacked(path), "utf-8-sig")


def _measure(text: IO[str], origin: Origin) -> tuple[int, int]:
    """The characters and lines, which a gzipped file does not declare. It stops at too many."""
    size = 0
    lines = 1
    text.seek(0)
    while block := text.read(tables.PIECE):
        size += len(block)
        lines += block.count("\n")
        origin.require_memory(size, "unpacks to at least")
    text.seek(0)
    return size, lines


def _json_lines(text: IO[str], origin: Origin) -> Iterator[Any]:
    number = 0
    size = tables.PIECE
    while lines := text.readlines(size):
        records = {}
        for line in lines:
            number += 1
            try:
                if line.strip():
                    records[number] = {**json.loads(line)}
            except (TypeError, ValueError):
                raise origin.error(f"row {number} is not a whole JSON object.") from None
        if records:
            frame = cells.frame_of(list(records.values()), list(records))
            width = sum(map(len, lines)) / len(lines)
            size = int(width * tables.piece_rows(width, frame.shape[1]))
            yield frame


def _split(lines: list[str], separator: str) -> list[list[str]]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    return [[cell.strip() for cell in row] for row in reader]


def _find_header(lines: list[str], likeness: Likeness) -> tuple[int, str]:
    """How many lines are above the header, and its separator."""

    def score(choice: tuple[int, str]) -> tuple[Any, ...]:
        """The header names the most roles. A title in words could, but not over as many cells."""
        number, separator = choice
        try:
            header, *below = _split(lines[number : number + 4], separator)
        except csv.Error:  # a long line is one cell, and too long a one, by the wrong separator
            return ()
        filled = sum(map(bool, header))
        widths = [len(row) for row in below if any(row)]
        fits = filled > 1 and bool(widths) and abs(widths[0] - len(header)) <= 1
        roles = likeness(header)
        return fits and roles > 1, roles, fits and separator != " ", -number

    choices = itertools.product(range(min(len(lines), _TITLE_ROWS)), _SEPARATORS)
    return max(((n, s) for n, s in choices if s in lines[n]), key=score, default=(0, ","))


def csv_table(path: Path, likeness: Likeness, decimal: str | None, origin: Origin) -> tables.Table:
    origin.require_memory(path.stat().st_size)
    with _open(path) as text:
        _, count = _measure(text, origin)
        lines = text.readlines(_SAMPLE_BYTES)[: _TITLE_ROWS + _SAMPLE_ROWS]
        lines += itertools.islice(text, max(0, 4 - len(lines)))
    if not any(map(str.strip, lines)):
        raise origin.error("the file is empty.")
    if any("\0" in line for line in lines):
        raise origin.error("it is not HDF5, npz, Parquet, Arrow, or text in UTF-8.")
    above, separator = _find_header(lines, likeness)
    header, *sample = _split(lines[above:], separator)
    place = {name: i for i, name in enumerate(header)}
    width = max(map(len, [header, *sample]))
    named = max((place[name] for name in header if name), default=0) + 1

    def pieces(roles: dict[str, str]) -> Iterator[Any]:
        used = {name: place[name] for name in roles if name in place}
        numeric = sorted(i for n, i in used.items() if roles[n] not in (*names.IDS, "limit"))
        texts = (
            (number, header[i], row[i])
            for number, row in enumerate(sample, above + 2)
            for i in numeric
            if i < len(row)
        )
        has_commas = any("," in "".join(row) for row in sample)
        mark = decimal or (cells.decimal_mark(texts, origin) if has_commas else ".")
        with _open(path) as text:
            for _ in range(above + 1):
                text.readline()
            for frame in pandas.read_csv(
                text,
                sep=separator,
                decimal=mark,
                names=range(width + 1),  # or the first row of a piece loses surplus cells unseen
                dtype={i: str for name, i in used.items() if roles[name] in names.IDS} or None,
                skip_blank_lines=False,
                skipinitialspace=True,
                low_memory=False,
                chunksize=tables.piece_rows(sum(map(len, lines)) / (len(sample) + 1), width),
            ):
                frame.index += above + 2  # as a spreadsheet numbers them
                if (spills := frame.iloc[:, named:].notna().any(axis=1)).any():
                    raise origin.error(
                        f"row {spills.idxmax()} has more cells than the header's {named}. With "
                        "decimal commas, separate cells by semicolons or quote them."
                    )
                frame.attrs["decimal"] = mark
                yield frame[list(used.values())].set_axis(list(used), axis=1)

    rows_per_line = (len(sample) + 1) / (len(lines) - above)  # a cell may span lines
    return tables.Table("CSV", header, count * rows_per_line, pieces)
