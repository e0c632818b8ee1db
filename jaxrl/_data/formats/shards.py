"""Reads a data set that spans files: those in a folder or a list, or those a pattern matches."""

import dataclasses
import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxrl._data.formats import imitation, keyed, lerobot, reagent, rllib
from jaxrl._data.origin import Origin, naming_the_file
from jaxrl._data.rows import Source
from jaxrl._data.tables import names, parquet, tables, text, words


def open_all(paths: list[Path], origin: Origin) -> tuple[Source, Origin]:
    folder = paths[0] if len(paths) == 1 else None
    is_lerobot = folder is not None and (folder / lerobot.INFO).is_file()
    if folder is not None and (folder / "dataset_info.json").is_file():  # Hugging Face's
        paths = [Path(glob.escape(str(folder)), "*.arrow")]
    files, form, origin = _files([paths[0] / "data"] if is_lerobot else paths, origin)
    if form == "npz":
        return keyed.of_npz(files, origin), origin
    table = of_its_tool(_joined(files, origin), origin)
    origin = origin.replace(episodes=(np.arange(len(files)) * tables.SHARD, list(files)))
    return lerobot.described(table, paths[0], origin) if is_lerobot else (table, origin)


def of_its_tool(table: tables.Table, origin: Origin) -> Source:
    return imitation.of_table(reagent.of_table(table), origin)


def format_of(path: Path) -> str | None:
    """For a file that `table_of` opens."""
    with path.open("rb") as file:
        found = parquet.FORMATS.get(file.read(4))
    return found or ("JSON Lines" if text.is_json(path) else None)


def table_of(path: Path, origin: Origin) -> tables.Table:
    openers = {"Parquet": parquet.table, "Arrow": parquet.arrow_table}
    return rllib.by_step(openers.get(str(format_of(path)), text.json_table)(path, origin), origin)


def _files(paths: list[Path], origin: Origin) -> tuple[dict[str, Path], str, Origin]:
    """The shards in order, by the names that messages give them, and their one format."""
    found = [file.absolute() for path in paths for file in _matches(path, origin)]
    if len({file.resolve() for file in found}) < len(found):
        raise origin.error("it names a file twice. Name each once.")
    root = os.path.commonpath([file.parent for file in found] or [Path()])
    files = {file.relative_to(root).as_posix(): file for file in found if file.stat().st_size}
    formats = {label: _format(file, origin.within(label)) for label, file in files.items()}
    shards = {label: file for label, file in files.items() if formats[label]}
    if not shards:
        raise origin.error(
            "this is no Minari data set, nor LeRobot's, and it has no shards: Parquet, Arrow, JSON "
            "Lines or npz. Name one file, or join tables with pandas and pass the frame."
        )
    first = next(iter(shards))
    listed = {path.absolute() for path in paths}
    for label, file in files.items():
        # A folder may hold notes too, but what is listed, or named as the shards are, is data.
        meant = formats[label] or file.suffix == files[first].suffix or file in listed
        if meant and formats[label] != formats[first]:
            raise origin.error(
                f"{first!r} is {formats[first]}, but {label!r} is not. List the files of one data "
                f"set, or match them with a pattern such as '{root}/**/*{files[first].suffix}'."
            )
    note = f"Files joined: {len(shards):,}, in the order {words.listed(list(shards), 3)}."
    if unread := [label for label in files if label not in shards]:
        note += f" Unread: {words.listed(unread, 3)}."
    return shards, str(formats[first]), origin.noting(note)


def _matches(path: Path, origin: Origin) -> list[Path]:
    """By number, so that part-2 comes before part-10. Spark's _SUCCESS and the like are no data."""
    if path.is_file():
        return [path]
    if path.is_dir():
        within = (x.relative_to(path) for x in path.rglob("*") if x.is_file())
        found = [path / x for x in within if not any(part[0] in "._" for part in x.parts)]
    elif not (
        found := [Path(x) for x in glob.glob(str(path), recursive=True) if os.path.isfile(x)]
    ):
        named = origin if path == Path(origin.name).expanduser() else origin.within(str(path))
        raise named.error("there is no such file or folder.")
    return sorted(found, key=lambda x: re.sub(r"\d+", lambda n: n[0].zfill(20), str(x)))


def _format(path: Path, origin: Origin) -> str | None:
    with naming_the_file(origin), path.open("rb") as file:
        return "npz" if file.read(4).startswith(keyed.NPZ) else format_of(path)


def _joined(files: dict[str, Path], origin: Origin) -> tables.Table:
    def opened() -> Iterator[tuple[int, str, tables.Table]]:
        for number, (label, file) in enumerate(files.items()):
            with naming_the_file(origin.within(label)):
                table = table_of(file, origin.within(label))
            if table.count:
                yield number, label, table

    if (start := next(opened(), None)) is None:
        raise origin.error("it holds no steps.")
    _, first, model = start

    def pieces(columns: dict[str, str]) -> Iterator[Any]:
        for number, label, table in opened():
            here = origin.within(label)
            odd = [
                n
                for n in set(table.header) ^ set(model.header)
                if n in columns or names.likeness([n], {})
            ]
            if odd:
                raise here.error(
                    f"it and {first!r} do not both have {words.listed(sorted(odd))}. List the "
                    "files of one data set."
                )
            with naming_the_file(here):
                for frame in table.pieces(columns):
                    yield frame.set_axis(frame.index + number * tables.SHARD)

    share = files[first].stat().st_size / sum(file.stat().st_size for file in files.values())
    return dataclasses.replace(model, count=model.count / share, pieces=pieces)
