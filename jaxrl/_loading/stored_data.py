"""Finds the data that a stored run was trained on."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxrl._core import columns, first_reading, formats
from jaxrl._data import files
from jaxrl._data.dataset import Dataset, in_spaces
from jaxrl._loading import objects
from jaxrl._loop.problem import DataLeftOut
from jaxrl._storage import provenance
from jaxrl._storage.folder import Folder
from jaxrl._utils.errors import ConfigError


def left_out(stored: dict[str, Any]) -> DataLeftOut:
    spaces = (objects.build(stored.get(f"{x}_space")) for x in ("observation", "action"))
    return DataLeftOut(next(spaces), next(spaces), columns.from_json(stored.get("columns")))


def read(folder: Folder, record: dict[str, Any], data: Any) -> Any:
    """`data`, or else what the run's file holds."""
    if data is not None:
        return as_trained_on(folder, record, data)
    if record["data"] is None:
        return None
    if _is_of_earlier_readers(record):
        for arguments in _earlier_readings(record["data"]):
            with contextlib.suppress(ConfigError):
                return as_trained_on(folder, record, files.load(**arguments))
    try:
        arguments = objects.build(record["data"].get("loaded_with"))
        if arguments is None:
            raise objects.Foreign("it came from no file")
        data = files.load(**arguments)
    except (ConfigError, objects.Foreign) as error:
        raise ConfigError(
            f"{folder.name} needs its data, which cannot be read again ({error}). Pass it as "
            "data= (--data)."
        ) from error
    return as_trained_on(folder, record, data)


def as_trained_on(folder: Folder, record: dict[str, Any], data: Any) -> Any:
    """`data`, if it has the values that the run's had."""
    if (stored := record["data"]) is None:
        raise ConfigError(f"{folder.name} was trained without data, so leave it out.")
    if _is_of_earlier_readers(record) and isinstance(data, Dataset):
        data = _as_read_earlier(data, stored)
    now = provenance.of_data(data) or {}
    if now["fingerprint"] != stored["fingerprint"]:
        was, here = (
            f"{each.get('transitions', 'no')} transitions, {each['fingerprint'][:15]}"
            for each in (stored, now)
        )
        raise ConfigError(
            f"{folder.name} was trained on other data: {was}, but this is {here}. Pass the same "
            "Dataset, or start a new run from this one's weights with init=."
        )

    bounds = objects.build(stored.get("action_space"))  # which scale the actions if no env does
    spaces = [getattr(data, "action_space", None)]
    if spaces[0] is not None and record.get("reading", 1) == 1:
        spaces.append(first_reading.outside(spaces[0], np.float32))
    if not (record["env"] or record["eval_env"]) and bounds not in spaces:
        raise ConfigError(
            f"{folder.name} was trained with the action_space {bounds}. Use the same."
        )
    return data


def _is_of_earlier_readers(record: dict[str, Any]) -> bool:
    """Before format 3, most layouts were read as plain steps. The fingerprint shows how."""
    return not formats.rules(record.get("begun_in", record["version"])).is_checked


def _earlier_readings(stored: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Arguments of `load`, of which one reads a file as it was read then."""
    with contextlib.suppress(objects.Foreign):
        if (arguments := objects.build(stored.get("loaded_with"))) is None:
            return
        yield (arguments := arguments | {"normalized_actions": False})
        then = left_out(stored)
        ignored = {"continues": None, "valid": None, "unused": "*"}
        arguments |= {"columns": ignored | (arguments.get("columns") or {})}
        arguments |= {name: getattr(then, name) for name in ("observation_space", "action_space")}
        yield from (arguments | {"layout": layout} for layout in (None, "steps", "ogbench"))


def _as_read_earlier(data: Dataset, stored: dict[str, Any]) -> Dataset:
    """No actions were normalized, and a table's bytes were floats."""
    data = dataclasses.replace(data, _normalized=False)
    space = left_out(stored).observation_space
    types_now_and_then = [getattr(x, "dtype", None) for x in (data.observation_space, space)]
    if types_now_and_then == [np.uint8, np.float32]:
        data = in_spaces(data, "the run", space)
    return data
