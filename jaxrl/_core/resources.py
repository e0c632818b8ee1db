"""The cores and the memory that this process may use."""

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
    quota, _, period = _read("/sys/fs/cgroup/cpu.max").partition(" ")
    return min(count, math.ceil(int(quota) / int(period))) if quota.isdigit() else count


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
    process, free = psutil.Process(), [psutil.virtual_memory().available]
    if psutil.LINUX:
        used = process.memory_info()
        for name in "memory.max", "memory/memory.limit_in_bytes":  # cgroup v2 and v1
            if (cap := _read(f"/sys/fs/cgroup/{name}").strip()).isdigit():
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
