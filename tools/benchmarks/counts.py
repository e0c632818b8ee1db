"""Compiles jaxrl's programs and Rejax's for an H100, and writes their counts to the docs.

It also reports the fused kernels' registers and spills. No card is needed, and nothing is timed.
`make bench-compile` gives it JAX's CUDA plugin and Triton.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any

import sides
import tables
from workloads import COUNTED


def count(name: str, side: str) -> dict[str, Any]:
    peer = side if side == "rejax" else None
    return sides.run("counts", side, name, peer=peer, variables={"JAX_PLATFORMS": "cpu"})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=COUNTED, metavar="ROW")
    parser.add_argument("--docs", type=Path, default=tables.DOCS, help="Where to write.")
    options = parser.parse_args()
    with ThreadPoolExecutor(2) as pool:
        names = options.only or COUNTED
        jobs = {n: {side: pool.submit(count, n, side) for side in COUNTED[n]} for n in names}
        for name, found in jobs.items():
            row = {side: job.result() for side, job in found.items()}
            tables.record(options.docs, {"counts": {"jax": version("jax"), "rows": {name: row}}})
            print(name, row, flush=True)


if __name__ == "__main__":
    main()
