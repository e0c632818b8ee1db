"""Opens a Parquet file, or an Arrow stream, as a table."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxrl._data.origin import Origin
from jaxrl._data.tables import tables
from jaxrl._utils.errors import import_extra

FORMATS = {b"PAR1": "Parquet", b"\xff" * 4: "Arrow"}  # by their first bytes


def table(path: Path, origin: Origin) -> tables.Table:
    arrow = import_extra("pyarrow.parquet", "parquet", "Parquet files")
    with arrow.ParquetFile(path) as file:
        header = file.schema_arrow.names
        metadata = file.metadata

    def pieces(columns: dict[str, str]) -> Iterator[Any]:
        used = set(columns).intersection(header)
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
        count = tables.piece_rows(size / max(metadata.num_rows, 1), len(used))
        with arrow.ParquetFile(path) as file:
            yield from _frames(file.iter_batches(count, columns=[n for n in header if n in used]))

    return tables.Table("Parquet", header, metadata.num_rows, pieces)


def arrow_table(path: Path, origin: Origin) -> tables.Table:
    arrow = import_extra("pyarrow", "parquet", "Arrow files")
    origin.require_memory(path.stat().st_size)
    whole = arrow.ipc.open_stream(arrow.memory_map(str(path))).read_all()
    header = whole.column_names

    def pieces(columns: dict[str, str]) -> Iterator[Any]:
        return _frames(whole.select([name for name in header if name in columns]).to_batches())

    return tables.Table("Arrow", header, len(whole), pieces)


def _frames(batches: Any) -> Iterator[Any]:
    start = 0
    for batch in batches:
        frame = batch.to_pandas(
            ignore_metadata=True, integer_object_nulls=True, maps_as_pydicts="strict"
        )
        yield frame.set_axis(range(start, start := start + len(frame)))
