"""Races jaxrl against its peers on the same jax and device. Run it on an idle machine.

The rows named goal-* race to a score, each side with its own settings. The others do equal work.
The sides alternate, each in a fresh process with an empty compilation cache. Each finished row
replaces that of the same hardware and jax in docs/performance.json, and in the pages' tables.
"""

import argparse
import json
import os
import platform
import shutil
import sys
import time
from collections.abc import Collection, Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import goal_race
import peers
import sides
import tables
from goals import GOALS
from workloads import LARGE, WORKLOADS, flops_per_step

Results = dict[str, list[dict[str, float]]]  # by side, an entry for each repeat


def race(
    name: str,
    seeds: list[int],
    machine: dict[str, Any],
    deadline: float | None = None,
    rivals: Collection[str] = peers.PEERS,
) -> Iterator[Results]:
    """The results so far, after each run. A peer that cannot be installed is left out."""
    work = WORKLOADS[name]
    entrants: dict[str, tuple[str, ...]] = {"jaxrl": ("jaxrl", name)}
    if machine["backend"] == "gpu" and work.seeds > 1:  # One run alone is on XLA anyway.
        entrants["jaxrl on XLA"] = ("jaxrl", name, json.dumps({"kernels": "xla"}))
    chosen = [peer for peer in work.peers if peer in rivals]
    entrants |= {peer: (peer, name) for peer in chosen if peers.can_race(peer, machine["backend"])}
    if work.beside:
        entrants[f"jaxrl on `{work.beside}`"] = ("jaxrl", work.beside)
    results: Results = {}
    for seed in seeds:
        for side, (script, workload, *changes) in entrants.items():
            peer = script if script in peers.PEERS else None
            seconds = None if deadline is None else deadline - time.monotonic()
            found = sides.run(script, workload, seed, *changes, peer=peer, seconds=seconds)
            sides.check_backend(side, found.pop("backend"), machine)
            speed = work.steps * work.seeds / found["train_s"]
            flops = machine["flops"] * (machine["devices"] if work.seeds > 1 else 1)
            share = speed * flops_per_step(work) / flops
            results.setdefault(side, []).append(found | {"speed": speed, "share": share})
            yield results


def describe_machine() -> dict[str, Any]:
    machine = sides.run("limit", "all-cores")
    if machine["backend"] == "cpu":  # Separate shares of a population need no hand-offs.
        cores = int(machine["hardware"].split()[0])
        machine["flops"] = max(machine["flops"], cores * sides.run("limit", "one-core")["flops"])
    return machine


def title_and_about(machine: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    versions = {name: version(name) for name in ("jax", "flax", "optax", "gymnax", "brax")}
    versions |= dict(package.split("==") for _, package in peers.PEERS.values())
    about = {"gflops": machine["flops"] / 1e9, "python": platform.python_version(), **versions}
    return f"{machine['hardware']}, jax {version('jax')}", about


def merge(file: Path, docs: Path) -> None:
    stored = json.loads(file.read_text())
    if stored.get("rehearsal"):
        sys.exit(f"{file} is from a rehearsal, so it is not merged.")
    for machine in stored["machines"].values():
        for name, reason in machine.pop("unfinished", {}).items():
            print(f"{name} is unfinished: {reason}", file=sys.stderr)
    tables.record(docs, {"machines": stored["machines"]})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*GOALS, *WORKLOADS], metavar="ROW")
    text = "Race only these. A row is replaced whole, so it loses the others."
    parser.add_argument("--peers", nargs="*", choices=peers.PEERS, default=peers.PEERS, help=text)
    parser.add_argument("--seeds", type=int, default=8, help="In a race to a score.")
    parser.add_argument("--repeats", type=int, default=3, help="In a race at equal work.")
    parser.add_argument("--merge", type=Path, help="Race nothing, but take in a file of node.py.")
    parser.add_argument("--docs", type=Path, default=tables.DOCS, help="Where to write.")
    options = parser.parse_args()
    if min(options.seeds, options.repeats) < 1:
        parser.error("--seeds and --repeats must be at least 1.")
    if options.merge:
        return merge(options.merge, options.docs)
    sides.compile_sources()
    machine = describe_machine()
    is_cpu = machine["backend"] == "cpu"
    if is_cpu and shutil.which("nvidia-smi") and os.environ.get("JAX_PLATFORMS") != "cpu":
        sys.exit(
            "This machine has a GPU, but this Python's JAX runs on the CPU. Choose one with "
            "jax[cuda] (make bench PYTHON=...), or set JAX_PLATFORMS=cpu to measure the CPU."
        )
    usual = [name for name in WORKLOADS if name not in LARGE or not is_cpu]
    seeds = [1000 + 100 * repeat for repeat in range(options.repeats)]
    title, about = title_and_about(machine)
    for name in options.only or [*GOALS, *usual]:
        if name in GOALS:
            results = goal_race.race(name, options.seeds, machine, options.peers)
        else:
            *_, results = race(name, seeds, machine, rivals=options.peers)
        found = {"about": about, "rows": {name: results}}
        tables.record(options.docs, {"machines": {title: found}})
        shown = tables.to_a_score({title: found}) if name in GOALS else tables.section(title, found)
        print(shown, flush=True)


if __name__ == "__main__":
    main()
