"""Opens a data set, telling its format from its content."""

import contextlib
import csv
import dataclasses
import os
import re
import types
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxrl._core.errors import ConfigError
from jaxrl._core.spaces import Space
from jaxrl._data import episodes, keyed, minari, names, rows, scores, stored
from jaxrl._data.dataset import Dataset, fitted
from jaxrl._data.origin import Origin

_NO_MEMORY = "memory ran out in reading it. Load a smaller part of it."


def load(
    path: str | os.PathLike[str],
    *,
    columns: Mapping[str, Any] | None = None,
    decimal: str | None = None,
    endings: str | None = None,
    max_episode_steps: int | None = None,
    terminals_reset: bool | None = None,
    observation_space: Any = None,
    action_space: Space | None = None,
    reference_scores: tuple[float, float] | None = None,
) -> Dataset:
    """Read a file, a Minari folder, or the id of a Minari set that has been downloaded.

    >>> data.save("pendulum.h5")
    >>> summary = str(jaxrl.data.load("pendulum.h5"))  # shapes, returns, and what was assumed

    Args:
        columns: Names by role, where they are unusual: `{"obs": ["x", "v"], "action": "motor_*"}`.
            None for a role says that the file lacks it.
        decimal: A table's decimal mark, "." or ",".
        endings: Take endings for "terminated", for "truncated", or go "by_length": those at the
            episode limit are time limits. That is also done if the file gives no reasons.
        max_episode_steps: The episode limit, for a file that does not mark it.
        terminals_reset: Whether a termination ends its episode. In antmaze it does not.
        observation_space, action_space, reference_scores: In place of the file's.
    """
    if not isinstance(path, str | os.PathLike):
        raise ConfigError(
            f"Expected a path, but got {type(path).__name__}. See Dataset.from_arrays."
        )
    if decimal not in (None, ".", ","):
        raise ConfigError(f"decimal={decimal!r} must be '.' or ','.")
    given = names.checked(columns)
    rules = episodes.Rules(endings, max_episode_steps, terminals_reset)
    reference_scores, origin = scores.checked(reference_scores), Origin(name=os.fspath(path))
    file = Path(path).expanduser()
    arguments = {
        "path": str(file.absolute()) if os.path.exists(file) else origin.name,
        "columns": columns,
        "decimal": decimal,
        **dataclasses.asdict(rules),
        "observation_space": observation_space,
        "action_space": action_space,
    }
    origin = origin.replace(loaded_with={n: x for n, x in arguments.items() if x is not None})
    with _naming_the_file(origin):
        found = _read(_locate(file, origin), given, decimal, origin)
    if isinstance(found, rows.Rows):
        try:
            fields = rows.assemble(found, rules, observation_space, action_space)
        except MemoryError as error:
            raise origin.error(_NO_MEMORY) from error
        return Dataset(**fields, reference_scores=reference_scores or found.reference_scores)

    if given or rules != episodes.Rules():
        raise origin.error("it is in jaxrl's format, which leaves no columns or endings to choose.")
    if observation_space or action_space:
        spaces = types.SimpleNamespace(
            name="the space given",
            observation_space=observation_space or found.observation_space,
            action_space=action_space or found.action_space,
        )
        found = fitted(found, spaces)
    return dataclasses.replace(found, reference_scores=reference_scores or found.reference_scores)


def _locate(path: Path, origin: Origin) -> Path:
    """A file, or the data folder of a Minari set."""
    is_id = re.fullmatch(r"([-\w]+/)*[-\w]+-v\d+", path.as_posix())
    if is_id and not path.exists():
        path = minari.root() / path
    if not path.exists():
        hint = f" If it is a Minari id, run `minari download {origin.name}`." if is_id else ""
        raise origin.error(f"there is no such file or folder.{hint}")
    if path.is_file():
        return path
    if (folder := minari.data_folder(path)) is None:
        raise origin.error("this folder is no Minari data set. Name a file in it.")
    return folder / minari.MAIN_FILE if (folder / minari.MAIN_FILE).is_file() else folder


def _read(path: Path, given: names.Columns, decimal: str | None, origin: Origin) -> Any:
    import h5py

    if path.is_dir():
        return minari.read_arrow(path, origin)
    with path.open("rb") as file:
        start = file.read(8)
    if start.startswith(b"\x89HDF") or h5py.is_hdf5(path):
        with h5py.File(path, "r", locking=False) as file:
            if stored.is_stored(file):
                return Dataset(**stored.read(file, origin))
            if minari.episode_names(file):
                return minari.read_hdf5(file, path.parent, origin)
            return keyed.read_hdf5(file, given, origin)
    if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return keyed.read_npz(path, given, origin)
    if start.startswith(b"\x80"):
        raise origin.error("it is a pickle, which jaxrl never opens. Save its arrays as npz.")

    from jaxrl._data import tables, text  # which import pandas

    if start.startswith(b"PAR1"):
        return tables.read_parquet(path, given, origin)
    return text.read(path, given, decimal, origin)


@contextlib.contextmanager
def _naming_the_file(origin: Origin) -> Iterator[None]:
    """Each library has its own errors for a damaged file."""
    damage = OSError, EOFError, KeyError, TypeError, ValueError, RuntimeError, csv.Error, zlib.error
    try:
        yield
    except ConfigError:
        raise
    except MemoryError as error:
        raise origin.error(_NO_MEMORY) from error
    except OverflowError as error:
        raise origin.error(f"it holds a number that is too large ({error}).") from error
    except PermissionError as error:
        raise origin.error("permission to read it is denied.") from error
    except (*damage, zipfile.BadZipFile) as error:
        reason = " ".join(str(error).split())
        raise origin.error(f"it is cut off, damaged or incomplete ({reason}).") from error
