"""One process's part in a job on four CPU devices, with Brax. test_clusters.py starts it."""

import errno
import json
import os
import resource
import shutil
import signal
import sys
import warnings
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Fixed, identical, same_result, stop_at

import jaxrl
from jaxrl._parallel.compiled import CompiledLoop
from jaxrl._storage import checksums
from jaxrl._training import offloading
from jaxrl._utils.lazy import LazyArray
from jaxrl.envs import probes

AGENT = jaxrl.agents.PPO(
    num_envs=4, rollout_length=4, num_minibatches=1, epochs=1, hidden_sizes=(4,)
)
OPTIONS = {"steps": 128, "num_evals": 4, "num_logs": 4, "eval_episodes": 4}


def robot(kind, name, **options):
    more = {"backend": "spring"} if name.startswith("brax/") else {}
    env = jaxrl.envs.make(name, max_episode_steps=9, **more)
    if kind == "run":
        return jaxrl.train(AGENT, env, **OPTIONS, devices="all", **options)
    return jaxrl.sweep(AGENT, env, **OPTIONS, seeds=5, **options)


def killed(kind, name):
    """The second process dies in the middle of the third save, and takes the first with it."""
    robot(kind, name, out="whole", checkpoint_every=32)
    Path(f"pid-{jax.process_index()}").write_text(str(os.getpid()))
    of_files = checksums.of_files

    def die(root, *more):
        if jax.process_index() == 1 and root.parent.name.startswith("64."):
            for pid in int(Path("pid-0").read_text()), os.getpid():
                os.kill(pid, signal.SIGKILL)
        return of_files(root, *more)

    checksums.of_files = die
    robot(kind, name, out="killed", checkpoint_every=32)


def resumed():
    assert same_result(jaxrl.resume("killed"), jaxrl.load("whole"))


class Ballast(Fixed):
    """Its state and its source's are large, and differ between members and between steps."""

    num_envs: int = jaxrl.field(default=4, static=True)

    def source(self):
        return jaxrl.sources.Replay(num_envs=4, buffer_size=40_000, batch_size=4, warmup_steps=4)

    def init(self, key, spec):
        return {"params": jax.random.normal(key, ()), "ballast": jax.random.normal(key, (70_001,))}

    def act(self, state, memory, obs, key):
        noise = 0 if key is None else jax.random.normal(key, (len(obs), 1))
        return jnp.full((len(obs), 1), jnp.sin(state["params"])) + noise, memory, ()

    def update(self, state, batch, key, clock):
        return jax.tree.map(lambda x: x + 0.7, state), {}


def ballast(function=jaxrl.sweep, **options):
    options = {"steps": 64} | ({"seeds": 5} if function is jaxrl.sweep else {}) | options
    return function(Ballast(), probes.Bandit(), num_evals=4, num_logs=4, **options)


def shares():
    """What is too large to pass around is the same as what is not."""
    gathered = ballast()
    assert isinstance(gathered._places[0][0].state.agent["ballast"], np.ndarray)
    replicas = ballast(jaxrl.train, devices="all")
    with mock.patch.object(offloading, "_IN_A_JOB", 1000):
        ballast(out="part", callback=stop_at(32))
        for large in ballast(), ballast(out="large"), jaxrl.resume("part", agent=Ballast()):
            assert isinstance(large._places[0][0].state.agent["ballast"], LazyArray)
            assert same_result(large, gathered)
            for seed in range(5):
                assert identical(*(x.run(0, seed).best_policy.state for x in (large, gathered)))
        for out in None, "replicas":
            assert same_result(ballast(jaxrl.train, devices="all", out=out), replicas)
        options = {"steps": 64, "space": {"action": [0.0, 1.0]}, "test_seeds": 2, "trials": 4}
        search = jaxrl.tune(Ballast(), probes.Bandit(), **options, method="pbt", out="search")
    alone = jaxrl.tune(Ballast(), probes.Bandit(), **options, method="pbt", devices=1)
    assert same_result(search.test, alone.test)
    assert same_result(gathered, ballast(devices=1))

    own = f"own-{jax.process_index()}"  # Each process may also have a run for itself.
    run = ballast(jaxrl.train, out=own, seed=jax.process_index())
    assert same_result(jaxrl.load(own, agent=Ballast()), run)

    env = jaxrl.envs.make("gymnasium/Pendulum-v1", max_episode_steps=3)
    options = {"data": jaxrl.data.collect("random", env, steps=9), "steps": 2, "seeds": 3}
    found = [
        jaxrl.sweep(jaxrl.agents.BC(hidden_sizes=()), env, **options, devices=n) for n in (1, 4)
    ]
    np.testing.assert_allclose(found[0].returns, found[1].returns, 1e-4)


def mishaps():
    is_first, whole = jax.process_index() == 0, ballast()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for refused in 0, 1:
        ballast(out=f"full-{refused}", callback=stop_at(32))
        if jax.process_index() == refused:
            resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
        with pytest.raises(jaxrl.CheckpointError, match="File too large") as caught:
            jaxrl.resume(f"full-{refused}", agent=Ballast())
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert same_result(caught.value.result, whole)
        if is_first:
            assert sorted(os.listdir(f"full-{refused}/checkpoints/from-0")) == ["0", "32"]

    mkdir = os.mkdir

    def refusing(path, *more, **options):
        if os.path.basename(path).startswith("orbax"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        mkdir(path, *more, **options)

    with mock.patch.object(os, "mkdir", refusing if is_first else mkdir):
        assert same_result(ballast(out="no-folders"), whole)
    assert jaxrl.load("no-folders", agent=Ballast()).finished  # TensorStore has made them.

    with pytest.raises(ZeroDivisionError if is_first else RuntimeError):
        ballast(callback=lambda report: 1 / 0)

    if is_first:
        for path in Path("full-0/checkpoints/from-0/32/orbax/ocdbt.process_1/d").iterdir():
            path.write_bytes(path.read_bytes()[:-1] + b"?")
    with pytest.warns(UserWarning, match="32 is damaged.*Falling back"):
        assert same_result(jaxrl.resume("full-0", agent=Ballast()), whole)

    def replace_the_folder(report):
        if report.step == 32 and report.seed == 0:
            shutil.rmtree("replaced")
            shutil.copytree("full-1", "replaced")

    ballast(out="replaced", callback=replace_the_folder)
    assert same_result(jaxrl.load("replaced-2", agent=Ballast()), whole)
    assert sorted(os.listdir("replaced/checkpoints/from-0")) == ["0", "32"]

    for folder, stays in ("for-all", True), (f"local-{jax.process_index()}", False):
        jax.config.update("jax_compilation_cache_dir", folder)
        with warnings.catch_warnings(record=True, action="always") as heard:
            ballast()
        assert (jax.config.jax_compilation_cache_dir == folder) == stays
        assert any("cache is now off" in str(x.message) for x in heard) != stays


def terminated():
    CompiledLoop.compile = lambda _: os.kill(os.getpid(), signal.SIGTERM)
    ballast(out="run")


def main(name, arguments, processes, index, port):
    jax.config.update("jax_num_cpu_devices", 4 // processes)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, processes, index, coordinator_bind_address=address)
    if name != "terminated":
        jaxrl.setup()
        assert jax.config.jax_compilation_cache_dir is None
    globals()[name](*arguments)


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
