"""Which devices an experiment runs on."""

import functools
from typing import Any

import jax

from jaxrl._parallel import setup
from jaxrl._utils.errors import ConfigError, warn, whole
from jaxrl._utils.resources import cores


def count_devices(devices: Any) -> int:
    """The option `devices` as a number."""
    setup.reclaim_sigterm()  # Every way to train begins here.
    available = jax.device_count()
    processes = jax.process_count()
    if isinstance(devices, str) and devices == "all":
        return available
    number = whole("devices", devices)
    if number > available:
        hint = " On CPU, call jaxrl.setup() first." if jax.default_backend() == "cpu" else ""
        raise ConfigError(f"devices={number}, but JAX has {available}.{hint}")
    if number > 1 and number % processes:
        raise ConfigError(f"devices={number} cannot be taken evenly from {processes} processes.")
    return number


def devices_for_sweep(devices: Any, members: int) -> list[Any]:
    one_by_default = jax.device_count() == 1 and not setup.cpu_devices_are_set()
    if jax.default_backend() == "cpu" and one_by_default and min(members, cores()) > 1:
        _warn_of_idle_cores()
    return _first(count_devices(devices))


def devices_for_run(replicas: int, devices: Any = "all") -> list[Any]:
    """As many as share the replicas equally."""
    most = count_devices(devices)
    processes = jax.process_count()
    fits = [n for n in range(1, most + 1) if replicas % n == 0 and n % processes == 0]
    if replicas > 1 and most > 1 and not fits:
        raise ConfigError(f"{replicas} replicas cannot be shared equally by {processes} processes.")
    return _first(max(fits, default=1))


def _first(number: int) -> list[Any]:
    """One device is this process's own. More are taken evenly from every process."""
    if number == 1:
        return jax.local_devices()[:1]
    processes = range(jax.process_count())
    return [d for p in processes for d in jax.local_devices(p)[: number // len(processes)]]


@functools.cache
def _warn_of_idle_cores() -> None:
    warn(
        f"This sweep runs on one CPU device, and leaves most of {cores()} cores idle. Call "
        "jaxrl.setup() right after the imports."
    )
