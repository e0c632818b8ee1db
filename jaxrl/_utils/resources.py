"""The cores and the memory that this process may use."""

import itertools
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil

_share_of_gpu = 1.0


def share_gpu() -> None:
    """From now on, `free_on` leaves half for a simulator that allocates outside JAX's pool."""
    global _share_of_gpu
    _share_of_gpu = 0.5


def cores() -> int:
    """The cores that this process may use, within a container's quota."""
    count = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    for folder in _cgroups("cpu"):
        limit = _read(f"{folder}/cpu.max").split()  # cgroup v2, or else v1
        limit = limit or [_read(f"{folder}/cpu.cfs_{x}_us").strip() for x in ("quota", "period")]
        if limit[0].isdigit():
            count = min(count, math.ceil(int(limit[0]) / int(limit[1])))
    return count


def _cgroups(controller: str) -> list[Path]:
    """The folders of this process's control group and of all above it, any of which may limit it.

    A container has its group at the root. Under SLURM or systemd it lies deep within.
    """
    root = Path("/sys/fs/cgroup")
    found = [root, root / controller]
    for line in _read("/proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers == "" or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            found += [root / controllers / each for each in (group, *group.parents)]
    return list(dict.fromkeys(found))


def free_on(devices: Sequence[Any]) -> int | None:
    """The bytes that are free on these devices together, or None if they do not say."""
    if devices[0].platform == "cpu":
        return free_on_host()
    stats = [device.memory_stats() or {} for device in devices]
    if not all("bytes_limit" in each for each in stats):
        return None
    least = min(each["bytes_limit"] - each.get("bytes_in_use", 0) for each in stats)
    return int(len(stats) * least * _share_of_gpu)


def free_on_host() -> int:
    """Within a container's limit, and those of `ulimit -v` and `-d`."""
    process = psutil.Process()
    free = [psutil.virtual_memory().available]
    if psutil.LINUX:
        used = process.memory_info()
        names = "memory.max", "memory.limit_in_bytes"  # cgroup v2 and v1
        for folder, name in itertools.product(_cgroups("memory"), names):
            if (cap := _read(f"{folder}/{name}").strip()).isdigit():
                free.append(int(cap) - (used.rss - used.shared))
        for kind, now in (psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data):
            if (most := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                free.append(most - now)
    return max(min(free), 0)


def share_of_maps_used() -> float:
    """Of the memory maps that Linux allows a process. Elsewhere there is no such limit."""
    limit = _read("/proc/sys/vm/max_map_count")
    return _read("/proc/self/maps").count("\n") / int(limit) if limit else 0.0


def _read(path: str) -> str:
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""
