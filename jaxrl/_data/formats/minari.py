"""Reads and writes the data sets of Minari. Only writing needs Minari, for its version."""

import io
import json
import os
import re
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrl._core import Space, is_space, map_spaces
from jaxrl._core.spaces import bytes_per_row
from jaxrl._data import episodes, scores
from jaxrl._data.formats import keyed, reading, space_json, stored
from jaxrl._data.origin import Origin
from jaxrl._data.rows import Rows
from jaxrl._utils.errors import ConfigError, import_extra

_KEYS = "observations", "actions", "rewards", "terminations", "truncations"
MAIN_FILE = "main_data.hdf5"
_METADATA = "metadata.json"
_INFO = "jaxrl_info"  # in the metadata: the infos that jaxrl has written, and that it reads
_BLOCK = 2**15  # rows. Minari writes an Arrow episode in such blocks, and not always in order.


def root() -> Path:
    """The folder in which Minari keeps data sets by id."""
    return Path(os.environ.get("MINARI_DATASETS_PATH") or Path.home() / ".minari" / "datasets")


def data_folder(path: Path) -> Path | None:
    """Of a data set's folder, or of its `data` folder."""
    for folder in path / "data", path:
        if (folder / MAIN_FILE).is_file() or (folder / _METADATA).is_file():
            return folder
    return None


def read(path: Path, file: Any, options: reading.Options, origin: Origin) -> Rows:
    """From the folder `path`, and from its HDF5 file if it has one."""
    metadata = {**getattr(file, "attrs", {}), **_metadata(path)}  # Older sets keep it in the file.
    space, action_space = (_space(metadata, f"{x}_space") for x in ("observation", "action"))
    origin.require_memory(
        int(metadata.get("total_steps", 0)) * bytes_per_row([space, action_space])
    )
    form = "HDF5" if file else str(metadata.get("data_format")).title()
    if file:
        found = _in_hdf5(file, space, metadata.get(_INFO, []), origin)
    elif form not in ("Arrow", "Parquet"):
        raise origin.error(f"{MAIN_FILE} is missing from this Minari folder.")
    elif space is None or not is_space(action_space):
        raise origin.error(f"{_METADATA} does not describe spaces that jaxrl can use.")
    else:
        found = {
            f"episode {i}": _in_arrow(path / str(i), form, space, action_space, origin)
            for i in range(metadata["total_episodes"])
        }
    if len(found) < metadata.get("total_episodes", 0):
        raise origin.error(
            f"it holds {len(found)} episodes of the {metadata['total_episodes']} that it declares."
        )
    if lost := space_json.left_out(metadata.get("observation_space", "{}")):
        origin = origin.noting(f"Left out of the observations, as unusable: {', '.join(lost)}.")
    for each in found.values():  # The first info is the reset's, and an episode's end is known.
        each["infos"] = {name: x[1:] for name, x in each.get("infos", {}).items()}
        each["truncations"] = np.append(each["truncations"][:-1], False)
    source = keyed.of_episodes(found, form, "minari", origin)
    del found
    result = reading.read(source, options, origin)
    result.observation_space = space
    result.action_space = action_space if is_space(action_space) else None
    low, high = metadata.get("ref_min_score"), metadata.get("ref_max_score")
    if low is not None and high is not None and low < high:
        result.reference_scores = scores.checked((low, high))
    return result


def _in_hdf5(file: Any, space: Any, info_keys: list[str], origin: Origin) -> dict[str, Any]:
    def on_disk(label: str) -> dict[str, Any]:
        arrays = {key: keyed.tree_of(file[f"{label}/{key}"]) for key in _KEYS}
        infos = {name: file[label]["infos"][name] for name in info_keys}
        return arrays | {"observations": _within(space, arrays["observations"]), "infos": infos}

    labels = keyed.numbered(file, "episode_")
    origin.require_memory(sum(x.nbytes for n in labels for x in jax.tree.leaves(on_disk(n))))
    found = {label: jax.tree.map(lambda x: x[()], on_disk(label)) for label in labels}
    for each in found.values() if space is not None else ():
        each["observations"] = map_spaces(_unzipped, space, each["observations"])
    return found


def _in_arrow(folder: Path, form: str, space: Any, action_space: Space, origin: Origin) -> Any:
    """Minari's own reader would cut an episode off after 32,767 steps."""
    arrow = import_extra("pyarrow.dataset", "parquet", "Minari's Arrow and Parquet sets")
    skipped = ["_", ".", _METADATA]
    table = arrow.dataset(folder, format=form.lower(), ignore_prefixes=skipped).to_table()
    spaces = {"observations": space, "actions": action_space}
    found = {key: _decoded(spaces.get(key), table[key].combine_chunks()) for key in _KEYS}
    steps = _metadata(folder).get("total_steps", len(table) - 1)  # Any other row is padding.
    # Only the last block can be recognised, by its ending.
    ends = found["terminations"] | found["truncations"]
    if len(table) > 2 * _BLOCK or (len(table) > _BLOCK and ends.any() and not ends[steps - 1]):
        raise origin.error(
            f"episode {folder.name} is so long that Minari may have stored its parts out of order. "
            "Record it as HDF5."
        )
    return found | {key: found[key][:steps] for key in _KEYS[1:]}


