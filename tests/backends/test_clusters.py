"""Jobs of real `jax.distributed` processes, and fitting a sweep to memory."""

import concurrent.futures
import importlib.util
import json
import os
import re
import shutil
import signal
import textwrap
import threading
from unittest import mock

import jax
import numpy as np
import pytest
from helpers import ROOT, Fixed, assert_close, free_port, identical, same_result
from two_processes import Ballast, ballast

import jaxrl
from jaxrl._parallel.compiled import CompiledLoop
from jaxrl._storage import checkpoints, handlers
from jaxrl._training import batching, offloading
from jaxrl._training.trainer import Trainer
from jaxrl._utils.lazy import LazyArray, Shards, Stacked
from jaxrl.agents import BC
from jaxrl.envs import probes

full = pytest.mark.full
playground = pytest.mark.skipif(
    not importlib.util.find_spec("mujoco_playground"), reason="needs the extra"
)


@pytest.fixture
def job(python):
    """Runs a function of two_processes.py in each process, and returns their exit statuses."""

    def run(name, *arguments, processes=2, check=True):
        port = free_port()

        def start(index):
            told = json.dumps([name, arguments, processes, index, port])
            script = ROOT / "tests" / "two_processes.py"
            return python(script, told, check=check, cached=False).returncode

        with concurrent.futures.ThreadPoolExecutor() as pool:
            return list(pool.map(start, range(processes)))

    return run


@pytest.mark.parametrize(
    "case",
    [
        pytest.param("sweep brax/inverted_pendulum", marks=full),
        pytest.param("run brax/inverted_pendulum", marks=pytest.mark.release),
        pytest.param("sweep playground/CartpoleBalance", marks=[pytest.mark.release, playground]),
    ],
)
def test_a_job_is_killed_in_a_save_and_resumes_on_another_process_count(case, job, tmp_path):
    assert job("killed", *case.split(), check=False) == [-signal.SIGKILL] * 2
    left = {path.name for path in (tmp_path / "killed").rglob("*") if path.name[0].isdigit()}
    assert {"0", "32", "64.orbax-checkpoint-tmp"} <= left
    assert "64" not in left
    two_devices = jaxrl.resume(shutil.copytree(tmp_path / "killed", tmp_path / "copy"))
    assert_close(two_devices.returns, jaxrl.load(tmp_path / "whole").returns, 1e-3)
    assert not list((tmp_path / "copy").rglob("*-tmp"))
    if case != "sweep brax/inverted_pendulum":
        job("resumed", processes=1)  # on as many devices, and so bit for bit


@full
@pytest.mark.parametrize("case", ["shares", "mishaps"])
def test_two_processes(case, job):
    assert job(case) == [0, 0]


@full
def test_the_manuals_recipe(python, tmp_path):
    page = (ROOT / "docs" / "scaling.md").read_text()
    recipe = textwrap.dedent(re.search(r"\n(    import os\n.*?)\n\n\S", page, re.S)[1])
    recipe = recipe.replace("/shared/", "").replace("steps=steps", "steps=4096, num_evals=1")

    def start(index):
        peers = f"{address!r}, 2, {index}, coordinator_bind_address={address!r}"
        code = recipe.replace("initialize()", f"initialize({peers})") + "\nprint(run)"
        return python("-c", code, JAX_NUM_CPU_DEVICES="1").stdout.splitlines()[-1]

    printed = []
    for _ in "trains", "resumes":
        address = f"127.0.0.1:{free_port()}"
        with concurrent.futures.ThreadPoolExecutor() as pool:
            printed += pool.map(start, range(2))
    assert printed == [repr(jaxrl.load(tmp_path / "runs" / "ant"))] * 4


def test_sigterm_while_compiling_ends_a_distributed_process(job, tmp_path):
    assert job("terminated", processes=1, check=False) == [-signal.SIGTERM]
    assert (tmp_path / "run" / "run.json").exists()


def test_lazy_arrays_read_as_arrays_do(tmp_path):
    x = np.random.default_rng(0).normal(size=(7, 10_007)).astype("f")
    shards = Shards(x.shape, x.dtype, 3, {0: x[:3], 3: x[3:6], 6: x[6:]})
    checkpoints.write(tmp_path / "c", checkpoints.Checkpoint({"x": shards}, {}))
    stored = checkpoints.read(tmp_path / "c").arrays["x"]
    stacked = Stacked([(stored, 0), (stored, 1), (x, 2), (x[::-1], 3), (x, 4), (x, 5), (shards, 6)])
    for lazy in shards, stored, stacked:
        assert isinstance(lazy, LazyArray)
        for index in 0, -1, slice(2, 5), slice(None), slice(3, 3), [1, 0], (slice(1, 3), 5), (2, 1):
            assert identical(lazy[index], x[index])
        assert identical((lazy + 1, lazy.mean(), np.array(lazy)), (x + 1, x.mean(), x))


