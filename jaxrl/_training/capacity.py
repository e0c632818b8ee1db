"""Splits a group of members into batches that fit in memory."""

import re
from typing import Any

import jax

from jaxrl._core.errors import ConfigError, whole
from jaxrl._core.memory import free_on
from jaxrl._training.hosts import Hosts
from jaxrl._training.job import Job, Member
from jaxrl._training.population import Population
from jaxrl._training.programs import Programs

_UNITS = {"MB": 10**6, "GB": 10**9, "MiB": 2**20, "GiB": 2**30}
_USABLE = 0.7  # of free memory. The rest is for the compiler, and for the batches that are done.
_COPIES_IN_A_SAVE = 2  # one gathered from the devices, and Orbax's


def checked(memory: Any) -> int | None:
    """The option `max_memory` in bytes."""
    if not isinstance(memory, str):
        return None if memory is None else whole("max_memory", memory)
    if match := re.fullmatch(rf"(\d+\.?\d*) ?({'|'.join(_UNITS)})", memory):
        return int(float(match[1]) * _UNITS[match[2]])
    raise ConfigError(f"max_memory={memory!r} must be a size such as '500MB' or '8GB', or bytes.")


class Capacity:
    def __init__(self, job: Job, devices: list[Any], saves: bool) -> None:
        self._job, self._devices = job, devices
        self._copies = 1 + _COPIES_IN_A_SAVE * (saves and devices[0].platform == "cpu")
        local = [device for device in devices if device.process_index == jax.process_index()]
        free = (free_on(local) or 2**50) * _USABLE * len(devices) / len(local)
        (megabytes,) = Hosts.of(devices).highest(-min(int(free) >> 20, 2**30))  # the least
        self._budget = min(-megabytes << 20, job.max_memory or 2**62)

    def trace(self, members: list[Member], size: int | None = None) -> Programs:
        """The programs of these members, padded to `size`."""
        job = self._job
        tasks, seeds = [member.task for member in members], [member.seed for member in members]
        if job.is_sweep:
            group = next(group for group in job.groups if any(m is members[0] for m in group))
            peers = [member.task for member in group if member.seed == job.seeds[0]]
            population = Population.of(tasks, seeds, self._devices, size, peers)
        elif job.replicas > 1:
            population = Population.of(tasks * job.replicas, seeds * job.replicas, self._devices)
        else:
            population = Population.single(tasks[0], seeds[0])
        return Programs(population, members[0].plan.horizon, job.weights, job.eval_episodes)

    def check(self, members: list[Member]) -> Programs:
        """Raise what tracing finds wrong with a group, or if one member alone cannot fit."""
        if not Hosts.of(self._devices).several:
            members[0].task.check_memory(self._devices[: 1 if self._job.is_sweep else None])
        size = self._job.width or len(members)
        programs = self.trace(members[:size], size)
        if (cap := self._job.max_memory) and (each := programs.state_bytes / programs.size) > cap:
            raise ConfigError(
                f"One member of {members[0].task.label} takes {each / 1e6:,.1f} MB, which is more "
                f"than max_memory, {cap / 1e6:,.1f} MB."
            )
        return programs

    def fit(self, members: list[Member], size: int | None) -> int:
        """The size of a batch: as few batches as fit, and all alike, so that they compile once.

        `size` is that of the group's earlier batches, which is kept if it fits.
        """
        size = size or self._job.width or len(members)
        while self._job.is_sweep and size > 1:
            programs = self.trace(members[:size], size)
            needed = self._copies * programs.state_bytes
            if needed <= self._budget:  # Only the compiler knows what an iteration needs.
                programs.compile()
                needed = max(needed, programs.state_bytes + programs.working_bytes)
            if needed <= self._budget:
                break
            size = self._even(len(members), min(programs.size * self._budget // needed, size - 1))
        return size

    def _even(self, members: int, most: int) -> int:
        unit = len(self._devices) if most >= len(self._devices) else 1
        batches = -(-members // max(most // unit * unit, 1))
        return -(-members // (batches * unit)) * unit
