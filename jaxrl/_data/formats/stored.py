"""jaxrl's own format for data sets. docs/offline-data.md describes it."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrl._core import columns, is_space
from jaxrl._data import rows, scores
from jaxrl._data.arrays import copy_rows
from jaxrl._data.formats import space_json
from jaxrl._data.origin import Origin
from jaxrl._utils.files import not_ours, replacing

FORMAT = "jaxrl.dataset"
VERSION = 3
_PLAIN = ("action", "reward", "terminated", "truncated", "episode_returns")


def write(data: Any, path: Path) -> None:
    import h5py

    if path.is_file() and path.stat().st_size:
        with contextlib.ExitStack() as stack:
            if not (h5py.is_hdf5(path) and is_stored(stack.enter_context(opened(path)))):
                raise not_ours(path, "data set")
    arrays = {name: getattr(data, name) for name in _PLAIN}
    for role in "obs", "next_obs":
        arrays |= {f"{role}/{i}": x for i, x in enumerate(jax.tree.leaves(getattr(data, role)))}
    arrays |= {f"info/{i}": x for i, x in enumerate(data.info.values())}
    description = described(data) | {"notes": data.notes, "info": list(data.info)}
    with replacing(path) as partial, created(partial) as file:
        file.attrs.update(format=FORMAT, version=VERSION)
        file["description"] = json.dumps(description)
        for name, values in (arrays | {"last": data._last}).items():
            file.create_dataset(name, data=values, fletcher32=True)


def described(data: Any) -> dict[str, Any]:
    """What its arrays cannot say."""
    return {
        "observation_space": space_json.to_json(data.observation_space),
        "action_space": space_json.to_json(data.action_space),
        "reference_scores": data.reference_scores,
        "normalized_actions": data._normalized,
        "observation_columns": data._origin.columns,
    }


def opened(path: Path) -> Any:
    import h5py

    return h5py.File(path, "r", locking=False)


@contextlib.contextmanager
def created(path: Path) -> Iterator[Any]:
    """A new HDF5 file. HDF5 ends the process if a write of its own fails, so Python writes."""
    import h5py

    with path.open("w+b") as stream, h5py.File(stream, "w", rdcc_nbytes=0) as file:
        yield file


def read(file: Any, origin: Origin) -> dict[str, Any]:
    """The fields of a `Dataset`."""
    version = file.attrs["version"]
    if version not in range(1, VERSION + 1):
        raise origin.error(
            f"it has format version {version}, but this jaxrl reads up to {VERSION}. Upgrade jaxrl."
        )
    description = json.loads(file["description"][()])
    observation_space = space_json.from_json(description["observation_space"], exact=True)
    structure: Any = jax.tree.structure(observation_space, is_space)
    stored = {name: file[name] for name in (*_PLAIN, "last")}
    for role in "obs", "next_obs":
        stored[role] = structure.unflatten(file[f"{role}/{i}"] for i in range(structure.num_leaves))
    stored["info"] = {name: file[f"info/{i}"] for i, name in enumerate(description.get("info", ()))}
    origin.require_memory(sum(x.nbytes for x in jax.tree.leaves(stored)))

    fields = jax.tree.map(lambda x: copy_rows(x[()], x.dtype), stored)
    rows.checked({k: v for k, v in fields.items() if k != "episode_returns"}, origin)
    fields["_last"] = fields.pop("last")
    origin = origin.replace(
        format=f"jaxrl, version {version}",
        columns=columns.from_json(description.get("observation_columns")),
    )
    return fields | {
        "_normalized": description.get("normalized_actions", False),
        "observation_space": observation_space,
        "action_space": space_json.from_json(description["action_space"], exact=True),
        "reference_scores": scores.checked(description["reference_scores"]),
        "_origin": origin.noting(*description["notes"]),
    }


def is_stored(file: Any) -> bool:
    return bool(np.array_equal(file.attrs.get("format"), FORMAT))
