"""Where a data set came from, so that a message can name the file, the key and the row."""

import contextlib
import csv
import dataclasses
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from jaxrl._core.columns import Column
from jaxrl._data.arrays import rows_per_chunk
from jaxrl._utils.errors import ConfigError
from jaxrl._utils.resources import free_on_host

NO_MEMORY = "memory ran out in reading it. Load a smaller part of it."


@dataclasses.dataclass(frozen=True, eq=False)
class Origin:
    name: str = "The data"
    format: str = "arrays"
    keys: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)  # by role
    rows: np.ndarray | None = None  # for each row here its place in the file, if that differs
    numbers: np.ndarray | None = None  # what messages call each place, as a spreadsheet would
    columns: tuple[Column, ...] = ()  # that make up an observation, if several or categories do
    episodes: tuple[np.ndarray, Sequence[str]] | None = None  # first rows and names; or of shards
    notes: tuple[str, ...] = ()  # what was assumed
    loaded_with: Mapping[str, object] | None = None  # the arguments of `load` that read it again

    def replace(self, **changes: object) -> Self:
        return dataclasses.replace(self, **changes)  # type: ignore[arg-type]

    def noting(self, *notes: str) -> Self:
        return self.replace(notes=self.notes + tuple(filter(None, notes)))

    def select(self, index: np.ndarray) -> Self:
        """The origin of the rows `index`."""
        return self.replace(rows=index if self.rows is None else self.rows[index])

    @property
    def places(self) -> Any:
        """What messages call each row here, or None if that is its index."""
        if self.numbers is None or self.rows is None:
            return self.rows if self.numbers is None else self.numbers
        return self.numbers[self.rows]

    def within(self, part: str) -> Self:
        """The origin of one of its episodes or files."""
        return self.replace(name=f"{self.name}, {part}") if part else self

    def key(self, role: str, column: int | None = None) -> str:
        names = self.keys.get(role) or [role]
        if len(names) == 1 or (column is not None and column < len(names)):
            return repr(names[0 if len(names) == 1 else column or 0])
        return f"{names[0]!r} {'and' if len(names) == 2 else 'to'} {names[-1]!r}"

    def error(self, problem: str) -> ConfigError:
        return ConfigError(f"{self.name}: {problem}")

    def bad_row(self, key: str, index: int, problem: str) -> ConfigError:
        row = int(index if (places := self.places) is None else places[index])
        if self.episodes is not None:
            starts, names = self.episodes
            episode = int(np.searchsorted(starts, row, side="right")) - 1
            key = f"{key} of {names[episode]}"
            row -= starts[episode]
        return self.error(f"{key}, row {row}, {problem}")

    def require(
        self, role: str, values: np.ndarray, test: Callable[[np.ndarray], np.ndarray], problem: str
    ) -> None:
        """Raise at the first of `values` that fails `test`. `problem` follows "which"."""
        rows = rows_per_chunk(values)
        for start in range(0, len(values), rows):
            chunk = values[start : start + rows]
            with np.errstate(invalid="ignore", over="ignore"):
                passed = test(chunk).reshape(len(chunk), -1)
            if not passed.all():
                row, column = map(int, np.argwhere(~passed)[0])
                value = chunk[row].reshape(-1)[column]
                raise self.bad_row(
                    self.key(role, column), start + row, f"holds {value}, which {problem}"
                )

    def require_memory(self, size: float, verb: str = "declares") -> None:
        """Raise unless a file with `size` bytes of arrays can be loaded."""
        free = free_on_host()
        if 2 * size > free:  # as read, and as a data set
            raise self.error(
                f"it {verb} {size / 2**30:,.1f} GiB of data, and loading takes twice that, but "
                f"{free / 2**30:,.1f} GiB of memory is free. Load a smaller part of it."
            )


@contextlib.contextmanager
def naming_the_file(origin: Origin) -> Iterator[None]:
    """Each library has its own errors for a damaged file."""
    try:
        yield
    except ConfigError:
        raise
    except UnicodeDecodeError as error:
        raise origin.error(
            "it is not HDF5, npz, Parquet, Arrow, or text in UTF-8. If it is a table, save it in "
            f"that encoding ({error})."
        ) from error
    except MemoryError as error:
        raise origin.error(NO_MEMORY) from error
    except OverflowError as error:
        raise origin.error(f"it holds a number that is too large ({error}).") from error
    except PermissionError as error:
        raise origin.error("permission to read it is denied.") from error
    except (
        OSError,
        EOFError,
        KeyError,
        TypeError,
        ValueError,
        RuntimeError,
        csv.Error,
        zlib.error,
        zipfile.BadZipFile,
    ) as error:
        reason = " ".join(str(error).split())
        raise origin.error(f"it is cut off, damaged or incomplete ({reason}).") from error
