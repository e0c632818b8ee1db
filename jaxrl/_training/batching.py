"""Fits a sweep into memory: members train in batches."""

import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl._parallel.compiled import CompiledLoop
from jaxrl._parallel.multihost import Hosts
from jaxrl._training.experiment import Experiment, Member
from jaxrl._training.snapshot import Snapshot
from jaxrl._utils import leaves
from jaxrl._utils.errors import ConfigError, whole
from jaxrl._utils.resources import free_on, free_on_host

_UNITS = {"MB": 10**6, "GB": 10**9, "MiB": 2**20, "GiB": 2**30}
_FOR_TRAINING = 0.7  # of free memory. The rest is for the compiler, and for finished batches.


def as_bytes(max_memory: Any) -> int | None:
    if not isinstance(max_memory, str):
        return None if max_memory is None else whole("max_memory", max_memory)
    if match := re.fullmatch(rf"(\d+\.?\d*) ?({'|'.join(_UNITS)})", max_memory):
        return int(float(match[1]) * _UNITS[match[2]])
    raise ConfigError(
        f"max_memory={max_memory!r} must be a size such as '500MB' or '8GB', or bytes."
    )


class Budget(NamedTuple):
    """The bytes that a batch may take. All processes agree on the least of theirs."""

    device: int  # on each accelerator. CPU devices share the host's.
    host: int  # on each

    @classmethod
    def of(cls, devices: list[Any]) -> "Budget":
        local = [device for device in devices if device.process_index == jax.process_index()]
        each = (free_on(local) or 2**50) / (1 if local[0].platform == "cpu" else len(local))
        found = (min(int(free * _FOR_TRAINING) >> 20, 2**30) for free in (each, free_on_host()))
        return cls(*(-x << 20 for x in Hosts.of(devices).all_max(*(-x for x in found))))


def check(experiment: Experiment, group: list[Member], devices: list[Any]) -> CompiledLoop:
    """Raise what tracing finds wrong with a group, or if one member alone cannot fit."""
    group[0].problem.check_training()
    if not Hosts.of(devices).several:
        group[0].problem.check_memory(devices[: 1 if experiment.is_sweep else None])
        _check_data_fits(group[0].problem.data, devices[0])
    size = experiment.width or len(group)
    loop = experiment.trace(group[:size], devices, size)
    loop.check_fits()
    if (cap := experiment.max_memory) and (each := loop.state_bytes / loop.size) > cap:
        raise ConfigError(
            f"One member of {group[0].problem.label} takes {each / 1e6:,.1f} MB, which is more "
            f"than max_memory, {cap / 1e6:,.1f} MB."
        )
    return loop


def _check_data_fits(data: Any, device: Any) -> None:
    size = leaves.size_in_bytes([x for x in jax.tree.leaves(data) if isinstance(x, np.ndarray)])
    if device.platform != "cpu" and size > (free := free_on([device]) or size):
        raise ConfigError(
            f"The data takes {size / 1e9:,.1f} GB on each device, but {device} has "
            f"{free / 1e9:,.1f} GB free. Train on a part of it."
        )


def begun(group: list[Member], snapshots: Iterable[Snapshot]) -> list[tuple[list[Member], bool]]:
    """The group's batches that have, and whether each has finished."""
    numbers = {member.number for member in group}
    found = [each for each in snapshots if each.members[0].number in numbers]
    if any(m.number not in numbers for each in found if not each.finished for m in each.members):
        raise ConfigError(
            "After this change, configs that were saved together would need different "
            "programs. Change numbers only to other numbers."
        )
    return [(each.members, each.finished) for each in found]


def batches(
    experiment: Experiment,
    groups: list[list[Member]],
    snapshots: dict[int, Snapshot],
    devices: list[Any],
    budget: Budget,
    saves: bool,
) -> Iterator[tuple[list[Member], int]]:
    """Each batch still to train, and its padded size. A resume keeps that, and so the rounding."""
    for group in groups:
        earlier = begun(group, snapshots.values())
        size = max((len(batch) for batch, _ in earlier), default=len(group))
        if earlier and size == len(group):
            size = max(size, experiment.width or 0)
        yield from ((batch, size) for batch, finished in earlier if not finished)
        taken = {member.number for each in snapshots.values() for member in each.members}
        if fresh := [member for member in group if member.number not in taken]:
            size = size if earlier else experiment.width or len(fresh)
            size = max_batch_size(experiment, fresh, size, devices, budget, saves)
            yield from ((fresh[i : i + size], size) for i in range(0, len(fresh), size))


def max_batch_size(
    experiment: Experiment,
    members: list[Member],
    size: int,
    devices: list[Any],
    budget: Budget,
    saves: bool,
) -> int:
    """`size` if it fits. Else that of as few batches as do, all alike, so they compile once."""
    hosts = Hosts.of(devices)
    while experiment.is_sweep and size > 1:
        loop = experiment.trace(members[:size], devices, size)
        room = _room(experiment, loop, loop.state_bytes, budget, saves)
        if room >= 1:  # Only the compiler knows what an iteration needs.
            if hosts.all_max(not _compiles(loop))[0]:
                room = 0.5
            else:
                peak = loop.peak_bytes - loop.shared_bytes
                room = _room(experiment, loop, max(peak, loop.state_bytes), budget, saves)
        if room >= 1:
            break
        most = min(int(loop.size * room), size - 1)
        unit = len(devices) if most >= len(devices) else 1
        count = -(-len(members) // max(most // unit * unit, 1))
        size = -(-len(members) // (count * unit)) * unit
    return size


def _room(
    experiment: Experiment, loop: CompiledLoop, needed: int, budget: Budget, saves: bool
) -> float:
    """How many times the `needed` bytes of a batch fit beside the data, which each device holds."""
    devices = loop.population.devices
    shared = loop.shared_bytes
    copy = loop.state_bytes if saves else 0  # on the host, while a checkpoint is written
    hosts = Hosts.of(devices).count
    on_cpu = devices[0].platform == "cpu"
    rooms = [budget.host * hosts / copy] if copy else []
    needed += copy if on_cpu else 0
    rooms.append((budget.device * (hosts if on_cpu else len(devices)) - shared) / needed)
    if cap := experiment.max_memory:  # No split could meet a cap that the data alone exceeds.
        rooms.append((cap - shared if shared < cap else cap) / needed)
    return min(rooms)


def _compiles(loop: CompiledLoop) -> bool:
    """A TPU's compiler refuses a program that cannot fit, and so can a GPU's while it autotunes."""
    try:
        loop.compile()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        devices = loop.population.devices
        if devices[0].platform == "gpu" and Hosts.of(devices).several:
            # They share the autotuning, so the others may be waiting for this host's part of it.
            raise ConfigError(
                f"Compiling {loop.size:,} members at once has run out of memory, and several hosts "
                "cannot agree on fewer from within the compiler. Pass a lower max_memory."
            ) from error
        return False
    return True