def write(data: Any, path: Path) -> None:
    minari = import_extra("minari", "minari", "Exporting to Minari")
    if not re.fullmatch(r"[-\w]+-v\d+", path.name):
        raise ConfigError(f"Minari needs a name with a version. Try {path.parent / path.stem}-v0.")
    if path.exists():
        raise ConfigError(f"{path} exists. Remove it, or choose another name.")
    if data._normalized is not False:
        raise ConfigError("Minari holds actions in the env's units. Load it with action_space=.")
    # Minari keeps one chain of observations per episode, so an episode ends where that breaks.
    ends = np.flatnonzero(data._last | episodes.jumps_after(data.obs, data.next_obs)) + 1
    metadata = {
        "observation_space": space_json.to_json(data.observation_space),
        "action_space": space_json.to_json(data.action_space),
        "dataset_id": _id_of(minari, path),
        "minari_version": minari.__version__,
        "total_episodes": len(ends),
        "total_steps": len(data),
        "data_format": "hdf5",
        "jpeg_encoding": False,
        _INFO: list(data.info),
    }
    metadata |= zip(("ref_min_score", "ref_max_score"), data.reference_scores or (), strict=False)

    def episode(rows: slice) -> dict[str, Any]:
        truncations = np.zeros(rows.stop - rows.start, bool)
        truncations[-1] = data.truncated[rows][-1] or not data.terminated[rows][-1]
        obs = jax.tree.map(lambda x, y: np.r_[x[rows], y[rows][-1:]], data.obs, data.next_obs)
        steps = obs, data.action[rows], data.reward[rows], data.terminated[rows], truncations
        infos = {name: np.insert(x[rows], 0, 0, axis=0) for name, x in data.info.items()}
        return dict(zip(_KEYS, steps, strict=True)) | {"infos": infos}

    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as scratch:
        (folder := Path(scratch, path.name, "data")).mkdir(parents=True)
        with stored.created(folder / MAIN_FILE) as file:
            for i, rows in enumerate(map(slice, [0, *ends[:-1]], ends)):
                _store(file, f"episode_{i}", episode(rows))
                file[f"episode_{i}"].attrs.update(id=i, total_steps=rows.stop - rows.start)
        metadata["dataset_size"] = round((folder / MAIN_FILE).stat().st_size / 1e6, 1)
        (folder / _METADATA).write_text(json.dumps(metadata))
        folder.parent.rename(path)


def _store(group: Any, name: str, tree: Any) -> None:
    if isinstance(tree, np.ndarray):
        group[name] = tree
        return
    group = group.create_group(name)
    for key, each in tree.items() if isinstance(tree, dict) else enumerate(tree):
        if isinstance(key, str) and re.search(r"[/\0]|^\.?$|^_index_\d", key):  # as an HDF5 path
            raise ConfigError(
                f"Minari cannot store an entry named {key!r}. Rename it, or save in jaxrl's format."
            )
        _store(group, key if isinstance(key, str) else f"_index_{key}", each)


def _id_of(minari: Any, path: Path) -> str:
    """Within Minari's own folder, a set that it cannot name stops it from listing any."""
    for form in Path.absolute, Path.resolve:
        if form(path).is_relative_to(form(root())):
            name = form(path).relative_to(form(root()))
            is_valid = minari.dataset.minari_dataset.DATASET_ID_RE.fullmatch(name.as_posix())
            if not is_valid or "data" in name.parts:
                raise ConfigError(
                    f"{name} is no Minari id. Name each folder with two or more letters, digits or "
                    "hyphens, and none 'data'."
                )
            return name.as_posix()
    return path.name


def _metadata(folder: Path) -> dict[str, Any]:
    path = folder / _METADATA
    return dict(json.loads(path.read_bytes())) if path.is_file() else {}


def _space(metadata: dict[str, Any], name: str) -> Any:
    return space_json.from_json(metadata[name]) if name in metadata else None


def _within(space: Any, obs: Any) -> Any:
    """Without the entries that `space` leaves out, such as text."""
    if isinstance(space, dict):
        return {key: _within(each, obs[key]) for key, each in space.items()}
    return tuple(map(_within, space, obs)) if isinstance(space, tuple) else obs


def _decoded(space: Any, column: Any) -> Any:
    """The values of an Arrow array."""
    if isinstance(space, dict):
        return {key: _decoded(each, column.field(key)) for key, each in space.items()}
    if isinstance(space, tuple):
        return tuple(_decoded(each, column.field(str(i))) for i, each in enumerate(space))
    if hasattr(column.type, "list_size"):
        return column.flatten().to_numpy(zero_copy_only=False).reshape(len(column), *space.shape)
    values = column.to_numpy(zero_copy_only=False)
    return _unzipped(space, values) if values.dtype == object else values


def _unzipped(space: Space, values: np.ndarray) -> np.ndarray:
    """Minari stores large pictures as JPEG."""
    if space.dtype != np.uint8 or len(space.shape) < 2 or values.ndim > 2:
        return values
    from PIL import Image  # comes with matplotlib

    files = (io.BytesIO(bytes(each)) for each in values)
    return np.stack([np.asarray(Image.open(file, formats=["JPEG"])) for file in files])
