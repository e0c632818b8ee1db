"""Runs one side of a benchmark in a fresh process, with an empty compilation cache."""

import compileall
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import peers

HERE = Path(__file__).resolve().parent
#: Ajax overrides JAX's cache with one of its own, and RLtools builds in the temporary folder.
CACHES = "JAX_COMPILATION_CACHE_DIR", "AJAX_JAX_COMPILE_CACHE_DIR", "TMPDIR"


class Failed(Exception):
    pass


class OutOfTime(Failed):
    pass


def compile_sources() -> None:
    """To bytecode, as pip does for the peers, and for jaxrl unless it is editable."""
    for folder in "jaxrl", "agents", "envs":
        compileall.compile_dir(peers.ROOT / folder, quiet=2)


def run(
    script: str,
    *arguments: Any,
    peer: str | None = None,
    variables: dict[str, str] | None = None,
    seconds: float | None = None,
) -> dict[str, Any]:
    """The last line that `run_<script>.py` prints. It sees one accelerator, if there are any."""
    python, folders = peers.setting_of(peer) if peer else (sys.executable, [])
    path = os.pathsep.join([*map(str, folders), *filter(None, [os.environ.get("PYTHONPATH")])])
    first_card = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    command = [python, HERE / f"run_{script}.py", *map(str, arguments)]
    with tempfile.TemporaryDirectory() as empty:
        env = {**os.environ, "PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": first_card}
        env |= dict.fromkeys(CACHES, empty) | (variables or {}) | {"SPAWNED_AT": str(time.time())}
        try:
            done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=seconds)
        except subprocess.TimeoutExpired:
            raise OutOfTime(f"{script} ran out of time on {arguments}.") from None
    if done.returncode:
        raise Failed(f"{script} failed on {arguments}:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def check_backend(side: str, backend: str, machine: dict[str, Any]) -> None:
    if backend != machine["backend"]:
        raise Failed(f"{side} ran on the {backend}, not on {machine['hardware']}.")
