"""Opens a data set, telling its format from its content."""

import dataclasses
import os
import re
import reprlib
import types
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxrl._core.errors import ConfigError
from jaxrl._core.spaces import Space
from jaxrl._data import episodes, keyed, minari, names, npz, robomimic, rows, scores, stored
from jaxrl._data.dataset import Dataset, fitted
from jaxrl._data.origin import NO_MEMORY, Origin, naming_the_file

if TYPE_CHECKING:
    import pandas

_Path = str | os.PathLike[str]


def load(
    path: "_Path | Sequence[_Path] | pandas.DataFrame",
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
    """Read a file, a folder, several shards, a pandas frame, or a downloaded Minari set's id.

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
    if decimal not in (None, ".", ","):
        raise ConfigError(f"decimal={decimal!r} must be '.' or ','.")
    given = names.checked(columns)
    rules = episodes.Rules(endings, max_episode_steps, terminals_reset)
    reference_scores = scores.checked(reference_scores)
    name, again = _named(path)
    arguments = {
        "path": again,
        "columns": columns,
        "decimal": decimal,
        **dataclasses.asdict(rules),
        "observation_space": observation_space,
        "action_space": action_space,
    }
    arguments = {n: x for n, x in arguments.items() if x is not None}
    origin = Origin(name=name, loaded_with=None if again is None else arguments)
    with naming_the_file(origin):
        found = _read(path, given, decimal, origin)
    if isinstance(found, rows.Rows):
        try:
            fields = rows.assemble(found, rules, observation_space, action_space)
        except MemoryError as error:
            raise origin.error(NO_MEMORY) from error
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


def _named(source: Any) -> tuple[str, str | list[str] | None]:
    """What messages call it, and the paths that read it again from any folder."""

    def absolute(path: _Path) -> str:
        file = Path(path).expanduser()
        return os.fspath(path) if _is_id(file) else str(file.absolute())

    if isinstance(source, str | os.PathLike):
        return os.fspath(source), absolute(source)
    listed = source if isinstance(source, list | tuple) else []
    if listed and all(isinstance(each, str | os.PathLike) for each in listed):
        return "The list of files", list(map(absolute, listed))

    import pandas

    if isinstance(source, pandas.DataFrame):
        return "The frame", None
    raise ConfigError(
        f"Expected a path, a list of paths or a pandas DataFrame, but got "
        f"{type(source).__name__} {reprlib.repr(source)}. See Dataset.from_arrays."
    )


def _is_id(path: Path) -> bool:
    return bool(re.fullmatch(r"([-\w]+/)*[-\w]+-v\d+", path.as_posix())) and not os.path.exists(
        path
    )


def _read(source: Any, given: names.Columns, decimal: str | None, origin: Origin) -> Any:
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        if _is_id(path) and not (path := minari.root() / path).exists():
            raise origin.error(
                "there is no such file or folder. If it is a Minari id, run "
                f"`minari download {origin.name}`."
            )
        folder = minari.data_folder(path)
        if folder and not (path := folder / minari.MAIN_FILE).is_file():
            return minari.read_arrow(folder, origin)
        if path.is_file():
            return _read_file(path, given, decimal, origin)
        source = [path]

    from jaxrl._data import frames, shards  # which import pandas

    if isinstance(source, list | tuple):
        return shards.read([Path(each).expanduser() for each in source], given, decimal, origin)
    return frames.read(source, given, decimal, origin)


def _read_file(path: Path, given: names.Columns, decimal: str | None, origin: Origin) -> Any:
    import h5py

    with path.open("rb") as file:
        start = file.read(8)
    if start.startswith(b"\x89HDF") or h5py.is_hdf5(path):
        with h5py.File(path, "r", locking=False) as file:
            if stored.is_stored(file):
                return Dataset(**stored.read(file, origin))
            if minari.episode_names(file):
                return minari.read_hdf5(file, path.parent, origin)
            if robomimic.demos(file):
                return robomimic.read(file, given, origin)
            return keyed.read_hdf5(file, given, origin)
    if start.startswith(npz.MAGIC):
        return npz.read(path, given, origin)
    if start.startswith(b"\x80"):
        raise origin.error("it is a pickle, which jaxrl never opens. Save its arrays as npz.")

    from jaxrl._data import layouts, text  # which import pandas

    if layouts.format_of(path):
        return layouts.read(layouts.table_of(path, origin), given, decimal, origin)
    return text.read_csv(path, given, decimal, origin)
