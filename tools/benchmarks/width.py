"""Times each interface beside the plainest way to do the same. Run it on an idle machine.

The two sides of a row alternate in one process. Each finished row replaces that of the same
hardware and jax in docs/performance.json, and in the page's table.
"""

import argparse
import contextlib
import os
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

import jax
import tables
import width_table
from machine import hardware
from sides import compile_sources
from width_rows import ROWS, Sides

import jaxrl

_MOST_REPEATS = 9
_ENOUGH_SECONDS = 4  # A quick row is repeated until then.


def alternate(sides: Sides, repeats: int) -> dict[str, list[float]]:
    began = time.perf_counter()
    turns: list[list[float]] = []
    while len(turns) < repeats or (
        len(turns) < _MOST_REPEATS and time.perf_counter() - began < _ENOUGH_SECONDS
    ):
        turns.append([side() for side in sides])
    ours, plain = zip(*turns, strict=True)
    return {"ours_s": list(ours), "baseline_s": list(plain)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=ROWS, metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--repeats", type=int, default=3, help="At least.")
    parser.add_argument("--docs", type=Path, default=tables.DOCS, help="Where to write.")
    parser.add_argument("--cache", help="Of compiled programs, to keep. No row times compiling.")
    options = parser.parse_args()
    docs = options.docs.resolve()
    compile_sources()
    with tempfile.TemporaryDirectory() as scratch:
        cache = os.path.abspath(options.cache or f"{scratch}/cache")
        jax.config.update("jax_compilation_cache_dir", cache)
        # Also for the processes that rows start, which share a card with this one.
        os.environ["JAX_COMPILATION_CACHE_DIR"] = cache
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        os.environ["XDG_STATE_HOME"] = scratch
        jaxrl.setup()
        title = f"{hardware()}, jax {version('jax')}"
        for name in options.only or ROWS:
            about, prepare = ROWS[name]
            began = time.perf_counter()
            with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
                try:
                    found = about | alternate(prepare(), options.repeats)
                except (ImportError, jaxrl.ConfigError) as reason:
                    print(f"{name} is left out: {reason}", file=sys.stderr)
                    continue
            tables.record(docs, {"width": {title: {name: found}}})
            print(width_table.line(name, found), f"{time.perf_counter() - began:.0f} s", flush=True)


if __name__ == "__main__":
    main()
