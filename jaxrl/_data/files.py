"""Opens a data set, telling its format from its content."""

import dataclasses
import functools
import os
import re
import reprlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxrl._core import Box, Space
from jaxrl._data import episodes, rows, scores, spaces
from jaxrl._data.dataset import Dataset, in_spaces
from jaxrl._data.formats import imitation, keyed, layouts, minari, reading, stored
from jaxrl._data.origin import NO_MEMORY, Origin, naming_the_file
from jaxrl._data.tables import names
from jaxrl._utils.errors import ConfigError, unknown

if TYPE_CHECKING:
    import pandas

_Path = str | os.PathLike[str]
_MINARI_ID = re.compile(r"([-\w]+/)*[-\w]+-v\d+")
_CHOICES: dict[str, Any] = {
    "layout": layouts.CHOICES,
    "env_axis": (0, 1),
    "normalized_actions": (True, False),
    "decimal": ".,",
}
_NORMALIZED = {
    True: "Actions of -1 and 1 stand for the bounds of an env or action_space=, and get those.",
    None: "Actions may be normalized. With bounds other than -1 and 1, pass normalized_actions=.",
}


def load(
    path: "_Path | Sequence[_Path] | pandas.DataFrame",
    *,
    columns: Mapping[str, Any] | None = None,
    layout: str | None = None,
    env_axis: int | None = None,
    normalized_actions: bool | None = None,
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
        layout: Whose conventions it follows, such as "rlds", if its content leaves that open.
        env_axis: Of arrays that hold envs side by side: 1 for [time, env], 0 for [env, time].
        normalized_actions: Whether -1 and 1 stand for the bounds of its actions.
        decimal: A table's decimal mark, "." or ",".
        endings: Take endings for "terminated", for "truncated", or go "by_length": those at the
            episode limit are time limits. That is also done if the file gives no reasons.
        max_episode_steps: The episode limit, for a file that does not mark it.
        terminals_reset: Whether a termination ends its episode. In antmaze it does not.
        observation_space, action_space, reference_scores: In place of the file's.
    """
    chosen = {
        "layout": layout,
        "env_axis": env_axis,
        "normalized_actions": normalized_actions,
        "decimal": decimal,
    }
    for option, value in chosen.items():
        if value not in (None, *_CHOICES[option]):
            raise unknown(option, value, map(str, _CHOICES[option]))
    rules = episodes.Rules(endings, max_episode_steps, terminals_reset)
    options = reading.Options(names.checked(columns), decimal, layout, env_axis, max_episode_steps)
    reference_scores = scores.checked(reference_scores)
    spaces.check_given(observation_space, action_space)
    name, absolute = _named(path)
    arguments = {
        "path": absolute,
        "columns": columns,
        **chosen,
        **dataclasses.asdict(rules),
        "observation_space": observation_space,
        "action_space": action_space,
    }
    arguments = {n: x for n, x in arguments.items() if x is not None}
    origin = Origin(name=name, loaded_with=None if absolute is None else arguments)
    with naming_the_file(origin):
        found = _read(path, options, origin)
    if isinstance(found, rows.Rows):
        is_normalized = _is_normalized(found, normalized_actions)
        if is_normalized:
            found.action_space = Box(-1, 1, found.columns["action"].shape[1:] or (1,))
            found.columns["action"] = np.clip(found.columns["action"], -1, 1)
        try:
            bounds = action_space if is_normalized is False else None
            fields = rows.assemble(found, rules, observation_space, bounds)
        except MemoryError as error:
            raise origin.error(NO_MEMORY) from error
        found = Dataset(
            **fields, reference_scores=found.reference_scores, _normalized=is_normalized
        )
        if action_space and is_normalized is not False:
            found = in_spaces(found, "the space given", None, action_space)
    elif options != reading.Options({}, decimal) or rules != episodes.Rules():
        raise origin.error("it is in jaxrl's format, which leaves no columns or endings to choose.")
    else:
        if normalized_actions is not None:
            found = dataclasses.replace(found, _normalized=normalized_actions)
        if observation_space or action_space:
            found = in_spaces(found, "the space given", observation_space, action_space)
    return dataclasses.replace(found, reference_scores=reference_scores or found.reference_scores)


def _is_normalized(found: rows.Rows, given: bool | None) -> bool | None:
    """None if they may be. A tool that always normalizes them also keeps them in bounds."""
    action = found.columns["action"]
    is_normalized = found.normalized_actions if given is None else bool(given)
    if is_normalized is False or action.dtype.kind != "f":
        return False
    if given is None and is_normalized and np.abs(action).max() > 1.001:
        return None
    found.origin = found.origin.noting(_NORMALIZED[is_normalized])
    return is_normalized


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
    return bool(_MINARI_ID.fullmatch(path.as_posix())) and not os.path.exists(path)


def _read(source: Any, options: reading.Options, origin: Origin) -> rows.Rows | Dataset:
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        if _is_id(path) and not (path := minari.root() / path).exists():
            raise origin.error(
                "there is no such file or folder. If it is a Minari id, run "
                f"`minari download {origin.name}`."
            )
        folder = minari.data_folder(path)
        if folder and not (path := folder / minari.MAIN_FILE).is_file():
            return minari.read(folder, None, options, origin)
        if path.is_file():
            return _read_file(path, options, origin)
        source = [path]

    from jaxrl._data.formats import frames, shards

    if not isinstance(source, list | tuple):
        return frames.read(source, options, origin)
    joined, origin = shards.open_all([Path(each).expanduser() for each in source], origin)
    return reading.read(joined, options, origin)


def _read_file(path: Path, options: reading.Options, origin: Origin) -> rows.Rows | Dataset:
    import h5py

    with path.open("rb") as file:
        start = file.read(8)
    if start.startswith(b"\x89HDF") or h5py.is_hdf5(path):
        with stored.opened(path) as file:
            if stored.is_stored(file):
                return Dataset(**stored.read(file, origin))
            if keyed.numbered(file, "episode_"):
                return minari.read(path.parent, file, options, origin)
            return reading.read(keyed.of_hdf5(file, options.columns, origin), options, origin)
    if start.startswith(keyed.NPZ):
        source = keyed.of_npz({"": path}, origin)
        if {*imitation.KEYS, "indices"} <= set(source.header):
            source = imitation.of_npz(source, origin)
    elif start.startswith(b"\x80"):
        raise origin.error("it is a pickle, which jaxrl never opens. Save its arrays as npz.")
    else:
        likeness = functools.partial(names.likeness, given=options.columns)
        source = open_table(path, likeness, options.decimal, origin)
    return reading.read(source, options, origin)


def open_table(
    path: Path, likeness: Callable[[list[str]], int], decimal: str | None, origin: Origin
) -> Any:
    from jaxrl._data.formats import shards
    from jaxrl._data.tables import text

    if shards.format_of(path):
        return shards.of_its_tool(shards.table_of(path, origin), origin)
    return shards.of_its_tool(text.csv_table(path, likeness, decimal, origin), origin)
