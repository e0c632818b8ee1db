"""What a run was trained on: the data's fingerprint, the packages and the hardware."""

import contextlib
import datetime
import hashlib
import platform
from collections.abc import Iterator, Sequence
from importlib import metadata
from typing import Any

import jax
import numpy as np

from jaxrl._data.dataset import Dataset
from jaxrl._data.origin import rows_per_chunk
from jaxrl._data.preferences import Compared
from jaxrl._describe.description import describe
from jaxrl._utils import leaves
from jaxrl._utils.errors import ConfigError, warn
from jaxrl._utils.version import __version__

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "chex", "distrax", "orbax-checkpoint", "numpy")
_SIMULATORS = ("gymnax", "brax", "mujoco", "gymnasium", "envpool", "playground")
_SUITES = ("jumanji", "craftax", "navix", "xminigrid", "pgx", "jaxmarl")
_PRECISION = "jax_default_matmul_precision"
_SETTINGS = ("jax_enable_x64", "jax_default_prng_impl", "jax_threefry_partitionable", _PRECISION)


def versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "jaxrl": __version__}
    for name in _LIBRARIES + _SIMULATORS + _SUITES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


@contextlib.contextmanager
def naming_changed_packages(record: dict[str, Any]) -> Iterator[None]:
    """Around reading the checkpoints of `record`, whose arrays other packages have named."""
    try:
        yield
    except leaves.ShapeMismatch as error:
        now = versions()
        changed = {
            f"{name} {version} (now {now.get(name, 'absent')})": None
            for start in record["starts"]
            for name, version in start["versions"].items()
            if name != "python" and version != now.get(name)
        }
        if not changed:
            raise
        raise ConfigError(
            f"{error.fault} It was stored with {', '.join(changed)}. If your networks and env are "
            "as they were, install those versions, or upgrade jaxrl."
        ) from error


def matmul_precision_of(record: dict[str, Any]) -> contextlib.AbstractContextManager[Any]:
    """Around resuming `record`, which keeps its precision unless this process has chosen one."""
    settings = record["starts"][-1].get("settings", {})
    now = getattr(jax.config, _PRECISION)
    before = settings.get(_PRECISION, now)
    if now not in (None, before or "default"):
        warn(f"The run had the matmul precision {before or 'default'!r}, and goes on with {now!r}.")
    return jax.default_matmul_precision(now or before)


def of_process(devices: Sequence[Any]) -> dict[str, Any]:
    return {
        "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "versions": versions(),
        "device": {
            "platform": devices[0].platform,
            "kind": devices[0].device_kind,
            "machine": platform.machine(),
            "count": len(devices),
            "processes": len({device.process_index for device in devices}),
        },
        "settings": {name: getattr(jax.config, name) for name in _SETTINGS},
    }


def of_data(data: Any) -> dict[str, Any] | None:
    if data is None:
        return None
    if not isinstance(data, Dataset):
        return {"fingerprint": fingerprint(data)}
    return {
        "fingerprint": fingerprint(data),
        "transitions": len(data),
        "observation_space": describe(data.observation_space),
        "action_space": describe(data.action_space),
        "columns": describe(tuple(map(tuple, data._origin.columns))),
        "loaded_with": describe(data._origin.loaded_with),
    }


def fingerprint(data: Any) -> str:
    """Of the values alone, so that it is the same whatever spaces a file is read in."""
    is_dataset = isinstance(data, Dataset)
    if is_dataset:
        flags = data.terminated, data.truncated, data._last
        more = (data.starts, data.label, data.length) if isinstance(data, Compared) else ()
        data = data.obs, data.action, data.reward, data.next_obs, *flags, data.info, *more
    digest = hashlib.sha256()
    for column in map(np.atleast_1d, leaves.plain(data).values()):
        digest.update(f"{column.size};".encode())
        rows = rows_per_chunk(column)
        for start in range(0, len(column), rows):
            chunk = column[start : start + rows]
            digest.update(chunk.astype("<f4" if is_dataset else chunk.dtype, copy=False).tobytes())
    return f"sha256:{digest.hexdigest()}"
