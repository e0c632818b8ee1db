"""Opens a Parquet file as a table."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxrl._core.errors import import_extra
from jaxrl._data import tables
from jaxrl._data.origin import Origin

MAGIC = b"PAR1"


def table(path: Path, origin: Origin) -> tables.Table:
    arrow = import_extra("pyarrow.parquet", "parquet", "Parquet files")
    with arrow.ParquetFile(path) as file:
        header, metadata = file.schema_arrow.names, file.metadata

    def pieces(columns: list[str]) -> Iterator[Any]:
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
        start, count = 0, tables.piece_rows(size / max(metadata.num_rows, 1), len(used))
        with arrow.ParquetFile(path) as file:
            for batch in file.iter_batches(count, columns=[n for n in header if n in used]):
                frame = batch.to_pandas(
                    ignore_metadata=True, integer_object_nulls=True, maps_as_pydicts="strict"
                )
                yield frame.set_axis(range(start, start := start + len(frame)))

    return tables.Table("Parquet", header, metadata.num_rows, pieces)
