"""Races jaxrl against Rejax on the same work and the same jax. Run it on an idle machine.

The sides alternate, each in a fresh process with an empty compilation cache.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from workloads import WORKLOADS

HERE = Path(__file__).resolve().parent


def rejax_python() -> Path:
    """Rejax needs gymnax 0.0.9, which jaxrl cannot use, so it gets a venv of its own."""
    venv = HERE.parents[1] / f".venv-rejax-jax{version('jax')}"
    python, installed = venv / "bin" / "python", venv / ".installed"
    if not installed.exists():
        print(f"Installing Rejax into {venv.name}", file=sys.stderr)
        common = "jax jaxlib flax optax chex distrax tfp-nightly numpy gymnasium matplotlib seaborn"
        pip = [python, "-m", "pip", "install", "--quiet"]
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        subprocess.run([*pip, *(f"{name}=={version(name)}" for name in common.split())], check=True)
        subprocess.run([*pip, "--no-deps", "rejax==0.1.3", "gymnax==0.0.9"], check=True)
        installed.touch()
    return python


def measure(python: Path | str, side: str, workload: str, seed: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as cache:
        finished = subprocess.run(
            [python, HERE / f"run_{side}.py", workload, str(seed)],
            env={**os.environ, "JAX_COMPILATION_CACHE_DIR": cache},
            capture_output=True,
            text=True,
        )
    if finished.returncode:
        sys.exit(f"{side} failed on {workload}:\n{finished.stderr}")
    result = json.loads(finished.stdout.splitlines()[-1])
    work = WORKLOADS[workload]
    return {**result, "speed": work.steps * work.seeds / result["train_s"]}


def rounded(speed: float) -> str:
    return f"{speed / 1000:.3g}k"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    pythons = {"jaxrl": sys.executable, "rejax": rejax_python()}

    print(f"jax {version('jax')}, {os.cpu_count()} cores, medians of {options.repeats}\n")
    print(
        "| Workload | Library | Steps/s (range) | Ratio | Compile s | Return |\n" + "|---" * 6 + "|"
    )
    for name in options.only:
        runs: dict[str, list[dict[str, float]]] = {side: [] for side in pythons}
        for repeat in range(options.repeats):
            for side, python in pythons.items():
                runs[side].append(measure(python, side, name, seed=1000 + 100 * repeat))
        medians = {
            side: {key: statistics.median(run[key] for run in results) for key in results[0]}
            for side, results in runs.items()
        }
        for side, median in medians.items():
            speeds = [run["speed"] for run in runs[side]]
            print(
                f"| {name} | {side} | {rounded(median['speed'])} ({rounded(min(speeds))} to "
                f"{rounded(max(speeds))}) | {median['speed'] / medians['rejax']['speed']:.2f} "
                f"| {median['compile_s']:.1f} | {median['return']:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
