import contextlib
import ctypes
import gc
import os
import re
import shutil
import signal
import subprocess
import sys
import warnings
from pathlib import Path
from unittest import mock

import jax
import platformdirs
import pytest

from jaxrl._compile import tracing
from jaxrl._parallel.compilation_cache import remove_damaged

jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_numpy_rank_promotion", "raise")
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job would ignore Ctrl-C.

ROOT = Path(__file__).resolve().parent
AFRESH = tracing.afresh
COMPILE = "/jax/core/compile/backend_compile_duration"
CACHE_SETTINGS = "JAX_COMPILATION_CACHE_DIR", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"
MOST_CACHED = 2**31  # bytes


def pytest_configure(config):
    """Most of the time is XLA's. So programs are kept on disk, and are written with less care."""
    if config.option.markexpr in ("not full", "not release"):
        flags = ["--xla_backend_optimization_level=1"]  # not 0: see docs/maintainers.md
        if jax.__version_info__ < (0, 11):
            flags.append("--xla_cpu_use_fusion_emitters=false")
        os.environ.setdefault("XLA_FLAGS", " ".join(flags))
    cache = Path(os.environ.get("JAXRL_TEST_CACHE") or platformdirs.user_cache_dir("jaxrl-tests"))
    if not hasattr(config, "workerinput"):
        if sum(file.stat().st_size for file in cache.glob("jax/*")) > MOST_CACHED:
            shutil.rmtree(cache / "jax")
        remove_damaged(cache / "jax")
    os.environ["TRITON_HOME"] = str(cache)
    os.environ["XDG_STATE_HOME"] = str(cache / "state")  # where runs note their paths
    for name, value in zip(CACHE_SETTINGS, (str(cache / "jax"), 0), strict=True):
        os.environ[name] = str(value)  # for the processes that tests start
        jax.config.update(name.lower(), value)


def pytest_ignore_collect(collection_path):
    """Looking for examples imports a module, and some need an extra or are scripts."""
    if collection_path.suffix == ".py" and not collection_path.name.startswith("test_"):
        return ">>> " not in collection_path.read_text("utf-8") or None


def group(item):
    """Tests of one file and one case share compiled programs, as do the docstrings' examples."""
    if isinstance(item, pytest.DoctestItem):
        return "examples", None
    return item.path.stem, getattr(item, "callspec", None) and item.callspec.params.get("case")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        file, case = group(item)
        item.add_marker(pytest.mark.xdist_group(f"{file}-{case}"))
        marks = {mark.name for mark in item.iter_markers()}
        if "costly" in marks and case != "ppo":
            marks.add("full" if "in_depth" in marks else "release")
        if file == "examples" or ("brief" in marks and "every_agent" not in marks):
            marks.add("full")
        if "release" in marks:
            item.add_marker(pytest.mark.release)
        if marks & {"full", "release"}:
            item.add_marker(pytest.mark.full)


def pytest_runtest_teardown(item, nextitem):
    # Each compiled program holds hundreds of memory maps, and Linux allows a process 65,530.
    if nextitem is not None and group(nextitem) != group(item):
        jax.clear_caches()
        gc.collect()
    # glibc keeps the memory that XLA's compiler frees, which would reach 10 GB for each worker.
    if sys.platform == "linux" and item.get_closest_marker("full"):
        ctypes.CDLL(None).malloc_trim(0)


@pytest.fixture(autouse=True, scope="session")
def traces_are_kept():
    """Tracing afresh takes a second at each call, and most tests edit no code in between."""
    with mock.patch.object(tracing, "afresh", return_value=tracing.afresh()):
        yield


@pytest.fixture(autouse=True)
def traces_afresh(request):
    edits = request.node.get_closest_marker("edits_code")
    with mock.patch.object(tracing, "afresh", AFRESH if edits else tracing.afresh):
        yield


@pytest.fixture(scope="session")
def example_names(doctest_namespace):
    """Those that the reference says its examples assume."""
    page = (ROOT / "docs" / "api" / "index.md").read_text("utf-8")
    code = re.search(r"```python\n(.*?)```", page, re.S)[1]
    exec(code.replace("jaxrl.setup()", ""), doctest_namespace)  # which would outlast the examples


@pytest.fixture(autouse=True)
def examples_run_as_a_user_would(request):
    if isinstance(request.node, pytest.DoctestItem):
        request.getfixturevalue("example_names")
        request.node.dtest.globs.clear()  # A user lacks the names of the example's module.
        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))
        warnings.simplefilter("error", UserWarning)  # pytest restores the filters after each test


@pytest.fixture
def no_compiling():
    """A context that fails if XLA is asked for a program inside it."""

    @contextlib.contextmanager
    def watch():
        programs = []

        def listen(event, seconds, **details):
            if event == COMPILE:
                programs.append(details.get("fun_name"))

        jax.monitoring.register_event_duration_secs_listener(listen)
        try:
            yield programs
        finally:
            jax.monitoring.unregister_event_duration_listener(listen)
        assert not programs

    return watch


@pytest.fixture
def python(tmp_path):
    """Runs a new interpreter in an empty folder. Unless `cached`, its cache is empty too."""

    def run(*arguments, check=True, cached=True, **variables):
        env = {k: v for k, v in os.environ.items() if cached or k not in CACHE_SETTINGS}
        env |= {"XDG_CACHE_HOME": str(tmp_path / "cache"), "PYTHONPATH": str(ROOT), **variables}
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(
            command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=400
        )
        assert not check or done.returncode == 0, done.stderr
        return done

    return run
