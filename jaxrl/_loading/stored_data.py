"""Finds the data that a stored run was trained on."""

import contextlib
from typing import Any

from jaxrl._core import columns
from jaxrl._data import files
from jaxrl._loading import objects
from jaxrl._loading.legacy import data as legacy_data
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
    for candidate in legacy_data.candidates(record, left_out(record["data"])):
        with contextlib.suppress(ConfigError):
            return as_trained_on(folder, record, candidate)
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
    data = legacy_data.as_read(data, record, left_out(stored))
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
    spaces = legacy_data.action_spaces(getattr(data, "action_space", None), record)
    if not (record["env"] or record["eval_env"]) and bounds not in spaces:
        raise ConfigError(
            f"{folder.name} was trained with the action_space {bounds}. Use the same."
        )
    return data
