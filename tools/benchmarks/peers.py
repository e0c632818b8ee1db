"""Installs each peer apart from jaxrl, on the jax that jaxrl has."""

import platform
import shutil
import subprocess
import sys
import threading
from importlib.metadata import distributions, version
from pathlib import Path

import wheelhouse

ROOT = Path(__file__).resolve().parents[2]
PEERS = {
    "rejax": ("Rejax", "rejax==0.1.3"),
    "ajax": ("Ajax", "ajax-rl==0.4.0"),
    "sbx": ("SBX", "sbx-rl==0.28.0"),
    "rltools": ("RLtools", "rltools==2.2.1"),
    "brax": ("Brax", f"brax=={version('brax')}"),
    "d3rlpy": ("d3rlpy", "d3rlpy==2.8.1"),
}
#: These go in a folder, and take all else from this interpreter. Rejax fails with our gymnax.
BESIDE = {"rejax": ["gymnax==0.0.9"], "ajax": ["flashbax==0.1.3"]}
_installing = threading.Lock()


class Unavailable(Exception):
    pass


def can_race(peer: str, backend: str) -> bool:
    """Installs it if need be, or says why it is left out."""
    try:
        if peer == "rltools" and backend != "cpu":
            raise Unavailable("RLtools' Python package runs only on a CPU.")
        setting_of(peer)
    except Unavailable as reason:
        print(f"{reason} It is left out.", file=sys.stderr)
        return False
    return True


def setting_of(peer: str) -> tuple[Path, list[Path]]:
    """The interpreter that runs it, and the folders to put on that one's path."""
    if peer == "brax":
        return Path(sys.executable), []
    if peer == "ajax" and sys.version_info < (3, 12):
        raise Unavailable("Ajax needs Python 3.12.")
    if peer == "rltools" and not any(map(shutil.which, ("g++", "clang++"))):
        raise Unavailable("RLtools needs a C++ compiler.")
    home = ROOT / (f".venv-sbx-jax{version('jax')}" if peer == "sbx" else f".venv-{peer}")
    with _installing:
        if not (home / ".installed").exists():
            print(f"Installing {peer} into {home.name}", file=sys.stderr)
            try:
                _install(peer, home)
            except subprocess.CalledProcessError:
                raise Unavailable(f"{PEERS[peer][0]} could not be installed.") from None
            (home / ".installed").touch()
    return (Path(sys.executable), [home]) if peer in BESIDE else (home / "bin" / "python", [])


def _install(peer: str, home: Path) -> None:
    package, pip = PEERS[peer][1], ["-m", "pip", "install", "--quiet", "--retries", "1"]
    if peer in BESIDE and (wheelhouse.FOLDER / peer).is_dir():
        wheelhouse.unpack((wheelhouse.FOLDER / peer).glob("*.whl"), home)
    elif peer in BESIDE:
        arguments = "--no-deps", "--target", home, package, *BESIDE[peer]
        subprocess.run([sys.executable, *pip, *arguments], check=True)
    else:
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        for arguments in _in_its_venv(peer, package):
            subprocess.run([home / "bin" / "python", *pip, *arguments], check=True)


def _in_its_venv(peer: str, package: str) -> list[list[str]]:
    if peer == "d3rlpy":
        return [[package, "torch==2.13.0"]]
    if peer == "rltools":  # Its README advises MKL on Linux. On a Mac it finds Accelerate.
        has_mkl = (sys.platform, platform.machine()) == ("linux", "x86_64")
        return [[package.replace("==", "[mkl]==") if has_mkl else package, "numpy"]]
    return _on_our_jax(package)


def _on_our_jax(package: str) -> list[list[str]]:
    names = {each.name for each in distributions()}
    accelerator = sorted(n for n in names if n.startswith(("jax-cuda", "jax_cuda", "libtpu")))
    stack = _as_here("jax", "jaxlib", "flax", "optax", "numpy", "tfp-nightly", *accelerator)
    # After the peer, since PyTorch may bring other versions of NVIDIA's libraries.
    cuda = [_as_here(*found)] if (found := [n for n in names if n.startswith("nvidia")]) else []
    return [[*stack, package], *cuda]


def _as_here(*names: str) -> list[str]:
    return [f"{name}=={version(name)}" for name in names]
