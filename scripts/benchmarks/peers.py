"""Installs each peer into a venv of its own, on the jax that jaxrl has."""

import subprocess
import sys
from importlib.metadata import distributions, version
from pathlib import Path

PEERS = {
    "rejax": ("Rejax", "rejax==0.1.3"),
    "sbx": ("SBX", "sbx-rl==0.28.0"),
    "brax": ("Brax", f"brax=={version('brax')}"),
    "d3rlpy": ("d3rlpy", "d3rlpy==2.8.1"),
}


def python_of(peer: str) -> Path:
    name = peer if peer == "d3rlpy" else f"{peer}-jax{version('jax')}"
    venv = Path(__file__).resolve().parents[2] / f".venv-{name}"
    python, installed = venv / "bin" / "python", venv / ".installed"
    if not installed.exists():
        print(f"Installing {peer} into {venv.name}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        for arguments in _installs(peer):
            subprocess.run([python, "-m", "pip", "install", "--quiet", *arguments], check=True)
        installed.touch()
    return python


def _installs(peer: str) -> list[list[str]]:
    package = PEERS[peer][1]
    if peer == "d3rlpy":
        return [[package, "torch==2.13.0"]]
    names = {each.name for each in distributions()}
    accelerator = sorted(n for n in names if n.startswith(("jax-cuda", "jax_cuda", "libtpu")))
    stack = _as_here("jax", "jaxlib", "flax", "optax", "numpy", "tfp-nightly", *accelerator)
    # After the peer, since PyTorch may bring other versions of NVIDIA's libraries.
    cuda = [_as_here(*found)] if (found := [n for n in names if n.startswith("nvidia")]) else []
    if peer == "rejax":  # It fails with the gymnax that jaxrl needs.
        needs = _as_here("chex", "distrax", "gymnasium", "matplotlib", "seaborn")
        return [stack + needs, ["--no-deps", package, "gymnax==0.0.9"], *cuda]
    physics = _as_here("mujoco", "mujoco-mjx") if peer == "brax" else []
    return [[*stack, *physics, package], *cuda]


def _as_here(*names: str) -> list[str]:
    return [f"{name}=={version(name)}" for name in names]
