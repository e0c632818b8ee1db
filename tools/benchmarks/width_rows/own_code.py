"""Rows that name the user's own code on the command line, and start from a path."""

import functools
from pathlib import Path

import jaxrl
from jaxrl import agents, envs
from width_rows.common import BRIEF, Sides, row
from width_rows.plain import timed
from width_rows.training import _python

_FILE = """import jaxrl


class Mine(jaxrl.agents.PPO):
    clip = 0.1


if __name__ == "__main__":
    jaxrl.setup()
    env = jaxrl.envs.make("CartPole-v1")
    jaxrl.train(jaxrl.agents.preset(Mine, env).agent, env, steps={}, num_evals=1)
"""


@row("own-large", "The same, 1M steps", "The same as a script", 10**6)
@row("own", "`jaxrl train file.py:Name`, 2,048 steps", "The same as a script", 2048)
def _own(steps: int) -> Sides:
    Path("mine.py").write_text(_FILE.format(steps))
    flags = f"--steps {steps} --num-evals 1 --no-progress".split()
    ours = _python("-m", "jaxrl", "train", "mine.py:Mine", "CartPole-v1", *flags)
    script = _python("mine.py")
    ours()  # which fills the cache for both
    return ours, script


_FROM_A_RUN = "The same from the `Run`"


@row("init-policy", "The same from its policy's file", _FROM_A_RUN, "policy.npz", 0)
@row("init-large", "The same from DQN's, with a buffer of 2 million", _FROM_A_RUN, "run", 2**21)
@row("init", "`train(init=)` from PPO's folder, 2,048 steps", _FROM_A_RUN, "run", 0)
def _init(path: str, buffer_size: int) -> Sides:
    agent = agents.PPO()
    if buffer_size:
        agent = agents.DQN(num_envs=1024, buffer_size=buffer_size, updates_per_step=1)
    train = functools.partial(jaxrl.train, agent, envs.make("CartPole-v1"), **BRIEF)
    run = train(steps=buffer_size or 2048, out="run")
    run.policy.save("policy.npz")
    return timed(lambda: train(steps=2048, init=path)), timed(lambda: train(steps=2048, init=run))