@pytest.mark.parametrize("name", ["packed", "[unpacked]"])
def test_a_lazy_array_is_not_read_from_another_checkpoint_in_its_place(name, tmp_path):
    def write(value):
        checkpoints.write(path, checkpoints.Checkpoint({"x": np.full((2, 10**5), value)}, {}))

    path = tmp_path / name / "0"
    write(1)
    stored = checkpoints.read(path).arrays["x"]
    write(2)
    with pytest.raises(jaxrl.ConfigError, match="moved or removed since"):
        stored[0]


def test_orbax_alone_reads_a_checkpoint(tmp_path):
    import orbax.checkpoint as ocp

    x = np.arange(5 * 3_000_017, dtype="i4").reshape(5, -1)  # in chunks that do not divide it
    arrays = {"x": Shards(x.shape, x.dtype, 3, {0: x[:3], 3: x[3:]})}
    checkpoints.write(tmp_path / "7", checkpoints.Checkpoint(arrays, {}))
    with ocp.CheckpointManager(tmp_path) as manager:
        restored = manager.restore(7, args=ocp.args.Composite(orbax=ocp.args.PyTreeRestore()))
    assert identical(restored.orbax["0.x"], x)


@pytest.mark.parametrize("free", [1000, 8_000_000])  # which the weights do not fit, and do
def test_a_state_with_no_room_is_read_from_its_checkpoint(free, tmp_path, monkeypatch):
    whole = ballast(out=tmp_path / "run", steps=8000)
    monkeypatch.setattr(offloading, "free_on_host", lambda: free)
    loaded = jaxrl.load(tmp_path / "run", agent=Ballast())
    assert same_result(loaded, whole)
    loaded = jaxrl.load(tmp_path / "run", agent=Ballast())
    shutil.rmtree(tmp_path / "run")
    with pytest.warns(UserWarning, match="no .state.source.*moved or removed"):
        run = loaded.run(0, 1)
    assert identical((run.state.agent, run.state.source), (whole.run(0, 1).state.agent, None))


def test_training_goes_on_while_a_checkpoint_is_written(tmp_path, monkeypatch):
    """The first save cannot end before the last step, yet holds the state of step 0."""
    trained, step, write = threading.Event(), Trainer.step, handlers.Arrays._write

    def stepping(self):
        step(self)
        if not self._stops:
            trained.set()

    async def writing(self, *arguments):
        assert trained.wait(60)
        await write(self, *arguments)

    monkeypatch.setattr(Trainer, "step", stepping)
    monkeypatch.setattr(handlers.Arrays, "_write", writing)
    ballast(out=tmp_path)
    first = jaxrl.load(tmp_path, step=0, agent=Ballast()).run(0, 3).state
    key = jax.random.fold_in(jax.random.key(3), 0)
    assert_close(first.agent, Ballast().init(key, None))
    assert sorted(os.listdir(tmp_path / "checkpoints" / "from-0")) == ["0", "64"]


@pytest.fixture
def sizes():
    """Of the batches that train."""
    found, run = [], Trainer.run

    def noting(self, *arguments):
        found.append(len(self._members))
        return run(self, *arguments)

    with mock.patch.object(Trainer, "run", noting):
        yield found


def test_a_sweep_is_split_when_the_compiler_has_no_room(sizes, monkeypatch):
    compile, message = CompiledLoop.compile, "RESOURCE_EXHAUSTED: Ran out of memory in hbm."

    def refusing(self):
        if self.size > 4:
            raise jax.errors.JaxRuntimeError(message)
        compile(self)

    monkeypatch.setattr(CompiledLoop, "compile", refusing)
    assert jaxrl.sweep(Fixed(), probes.Constant(), steps=8, seeds=12).finished
    assert sum(sizes) == 12
    assert 1 < max(sizes) <= 4
    message = "INTERNAL: something else"
    with pytest.raises(jax.errors.JaxRuntimeError, match="INTERNAL"):
        jaxrl.sweep(Fixed(), probes.Constant(), steps=8, seeds=12)


@full
def test_each_device_holds_the_data(sizes, monkeypatch):
    data = jaxrl.data.collect("random", probes.Bandit(), steps=100_000)
    agent, options = BC(hidden_sizes=(128, 128), batch_size=2), {"steps": 1, "seeds": 8}
    experiment = jaxrl.sweep(agent, data=data, **options)._experiment
    loop = experiment.trace(experiment.members, jax.devices(), 8)
    loop.compile()
    assert loop.shared_bytes >= 2 * 100_000 * 4 * 4
    assert loop.peak_bytes >= loop.shared_bytes + loop.state_bytes
    room = loop.peak_bytes - loop.shared_bytes // 2  # for all but the second device's copy
    monkeypatch.setattr(batching.Budget, "of", lambda _: batching.Budget(room, 2**40))
    jaxrl.sweep(agent, data=data, **options)
    assert sizes[0] == 8
    assert max(sizes[1:]) < 8


def test_data_that_no_accelerator_could_hold_is_refused():
    card = mock.Mock(platform="gpu", memory_stats=lambda: {"bytes_limit": 10**9})
    batching._check_data_fits(np.broadcast_to(np.float32(0), 10**8), card)
    with pytest.raises(jaxrl.ConfigError, match=r"takes 4\.0 GB on each device"):
        batching._check_data_fits(np.broadcast_to(np.float32(0), 10**9), card)
