"""Checks jaxrl on a GPU, and races its peers there, with no network and within a time limit.

It compares the fused kernels with XLA, for values and then in each race for time.
It takes what the node lacks from `make wheelhouse`, and saves after every step. Put its file into
the docs with `make bench MERGE=FILE`.
"""

import argparse
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import wheelhouse

KERNELS = "ppo-kernels", "sac-kernels", "dqn-kernels"
CHECKS = *KERNELS, "ppo-learns", "sac-learns", "resume", "physics"
#: In order of importance, as the last may find no time left.
RACES = "ppo-2048-seeds", "sac-256-seeds", "dqn-256-seeds", "ppo-ant", "iql-1m-updates"
REHEARSED = "dqn-16-seeds", "sac-16-seeds"
FLAGS = {
    "resume": "--xla_gpu_deterministic_ops=true",  # Only with it have sums a fixed order.
    **dict.fromkeys(KERNELS, "--xla_gpu_autotune_level=0"),  # which spares most of the compiling
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("node.json"))
    parser.add_argument("--minutes", type=float, default=7.5)
    parser.add_argument("--only", nargs="+", choices=CHECKS + RACES, metavar="STEP")
    text = "Run on the CPU, with smaller races. The result cannot be merged."
    parser.add_argument("--rehearse", action="store_true", help=text)
    options = parser.parse_args()
    deadline = time.monotonic() + 60 * options.minutes
    wheelhouse.provide()
    import race
    import sides
    import tables

    machine = race.describe_machine()
    if machine["backend"] != "gpu" and not options.rehearse:
        sys.exit(f"JAX runs on {machine['hardware']}, which is no GPU. To try it there: --rehearse")
    title, about = race.title_and_about(machine)
    found: dict[str, Any] = {"about": about, "rows": {}, "checks": {}, "unfinished": {}}
    stored = {"version": 1, "rehearsal": options.rehearse, "machines": {title: found}}

    def save(part: str, name: str, result: Any) -> None:
        found[part][name] = result
        tables.write(options.out, stored)
        print(f"{name}: {result}", flush=True)

    def check(name: str) -> dict[str, Any]:
        # They are not timed, so they share the card.
        flags = {"XLA_FLAGS": FLAGS[name]} if name in FLAGS else {}
        variables = flags | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        if options.rehearse and name in KERNELS:
            variables["TRITON_INTERPRET"] = "1"
        try:
            return sides.run(
                "check", name, variables=variables, seconds=deadline - time.monotonic()
            )
        except sides.Failed as error:
            return {"passed": False, "found": str(error)}

    checks = [name for name in CHECKS if name in (options.only or CHECKS)]
    with ThreadPoolExecutor() as pool:
        for name, result in zip(checks, pool.map(check, checks), strict=True):
            save("checks", name, result)
    races = [name for name in RACES if name in (options.only or RACES)]
    for name in REHEARSED[: len(races)] if options.rehearse else races:
        try:
            for results in race.race(name, [1000], machine, deadline):
                save("rows", name, results)
        except sides.Failed as error:
            save("unfinished", name, str(error))
    sys.exit(not all(result["passed"] for result in found["checks"].values()))


if __name__ == "__main__":
    main()
