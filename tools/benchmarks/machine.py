"""Names the hardware that a figure is from, and reads how much of its memory was used."""

import os
import platform
import re
import resource
import sys
from pathlib import Path
from typing import Any


def hardware() -> str:
    import jax

    if jax.default_backend() != "cpu":
        return f"{jax.device_count()} x {jax.devices()[0].device_kind}"
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    name = re.sub(r"\((R|TM)\)| Processor| CPU", "", found[1]) if found else platform.machine()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return f"{cores} core{'s' * (cores != 1)} of {name}"


def backend() -> str:
    import jax

    return jax.default_backend()


def usage() -> dict[str, Any]:
    """Where JAX has run, and the peak memory there: a device's own, or else the process's."""
    import jax

    peaks = [(each.memory_stats() or {}).get("peak_bytes_in_use", 0) for each in jax.devices()]
    is_cpu = jax.default_backend() == "cpu"
    return {"backend": jax.default_backend(), "peak_mb": host_mb() if is_cpu else sum(peaks) / 1e6}


def host_mb() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6
