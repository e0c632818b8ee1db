"""Races jaxrl against its peers on the same work and the same jax. Run it on an idle machine.

The sides alternate, each in a fresh process with an empty compilation cache. Each finished row
replaces that of the same hardware and jax in docs/performance.json, and in the page's tables.
"""

import argparse
import json
import os
import platform
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

import peers
import tables
from workloads import LARGE, WORKLOADS, flops_per_step

HERE = Path(__file__).resolve().parent
Results = dict[str, list[dict[str, float]]]  # by side, an entry for each repeat


def measure(side: str, *arguments: Any, cache: str | None = None) -> dict[str, Any]:
    """What `run_<side>.py` prints, and the peak memory of its process."""
    python = peers.python_of(side) if side in peers.PEERS else sys.executable
    with tempfile.TemporaryDirectory() as empty, tempfile.TemporaryFile("w+") as errors:
        with subprocess.Popen(
            [python, HERE / f"run_{side}.py", *map(str, arguments)],
            env={**os.environ, "JAX_COMPILATION_CACHE_DIR": cache or empty},
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
        ) as process:
            printed = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            errors.seek(0)
            sys.exit(f"{side} failed on {arguments}:\n{errors.read()}")
    peak_mb = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    return json.loads(printed.splitlines()[-1]) | {"peak_mb": peak_mb}


def race(name: str, seeds: list[int], machine: dict[str, Any]) -> Results:
    work = WORKLOADS[name]
    sides = {side: (side, name) for side in ("jaxrl", *work.peers)}
    if work.beside:
        sides[f"jaxrl on `{work.beside}`"] = ("jaxrl", work.beside)
    results: Results = {side: [] for side in sides}
    for seed in seeds:
        for side, script in sides.items():
            found = measure(*script, seed)
            speed = work.steps * work.seeds / found["train_s"]
            flops = machine["flops"] * (machine["devices"] if work.seeds > 1 else 1)
            share = speed * flops_per_step(work) / flops
            results[side].append(found | {"speed": speed, "share": share})
    return results


def second_process(seeds: list[int]) -> Results:
    with tempfile.TemporaryDirectory() as cache:
        measure("again", "ppo", 0, cache=cache)
        return {"jaxrl": [measure("again", "ppo", seed, cache=cache) for seed in seeds]}


def time_to_goal(seeds: list[int]) -> Results:
    return {"jaxrl": [measure("until", "sac", seed) for seed in seeds]}


OTHERS = {"second-process": second_process, "sac-to-goal": time_to_goal}


def describe_machine() -> dict[str, Any]:
    machine = measure("limit", "all-cores")
    if machine["backend"] == "cpu":  # Separate shares of a population need no hand-offs.
        cores = int(machine["hardware"].split()[0])
        machine["flops"] = max(machine["flops"], cores * measure("limit", "one-core")["flops"])
    return machine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*WORKLOADS, *OTHERS], metavar="ROW")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--docs", type=Path, default=HERE.parents[1] / "docs", help="Where to write."
    )
    options = parser.parse_args()
    machine = describe_machine()
    usual = [name for name in WORKLOADS if name not in LARGE or machine["backend"] != "cpu"]
    seeds = [1000 + 100 * repeat for repeat in range(options.repeats)]
    title = f"{machine['hardware']}, jax {version('jax')}"
    versions = {name: version(name) for name in ("jax", "flax", "optax", "gymnax", "brax")}
    versions |= dict(package.split("==") for _, package in peers.PEERS.values())
    about = {"gflops": machine["flops"] / 1e9, "python": platform.python_version(), **versions}
    for name in options.only or [*usual, *OTHERS]:
        results = OTHERS[name](seeds) if name in OTHERS else race(name, seeds, machine)
        tables.record(options.docs, title, about, name, results)
        print(tables.section(title, {"about": about, "rows": {name: results}}), flush=True)


if __name__ == "__main__":
    main()
