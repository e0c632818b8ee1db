"""How much memory is free."""

import contextlib
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any


def free_on(devices: Sequence[Any]) -> int | None:
    """The bytes that are free on these devices together, or None if they do not say."""
    if devices[0].platform == "cpu":
        return free_on_host()
    stats = [device.memory_stats() or {} for device in devices]
    if not all("bytes_limit" in each for each in stats):
        return None
    return len(stats) * min(each["bytes_limit"] - each.get("bytes_in_use", 0) for each in stats)


def free_on_host() -> int | None:
    limits = []
    with contextlib.suppress(AttributeError, OSError, ValueError):  # not on Windows
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    if free := re.search(r"MemAvailable: +(\d+) kB", _read("/proc/meminfo")):
        limits.append(int(free[1]) * 1024)
    for name in "memory.max", "memory/memory.limit_in_bytes":  # a container's, cgroup v2 and v1
        if (cap := _read(f"/sys/fs/cgroup/{name}").strip()).isdigit():
            limits.append(max(int(cap) - _status("RssAnon"), 0))
    caps = _read("/proc/self/limits")
    for cap, used in ("address space", "VmSize"), ("data size", "VmData"):  # ulimit -v and -d
        if (most := re.search(rf"Max {cap} +(\d+)", caps)) and (now := _status(used)):
            limits.append(max(int(most[1]) - now, 0))
    return min(limits, default=None)


def share_of_maps_used() -> float:
    """Of the memory maps that Linux allows a process. Elsewhere there is no such limit."""
    limit = _read("/proc/sys/vm/max_map_count")
    return _read("/proc/self/maps").count("\n") / int(limit) if limit else 0.0


def _status(name: str) -> int:
    found = re.search(rf"{name}:\s+(\d+) kB", _read("/proc/self/status"))
    return int(found[1]) * 1024 if found else 0


def _read(path: str) -> str:
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""
