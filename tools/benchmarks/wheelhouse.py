"""Gathers the wheels that a GPU node with no network lacks, and runs scripts with them there.

wheelhouse.py gather [--python-version 3.12]    on a machine with an index and jaxrl installed
wheelhouse.py run SCRIPT ...                    on the node, whose own packages are left alone
"""

import argparse
import itertools
import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FOLDER = ROOT / "wheelhouse"
#: What the node is expected to have, with jax built for its GPU.
EXPECTED = "jax jaxlib flax optax chex orbax-checkpoint numpy scipy pandas h5py matplotlib pillow"
EXPECTED += " tqdm flatbuffers"
_PLATFORMS = "manylinux_2_28", "manylinux_2_27", "manylinux_2_17", "manylinux2014"


def needs(requirements: Iterable[str]) -> set[str]:
    """The names of these installed packages and of all that they need, short of `EXPECTED`.

    What one of those needs here proves nothing, as the node may have another version of it.
    """
    from packaging.requirements import Requirement

    seen, waiting = set(), [Requirement(each) for each in requirements]
    while waiting:
        wanted = waiting.pop()
        if _normal(wanted.name) in EXPECTED.split():
            continue
        for extra in {"", *wanted.extras}:
            if (_normal(wanted.name), extra) not in seen:
                seen.add((_normal(wanted.name), extra))
                inner = map(Requirement, metadata.requires(wanted.name) or [])
                waiting += [r for r in inner if not r.marker or r.marker.evaluate({"extra": extra})]
    return {name for name, _ in seen}


def gather(python_version: str, machine: str) -> None:
    import peers

    missing = needs(["jaxrl"]) - {"jaxrl"} | {"orbax-checkpoint"}  # of which a node's is often old
    # Triton itself is too large to carry, so the node needs its own.
    pins = (ROOT / "constraints.txt").read_text()
    triton = re.findall(r"^jax-triton==[\w.]+", pins, re.M) if python_version != "3.11" else []
    target = ["--python-version", python_version, "--only-binary", ":all:"]
    target += [f"--platform={name}_{machine}" for name in _PLATFORMS]
    shutil.rmtree(FOLDER, ignore_errors=True)
    for folder, packages in {
        FOLDER: [f"{name}=={metadata.version(name)}" for name in sorted(missing)] + triton,
        FOLDER / "rejax": [peers.PEERS["rejax"][1], *peers.BESIDE["rejax"]],
    }.items():
        download = "-m", "pip", "download", "--quiet", "--no-deps", "--dest", folder
        subprocess.run([sys.executable, *download, *target, *packages], check=True)
    wheels = list(FOLDER.rglob("*.whl"))
    size = sum(wheel.stat().st_size for wheel in wheels) / 2**20
    print(f"{FOLDER.name}/ holds {len(wheels)} wheels, of {size:.1f} MiB.")


def unpack(wheels: Iterable[Path], folder: Path) -> None:
    for wheel in wheels:
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(folder)


def outdated() -> set[str]:
    """The installed packages of a version that jaxrl does not take."""
    from packaging.requirements import Requirement

    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    return {
        _normal(wanted.name)
        for wanted in map(Requirement, project["dependencies"])
        for installed in itertools.islice(metadata.distributions(name=wanted.name), 1)
        if not wanted.specifier.contains(installed.version, prereleases=True)
    }


def provide() -> None:
    """Puts this checkout, and the wheels that the node needs, on the path, for children too."""
    folder = ROOT / f".venv-wheels-{sys.implementation.cache_tag}"
    sys.path[:0] = str(ROOT), str(folder)
    installed = {_normal(each.name) for each in metadata.distributions()} - outdated()
    wheels = FOLDER.glob("*.whl")
    unpack((each for each in wheels if _normal(each.name.split("-")[0]) not in installed), folder)
    earlier = filter(None, [os.environ.get("PYTHONPATH")])
    os.environ["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(folder), *earlier])
    sys.path_importer_cache.clear()


def _normal(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    gathering = commands.add_parser("gather")
    gathering.add_argument("--python-version", default="3.12", help="The node's.")
    gathering.add_argument("--machine", default="x86_64", help="The node's: or aarch64.")
    commands.add_parser("run").add_argument("script", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    if options.command == "gather":
        gather(options.python_version, options.machine)
    else:
        provide()
        os.execv(sys.executable, [sys.executable, *options.script])


if __name__ == "__main__":
    main()
