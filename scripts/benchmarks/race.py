"""Races jaxrl against its peers on the same work and the same jax. Run it on an idle machine.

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


def peer_python(peer: str) -> Path:
    """Each peer has a venv of its own. Rejax needs gymnax 0.0.9, which jaxrl cannot use."""
    common = "jax jaxlib flax optax chex distrax tfp-nightly numpy gymnasium matplotlib seaborn"
    name, *installs = {
        "rejax": (
            f"rejax-jax{version('jax')}",
            [f"{package}=={version(package)}" for package in common.split()],
            ["--no-deps", "rejax==0.1.3", "gymnax==0.0.9"],
        ),
        "d3rlpy": ("d3rlpy", ["d3rlpy==2.8.1"]),
    }[peer]
    venv = HERE.parents[1] / f".venv-{name}"
    python, installed = venv / "bin" / "python", venv / ".installed"
    if not installed.exists():
        print(f"Installing {peer} into {venv.name}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        for arguments in installs:
            subprocess.run([python, "-m", "pip", "install", "--quiet", *arguments], check=True)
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
    return f"{speed / 1000:.3g}k" if speed >= 1000 else f"{speed:.3g}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    peers = {peer: peer_python(peer) for peer in {WORKLOADS[name].peer for name in options.only}}

    print(f"jax {version('jax')}, {os.cpu_count()} cores, medians of {options.repeats}\n")
    print(
        "| Workload | Library | Steps/s (range) | Ratio | Compile s | Return |\n" + "|---" * 6 + "|"
    )
    for name in options.only:
        peer = WORKLOADS[name].peer
        pythons = {"jaxrl": sys.executable, peer: peers[peer]}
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
                f"{rounded(max(speeds))}) | {median['speed'] / medians[peer]['speed']:.2f} "
                f"| {median['compile_s']:.1f} | {median['return']:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
