"""Rows that look into a run, split a sweep, or add to one."""

import contextlib
import functools
import itertools
import shutil
from typing import Any

import jax.numpy as jnp

import jaxrl
from jaxrl import agents, envs
from width_rows.common import BRIEF, Sides, columns, row
from width_rows.plain import timed

_WITHOUT = "The same without it"
_PPO = agents.PPO(), "CartPole-v1", 400_000
_SAC = agents.SAC(buffer_size=10**6, warmup_steps=100), "Pendulum-v1", 6000


@row("profile", "`train(profile=)`, PPO, 400k steps", _WITHOUT, {"profile": "trace"}, *_PPO)
@row("diagnostics-sac", "The same, SAC, 6,000 steps", _WITHOUT, {"diagnostics": True}, *_SAC)
@row("diagnostics", "`train(diagnostics=True)`, PPO", _WITHOUT, {"diagnostics": True}, *_PPO)
@row("debug-large", "The same, SAC with a buffer of a million", _WITHOUT, {"debug": True}, *_SAC)
@row("debug", "`train(debug=True)`, PPO, 400k healthy steps", _WITHOUT, {"debug": True}, *_PPO)
def _option(option: dict[str, Any], agent: jaxrl.Agent, task: str, steps: int) -> Sides:
    train = functools.partial(jaxrl.train, agent, envs.make(task), steps=steps, **BRIEF)
    return timed(lambda: train(**option)), timed(train)


class _Faulty(envs.Wrapper):
    def step(self, key: Any, state: Any, action: Any) -> Any:
        obs, state, reward, *ends = self.env.step(key, state, action)
        return obs, state, reward + jnp.log(1.5 - abs(obs[0])), *ends


@row(
    "debug-nan", "`debug=True`, until it has traced a NaN, a second time", "Until it stops without"
)
def _nan() -> Sides:
    def fail(debug: bool) -> None:
        with contextlib.suppress(jaxrl.NonFiniteError):
            env = _Faulty(env=envs.make("CartPole-v1"))
            jaxrl.train(agents.PPO(), env, steps=400_000, debug=debug, **BRIEF)

    return timed(lambda: fail(True)), timed(lambda: fail(False))


_SWEEP = functools.partial(jaxrl.sweep, agents.PPO(), steps=20_480, **BRIEF)


@row("shard-large", "The same, of 4,000 members in 500 shards", "A sweep of as many", 500)
@row("shard", "`sweep(shard=)`, 8 of 32 members", "A sweep of as many", 4)
def _shard(count: int) -> Sides:
    sweep = functools.partial(_SWEEP, envs.make("CartPole-v1"), seeds=8)
    grid = {"learning_rate": [1e-3 + i * 1e-7 for i in range(count)]}
    return timed(lambda: sweep(grid=grid, shard=(1, count))), timed(sweep)


@row("grow-large", "The same, to a sweep of 200", "A new sweep of 2, with `out`", 200)
@row("grow", "`resume(seeds=)`, adding 2 to a sweep of 8", "A new sweep of 2, with `out`", 8)
def _grow(seeds: int) -> Sides:
    sweep = functools.partial(_SWEEP, envs.make("CartPole-v1"))
    sweep(seeds=seeds, out="old")
    folders = (f"copy-{i}" for i in itertools.count())

    def grow() -> float:
        folder = shutil.copytree("old", next(folders))
        return timed(
            lambda: jaxrl.resume(folder, seeds=seeds + 2, progress=False), warms_up=False
        )()

    return grow, timed(lambda: sweep(seeds=2, out=next(folders)))


@row("estimate", "BC with `out` and no env, 2,000 updates", "Without `out`, and `estimate_return`")
def _estimate() -> Sides:
    given = columns(100_000)
    names = "obs", "action", "reward", "terminated", "truncated"
    data = jaxrl.data.Dataset.from_arrays(**dict(zip(names, given.values(), strict=True)))
    train = functools.partial(jaxrl.train, agents.BC(), data=data, steps=2000, **BRIEF)
    folders = (f"run-{i}" for i in itertools.count())
    plain = timed(lambda: jaxrl.estimate_return(train().policy, data))
    return timed(lambda: train(out=next(folders))), plain
