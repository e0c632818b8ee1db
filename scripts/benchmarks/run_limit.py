"""Describes the machine, and measures its best rate of float32 products. Prints one line of JSON.

`run_limit.py one-core` first confines itself to one core, where the system allows that.
"""

import json
import os
import platform
import re
import sys
import timeit
from pathlib import Path

if sys.argv[1] == "one-core" and hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})

import jax
import jax.numpy as jnp


def rate(size: int, repeats: int = 20) -> float:
    x = jnp.eye(size)
    chain = jax.jit(lambda x: jax.lax.fori_loop(0, repeats, lambda _, y: y @ x, x))
    seconds = min(timeit.repeat(lambda: chain(x).block_until_ready(), number=1, repeat=20))
    return 2 * size**3 * repeats / seconds


def hardware() -> str:
    if jax.default_backend() != "cpu":
        return f"{jax.device_count()} x {jax.devices()[0].device_kind}"
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    name = re.sub(r"\((R|TM)\)| Processor| CPU", "", found[1]) if found else platform.machine()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return f"{cores} cores of {name}"


sizes = (256, 512) if jax.default_backend() == "cpu" else (2048, 4096)
found = {"backend": jax.default_backend(), "devices": jax.device_count(), "hardware": hardware()}
print(json.dumps(found | {"flops": max(map(rate, sizes))}))
