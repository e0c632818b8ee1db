"""Rows that write and read runs, data and policies."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jaxrl
from jaxrl import agents, envs
from width_rows import plain
from width_rows.common import ATARI, BRIEF, Sides, columns, of_images, row, trained
from width_rows.plain import Network, Side, timed


@row("out", "`train(out=)`, 100k steps and 100 logs", "The same without `out`")
def _out() -> Sides:
    run = trained()
    folders = map(str, itertools.count())
    train = functools.partial(jaxrl.train, run.agent, run.env, steps=102_400, **BRIEF)
    return timed(lambda: train(out=next(folders))), timed(train, warms_up=False)


def _stored(buffer_size: int) -> tuple[Callable[..., jaxrl.Run], Side]:
    """Leaves a run in "run", and its state in an npz. Returns `train`, and a reading of that."""
    agent = agents.PPO()
    if buffer_size:
        agent = agents.DQN(num_envs=1024, buffer_size=buffer_size, updates_per_step=1)
    train = functools.partial(jaxrl.train, agent, envs.make("CartPole-v1"), **BRIEF)
    state = train(steps=buffer_size or 2048, out="run").state
    arrays = (x for x in jax.tree.leaves(state) if not str(x.dtype).startswith("key"))
    np.savez("state.npz", *arrays)
    return train, timed(lambda: dict(np.load("state.npz")))


@row("load-large", "The same, with a buffer of 2 million", "`np.load` of its state", 2**21)
@row("load", "`load` of PPO's run", "`np.load` of its state", 0)
def _load(buffer_size: int) -> Sides:
    _, reading = _stored(buffer_size)
    return timed(lambda: jax.block_until_ready(jaxrl.load("run").state)), reading


_AGAIN = "`np.load`, `train` and `np.savez`"


@row("resume-large", "The same, with a buffer of 2 million", _AGAIN, 2**21)
@row("resume", "`resume` of PPO's run, for 2,048 more steps", _AGAIN, 0)
def _resume(buffer_size: int) -> Sides:
    train, reading = _stored(buffer_size)
    arrays = dict(np.load("state.npz"))
    totals = itertools.count((buffer_size or 2048) + 2048, 2048)
    ours = timed(lambda: jaxrl.resume("run", steps=next(totals), progress=False), warms_up=False)
    again = timed(lambda: [train(steps=2048), np.savez("next.npz", **arrays)], warms_up=False)
    return ours, plain.both(reading, again)


@row("hdf5-large", "The same, 2 million", "h5py's reading", 2 * 10**6)
@row("hdf5", "`data.load`, 10,000 steps in HDF5", "h5py's reading", 10_000)
def _hdf5(count: int) -> Sides:
    import h5py

    def read() -> Any:
        with h5py.File("data.h5") as file:
            return {name: column[:] for name, column in file.items()}

    with h5py.File("data.h5", "w") as file:
        file.update(columns(count))
    return timed(lambda: jaxrl.data.load("data.h5")), timed(read)


@row("parquet", "The same, a million in Parquet", "pandas' reading", "parquet", 10**6)
@row("csv", "The same, 50,000 in CSV", "pandas' reading", "csv", 50_000)
def _table(kind: str, count: int) -> Sides:
    import pandas

    frame = pandas.DataFrame()
    for name, values in columns(count).items():
        if values.ndim == 1:
            frame[name] = values
        else:
            frame[[f"{name}_{i}" for i in range(values.shape[1])]] = values
    getattr(frame, f"to_{kind}")("data", index=False)
    read = getattr(pandas, f"read_{kind}")
    return timed(lambda: jaxrl.data.load("data")), timed(lambda: read("data"))


_EXPORT = "`jax.export` of such a network"


@row("export-image", "The CNN of 84x84x4, to `.onnx`", _EXPORT, "onnx", True)
@row("export-c", "The same, to `.h`", _EXPORT, "h", False)
@row("export", "`policy.export` to `.jax`", _EXPORT, "jax", False)
def _export(suffix: str, has_images: bool) -> Sides:
    policy = of_images() if has_images else trained().policy
    theirs = plain.exported(ATARI if has_images else Network(2), policy.spec.observation.shape)
    return timed(lambda: policy.export(f"policy.{suffix}")), theirs


@row("load-policy", "`load_policy` and one action", "`np.load`, and a first call of a jitted MLP")
def _load_policy() -> Sides:
    obs = np.ones(4, np.float32)
    trained().policy.save("policy.npz")
    leaves, tree = jax.tree.flatten(plain.weights(Network(2), obs))
    np.savez("plain.npz", *leaves)

    def act() -> Any:
        return jax.jit(Network(2).apply)(tree.unflatten(np.load("plain.npz").values()), obs)

    return timed(lambda: jaxrl.load_policy("policy.npz")(obs)), timed(act)
