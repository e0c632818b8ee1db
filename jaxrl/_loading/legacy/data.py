"""Reads a run's data as it was read before format 3: most layouts as plain steps."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxrl._data import files
from jaxrl._data.dataset import Dataset, in_spaces
from jaxrl._loading import legacy, objects
from jaxrl._loading.legacy import spaces
from jaxrl._loop.problem import DataLeftOut
from jaxrl._utils.errors import ConfigError


def candidates(record: dict[str, Any], then: DataLeftOut) -> Iterator[Dataset]:
    """The run's file, read in several ways. Its fingerprint shows which is right."""
    if legacy.conventions(record).is_checked:
        return
    with contextlib.suppress(objects.Foreign):
        if (arguments := objects.build(record["data"].get("loaded_with"))) is None:
            return
        arguments |= {"normalized_actions": False}
        ignored = {"continues": None, "valid": None, "unused": "*"}
        plain = arguments | {
            "columns": ignored | (arguments.get("columns") or {}),
            "observation_space": then.observation_space,
            "action_space": then.action_space,
        }
        for each in arguments, *(plain | {"layout": name} for name in (None, "steps", "ogbench")):
            with contextlib.suppress(ConfigError):
                yield files.load(**each)


def as_read(data: Any, record: dict[str, Any], then: DataLeftOut) -> Any:
    """No actions were normalized, and a table's bytes were floats."""
    if legacy.conventions(record).is_checked or not isinstance(data, Dataset):
        return data
    data = dataclasses.replace(data, _normalized=False)
    dtypes = [getattr(x.observation_space, "dtype", None) for x in (data, then)]
    is_widened = dtypes == [np.uint8, np.float32]
    return in_spaces(data, "the run", then.observation_space) if is_widened else data


def action_spaces(space: Any, record: dict[str, Any]) -> list[Any]:
    """As the record may have a data set's."""
    is_first = space is not None and legacy.conventions(record).reading == 1
    return [space, spaces.outside(space, np.float32)] if is_first else [space]
