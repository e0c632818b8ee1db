"""Reads a table by the conventions of the tool that wrote it, which its columns give away."""

from pathlib import Path

from jaxrl._data import lerobot, names, parquet, reagent, rllib, tables, text
from jaxrl._data.origin import Origin
from jaxrl._data.rows import Rows


def format_of(path: Path) -> str | None:
    """For a file that `table_of` opens."""
    with path.open("rb") as file:
        if file.read(4) == parquet.MAGIC:
            return "Parquet"
    return "JSON Lines" if text.is_json(path) else None


def table_of(path: Path, origin: Origin) -> tables.Table:
    opener = parquet.table if format_of(path) == "Parquet" else text.json_table
    return rllib.by_step(opener(path, origin), origin)


def read(table: tables.Table, given: names.Columns, decimal: str | None, origin: Origin) -> Rows:
    for tool in lerobot, reagent, rllib:
        if tool.wrote(table):
            found: Rows = tool.read(table, given, decimal, origin)
            found.origin = found.origin.replace(format=f"{tool.NAME}, {table.format}")
            return found
    return tables.read_table(table, given, decimal, origin)
